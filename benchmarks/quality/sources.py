"""Noise from the real kernel, in chunks that stay in the cache."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import fastnoise
from fastnoise._engine.fill import fill
from fastnoise._operations.permutation import SORT_KEYS

CHUNK = 2**16


def chunks(
    count: int,
    generator: fastnoise.Generator,
    draw: Callable[..., torch.Tensor] = fastnoise.normal_,
    dtype: torch.dtype = torch.float32,
    **arguments: Any,
) -> Iterator[np.ndarray]:
    for start in range(0, count, CHUNK):
        out = torch.empty(min(CHUNK, count - start), dtype=dtype)
        yield draw(out, generator=generator, **arguments).numpy()


def sort_keys_(out: torch.Tensor, generator: fastnoise.Generator) -> torch.Tensor:
    """What randperm sorts: w << 32 | v of the permutation kind, as int64."""
    fill(out, SORT_KEYS, (), (generator, None, 0))
    return out


def words(count: int, generator: fastnoise.Generator) -> Iterator[np.ndarray]:
    """w of the permutation kind, the one kind whose words a kernel gives unchanged."""
    for keys in chunks(count, generator, sort_keys_, torch.int64):
        yield (keys >> 32).astype(np.uint32)
