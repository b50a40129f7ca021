"""An epoch's order: what `randperm` gives, in less than a third of its memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._backends import use_backend
from .._engine.fill import fill
from .._keys.generator import Generator
from .._operations.permutation import SORT_KEYS

_LABEL = "fastnoise.data.RandomSampler"  # Part of the order's definition, so it never changes.
_CHUNK_BITS = 15  # Temporaries of this size stay in the cache.
_CHUNK = 2**_CHUNK_BITS

Keys = NDArray[np.int64]


def order(seed: int, epoch: int, length: int) -> NDArray[Any]:
    generator = Generator(seed).child(_LABEL, epoch)

    def window(start: int, count: int) -> Keys:
        keys, generator.offset = np.empty(count, np.int64), start
        fill(torch.from_numpy(keys), SORT_KEYS, (), generator, None, 0, True)
        return keys

    with use_backend("cpu"):
        return argsort(window, length)


def argsort(window: Callable[[int, int], Keys], length: int) -> NDArray[Any]:
    """A stable argsort of uniform keys, of which `window(start, count)` makes a new array.

    The keys are made twice: to count how many fall into each bucket of leading bits, and then, a
    chunk at a time, to deal them into those buckets beside their indices. Each bucket is then
    sorted by itself.
    """
    keys, indices = window(0, length), np.empty(length, np.uint32 if length <= 2**32 else np.int64)
    if length <= _CHUNK:
        indices[:] = _argsort(keys, 0)
        return indices
    bits = min((length - 1).bit_length() - _CHUNK_BITS, 16)
    starts = range(0, length, _CHUNK)

    sizes = np.zeros(2**bits, np.int64)
    for start in starts:
        sizes += np.bincount(_leading(keys[start : start + _CHUNK], bits), minlength=len(sizes))
    ends = sizes.cumsum() - sizes  # Of what each bucket holds so far.
    steps = np.arange(_CHUNK)
    for start in starts:
        chunk = window(start, min(_CHUNK, length - start))
        buckets = _leading(chunk, bits)
        by_bucket = buckets.argsort(kind="stable")
        counts = np.bincount(buckets, minlength=len(sizes))
        ends += counts
        places = np.repeat(ends - counts.cumsum(), counts)
        places += steps[: len(chunk)]
        keys[places] = chunk.take(by_bucket)
        indices[places] = np.add(by_bucket, start, dtype=indices.dtype, casting="unsafe")

    for start, end in zip((ends - sizes).tolist(), ends.tolist(), strict=True):
        indices[start:end] = indices[start:end].take(_argsort(keys[start:end], bits))
    return indices


def _leading(keys: Keys, bits: int) -> NDArray[Any]:
    """The leading bits as unsigned integers, which rise with the signed keys."""
    digits: NDArray[Any] = (keys >> (64 - bits)).astype(np.uint8 if bits <= 8 else np.uint16)
    digits += 2 ** (bits - 1)  # It wraps.
    return digits


def _argsort(keys: Keys, shared_bits: int) -> NDArray[np.intp]:
    """NumPy's stable sort takes linear time on short integers, and on keys that are nearly sorted.

    So this sorts by the first 32 bits in which the keys differ, which settles almost all of them.
    """
    high = (keys >> (48 - shared_bits)).astype(np.uint16 if shared_bits else np.int16)
    nearly = np.lexsort([(keys >> (32 - shared_bits)).astype(np.uint16), high])
    return nearly.take(keys.take(nearly).argsort(kind="stable"))
