"""The current GPU and its stream, many times quicker than through torch's public functions."""

import functools
from collections.abc import Callable

import torch

from .names import needs, private

raw_stream = private("torch._C:_cuda_getCurrentRawStream", "its CUDA kernels")  # Of a device index.


@functools.cache
def device_switch(kind: str) -> tuple[Callable[[int], int], Callable[[int], int]]:
    """One function makes a GPU current and returns the one before, which the other restores."""
    enter, leave = (f"torch.{kind}:_{how}exchange_device" for how in ("", "maybe_"))
    return private(enter, "draws on a GPU"), private(leave, "draws on a GPU")


def capturing(device: torch.device) -> bool:
    """Whether work sent to `device` now would be recorded instead of run."""
    if (kind := device.type) not in ("cuda", "xpu"):
        return False
    enter, leave = device_switch(kind)
    previous = enter(device.index)
    try:
        return bool(getattr(torch, kind).is_current_stream_capturing())
    finally:
        leave(previous)


def upload(target: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Copies CPU values into `target`. A GPU gets them from pinned memory, so nothing waits."""
    if target.is_cuda:
        return target.copy_(values.pin_memory(), non_blocking=True)
    return target.copy_(values)


@needs("checks of values on a GPU", "torch:_assert_async")
def assert_later(condition: torch.Tensor, message: str) -> None:
    """Stops the device if the condition is false, without making the host wait to learn that."""
    torch._assert_async(condition, message)
