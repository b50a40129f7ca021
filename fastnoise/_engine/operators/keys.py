"""The operators that make a table of keys: `take` from a generator, `window` from a seed, and
`for_samples` from a per_sample block.

Their first argument, `like`, has no elements. It lies on the table's device, and under vmap its
shape is (*batch, 0), which asks for that many draws in turn.
"""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ... import _checks
from ..._keys.generator import by_number
from ..._keys.source import Key, Kind, Source, of_generators, rows_of, take_for_samples
from ..._keys.tables import from_tensors, key_table, send
from ..._keys.threads import Batch, check_block_is_recomputed, per_thread
from .encoding import joined
from .library import define, define_ordered, register_vmap

# A graph names a Generator by a handle, which is a CPU tensor that holds the Generator's number.
NO_GENERATOR = -1  # The number for a row that takes a default key.
NO_HANDLE = torch.frombuffer(bytearray(struct.pack("q", NO_GENERATOR)), dtype=torch.int64)


def generators_of(handles: list[Tensor]) -> list[Any]:
    numbers = [int(handle) for handle in handles]
    generators = [by_number.get(number) for number in numbers]
    if any(g is None and n != NO_GENERATOR for g, n in zip(generators, numbers, strict=True)):
        raise RuntimeError(
            "the fastnoise.Generator that this graph draws from no longer exists; keep a reference"
            " to it, in the process that traced the graph"
        )
    return generators


def _take(
    like: Tensor, count: int, handles: list[Tensor], by_row: bool, after: Tensor | None = None
) -> Tensor:
    """`after` only makes a graph compute that tensor first."""
    generators = generators_of(handles)
    if per_thread.generator is not None and per_thread.generator in generators:
        check_block_is_recomputed()
    source, devices = of_generators(generators, by_row), [like.device]
    table = _table(like, len(handles)) if by_row else _table(like)
    draws = math.prod(like.shape[:-1]) if count else 0
    return _gather([source.take(count, devices) for _ in range(draws)], table)


def _take_fake(like: Tensor, count: int, handles: list[Tensor], by_row: bool, *_: Any) -> Tensor:
    return _table(like, len(handles)) if by_row else _table(like)


def _table(like: Tensor, *rows: int) -> Tensor:
    return like.new_empty((*like.shape[:-1], *rows, 3), dtype=torch.int64)


def _window(
    like: Tensor, count: int, halves: list[int], seeds: Any = None, offsets: Any = None
) -> Tensor:
    """The tensors, if they are given, replace the seed and the offset in `halves`."""
    seed, offset, stream = (*joined(halves), 0)[:3]  # The stream may be left off.
    draws = math.prod(like.shape[:-1])
    if seeds is None and offsets is None:
        _checks.window(offset, count * draws)
        return _gather([(seed, stream, offset + count * i) for i in range(draws)], _table(like))
    seed, offset = seed if seeds is None else seeds, offset if offsets is None else offsets
    first = from_tensors(seed, offset, count * draws, [like.device])
    if like.dim() == 1:
        return first
    tables = first.expand(draws, *first.shape).clone()
    tables.movedim(0, -1)[..., 2, :] += torch.arange(draws, device=like.device) * count
    return tables.view(*like.shape[:-1], *first.shape)


def _window_fake(
    like: Tensor, count: int, halves: list[int], seeds: Any = None, offsets: Any = None
) -> Tensor:
    rows = rows_of((None, seeds, offsets))
    return _table(like) if rows is None else _table(like, rows)


def _gather(keys: Sequence[Key], table: Tensor) -> Tensor:
    if not keys:
        return table.zero_()
    if len(keys) == 1 and isinstance(keys[0], tuple) and table.is_cpu:  # The usual case, quickly.
        ctypes.memmove(table.data_ptr(), struct.pack("QQQ", *keys[0]), 24)
        return table
    parts = [key.view(-1, 3) if isinstance(key, Tensor) else key_table([key]) for key in keys]
    rows = (parts[0] if len(parts) == 1 else torch.cat(parts)).view(table.shape)
    return send(table, rows)


def _take_for_samples(like: Tensor, shape: list[int], batch: list[int], *_: Any) -> Tensor:
    return take_for_samples(Batch._make(batch), shape, like.device)


def _take_for_samples_fake(like: Tensor, shape: list[int], batch: list[int], *_: Any) -> Tensor:
    return _table(like, *Source(Kind.SAMPLES, batch=Batch._make(batch)).fitted(shape).leading())


def _refuse_vmap(*_: Any) -> NoReturn:
    raise RuntimeError(
        "inside fastnoise.per_sample, vmap hides the batch from this draw; draw outside vmap, and"
        " pass the noise in"
    )


def _batch_keys(operator: Any) -> Callable[..., tuple[Tensor, int]]:
    def rule(info: Any, dims: tuple[Any, ...], like: Tensor, *rest: Any) -> tuple[Tensor, int]:
        if any(isinstance(dim, int) for dim in dims[1:]):
            raise RuntimeError(
                "vmap cannot batch a seed or an offset; give one for each row instead"
            )
        return operator(like.movedim(dims[0], 0), *rest), 0

    return rule


take = define_ordered(
    "take(Tensor like, SymInt count, Tensor[] generators, bool by_row, Tensor? after=None)"
    " -> Tensor",
    _take,
    _take_fake,
    torch.Tag.nondeterministic_seeded,
)
window = define(
    "window(Tensor like, SymInt count, SymInt[] halves, Tensor? seeds=None, Tensor? offsets=None)"
    " -> Tensor",
    _window,
    _window_fake,
    twin=False,  # Each new seed would need a new graph.
)
register_vmap(take, _batch_keys(take))
register_vmap(window, _batch_keys(window))
for_samples = define_ordered(
    "take_for_samples(Tensor like, SymInt[] shape, int[] batch, Tensor? after=None) -> Tensor",
    _take_for_samples,
    _take_for_samples_fake,
    torch.Tag.nondeterministic_seeded,
)
register_vmap(for_samples, _refuse_vmap)
