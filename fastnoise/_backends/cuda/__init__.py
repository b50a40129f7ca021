"""The CUDA back end: compiles a kernel at its first use, and launches it from csrc/cuda."""

import math
import struct
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p

import torch

from ... import _C
from ..._torch.devices import raw_stream
from ..job import Job, Kernel, Variant
from . import driver, nvrtc

DENSE_THREADS, STRIDED_THREADS = 512, 128
WAVES = 1  # The dense kernel's largest grid, in multiples of what the GPU holds at once.
CHUNK_TILES = 32  # A chunk's set-up is then a few per cent of its work.
_CALLED_FROM_C = ("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel")


def load(device: torch.device, variant: Variant) -> Kernel:
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(f"{device} is not an NVIDIA GPU")
    return load_with(driver.installed(), nvrtc.installed(), raw_stream, device.index, variant)


def load_with(
    api: driver.Driver,
    compiler: nvrtc.Nvrtc,
    current_stream: Callable[[int], int],
    index: int,
    variant: Variant,
) -> Kernel:
    """The module is never unloaded, since a CUDA graph may hold its kernel."""
    device = api.get(c_int, "cuDeviceGet", index)
    processors, major, minor = (
        api.get(c_int, "cuDeviceGetAttribute", attribute, device)
        for attribute in (
            driver.MULTIPROCESSOR_COUNT,
            driver.CAPABILITY_MAJOR,
            driver.CAPABILITY_MINOR,
        )
    )
    program = compiler.compile(variant, 10 * major + minor)
    threads = STRIDED_THREADS if variant.strided else DENSE_THREADS
    context = api.get(c_void_p, "cuDevicePrimaryCtxRetain", device)  # The one that torch uses.
    with api.current(context):
        module = api.get(c_void_p, "cuModuleLoadData", program.cubin or program.ptx)
        function = api.get(c_void_p, "cuModuleGetFunction", c_void_p(module), program.name.encode())
        resident = api.get(
            c_int,
            "cuOccupancyMaxActiveBlocksPerMultiprocessor",
            c_void_p(function),
            threads,
            c_size_t(0),
        )
    blocks = math.ceil(max(resident, 1) * processors * WAVES)
    calls = map(api.address, _CALLED_FROM_C)
    packed = struct.pack("9Q", *calls, context, function, threads, blocks, CHUNK_TILES)

    def kernel(job: Job, seed: int, stream: int, offset: int, keys: int) -> None:
        if result := _C.cuda_launch(packed, current_stream(index), job, seed, stream, offset, keys):
            api.check("cuLaunchKernel", result)

    return kernel
