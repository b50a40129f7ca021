"""The real CUDA back end over the stand-in driver alone, on the CPU's memory.

It serves what tools/simulate_gpu.py cannot: other GPU models, injected failures and exact bounds.
"""

import ctypes
import functools
import hashlib
from pathlib import Path

import filelock
import pytest

from fastnoise._backends import cuda
from fastnoise._backends.cuda import cache, driver, nvrtc
from fastnoise._backends.cuda.tuning import default_tuning
from simulated_gpu.driver import StandInDriver
from simulated_gpu.ptx import lasting_module
from tests.extents import extents

BUILD = Path(__file__).parent.parent / "build"
NVRTC_12 = BUILD / "nvrtc12/nvidia/cuda_nvrtc/lib"  # `make test` unpacks it.
cache.FOLDER = BUILD / "programs"  # Hundreds of kernels, which do not belong in the home folder.


@functools.cache
def compiler(arch):
    if arch >= 75:
        try:
            return nvrtc.installed()
        except RuntimeError as error:
            pytest.skip(str(error))
    if not NVRTC_12.exists():
        pytest.skip("CUDA 12's NVRTC is not unpacked: run `make test`")
    ctypes.CDLL(str(next(NVRTC_12.glob("libnvrtc-builtins.so.12.*"))))
    return nvrtc.Nvrtc(str(NVRTC_12 / "libnvrtc.so.12"))


def one_at_a_time(*what):
    """Test processes wait for one another, so that all but the first find a kernel in the cache."""
    return filelock.FileLock(BUILD / "locks" / hashlib.sha256(repr(what).encode()).hexdigest())


def program(variant, arch, tuning=None):
    with one_at_a_time("cuda", variant, arch):
        return compiler(arch).compile(variant, arch, tuning)


class Machine:
    """Simulated GPUs, each given as (arch, multiprocessors)."""

    def __init__(self, *gpus):
        devices = [(divmod(arch, 10), count) for arch, count in gpus]
        self.driver = StandInDriver(devices, lasting_module)
        self.api = driver.Driver(str(self.driver.path))
        self.streams = [0] * len(gpus)  # Each device's current one.

    def load_bare(self, variant, index=0, compiled=None, **changes):
        """`changes` replaces fields of the back end's Tuning."""
        major, minor = self.driver.devices[index].capability
        arch = 10 * major + minor
        tuning = default_tuning(variant, arch)._replace(**changes)
        compiled = compiled or program(variant, arch, tuning)
        self.driver.register(compiled.cubin, compiled.ptx.decode())
        stream = self.streams.__getitem__
        return cuda.load_with(self.api, lambda *_: compiled, stream, index, variant, tuning)

    def load(self, variant, index=0, **tuning):
        """A kernel that may touch its job's memory and nothing else."""
        bare = self.load_bare(variant, index, **tuning)

        def kernel(job, seed, stream, offset, keys):
            with self.driver.devices[index].memory.mapped(*extents(job, keys)):
                try:
                    bare(job, seed, stream, offset, keys)
                finally:
                    self.driver.check()

        return kernel
