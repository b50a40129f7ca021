"""What gamma, beta, dirichlet, poisson and binomial accept, and their gradients."""

import io
import math

import pytest
import torch
from torch import distributions

import fastnoise
from fastnoise import Generator
from fastnoise._checks import REAL
from tests.operations.test_draws import refused
from tests.oracle import assert_same_bits

GAMMAS = {
    "gamma": fastnoise.gamma,
    "dirichlet": fastnoise.dirichlet,
    "beta": lambda x, **key: fastnoise.beta(x, x.flip(-1), **key),
}
DRAWS = GAMMAS | {
    "poisson": fastnoise.poisson,
    "count": lambda x, **key: fastnoise.binomial(x, torch.full_like(x, 0.5), **key),
    "prob": lambda x, **key: fastnoise.binomial(50, x / 64, **key),
}


def each(draws):
    return pytest.mark.parametrize("draw", draws.values(), ids=draws)


@each(DRAWS)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_a_bad_parameter_is_refused(draw, dtype, each_way):
    for bad in (-1.0, math.nan, math.inf):
        x = torch.tensor([1.0, bad, 2.0], dtype=dtype)
        refused(ValueError, "must", lambda _, g, x=x: draw(x, generator=g))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x, g: fastnoise.binomial(x * 2.5, x / 2, generator=g), ValueError, "whole"),
        (lambda x, g: fastnoise.binomial(2.5, x / 2, generator=g), ValueError, "whole"),
        (lambda x, g: fastnoise.binomial(x, x * 2, generator=g), ValueError, "prob"),
        (lambda x, g: fastnoise.beta(x, x.T, generator=g), ValueError, "broadcast"),
        (lambda x, g: fastnoise.beta(x, -1, generator=g), ValueError, "concentration0"),
        (lambda x, g: fastnoise.beta(x, 1e39, generator=g), ValueError, "concentration0"),
        (lambda x, g: fastnoise.gamma(x.cfloat(), generator=g), TypeError, "real"),
        (lambda x, g: fastnoise.gamma(x.to_sparse(), generator=g), TypeError, "dense"),
        (lambda x, g: fastnoise.poisson([1.0], generator=g), TypeError, "rate"),
        (lambda x, g: fastnoise.dirichlet(x[0, 0], generator=g), ValueError, "last dimension"),
        (lambda x, g: fastnoise.dirichlet(x[0], generator=[g] * 3), ValueError, "one row"),
    ],
)
def test_bad_arguments(call, error, text):
    refused(error, text, call)


@each(DRAWS)
def test_empty_and_meta_tensors_move_nothing(draw, device):
    g = Generator(0)
    for x in (torch.ones(0, 3, device=device), torch.ones(3, 0), torch.ones(2, 3, device="meta")):
        result = draw(x, generator=g)
        assert (result.shape, result.device, g.offset) == (x.shape, x.device, 0)


def test_numbers_and_integers_are_not_rounded_first(device):
    sure = torch.ones(2, dtype=torch.float64, device=device)
    assert fastnoise.binomial(2**40 + 1, sure).tolist() == [2**40 + 1] * 2
    counts = torch.tensor([5, 257], device=device)
    got = fastnoise.binomial(counts, sure.bfloat16() / 2, seed=1)
    assert_same_bits(got, fastnoise.binomial(counts.double(), sure / 2, seed=1).bfloat16())
    got = fastnoise.beta(many := sure.bfloat16().repeat(500), 2.007, seed=1)
    assert_same_bits(
        got, fastnoise.beta(many.float(), 2.007, seed=1).clamp_max(255 / 256).bfloat16()
    )
    assert fastnoise.poisson(counts).dtype == fastnoise.gamma(2).dtype == torch.float32


@each({name: DRAWS[name] for name in ("gamma", "poisson", "count", "prob")})
def test_an_element_depends_only_on_its_own_parameter(draw, device):
    x = torch.arange(40.0, device=device)
    changed = draw(x.index_fill(0, torch.tensor([7], device=device), 60), seed=1) != draw(x, seed=1)
    assert changed.nonzero().tolist() == [[7]]


def test_the_extremes_that_torch_gets_wrong():
    x = fastnoise.beta(torch.full((100_000,), 0.001), 0.001, seed=1)
    assert 20 < ((x > 0.4) & (x < 0.6)).sum() < 65  # 40.5 are expected.
    counts = fastnoise.poisson(torch.full((10_000,), 1e20, dtype=torch.float64), seed=1)
    assert (counts - 1e20).std() == pytest.approx(1e10, rel=0.03)
    rows = fastnoise.dirichlet(torch.full((1000, 50), 1e-4), seed=1)
    assert (rows.sum(-1) - 1).abs().max() < 1e-6 < 0.5 < rows.amax(-1).mean()


def test_a_long_row_sums_to_1():
    alpha = torch.ones(50_000, dtype=torch.float64)
    assert fastnoise.dirichlet(alpha.half(), seed=1).double().sum() == pytest.approx(1, abs=1e-3)
    alpha[0] = 5e7
    assert fastnoise.dirichlet(alpha, seed=1).sum().item() == pytest.approx(1, abs=1e-13)


@pytest.mark.parametrize("name", GAMMAS)
def test_the_gradients_are_torchs_at_the_same_sample(name, device, monkeypatch):
    x = torch.tensor([[0.3, 1.0, 7.0], [2.0, 0.6, 40.0]], device=device, requires_grad=True)
    ours, weights = GAMMAS[name](x, seed=1), x.detach().cos()
    same = torch.stack([ours, 1 - ours], -1) if name == "beta" else ours
    monkeypatch.setattr(torch, "_sample_dirichlet", lambda _: same.detach())
    if name == "gamma":
        want = weights * torch._standard_gamma_grad(x.detach(), ours.detach())
    else:
        law = distributions.Beta(x, x.flip(-1)) if name == "beta" else distributions.Dirichlet(x)
        (want,) = torch.autograd.grad(law.rsample(), x, weights)
    torch.testing.assert_close(torch.autograd.grad(ours, x, weights)[0], want)


def exported(function, x):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    torch.export.save(torch.export.export(module, (x,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@each(GAMMAS)
def test_the_gradients_survive_compilers_transforms_and_checkpoints(draw):
    x = torch.tensor([[0.3, 1.0, 7.0], [2.0, 0.6, 40.0]], requires_grad=True)

    def loss(x):
        return draw(x).square().sum()

    def gradient(function):
        torch.manual_seed(0)
        return torch.autograd.grad(function(x), x)[0]

    torch._dynamo.reset()
    want = gradient(loss)
    for way in (
        torch.compile(loss, backend="aot_eager", fullgraph=True),
        exported(loss, x),
        lambda x: fastnoise.checkpoint(loss, x),
        lambda x: torch.vmap(loss, randomness="different")(x[None]).sum(),
    ):
        torch.testing.assert_close(gradient(way), want)
    torch.manual_seed(0)
    torch.testing.assert_close(torch.func.grad(loss)(x), want)


@each(GAMMAS)
def test_a_forward_derivative_is_refused_as_by_torch(draw):
    def jvp(x, g):
        torch.func.jvp(lambda x: draw(x, generator=g), (x,), (x,))

    refused(NotImplementedError, "forward derivative", jvp)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_afresh():
    def draws(x, g):
        rounded = fastnoise.copy_stochastic_(x.half(), x / 3, generator=g)
        return [draw(x, generator=g) for draw in DRAWS.values()] + [rounded]

    x, g, h = torch.arange(1.0, 41, device="cuda"), Generator(1), Generator(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = draws(x, g)
    for _ in range(2):
        graph.replay()
        for got, want in zip(results, draws(x.cpu(), h), strict=True):
            assert_same_bits(got, want)
