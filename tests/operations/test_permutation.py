"""The CPU's sort, on keys that Philox would hardly ever give it."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise import _C
from fastnoise._engine.fill import fill
from fastnoise._operations.permutation import SORT_KEYS

KEYS = {
    "uniform": lambda x: x,
    "sorted": np.sort,
    "equal": np.zeros_like,
    "pairs that tie": lambda x: x[np.arange(len(x)) % (len(x) // 2 + 1)],
    "pairs that differ in the last bit": lambda x: x[np.arange(len(x)) // 2] ^ (x & 1),
    "few values": lambda x: x >> 60 << 60,
    "one bin, descending": lambda x: -np.arange(len(x)) << 24,
    "full bins": lambda x: x & ~(7 << 64 - max(len(x).bit_length(), 4)),
    "one lane": lambda x: x >> 3,
    "neighbours that tie in their top bits": lambda x: (
        x[np.arange(len(x)) // 7] ^ (x >> 40 & 2**20 - 1)
    ),
    "skewed": lambda x: x >> (x & 63),
    "extremes": lambda x: np.where(x % 50 == 0, -(2**63), np.where(x % 50 == 1, 2**63 - 1, x)),
}


@pytest.mark.parametrize("kind", KEYS)
def test_argsort_is_stable_on_any_keys(kind):
    """An insertion sort of the largest, in one bin, would take minutes."""
    rng = np.random.default_rng(0)
    for n, threads in [(n, 1) for n in (*range(40), 1000, 2**13, 2**15, 2**15 + 1)] + [
        (300_001, 3)
    ]:
        keys = KEYS[kind](rng.integers(-(2**63), 2**63, n))
        padded = np.concatenate([[-7], keys, [-7]])
        _C.argsort(padded[1:].ctypes.data, n, threads)
        assert np.array_equal(padded, [-7, *keys.argsort(kind="stable").tolist(), -7]), n


@pytest.mark.parametrize("count", [1, 2])
def test_randperm_is_the_order_of_its_keys(threads, count):
    threads(count)
    keys = fill(torch.empty(2**19 + 5, dtype=torch.int64), SORT_KEYS, (), (None, 3, 0))
    assert torch.equal(fastnoise.randperm(len(keys), seed=3), keys.argsort(stable=True))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_randperm_takes_fourteen_bytes_an_item():
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = peak()
    fastnoise.randperm(2**23)
    assert (peak() - before) / 2**23 < 15
