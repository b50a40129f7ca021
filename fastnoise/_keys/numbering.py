"""Which key of a table each element of a tensor reads, and at which position.

A table's shape is (*leading, 3). Usually the leading dimensions are the tensor's first, and each of
those slices numbers its elements in row-major order.

Inside `per_sample` the table has a dimension for each of the tensor's, of which the first is the
batch. The last three of a sample share a key, so there the table has size 1. They have fixed
strides in the stream, so that padding one moves no element. docs/stream.md defines them.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._stream import END

# For a sample's dimensions, counted from the last: how far a step moves the position,
POSITION_STRIDES = 1, 2**24, 2**44
# or for the next three, the key's seed. The seed's lowest bits count the draws of a block.
SEED_STRIDES = 2**28, 2**42, 2**54
MOST_DIMENSIONS = len(POSITION_STRIDES) + len(SEED_STRIDES)


class Numbering(NamedTuple):
    """For each of a tensor's dimensions: how far a step moves in the stream, and in the table."""

    positions: tuple[int, ...]
    keys: tuple[int, ...]


def numbering(shape: Sequence[int], leading: Sequence[int]) -> Numbering:
    """`leading` is the table's shape without its last dimension, or () for a single key."""
    keys = *row_major(leading), *[0] * (len(shape) - len(leading))
    positions = [0] * len(leading) + list(row_major(shape[len(leading) :]))
    if len(leading) == len(shape):
        for d, stride in zip(range(len(shape) - 1, 0, -1), POSITION_STRIDES, strict=False):
            positions[d] = stride if leading[d] == 1 else 0
    by_key = [
        stride if not position else 0 for stride, position in zip(keys, positions, strict=True)
    ]
    return Numbering(tuple(positions), tuple(by_key))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def table_for_samples(shape: Sequence[int]) -> tuple[int, ...]:
    """The leading dimensions of the table for a tensor whose first dimension is the batch."""
    if len(shape) <= 2:  # With one dimension in a sample, row-major order is the same.
        return tuple(shape[:1])
    shared = min(len(shape) - 1, len(POSITION_STRIDES))
    return *shape[:-shared], *[1] * shared


def fits(shape: Sequence[int], leading: Sequence[int]) -> bool:
    shared = len(POSITION_STRIDES) if len(leading) == len(shape) else 0
    return len(leading) <= len(shape) and all(
        size == shape[d] or (size == 1 and d >= max(len(shape) - shared, 1))
        for d, size in enumerate(leading)
    )


def longest(sample: Sequence[int], d: int, parts: int) -> int:
    """The greatest size of a sample's dimension `d`, beyond which elements would share noise."""
    place = len(sample) - 1 - d
    if place >= MOST_DIMENSIONS:
        return 1
    ends = (*POSITION_STRIDES, END // parts) if place < 3 else (*SEED_STRIDES, 2**64)
    place %= 3
    is_first = all(size == 1 for size in sample[:d])  # No other dimension then needs the room.
    return ends[-1 if is_first else place + 1] // ends[place]
