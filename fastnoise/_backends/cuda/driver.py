"""The few calls of NVIDIA's driver API that fastnoise makes from Python."""

import contextlib
import ctypes
import functools
import struct
import sys
from collections.abc import Iterator
from typing import Any

MULTIPROCESSOR_COUNT, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute
MAX_DYNAMIC_SHARED = 8  # CUfunction_attribute
_CALLED_FROM_C = (
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuLaunchKernel",
)


class Driver:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self.call("cuInit", 0)

    def call(self, name: str, *args: object) -> None:
        self.check(name, getattr(self._library, name)(*args))

    def get(self, kind: Any, name: str, *args: object) -> int:
        """Calls a function whose first parameter receives a result of C type `kind`."""
        result = kind()
        self.call(name, ctypes.byref(result), *args)
        return int(result.value or 0)

    def check(self, name: str, result: int) -> None:
        if result:
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(result, ctypes.byref(text))
            raise RuntimeError(f"{name}: {text.value.decode() if text.value else result}")

    def arch(self, device: int) -> int:
        """Ten times the compute capability."""
        return 10 * self.attribute(device, _MAJOR) + self.attribute(device, _MINOR)

    def attribute(self, device: int, which: int) -> int:
        return self.get(ctypes.c_int, "cuDeviceGetAttribute", which, device)

    def library(self, image: bytes) -> ctypes.c_void_p:
        """It is never unloaded, since a CUDA graph may hold its kernels."""
        no_options = (None, None, 0) * 2
        return ctypes.c_void_p(self.get(ctypes.c_void_p, "cuLibraryLoadData", image, *no_options))

    def kernel(self, library: ctypes.c_void_p, name: str) -> ctypes.c_void_p:
        """It belongs to no context, and runs in that of its stream."""
        handle = self.get(ctypes.c_void_p, "cuLibraryGetKernel", library, name.encode())
        return ctypes.c_void_p(handle)

    def launcher(self, device: int, context: int, *rest: int) -> bytes:
        """A CudaKernel (csrc/cuda/launch.h). Its words after `context` are `rest`, and zeros."""
        functions = (getattr(self._library, name) for name in _CALLED_FROM_C)
        addresses = [ctypes.cast(each, ctypes.c_void_p).value for each in functions]
        return struct.pack("19Q", *addresses, device, context, *rest, *[0] * (12 - len(rest)))

    @contextlib.contextmanager
    def current(self, context: int) -> Iterator[None]:
        self.call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
        try:
            yield
        finally:
            self.get(ctypes.c_void_p, "cuCtxPopCurrent_v2")


@functools.cache
def installed() -> Driver:
    return Driver("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
