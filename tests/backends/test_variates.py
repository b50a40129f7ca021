"""On every back end, the draws with parameters for each element equal the reference."""

import math
import random

import pytest
import torch

import fastnoise
from fastnoise._checks import REAL
from tests.backends.test_backends import at, each, random_key, random_view
from tests.oracle import (
    assert_same_bits,
    expected_rounding,
    expected_sum,
    expected_variate,
    key_with_words,
)

DRAWS = "gamma", "beta", "dirichlet", "poisson", "binomial"
HALVES = torch.float16, torch.bfloat16


def parameters(draw, length, dtype, seed):
    """From zero to the dtype's greatest value, and mostly of the usual sizes."""
    a, b = (10 ** (2 * fastnoise.randn(2, length, seed=seed, dtype=torch.float64))).clamp_max(6e4)
    info = torch.finfo(dtype)
    a[::31], a[1::31], a[2::31], b[::17] = 0, info.max, info.tiny * info.eps, 0
    if draw == "binomial":
        return [a.to(dtype).floor(), (b / (b + 1)).to(dtype)]
    return [a.to(dtype), b.to(dtype)][: 1 + (draw == "beta")]


@each("dtype", REAL)
@each("draw", DRAWS)
def test_any_parameters_strides_and_offset(backend, draw, dtype):
    rng = random.Random(f"{draw} {dtype}")
    for turn in range(2):
        *layout, length = random_view(rng)
        key = random_key(rng, count := math.prod(layout[0]))
        given = [x.to(backend).as_strided(*layout) for x in parameters(draw, length, dtype, turn)]
        got = getattr(fastnoise, draw)(*given, generator=(g := at(key)))
        assert_same_bits(got, expected_variate(draw, key, *given))
        assert (got.isfinite().all(), g.offset) == (True, key[2] + count)


@each("draw", DRAWS)
def test_a_key_for_each_row(backend, draw):
    given = [x.view(3, 50).to(backend) for x in parameters(draw, 150, torch.float32, 0)]
    given[1:] = [x[0] for x in given[1:]]  # It broadcasts.
    keys = [(1, 0, 0), (2, 0, 2**32 - 9), (3, 0, 77)]
    want = [expected_variate(draw, key, given[0][r], *given[1:]) for r, key in enumerate(keys)]
    seeds, _, offsets = torch.tensor(keys, device=backend).T
    for key in ({"generator": [*map(at, keys)]}, {"seed": seeds, "offset": offsets}):
        assert_same_bits(getattr(fastnoise, draw)(*given, **key), torch.stack(want))


def any_floats(length, seed):
    """Half of them are in float16's range, subnormals included. None is NaN."""
    x = fastnoise.randint(-(2**31), 2**31, (length,), dtype=torch.int32, seed=seed).view(
        torch.float32
    )
    x[::2] = fastnoise.randn(length, seed=seed)[::2] ** 9
    x[1::97] = math.inf
    return x.where(x == x, -0.0)


@each("dtype", HALVES)
def test_rounding_of_any_floats_strides_and_offset(backend, dtype):
    rng = random.Random(str(dtype))
    for turn in range(3):
        *layout, length = random_view(rng)
        key = random_key(rng, math.prod(layout[0]))
        source = any_floats(math.prod(layout[0]), turn).view(layout[0])
        for other, alpha in ((source, None), (source, -0.3), (source.to(dtype), 0.01)):
            want = fastnoise.randn(length, dtype=dtype, seed=9)
            got, view = want.to(backend, copy=True), want.as_strided(*layout)
            given = got.as_strided(*layout), other.to(backend)
            if alpha is None:
                view.copy_(expected_rounding(key, other, dtype))
                fastnoise.copy_stochastic_(*given, generator=at(key))
            else:
                view.copy_(expected_sum(key, view, other, alpha))
                fastnoise.add_stochastic_(*given, alpha=alpha, generator=at(key))
            assert_same_bits(got, want)


@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [(torch.bfloat16, 256, 2), (torch.float16, -2048, -2), (torch.float16, 2**-23, 2**-24)],
)
def test_the_chance_of_rounding_away_is_exactly_the_fraction(backend, dtype, low, step):
    for fraction in (2**-13, 0.375, 1 - 2**-13):
        bar, source = int(fraction * 2**32), torch.full((2,), low + step * fraction, device=backend)
        g = at(key_with_words("rounding", bar - 1, bar))
        got = fastnoise.copy_stochastic_(source.to(dtype), source, generator=g)
        assert got.tolist() == [low + step, low]


@each("dtype", HALVES)
def test_what_the_dtype_holds_passes_unchanged(backend, dtype):
    held = torch.arange(-(2**15), 2**15, 7).short().view(dtype)
    nans = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    source = torch.cat([held.float(), torch.tensor([math.inf, -math.inf, -0.0]), nans])
    got = fastnoise.copy_stochastic_(source.to(backend, dtype).zero_(), source.to(backend)).cpu()
    assert torch.equal(got.isnan(), source.isnan())
    assert_same_bits(got[~got.isnan()], source[~source.isnan()].to(dtype))
