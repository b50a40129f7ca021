"""The CUDA back end: compiles a kernel at its first use, and launches it from csrc/cuda."""

from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p

import torch

from ... import _C
from ..._torch.devices import raw_stream
from ..job import DTYPES, TRAITS, Kernel, Variant
from . import driver, nvrtc
from .tuning import Tuning, default_tuning


def load(device: torch.device, variant: Variant) -> Kernel:
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(f"{device} is not an NVIDIA GPU")
    compile = nvrtc.installed().compile
    return load_with(driver.installed(), compile, raw_stream, device.index, variant)


def load_with(
    api: driver.Driver,
    compile: Callable[[Variant, int, Tuning], nvrtc.Program],
    current_stream: Callable[[int], int],
    index: int,
    variant: Variant,
    tuning: Tuning | None = None,
) -> Kernel:
    device = api.get(c_int, "cuDeviceGet", index)
    processors, arch = api.attribute(device, driver.MULTIPROCESSOR_COUNT), api.arch(device)
    tuning = tuning or default_tuning(variant, arch)
    program = compile(variant, arch, tuning)
    context = api.get(c_void_p, "cuDevicePrimaryCtxRetain", device)  # The one that torch uses.

    def entry(name: str, threads: int, shared_bytes: int, chunk: int) -> tuple[int, ...]:
        """A CudaKernel::Entry."""
        kernel = api.kernel(library, f"fastnoise_{name}")
        api.call("cuKernelSetAttribute", driver.MAX_DYNAMIC_SHARED, shared_bytes, kernel, device)
        function = c_void_p(api.get(c_void_p, "cuKernelGetFunction", kernel))
        occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        resident = api.get(c_int, occupancy, function, threads, c_size_t(shared_bytes))
        return kernel.value or 0, threads, shared_bytes, max(resident, 1) * processors, chunk

    with api.current(context):
        library = api.library(program.image)
        shape, absent = (tuning.threads, tuning.shared_bytes(variant), tuning.chunk), (0,) * 5
        tile = tuning.tile
        transposing: tuple[int, ...]
        if TRAITS[variant.op].sums:
            main, transposing = entry("strided", *shape), absent
        elif variant.strided:
            tile = 4 * 32  # A block for each thread.
            main = entry("strided", tuning.view_threads, 0, tuning.view_chunk)
            transposing = entry("transposing", *shape) if tuning.chunk else absent
        else:
            main, transposing = entry("dense", *shape), absent
    shapes = DTYPES[variant.dtype].itemsize, tile, *main, *transposing
    return _C.cuda_kernel(api.launcher(device, context, *shapes), current_stream, index, api.check)
