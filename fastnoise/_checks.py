"""Argument checks. Each error names the argument, the value it got and the way out."""

import math
import numbers
import operator
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch

from ._errors import RefusedTypeError, RefusedValueError
from ._stream import END

REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOATING = (*REAL, torch.complex64, torch.complex128)
_SIGNED = (torch.int64, torch.int32, torch.int16, torch.int8)
INTEGRAL = (*_SIGNED, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.bool)


def is_array(value: Any) -> bool:
    """Whether it is a tensor or a NumPy array that holds other than one value."""
    return bool(math.prod(getattr(value, "shape", ())) != 1)


def whole(name: str, value: Any) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or is_array(value) or not hasattr(value, "__index__"):
            raise RefusedTypeError(f"{name} must be an integer; got {value!r}")
        value = operator.index(value)
    return cast(int, value)


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    value = whole(name, value)
    if not lowest <= value <= highest:
        raise RefusedValueError(f"{name} must be from {lowest} to {highest}; got {value}")
    return cast(int, value)


def word(name: str, value: Any) -> int:
    """A seed or stream in torch's range. A negative one means its two's complement, as in torch."""
    return integer(name, value, -(2**63), 2**64 - 1) % 2**64


def state(value: Any, version: int, names: Collection[str] | None = None) -> None:
    """What a state_dict() of this `version` returned, with these keys if they are given."""
    if not isinstance(value, Mapping):
        raise RefusedTypeError(f"state must come from state_dict(); got {type(value).__name__}")
    if value.get("version") != version:
        raise RefusedValueError(
            f"the state has version {value.get('version')!r}, but this fastnoise knows only version"
            f" {version}; if a later release saved it, upgrade"
        )
    if names is not None and set(value) != set(names):
        raise RefusedValueError(f"state must hold {', '.join(names)}; got {list(value)}")


def window(offset: int, count: int) -> None:
    if offset + count > END:
        raise past_the_end(offset, count)


def past_the_end(offset: int, count: int) -> ValueError:
    return RefusedValueError(
        f"{count} positions from offset {offset} would end past 2**63, where the stream ends;"
        " use a lower offset or another stream"
    )


def number(name: str, value: Any, *, finite: bool = True) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise RefusedTypeError(f"{name} must be a real number; got {type(value).__name__}")
        try:
            value = float(value)
        except OverflowError:
            raise RefusedValueError(f"{name} is too large for a float; got {value}") from None
    if not (-math.inf < value < math.inf if finite else value == value):
        raise RefusedValueError(f"{name} must be {'finite' if finite else 'a number'}; got {value}")
    return float(value)


def bounded(name: str, value: Any, highest: float = math.inf) -> float:
    """A finite number from 0 to `highest`."""
    checked = number(name, value)
    if not 0 <= checked <= highest:
        rule = "not be negative" if highest == math.inf else f"be from 0 to {highest}"
        raise RefusedValueError(f"{name} must {rule}; got {checked}")
    return checked


def probability(value: Any) -> float:
    return bounded("p", value, 1)
