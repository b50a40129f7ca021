"""The definitions of Bernoulli, dropout and integers, against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from spec import reference
from tests.oracle import assert_same_bits, expected, key_with_words
from tests.stream.test_stream import REAL

RANGES = (1, 3, 1000, 2**31, 3 * 10**9, 2**32 - 1, 2**32, 2**32 + 1, 10**19, 2**64 - 1, 2**64)


@pytest.mark.parametrize("real", [np.float32, np.float64])
@pytest.mark.parametrize("w", [0, 1, 2**22, 2**23, 2**23 + 1, 2**31, 2**32 - 2, 2**32 - 1])
def test_the_threshold_is_the_exact_comparison(real, w):
    near = ((w + np.array([0, 0.5, 1])) / 2**32).astype(real)
    others = real([0, 1, np.finfo(real).smallest_subnormal])
    p = np.concatenate([near, np.nextafter(near, real(0)), np.nextafter(near, real(1)), others])
    exact = [w + Fraction(1, 2) < Fraction(chance) * 2**32 for chance in p.tolist()]
    seed, stream, offset = key_with_words("bernoulli", w, 0)
    assert reference.bernoulli(seed, stream, np.uint64([offset]), p).tolist() == exact
    thresholds = np.floor(np.ceil(p * real(2**33)) / real(2))
    assert [w < threshold for threshold in thresholds.tolist()] == exact


def test_an_invalid_p_follows_the_comparison():
    p = torch.tensor([[math.nan], [-1e-30], [-math.inf], [1.5], [math.inf]])
    ones = expected("bernoulli", (p,), (1, 0, 0), torch.empty(5, 50))
    assert ones.sum(1).tolist() == [0, 0, 0, 50, 50]


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_dropout_multiplies_by_the_bernoulli_mask(dtype, p):
    info, key = torch.finfo(dtype), (1, 2, 3)
    numbers = [0.3, -7, 0.0, -0.0, info.max, -info.tiny * info.eps, math.inf, math.nan]
    x = torch.tensor(numbers * 40, dtype=dtype)
    wide = x.to(torch.promote_types(dtype, torch.float32))
    mask = expected("bernoulli", (1 - p,), key, wide)
    want = (wide * (mask * (1 / (1 - p) if p < 1 else 0))).to(dtype)
    got = expected("dropout", (p,), key, x)
    assert torch.equal(got.isnan(), x.isnan() | (x.isinf() & (mask == 0)))
    assert_same_bits(got[~got.isnan()], want[~want.isnan()])


@pytest.mark.parametrize("size", RANGES)
def test_the_last_word_adds_only_the_documented_carry(size):
    i, stream = np.arange(300, dtype=np.uint64), 5 ^ reference.INTEGERS
    w, v, y = (reference.words(1, stream, i, *block).tolist() for block in ((0,), (0, True), (1,)))
    values = reference.integers(1, 5, i, -9, size - 9) + 9
    for value, *words in zip(values, w, v, y, strict=True):
        count = 2 if size <= 2**32 else 3
        digits = [Fraction(word, 2 ** (32 * k)) for k, word in enumerate(words[:count], 1)]
        assert value == math.floor(size * sum(digits))
        unit = 2 ** (32 * (count - 1))
        whole, rest = divmod(size * sum(digits[:-1]) * unit, unit)
        assert value - whole in ((0, 1) if rest > unit - size else (0,))


@pytest.mark.parametrize("size", RANGES)
def test_the_words_reach_both_ends_with_the_documented_bias(size, monkeypatch):
    def value(number):
        """The result for 96 given bits."""

        def words(seed, stream, i, kind=0, second=False):
            return np.uint32([number >> (64 - 32 * second - 64 * kind) & (2**32 - 1)])

        monkeypatch.setattr(reference, "words", words)
        return reference.integers(0, 0, None, 0, size)[0]

    def first(target):
        """The least bits that give `target` or more."""
        number = 0
        for bit in reversed(range(96)):
            number += 2**bit * (value(number + 2**bit - 1) < target)
        return number if target < size else 2**96

    assert (value(0), value(2**96 - 1)) == (0, size - 1)
    for target in {0, size // 3, size - 1}:
        chance = Fraction(first(target + 1) - first(target), 2**96)
        assert abs(chance * size - 1) < Fraction(1, 2**32)
