"""The arguments that the public draws share."""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor

from .. import _checks
from .._errors import RefusedTypeError

Target = TypeVar("Target", bound=Tensor | Iterable[Tensor])
Device = torch.device | str | int | None
Seed = SupportsIndex | None  # A tensor is one too.
Size = SupportsIndex | Sequence[SupportsIndex]
_PRESERVE = torch.preserve_format


def check_size(length: Any) -> None:
    if type(length) is not torch.SymInt or length < 0:
        _checks.integer("each size", length, 0, 2**63 - 1)


def allocate(
    sizes: tuple[Any, ...], dtype: torch.dtype | None, device: Device, size: Size | None = None
) -> Tensor:
    """`sizes` are a function's `*sizes`, and `size` the same as a keyword."""
    if size is None and dtype is None and device is None and sizes:
        for length in sizes:
            if type(length) is not int or length < 0:
                break
        else:
            return torch.empty(*sizes)  # torch parses this form most quickly.
    if size is not None:
        if sizes:
            raise RefusedTypeError(
                f"the size was given twice, as {sizes} and as size={size}; give one"
            )
        sizes = (size,)
    elif not sizes:
        raise RefusedTypeError("a size is needed; for a 0-d tensor pass ()")
    if isinstance(sizes[0], (tuple, list)) and len(sizes) == 1:
        sizes = tuple(sizes[0])
    for length in sizes:
        if type(length) is not int or length < 0:
            check_size(length)
    return torch.empty(size=sizes, dtype=dtype, device=device)


def allocate_like(
    input: Tensor, dtype: torch.dtype | None, device: Device, memory_format: torch.memory_format
) -> Tensor:
    if dtype is None and device is None and memory_format is _PRESERVE:
        return torch.empty_like(input)  # torch parses this form most quickly.
    return torch.empty_like(input, dtype=dtype, device=device, memory_format=memory_format)
