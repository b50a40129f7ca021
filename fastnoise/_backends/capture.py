"""Names a CUDA graph's capture, and steps outside it for one-time set-up."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from .._torch.devices import capturing
from .cuda import driver

_RELAXED = 2  # CUstreamCaptureMode


def capture_id(device: torch.device) -> tuple[int, int]:
    """The capture under way, and the stream that it is recording on."""
    stream = torch.cuda.current_stream(device).cuda_stream
    status, number = ctypes.c_int(), ctypes.c_uint64()
    results = ctypes.byref(status), ctypes.byref(number), None, None, None
    with torch.cuda.device(device):
        driver.installed().call("cuStreamGetCaptureInfo_v2", ctypes.c_void_p(stream), *results)
    return number.value, stream


@contextlib.contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Runs its body now, even during a capture."""
    if not capturing(device):
        yield
        return
    if device.type != "cuda" or torch.version.hip:
        raise RuntimeError(
            "on this GPU a graph can capture only draws with seed=, and only after the same draw"
            " has run once outside the capture"
        )
    # Streams come round from a pool of 32, which may hold those being captured.
    for _ in range(32):
        with torch.cuda.stream(side := torch.cuda.Stream(device)):
            if not capturing(device):
                break
    mode = ctypes.c_int(_RELAXED)  # Lets this thread allocate and wait.
    driver.installed().call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        with torch.cuda.stream(side):
            yield
        side.synchronize()
    finally:
        driver.installed().call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
