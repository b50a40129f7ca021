"""What stochastic rounding accepts, and its lists."""

import math

import pytest
import torch

from fastnoise import Generator, add_stochastic_, copy_stochastic_, randn
from tests.operations.test_draws import refused
from tests.oracle import assert_same_bits

pytestmark = pytest.mark.usefixtures("each_way")
both = pytest.mark.parametrize("draw", [copy_stochastic_, add_stochastic_])


@both
def test_a_list_equals_its_tensors_in_turn(draw, device):
    def targets():
        ones = torch.ones(5, 7, device=device)
        return [ones.half().T, ones[:0].half(), ones.bfloat16(), ones[0, 0].bfloat16()]

    sources = [randn(x.shape, device=device, seed=k) for k, x in enumerate(targets())]
    sources[2], g = sources[2].half(), Generator(1)
    got = draw(iter(targets()), iter(sources), seed=1)
    for result, target, source in zip(got, targets(), sources, strict=True):
        assert_same_bits(result, draw(target, source, generator=g))


@both
@pytest.mark.parametrize(
    ("each_way", "compiled"),
    [("direct", False), ("python", False), ("direct", True)],
    indirect=["each_way"],
)
def test_a_models_own_list_has_float32_and_none(draw, device, compiled):
    dtypes = torch.float32, torch.bfloat16, torch.uint8, torch.bfloat16
    targets = [torch.ones(50, dtype=dtype, device=device) for dtype in dtypes]
    targets[1].requires_grad_()  # It could not be written.
    source, g = randn(50, device=device, seed=1), Generator(2)
    want = draw(targets[3].clone(), source, seed=2, offset=150)
    torch.compiler.reset()
    call = torch.compile(draw, backend="aot_eager", fullgraph=True) if compiled else draw
    call(targets, [source, None, None, source], generator=g)
    assert_same_bits(targets[0], source if draw is copy_stochastic_ else 1 + source)
    assert_same_bits(targets[3], want)
    assert all(each.eq(1).all() and not each._version for each in targets[1:3])
    assert call(targets[3], None, generator=g) is targets[3]
    assert_same_bits(targets[3], want)
    assert g.offset == 250


def test_a_target_may_be_its_own_input_or_a_later_ones(device):
    x, y = randn(2, 300, dtype=torch.bfloat16, device=device, seed=1)
    want = add_stochastic_([x.clone(), y.clone()], [x.clone(), x.clone()], alpha=0.3, seed=2)
    assert_same_bits(torch.cat(add_stochastic_([x, y], [x, x], alpha=0.3, seed=2)), torch.cat(want))


@both
def test_an_input_broadcasts_and_rows_have_their_own_keys(draw, device):
    x, row = torch.ones(2, 50, dtype=torch.bfloat16, device=device), randn(50, device=device)
    got = draw(x.clone(), row, generator=[Generator(5), Generator(6)])
    assert_same_bits(got[1], draw(x[1], row, seed=6))


def test_small_updates_add_up(device):
    weights = torch.nn.Parameter(torch.ones(4000, dtype=torch.bfloat16, device=device))
    with torch.no_grad():
        for step in range(50):
            add_stochastic_([weights], [torch.ones_like(weights)], alpha=0.001, seed=step)
    assert weights.float().mean().item() == pytest.approx(1.05, abs=0.001)


@both
@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        (lambda x: (x.double(), x), TypeError, "float16"),
        (lambda x: ([x, x.double()], [x, x]), TypeError, "float16"),
        (lambda x: ([x], None), TypeError, "lists"),
        (lambda x: (x.half(), x.double()), TypeError, r"\.float\(\)"),
        (lambda x: (x.half(), 1.0), TypeError, "tensor"),
        (lambda x: ([x.half()], [x.to_sparse()]), TypeError, "to_dense"),
        (lambda x: ([x.half()], x), TypeError, "lists"),
        (lambda x: ([x.half()], [x, x]), ValueError, "has 2"),
        (lambda x: ([x.half(), x.half()], [x, x.T]), ValueError, "broadcast"),
        (lambda x: (x.half().requires_grad_(), x), ValueError, "no_grad"),
        (lambda x: (x.half(), x.clone().requires_grad_()), ValueError, "grad"),
    ],
)
def test_bad_arguments(draw, given, error, text):
    refused(error, text, lambda x, g: draw(*given(x), generator=g))


@pytest.mark.parametrize("alpha", [math.nan, math.inf, 1e39])
def test_a_bad_alpha(alpha):
    refused(
        ValueError, "alpha", lambda x, g: add_stochastic_(x.half(), x, alpha=alpha, generator=g)
    )
