"""The real CUDA back end, from NVRTC to the launcher, over the stand-in driver."""

import ctypes
import functools
import hashlib
import pickle
from pathlib import Path
from unittest import mock

import filelock
import pytest

from fastnoise._backends import cuda
from fastnoise._backends.cuda import driver, nvrtc
from tests.extents import extents
from tests.sim import StandInDriver

BUILD = Path(__file__).parent.parent / "build"
NVRTC_12 = BUILD / "nvrtc12/nvidia/cuda_nvrtc/lib"  # `make test` unpacks it.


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


def program(variant, arch):
    """Kept on disk under a hash of all its inputs, so that test processes share the work."""
    inputs = nvrtc.source(variant), nvrtc.headers(), arch, compiler(arch)._library._name
    stamp = hashlib.sha256(repr(inputs).encode() + Path(nvrtc.__file__).read_bytes())
    path = BUILD / "programs" / stamp.hexdigest()
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(compiler(arch).compile(variant, arch)))
    return pickle.loads(path.read_bytes())


class Machine:
    """Simulated GPUs, each given as (arch, multiprocessors)."""

    def __init__(self, *gpus):
        self.driver = StandInDriver([(divmod(arch, 10), count) for arch, count in gpus])
        self.api = driver.Driver(str(self.driver.path))
        self.streams = [0] * len(gpus)  # Each device's current one.

    def compile(self, variant, arch):
        compiled = program(variant, arch)
        self.driver.register(compiled.cubin, compiled.ptx.decode())
        return compiled

    def load_bare(self, variant, index=0, **tuning):
        """`tuning` replaces the back end's launch constants."""
        with mock.patch.dict(vars(cuda), tuning):
            return cuda.load_with(self.api, self, self.streams.__getitem__, index, variant)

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
