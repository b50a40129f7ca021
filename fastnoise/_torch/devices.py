"""The GPUs: the current one, their streams and their default generators."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from .names import Missing, needs, private

raw_stream = private("torch._C:_cuda_getCurrentRawStream", "its CUDA kernels")  # Of a device index.


@functools.cache
def device_switch(kind: str) -> tuple[Callable[[int], int], Callable[[int], int]]:
    """One function makes a GPU current and returns the one before, which the other restores."""
    enter, leave = (f"torch.{kind}:_{how}exchange_device" for how in ("", "maybe_"))
    return private(enter, "draws on a GPU"), private(leave, "draws on a GPU")


def indexed(device: torch.device | str) -> torch.device:
    """With the current GPU's index, if it names only a kind of GPU."""
    if (device := torch.device(device)).type not in ("cuda", "xpu") or device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


@contextlib.contextmanager
def current(device: torch.device) -> Iterator[None]:
    """A generator's methods look at the current GPU, and would start CUDA on it."""
    if device.type not in ("cuda", "xpu") or device.index is None:
        yield
        return
    enter, leave = device_switch(device.type)
    previous = enter(device.index)
    try:
        yield
    finally:
        leave(previous)


@functools.cache
def default_generator(device: torch.device) -> torch.Generator | None:
    """The device's own, if it consists of a seed and an offset."""
    module: Any = getattr(torch, device.type, None)
    if device.type == "mps":
        found = private("torch.mps:_get_default_mps_generator", "draws on Apple's GPUs")()
    elif hasattr(module, "default_generators"):
        module.init()
        found = module.default_generators[device.index]
    else:
        return None
    return cast(torch.Generator, found)


def at_start(note: Callable[[torch.device, torch.Generator], object]) -> None:
    """Calls `note` for each GPU when torch starts them, before any seed that it has queued."""

    def note_all(kind: str) -> None:
        for index, generator in enumerate(getattr(torch, kind).default_generators):
            note(torch.device(kind, index), generator)

    for kind in ("cuda", "xpu"):
        if not isinstance(queue := private(f"torch.{kind}:_lazy_call", ""), Missing):
            queue(functools.partial(note_all, kind))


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
