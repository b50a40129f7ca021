"""What a dtype can hold. Nothing here uses the platform's libm: frexp and floor are exact."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .. import _checks
from .._errors import RefusedValueError

_INFO = {dtype: torch.finfo(dtype) for dtype in _checks.REAL}
_LARGEST = {dtype: info.max for dtype, info in _INFO.items()}


def ordered(low: Any, high: Any, finite: bool = True) -> tuple[float, float]:
    low = _checks.number("low", low, finite=finite)
    high = _checks.number("high", high, finite=finite)
    if not low < high:
        raise RefusedValueError(f"low must be less than high; got low={low} and high={high}")
    return low, high


def fits(dtype: torch.dtype, name: str, value: float) -> float:
    if not abs(value) <= _LARGEST[dtype]:
        raise too_large(dtype, name, value)
    return value


def too_large(dtype: torch.dtype, name: str, value: float) -> RefusedValueError:
    return RefusedValueError(f"{name} is {value}, beyond the range of {dtype}; use a wider dtype")


def rounded(
    dtype: torch.dtype, x: float, rounding: Callable[[float], int], below: bool = False
) -> float:
    """`x` rounded to a finite value of `dtype`; with `below`, to the next one down from `x`."""
    info = _INFO[dtype]
    if abs(x) > info.max:
        return math.copysign(info.max, x)
    fraction, exponent = math.frexp(x)
    exponent -= below and fraction == 0.5  # Steps are finer just under a power of two.
    step = max(math.ldexp(0.5, exponent) if x else 0, info.tiny) * info.eps
    return (rounding(x / step) - below) * step


def not_empty(dtype: torch.dtype, low: float, high: float, lowest: float, highest: float) -> None:
    if not (lowest <= highest and low <= highest and lowest <= high):
        raise RefusedValueError(
            f"low={low} and high={high} leave no value to draw once they are rounded to {dtype};"
            " widen them, or use a wider dtype"
        )
