"""Integers in a range."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor

from .. import _checks
from .._engine.fill import fill
from .._engine.operation import Operation, Scalars
from .._errors import RefusedTypeError, RefusedValueError
from .._keys.source import Generators, Keys
from .._torch.tracing import transformed
from .arguments import Device, Seed, allocate_like, check_size

F = TypeVar("F", bound=Callable[..., Any])
_SIZES = tuple, list
_LIMITS = {
    dtype: (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for dtype in _checks.INTEGRAL
}
# For a real dtype: the integer one that is drawn in its place, and up to where it holds them all.
_REAL = {
    torch.bfloat16: (torch.int16, 2**8),
    torch.float16: (torch.int16, 2**11),
    torch.float32: (torch.int32, 2**24),
    torch.float64: (torch.int64, 2**53),
}


def _check(low: Any, high: Any) -> Scalars:
    low, high = _checks.whole("low", low), _checks.whole("high", high)
    if not isinstance(high - low, torch.SymInt) and low >= high:
        raise RefusedValueError(f"low must be less than high; got low={low} and high={high}")
    return low, high


def _fit(dtype: torch.dtype, low: Any, high: Any, least: int, greatest: int) -> None:
    low, high = _check(low, high)
    if low < least or high - 1 > greatest:
        raise RefusedValueError(
            f"{dtype} holds every integer only from {least} to {greatest}, but low={low} and"
            f" high={high}; narrow the range, or use a wider dtype"
        )


def _constants(dtype: torch.dtype, low: Any, high: Any) -> Scalars:
    _fit(dtype, low, high, *_LIMITS[dtype])
    return low % 2**64, high - low - 1


INTEGERS = Operation("integers", _checks.INTEGRAL, _check, _constants, exact=True, title="randint")


def integers(out: Tensor, low: Any, high: Any, keys: Keys, requires_grad: bool = False) -> Tensor:
    """The values for a tensor that was just allocated. The result may be another like it."""
    dtype = out.dtype
    if dtype not in _REAL:
        if requires_grad:
            raise RefusedTypeError(f"requires_grad needs a real floating-point dtype; got {dtype}")
        return fill(out, INTEGERS, (low, high), keys, new=True)
    integral, limit = _REAL[dtype]
    _fit(dtype, low, high, -limit, limit)
    drawn = torch.empty_like(out, dtype=integral)
    drawn = fill(drawn, INTEGERS, (low, high), keys, new=True)
    out = drawn.to(dtype) if transformed() else out.copy_(drawn)  # vmap may have batched it.
    return out.requires_grad_() if requires_grad else out


def _low_needs_high(function: F) -> F:
    """A lone bound is `high`, also in `low`'s place. But a caller who writes low= means that."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if "low" in kwargs and kwargs["low"] is not None and kwargs.get("high") is None:
            raise RefusedTypeError(f"low={kwargs['low']} was given without high; give both")
        return function(*args, **kwargs)

    return cast(F, checked)


@_low_needs_high
def randint(
    low: SupportsIndex | None = None,
    high: SupportsIndex | Sequence[SupportsIndex] | None = None,
    size: Sequence[SupportsIndex] | None = None,
    *,
    dtype: torch.dtype | None = torch.int64,
    device: Device = None,
    requires_grad: bool = False,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """A new tensor of integers, `low <= x < high`. `randint(high, size)` starts at 0.

    The values do not depend on the dtype, which must hold the whole range. `dtype`, `device` and
    `requires_grad` are as in torch. `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.randint(1, 7, (5,), seed=12345)
    tensor([5, 1, 1, 1, 5])
    """
    if size is None:
        low, high, size = 0, low, high  # type: ignore[assignment]
    elif low is None or high is None:
        low, high = 0, low if high is None else high
    if type(size) is not tuple:
        if not isinstance(size, _SIZES):
            raise RefusedTypeError(f"size must be a tuple, as in randint(10, (3,)); got {size!r}")
        size = (*size,)  # torch is slower to parse its own Size.
    for length in size:
        if type(length) is not int or length < 0:
            check_size(length)
    out = torch.empty(size=size, dtype=dtype or torch.int64, device=device)
    if requires_grad or dtype in _REAL:
        return integers(out, low, high, (generator, seed, offset), requires_grad)
    return fill(out, INTEGERS, (low, high), (generator, seed, offset), new=True)


@_low_needs_high
def randint_like(
    input: Tensor,
    low: SupportsIndex | None = None,
    high: SupportsIndex | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """As `randint`, with `input`'s shape and dtype. `randint_like(input, high)` starts at 0.

    The values are `low <= x < high`. `dtype`, `device`, `requires_grad` and `memory_format` are as
    in torch. `generator`, `seed` and `offset` are as in `normal_`.
    """
    if low is None or high is None:
        low, high = 0, low if high is None else high
    out = allocate_like(input, dtype, device, memory_format)
    return integers(out, low, high, (generator, seed, offset), requires_grad)
