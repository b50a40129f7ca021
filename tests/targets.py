"""Every way to run the kernels. Tests take the `backend` fixture and use the public functions."""

import collections
import contextlib
import functools
from unittest import mock

import pytest
import torch

import fastnoise
from fastnoise import _backends
from fastnoise._backends import cpu, cuda
from fastnoise._backends.cuda import driver, nvrtc
from fastnoise._backends.cuda.tuning import default_tuning
from fastnoise._backends.job import DTYPES, TRAITS
from fastnoise._engine import shortcut
from fastnoise._torch.devices import raw_stream
from simulated_gpu.ptx import Memory
from tests import simulated_cuda
from tests.extents import extents
from tests.native import remote

CPU = torch.device("cpu")


@contextlib.contextmanager
def no_host_sync():
    """Whatever makes the host wait for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


# What each way takes from the shortcut. "methods" is how it runs on an untested release of torch.
WAYS = {"direct": {}, "methods": {"exports": None, "twister": None}, "python": {"dlpack": None}}
_way = {}


@contextlib.contextmanager
def way(name):
    try:
        with mock.patch.dict(_way, WAYS[name]):
            shortcut.configure(**_way)
            yield
    finally:
        shortcut.configure(**_way)


def no_shortcut():
    """Python plans every draw."""
    return way("python")


@contextlib.contextmanager
def serving(loaders, kernels=None, **replaced):
    """Puts these loaders in place of the GPU back ends' own. `kernels` keeps what they load."""
    state = {"_kernels": {} if kernels is None else kernels, "failures": {}}
    state |= {"chosen": {}, "chosen_paths": {}, **replaced}
    try:
        with mock.patch.multiple(_backends, **state), mock.patch.dict(_backends.LOADERS, loaders):
            shortcut.configure(**_way)
            yield
    finally:
        shortcut.configure(**_way)


def serving_cpu(loaders, kernels=None):
    """Makes the CPU's memory that of a GPU with these back ends, in this order."""
    return serving(loaders, kernels, candidates=lambda _: tuple(loaders))


def load_narrow(device, variant):
    """The CUDA back end, with blocks of an odd number of warps that take few turns."""
    api = driver.installed()
    tuning = default_tuning(variant, api.arch(device.index))
    chunk = 0 if TRAITS[variant.op].attempts else 3  # A variate has no transposing kernel.
    tuning = tuning._replace(view_threads=96, view_chunk=3, chunk=chunk)
    return cuda.load_with(api, nvrtc.installed().compile, raw_stream, device.index, variant, tuning)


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


# These run on the CPU's memory. Name: (the back end that it stands for, a maker of its loader).
GPU_MODELS = {
    f"{backend}-sm{arch}": (backend, functools.partial(make, arch))
    for backend, make, archs in [
        ("cuda", cuda_loader, (50, 61, 75, 80, 90, 120)),
        ("triton", triton_loader, (80, 90)),
    ]
    for arch in archs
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
# A real or a simulated GPU. "narrow" is on the last one, which is not the current device.
KERNELS = [
    pytest.param(f"gpu-{name}", marks=[pytest.mark.gpu, pytest.mark.kernels])
    for name in ("cuda", "triton", "narrow")
]
GPUS = [*KERNELS, *(pytest.param(f"gpu-{n}", marks=pytest.mark.gpu) for n in ("cpu", "general"))]
# The shortcut takes what it can on every other target, as it does for users.
GENERAL = ("cpu-general", "gpu-general", "gpu-narrow")
MAIN = [*CPUS, "cpu-general", *GPUS]
_kernels = collections.defaultdict(dict)  # By target.


@functools.cache
def _loader(name):
    backend, make = (GPU_MODELS | REMOTE)[name]
    return backend, make()


@contextlib.contextmanager
def use(name):
    """Yields the device whose tensors now go to the named target."""
    with no_shortcut() if name in GENERAL else contextlib.nullcontext():
        if name == "gpu-narrow":
            with serving({"cuda": load_narrow}, _kernels[name]), fastnoise.use_backend("cuda"):
                yield torch.device("cuda", torch.cuda.device_count() - 1)
        elif name.startswith(("cpu-", "gpu-")):
            with fastnoise.use_backend("auto" if name in GENERAL else name.removeprefix("gpu-")):
                yield CPU if name.startswith("cpu-") else torch.device("cuda:0")
        else:
            backend, loader = _loader(name)
            with serving_cpu({backend: loader}, _kernels[name]), fastnoise.use_backend(backend):
                # Otherwise the first draw with each kernel would miss the shortcut.
                for _, device, variant in _kernels[name]:
                    _backends.choose(device, variant)
                yield CPU


def reads_key(variant):
    """Two kinds of kernel draw nothing: a variate's last step, and rounding to float32."""
    traits = TRAITS[variant.op]
    is_exact = "round" in traits.name and DTYPES[variant.dtype] == torch.float32
    return not (is_exact or (traits.attempts and not traits.blocks))
