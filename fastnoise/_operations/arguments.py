"""The arguments that the public draws share."""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor

from .. import _checks

Target = TypeVar("Target", bound=Tensor | Iterable[Tensor])
Device = torch.device | str | int | None
Seed = SupportsIndex | None
Size = SupportsIndex | Sequence[SupportsIndex]


def allocate(size: tuple[Any, ...], dtype: torch.dtype | None, device: Device) -> Tensor:
    """`size` is a function's `*size`."""
    if not size:
        raise TypeError("a size is needed; for a 0-d tensor pass ()")
    shape = size[0] if len(size) == 1 and isinstance(size[0], (tuple, list)) else size
    for length in shape:
        if type(length) not in (int, torch.SymInt) or length < 0:
            _checks.integer("each size", length, 0, 2**63 - 1)
    return torch.empty(size=shape, dtype=dtype, device=device)  # A keyword is parsed more quickly.
