"""Every way to run the kernels. Tests take the `backend` fixture and use the public functions."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

import fastnoise
from fastnoise import _backends
from fastnoise._backends import cpu
from fastnoise._engine import fill, shortcut
from tests import simulated_cuda
from tests.extents import extents
from tests.native import remote
from tests.sim import Memory

CPU = torch.device("cpu")


@contextlib.contextmanager
def no_host_sync():
    """Whatever makes the host wait for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def no_shortcut():
    """Every draw takes the general way."""
    with mock.patch.dict(vars(fill), shortcut=lambda *_: None):
        yield


@contextlib.contextmanager
def serving_cpu(loaders, kernels=None):
    """Makes the CPU's memory that of a GPU with these back ends, in this order."""
    state = {"_kernels": {} if kernels is None else kernels, "failures": {}}
    state |= {"chosen": {}, "cpu_paths": {}, "candidates": lambda _: tuple(loaders)}
    try:
        with mock.patch.multiple(_backends, **state), mock.patch.dict(_backends.LOADERS, loaders):
            shortcut.configure()
            yield
    finally:
        shortcut.configure()


def cuda_loader(arch, processors=2, **tuning):
    simulated_cuda.compiler(arch)  # Skips if there is none.
    machine = simulated_cuda.Machine((arch, processors))
    return lambda _, variant: machine.load(variant, **tuning)


def triton_loader(arch, **tuning):
    pytest.importorskip("triton")
    from tests import simulated_triton

    def load(_, variant):
        memory = Memory()
        bare = simulated_triton.load(variant, arch, memory, **tuning)

        def kernel(job, seed, stream, offset, keys):
            with memory.mapped(*extents(job, keys)):
                bare(job, seed, stream, offset, keys)

        return kernel

    return load


def require_remote(build, path):
    if build != "simde" and build != "aarch64" and path not in cpu.PATHS:
        pytest.skip(f"this CPU lacks {path}")


def remote_loader(build, path):
    require_remote(build, path)
    kernel = remote.load(build, path)
    return lambda *_: kernel


# Name: (the back end that it stands for, a function that makes its loader).
SIMULATED = {
    "cuda-sm90": ("cuda", lambda: cuda_loader(90)),
    # One multiprocessor, and blocks of an odd number of warps.
    "cuda-sm90-narrow": (
        "cuda",
        lambda: cuda_loader(90, 1, view_threads=96, view_chunk=3, chunk=3),
    ),
    "triton-sm90": ("triton", lambda: triton_loader(90)),
}
OTHER_GPUS = {
    **{
        f"cuda-sm{arch}": ("cuda", functools.partial(cuda_loader, arch))
        for arch in (50, 61, 75, 80, 120)
    },
    "triton-sm80": ("triton", lambda: triton_loader(80)),
}
REMOTE = {
    f"{build}-{path}": ("cuda", functools.partial(remote_loader, build, path))
    for build, paths in {
        "aarch64": ["neon", "portable"],
        "simde": ["avx512"],
        "sanitized": ["avx512", "avx2", "portable"],
        "clang": ["avx512", "avx2"],
    }.items()
    for path in paths
}
CPUS = [
    *(f"cpu-{path}" for path in cpu.PATHS),
    *(pytest.param(name, marks=pytest.mark.cross) for name in REMOTE),
]
GPUS = [pytest.param(f"gpu-{name}", marks=pytest.mark.gpu) for name in ("cuda", "triton", "cpu")]
# The shortcut takes what it can on every other target, as it does for users.
GENERAL = ("cuda-sm90-narrow", "cpu-general", "gpu-general")
MAIN = [*CPUS, "cpu-general", *SIMULATED, *GPUS, pytest.param("gpu-general", marks=pytest.mark.gpu)]


@functools.cache
def _loaded(name):
    backend, make = {**SIMULATED, **OTHER_GPUS, **REMOTE}[name]
    return backend, make(), {}


@contextlib.contextmanager
def use(name):
    """Yields the device whose tensors now go to the named target."""
    with no_shortcut() if name in GENERAL else contextlib.nullcontext():
        if name.startswith(("cpu-", "gpu-")):
            with fastnoise.use_backend("auto" if name in GENERAL else name.removeprefix("gpu-")):
                yield CPU if name.startswith("cpu-") else torch.device("cuda:0")
            return
        backend, loader, kernels = _loaded(name)
        with serving_cpu({backend: loader}, kernels), fastnoise.use_backend(backend):
            for (
                _,
                device,
                variant,
            ) in kernels:  # Or the first draw of each would go the general way.
                _backends.choose(device, variant)
            yield CPU
