"""Names a CUDA graph's capture, and steps outside it for one-time set-up."""

import contextlib
import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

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
    with _relaxed():
        with torch.cuda.stream(side):
            yield
        side.synchronize()


@contextlib.contextmanager
def _relaxed() -> Iterator[None]:
    """Lets this thread allocate and wait, although a capture is under way."""
    mode = ctypes.c_int(_RELAXED)
    driver.installed().call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        driver.installed().call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


def lasting(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor that belongs to no graph's pool. Call it inside `outside_capture`.

    While Inductor warms a graph up, all that its thread allocates comes from the graph's pool, and
    is reused whether or not it is still alive. So another thread allocates this one.
    """
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=device)

    def allocate(stream: torch.cuda.Stream) -> torch.Tensor:
        with (
            contextlib.nullcontext() if torch.version.hip else _relaxed(),
            torch.cuda.stream(stream),
        ):
            return torch.empty(shape, dtype=dtype, device=device)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(allocate, torch.cuda.current_stream(device)).result()


@contextlib.contextmanager
def waiting_allowed(device: torch.device) -> Iterator[None]:
    """A first use waits for the GPU on purpose, which torch's sync-debug mode would refuse."""
    if mode := device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
