"""The multinomial's definition, against exact arithmetic."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

from spec import reference
from tests.oracle import expected, key_with_words
from tests.stream.test_stream import REAL


def awkward_rows(real):
    info, rng = np.finfo(real), np.random.default_rng(0)
    least, most = info.smallest_subnormal, info.max
    exponents = rng.integers(info.minexp - info.nmant, info.maxexp, 300)
    rows = [[1], [most] * 64, [least] * 65, [0, least, -0.0, most, 3 * least], [1] + [2**-55] * 999]
    rows += [rng.random(100), np.ldexp(rng.random(300), exponents), [np.nextafter(real(1), 0)] * 4]
    return [np.array(row, real) for row in rows]


def exponent(x):
    e = x.numerator.bit_length() - x.denominator.bit_length()
    return e + (x >= Fraction(2) ** e)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_race_ranks_quotients_of_any_size(real):
    for weights in awkward_rows(real):
        i = np.arange(len(weights), dtype=np.uint64)
        t = reference.signed_uniform(1, reference.RACE, i, 0, real)
        pairs = zip(weights.tolist(), reference.exponential_quantile(t).tolist(), strict=True)
        scores = [Fraction(weight) / Fraction(e) for weight, e in pairs]
        if real is np.float64:  # For float32, the page says that rounding changes no order.
            units = [Fraction(2) ** (exponent(score) - 53) for score in scores]
            scores = [round(score / unit) * unit for score, unit in zip(scores, units, strict=True)]
        order = sorted(range(len(scores)), key=lambda k: -scores[k])
        assert reference.race(1, 0, i, weights).tolist() == order


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_shares_are_the_documented_integers_and_keep_the_documented_error(real):
    for row in awkward_rows(real):
        weights, n = [Fraction(weight) for weight in row.tolist()], len(row)
        a = 62 - math.ceil(math.log2(n)) - exponent(max(weights))
        bound = n + sum(math.floor(weight * Fraction(2) ** a) for weight in weights)
        b = a + 63 - exponent(Fraction(float(bound)))
        shares = [math.floor(weight * Fraction(2) ** b) for weight in weights]
        assert reference.shares(row).tolist() == shares
        total, mass = sum(shares), sum(weights)
        assert 2**61 < total < 2**63
        # How many of the 2^64 pairs of words fall before each category's end.
        before = [-(-end * 2**64 // total) for end in itertools.accumulate(shares, initial=0)]
        chances = [Fraction(y - x, 2**64) for x, y in itertools.pairwise(before)]
        errors = [abs(c - weight / mass) for c, weight in zip(chances, weights, strict=True)]
        assert sum(errors) / 2 < Fraction(n, 2**60)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("word", [0, 2**32 - 1])
def test_extreme_words_never_choose_a_zero_weight(dtype, word):
    least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    weights = torch.tensor([0, least, -0.0], dtype=dtype)
    race = key_with_words("race", ~word % 2**32, word)
    assert expected("multinomial", (1, False), race, weights).tolist() == [1]
    choice = key_with_words("choice", word, word)
    assert expected("multinomial", (2, True), choice, weights).tolist() == [1, 1]


@pytest.mark.parametrize("replacement", [False, True])
def test_pairs_of_samples_have_the_right_chances(replacement):
    p, rows = np.array([0.2, 0.0, 0.5, 0.3]), 400
    weights = torch.tensor(p).float().repeat(rows, 1)
    pairs = expected("multinomial", (2, replacement), (1, 0, 0), weights)
    counts = np.bincount(pairs.numpy() @ [4, 1], minlength=16).reshape(4, 4)
    chances = np.outer(p, p) if replacement else np.outer(p / (1 - p), p) * (1 - np.eye(4))
    assert (np.abs(counts - rows * chances) <= 4 * np.sqrt(rows * chances)).all()


@pytest.mark.parametrize(
    ("samples", "replacement", "step"), [(1, True, 9), (4, False, 9), (4, True, 4)]
)
def test_rows_take_the_documented_positions(samples, replacement, step):
    weights, scalars = torch.ones(8, 9), (samples, replacement)
    rows = [expected("multinomial", scalars, (1, 0, 5 + r * step), weights[r]) for r in range(8)]
    assert torch.equal(expected("multinomial", scalars, (1, 0, 5), weights), torch.stack(rows))
