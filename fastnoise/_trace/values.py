"""The fields of a draw's line that come from tensors. Reading a GPU's does not wait for it."""

import contextlib
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._backends.capture import lasting, outside_capture
from .._torch.tensors import in_memory
from .._torch.tracing import eager, unwatched
from .writer import Later

MOST = 2**16  # A checksum covers a tensor's first values, or each sample's, up to this many.
# These draws reject candidates by their parameters, so other parameters give other noise. So do a
# sum's other seeds. Any other draw's tensors enter by arithmetic alone, or show in its outcomes.
_REJECTING = "gamma", "beta", "dirichlet", "add_normal_sum"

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


def read(tensor: Tensor, samples: int = 0) -> Values | None:
    """None for a tensor whose values are not in its own memory, such as a DTensor.

    With `samples`, dimension 0 is divided among that many, and the result has a row for each.
    """
    if not samples and (quickly := _C.as_doubles(tensor, MOST)):
        return quickly
    if not in_memory(tensor):
        return None
    with unwatched():
        tensor = tensor.detach()
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        first = (real.reshape(samples, -1) if samples else real.reshape(-1))[..., :MOST]
        if first.is_cuda:
            return first
        array = first.cpu().double().numpy(force=True)
        return array.copy() if samples else array.tobytes()


def parameters(
    draw: str,
    given: Mapping[str, Tensor | float],
    has_outcomes: bool,
    shape: Sequence[int],
    samples: int,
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
            if samples and in_memory(value):
                with unwatched():
                    value = value.detach().expand(shape)
            field = "parameters" if any(each in draw for each in _REJECTING) else "arithmetic"
            found.append(Parameter(field, name, False, read(value, samples)))
    return found


def on_host(values: Values) -> Values:
    """Turns a tensor into an array, which a GPU may have yet to fill."""
    if not isinstance(values, Tensor):
        return values
    with contextlib.nullcontext() if eager() else unwatched():
        if not values.is_cuda:
            return values.numpy(force=True).copy()
        values = values.float() if values.dtype == torch.bfloat16 else values  # NumPy lacks it.
        copy = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
        return copy.copy_(values, non_blocking=True).numpy()


def when_copied(line: Callable[[], str], sources: Iterable[Values]) -> str | Later:
    """`line` reads what `on_host` returned for these."""
    gpus = [each.device for each in sources if isinstance(each, Tensor) and each.is_cuda]
    return Later(line, torch.cuda.current_stream(gpus[0]).record_event()) if gpus else line()


def kept(values: Values) -> Values:
    """During a capture: a copy that each replay refreshes, and that the graph will not reuse."""
    if not (isinstance(values, Tensor) and values.is_cuda):
        return values
    with unwatched():
        with outside_capture(values.device):
            copy = lasting(values.shape, values.dtype, values.device)
        return copy.copy_(values)


def checksum(values: Values) -> int | list[int]:
    """One for each sample, if there is a row for each."""
    if isinstance(values, bytes):
        return zlib.crc32(values)
    values = values.astype("<f8", order="C")
    return zlib.crc32(values) if values.ndim == 1 else [*map(zlib.crc32, values)]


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
            sums = checksum(values)
            text = sums if isinstance(sums, list) else f'"checksum {sums}"'
            both[field].append(f'"{name}": {text}')
    if dtype is not None:
        if dtype.is_complex:  # Each element takes two positions, so the noise is other noise.
            both["parameters"].append('"complex": true')
        both["arithmetic"].append(f'"dtype": "{str(dtype).removeprefix("torch.")}"')
    return "".join([f', "{field}": {{{", ".join(each)}}}' for field, each in both.items() if each])
