"""The driver's C interface: its codes, its signatures, and a shared library that exports them."""

import ctypes
import enum
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

SOURCE = Path(__file__).parent / "csrc/shim.c"
COMPILER = shlex.split(os.environ.get("CC", "cc"))


class Result(enum.IntEnum):
    """CUresult. cuda.h puts CUDA_ERROR_ before each name but the first."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEINITIALIZED = 4
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    UNSUPPORTED_PTX_VERSION = 222
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    ASSERT = 710
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    UNKNOWN = 999

    @property
    def full_name(self) -> str:
        return f"CUDA_ERROR_{self.name}" if self else "CUDA_SUCCESS"


_INT_OUT, _HANDLES = POINTER(c_int), POINTER(c_void_p)
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDeviceGet": [_INT_OUT, c_int],
    "cuDeviceGetAttribute": [_INT_OUT, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLES, c_int],
    "cuCtxGetCurrent": [_HANDLES],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLES],
    "cuCtxGetDevice": [_INT_OUT],
    "cuLibraryLoadData": [_HANDLES, c_void_p, *[c_void_p, c_void_p, c_uint] * 2],
    "cuLibraryGetKernel": [_HANDLES, c_void_p, c_char_p],
    "cuKernelGetFunction": [_HANDLES, c_void_p],
    "cuKernelSetAttribute": [c_int, c_int, c_void_p, c_int],
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": [_INT_OUT, c_void_p, c_int, c_size_t],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _HANDLES, _HANDLES],
    "cuGetErrorName": [c_int, _HANDLES],
}

# A library is never unloaded and its users keep raw pointers, so its callbacks must never be freed.
_callbacks = []


@functools.cache
def _built() -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory(prefix="stand-in-driver-")
    output = Path(folder.name, "shim.so")
    subprocess.run([*COMPILER, "-shared", "-fPIC", SOURCE, "-o", output], check=True)
    return folder


def callbacks(handler: Callable[..., int]) -> dict[str, int]:
    """For each entry point, the address of a C function that calls `handler(name, *arguments)`."""
    addresses = {}
    for name, types in SIGNATURES.items():
        _callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(functools.partial(handler, name)))
        addresses[name] = ctypes.cast(_callbacks[-1], c_void_p).value
    return addresses


def export(handler: Callable[..., int]) -> str:
    """The path of a new library whose entry points call `handler(name, *arguments)`."""
    # The loader shares one copy of a file's variables, so each driver needs a file of its own.
    folder = _built().name
    path = shutil.copy(Path(folder, "shim.so"), tempfile.mkdtemp(dir=folder))
    library = ctypes.CDLL(path)
    for name, address in callbacks(handler).items():
        c_void_p.in_dll(library, f"{name}_handler").value = address
    return path
