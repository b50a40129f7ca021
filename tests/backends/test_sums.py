"""On every back end, sums and the adds that share their kernels equal the reference."""

import math
import random

import pytest
import torch

import fastnoise
from fastnoise import add_normal_, add_normal_sum_
from fastnoise._checks import FLOATING, REAL
from fastnoise._operations.added import added, scale_for
from tests.backends.test_backends import at, each, ramp, random_key, random_view
from tests.oracle import assert_same_bits, expected, expected_normal_sum, expected_rounding

HALVES = torch.bfloat16, torch.float16


@each("dtype", FLOATING)
def test_a_sum_of_any_shape_strides_and_offset(backend, dtype):
    rng = random.Random(str(dtype))
    for count in (1, 2, 3):
        *layout, length = random_view(rng)
        rounding, _, offset = random_key(rng, 2 * math.prod(layout[0]))
        seeds = [rng.randrange(-(2**63), 2**64) for _ in range(count)]
        alphas = [rng.gauss(0, 0.3) for _ in seeds]
        want = ramp(length, dtype, "cpu")
        got, view = want.to(backend, copy=True), want.as_strided(*layout)
        view.copy_(expected_normal_sum(view, seeds, alphas, offset, rounding))
        add_normal_sum_(
            got.as_strided(*layout), seeds, alphas, offset=offset, rounding_seed=rounding
        )
        assert_same_bits(got, want)


def test_a_sum_into_a_list_of_long_short_and_transposed_tensors(backend, threads):
    threads(2)
    tensors = [
        ramp(20_011, torch.bfloat16, backend),  # The counter carries in its middle.
        ramp(141 * 43, torch.float16, backend).view(141, 43).t(),
        ramp(900, torch.bfloat16, backend).view(180, 5)[:, :3],
        *(ramp(n, torch.float64, backend) for n in (0, 5)),
    ]
    seeds, alphas, wanted, offset = [-1, 5], [0.25, -0.125], [], 2**34 - 9001
    for tensor in tensors:
        wanted.append(expected_normal_sum(tensor, seeds, alphas, offset, 5))
        offset += tensor.numel()
    given = (torch.tensor(each, device=backend) for each in (seeds, alphas, 2**34 - 9001, 5))
    add_normal_sum_(
        tensors, next(given), next(given), offset=next(given), rounding_seed=next(given)
    )
    for tensor, want in zip(tensors, wanted, strict=True):
        assert_same_bits(tensor, want)


@each("dtype", HALVES)
def test_rounding_with_a_key_for_each_row_and_a_tensor_sigma(backend, dtype):
    rng = random.Random(0)
    keys = [random_key(rng, 70) for _ in range(3)]
    x, sigma = ramp(210, dtype, backend).view(70, 3).t(), fastnoise.rand(70, seed=1).to(backend)
    wide = add_normal_(x.float(), sigma, alpha=-0.3, generator=[*map(at, keys)])
    add_normal_(x, sigma, alpha=-0.3, generator=[*map(at, keys)], rounding_seed=9)
    for row, (_, stream, offset) in enumerate(keys):
        assert_same_bits(x[row], expected_rounding((9, stream, offset), wide[row], dtype))


@each("dtype", FLOATING)
def test_a_tensor_alpha_and_a_noisy_copy_have_the_bits_of_the_number(backend, dtype):
    """With these numbers, rounding alpha before the product would change a float32 scale."""
    x, key = ramp(300, dtype, backend) - 100, (1, 2, 3)
    alpha = torch.tensor(-0.7, dtype=torch.float64, device=backend)
    for sigma in (0.3, torch.tensor(0.3, dtype=torch.float64, device=backend)):
        want = add_normal_(x.clone(), sigma, alpha=-0.7, generator=at(key))
        assert_same_bits(add_normal_(x.clone(), sigma, alpha=alpha, generator=at(key)), want)
        for given in (-0.7, alpha):
            assert_same_bits(added(x, scale_for(dtype, sigma, given), (at(key), None, 0)), want)


@each("dtype", REAL)
@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_noisy_copy_of_any_layout(backend, dtype, is_tensor, monkeypatch):
    monkeypatch.setattr("fastnoise._backends.job.SMALL", 1000)
    values = ramp(3000, dtype, backend)
    scale = scale_for(dtype, 0.5, torch.tensor(-3.0, device=backend) if is_tensor else -3.0)
    for phase, x in enumerate([values, values[1:], values[:703].view(37, 19).t(), values[:90:3]]):
        key = 1, 2, 2**34 - 200 + phase
        assert_same_bits(added(x, scale, (at(key), None, 0)), expected("add", (0.5, -3), key, x))
    assert_same_bits(values, ramp(3000, dtype, "cpu"))
