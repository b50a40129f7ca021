"""The fields of a draw's line that come from tensors. Reading a GPU's does not wait for it."""

import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._backends.capture import lasting, outside_capture
from .._torch.tensors import in_memory
from .._torch.tracing import unwatched

MOST = 2**16  # A checksum covers a tensor's first values, up to this many.
# These draws reject candidates by their parameters, so other parameters give other noise. Any other
# draw's tensors either enter by arithmetic alone, or show in its outcomes.
_REJECTING = "gamma", "beta", "dirichlet"

# The bytes of float64s, or a GPU's tensor, or an array that a GPU may have yet to fill.
Values = Any


class Parameter(NamedTuple):
    field: str  # "parameters" or "arithmetic".
    name: str
    is_number: bool  # Otherwise the line gets a checksum.
    values: Values


def plain(number: float) -> float | str:
    """JSON has no infinity."""
    return number if isinstance(number, int) or math.isfinite(number) else str(number)


def read(tensor: Tensor) -> Values | None:
    """None for a tensor whose values are not in its own memory, such as a DTensor."""
    if quickly := _C.as_doubles(tensor, MOST):
        return quickly
    if not in_memory(tensor):
        return None
    if tensor.is_cuda:
        return tensor
    with unwatched():
        return _first(tensor).cpu().double().numpy(force=True).tobytes()


def _first(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.reshape(-1)[:MOST]


def parameters(
    draw: str, given: Mapping[str, Tensor | float], has_outcomes: bool
) -> list[Parameter]:
    """A tensor counts as a number if it is 0-d, or was expanded from one that is."""
    found = []
    for name, value in given.items():
        if not isinstance(value, Tensor):
            found.append(Parameter("parameters", name, True, struct.pack("d", value)))
        elif not any(value.stride()) and not value.is_complex() and in_memory(value):
            if value.dim():
                with unwatched():
                    value = value.detach().as_strided((), ())
            found.append(Parameter("parameters", name, True, read(value)))
        elif not has_outcomes:
            field = "parameters" if any(each in draw for each in _REJECTING) else "arithmetic"
            found.append(Parameter(field, name, False, read(value)))
    return found


def on_host(values: Values) -> Values:
    """Starts to copy a GPU's tensor. Call it where no mode is watching."""
    if not isinstance(values, Tensor):
        return values
    values = _first(values)
    return copied(values.float() if values.dtype == torch.bfloat16 else values)  # NumPy lacks it.


def copied(tensor: Tensor) -> Any:
    """An array, which a GPU may have yet to fill."""
    if not tensor.is_cuda:
        return tensor.numpy(force=True).copy()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return copy.copy_(tensor, non_blocking=True).numpy()


def kept(values: Values, is_whole: bool = False) -> Values:
    """During a capture: a copy that each replay refreshes, and that the graph will not reuse."""
    if not isinstance(values, Tensor):
        return values
    with unwatched():
        values = values.reshape(-1) if is_whole else _first(values)
        with outside_capture(values.device):
            copy = lasting((len(values),), values.dtype, values.device)
        return copy.copy_(values)


def checksum(values: Values) -> int:
    return zlib.crc32(values if isinstance(values, bytes) else values.astype("<f8"))


def fields(found: Sequence[Parameter], dtype: torch.dtype | None) -> str:
    """The text of the fields `parameters` and `arithmetic`, each after a comma.

    It is JSON, put together by hand since `json.dumps` would take longer than a small draw.
    """
    both: dict[str, list[str]] = {"parameters": [], "arithmetic": []}
    for field, name, is_number, values in found:
        if is_number:
            number = struct.unpack("d", values)[0] if type(values) is bytes else float(values[0])
            both[field].append(f'"{name}": {plain(number)!r}'.replace("'", '"'))
        else:
            both[field].append(f'"{name}": "checksum {checksum(values)}"')
    if dtype is not None:
        if dtype.is_complex:  # Each element takes two positions, so the noise is other noise.
            both["parameters"].append('"complex": true')
        both["arithmetic"].append(f'"dtype": "{str(dtype).removeprefix("torch.")}"')
    return "".join([f', "{field}": {{{", ".join(each)}}}' for field, each in both.items() if each])
