"""What gamma, beta, dirichlet, poisson and binomial accept, and their gradients."""

import io
import math

import mpmath
import pytest
import torch

import fastnoise
from fastnoise import Generator
from fastnoise._checks import REAL
from tests.operations.test_draws import refused
from tests.oracle import assert_same_bits
from tests.targets import no_host_sync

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


def slopes(draw, *given):
    """The samples, and each parameter's gradient of their sum."""
    given = [x.detach().requires_grad_() for x in given]
    sample = draw(*given, seed=1)
    return sample.detach(), *torch.autograd.grad(sample, given, torch.ones_like(sample))


def first_share(a, b, **key):
    return fastnoise.dirichlet(torch.stack([a, b / 4, b * 0.75], -1), **key)[..., 0]


def exact_slope(x, a, b=None):
    """dx/da at a fixed quantile, for Gamma(a) or Beta(a, b)."""
    with mpmath.workdps(40):
        x, a = mpmath.mpf(x), mpmath.mpf(a)
        if b is None:
            change = mpmath.diff(lambda a: mpmath.gammainc(a, 0, x, regularized=True), a)
            return float(-change * mpmath.gamma(a) * mpmath.exp(x) / x ** (a - 1))
        change = mpmath.diff(lambda a: mpmath.betainc(a, b, 0, x, regularized=True), a)
        return float(-change * mpmath.beta(a, b) / x ** (a - 1) / (1 - x) ** (b - 1))


def largest_samples(draw, *numbers):
    """Rows of a sample and its slopes, for a few of the values that are not next to 0 or 1."""
    given = (torch.full((20_000,), x, dtype=torch.float64) for x in numbers)
    rows = torch.stack(slopes(draw, *given), 1)
    rows = rows[(rows[:, 0] > 1e-12) & ((rows[:, 0] - 1).abs() > 1e-12)]
    ranks = torch.tensor([0.001, 0.3, 0.7, 0.95, 0.999]) * len(rows)
    return rows[rows[:, 0].argsort()[ranks.long()]].tolist()


@pytest.mark.parametrize("a", [1e-4, 0.003, 0.4, 6.0, 300.0])
def test_a_gamma_value_keeps_its_quantile(a):
    for x, slope in largest_samples(fastnoise.gamma, a):
        assert slope == pytest.approx(exact_slope(x, a), rel=0.002)


@pytest.mark.parametrize("draw", [fastnoise.beta, first_share], ids=["beta", "dirichlet"])
@pytest.mark.parametrize(
    ("a", "b"), [(1e-4, 1e-4), (1e-4, 30.0), (0.1, 2.0), (1.0, 1.0), (7.0, 40.0), (1.5, 1e6)]
)
def test_a_fraction_keeps_its_quantile(draw, a, b):
    for x, of_a, of_b in largest_samples(draw, a, b):
        assert of_a == pytest.approx(exact_slope(x, a, b), rel=0.003, abs=0)
        if draw is fastnoise.beta and b < 1e6:  # mpmath is slow at the other.
            assert of_b == pytest.approx(-exact_slope(1 - x, b, a), rel=0.003, abs=0)


@pytest.mark.parametrize("draw", [fastnoise.beta, first_share], ids=["beta", "dirichlet"])
@pytest.mark.parametrize(
    ("dtype", "a", "b"),
    [
        (torch.bfloat16, 5, 1 / 16),
        (torch.float16, 1024, 0.25),
        (torch.float32, 2**30, 2),
        (torch.float64, 1e30, 1),
    ],
)
def test_values_that_round_to_1_have_the_gradient_of_the_mean(draw, dtype, a, b, device):
    given = (torch.full((50_000,), x, dtype=dtype, device=device) for x in (a, b))
    x, *gradients = slopes(lambda *given, **key: 4096 * draw(*given, **key), *given)
    assert (x == x.max()).double().mean() > 0.5
    for got, want in zip(gradients, (b, -a), strict=True):
        mean = got.double().mean().item() / 4096
        assert mean == pytest.approx(want / (a + b) ** 2, rel=0.07, abs=0)  # Four standard errors.


@each(GAMMAS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_values_that_underflow_have_the_gradient_of_the_mean_logarithm(draw, dtype):
    x = torch.tensor([2**-12, 1], dtype=dtype).repeat(5000, 1).requires_grad_()
    sample = draw(x, seed=1)[:, 0]
    assert (sample == torch.finfo(dtype).tiny).double().mean() > 0.8
    (got,) = torch.autograd.grad(sample.log().sum(), x)
    assert got[:, 0].double().mean().item() == pytest.approx(2**24, rel=0.03)


def test_a_beta_value_that_rounds_to_1_has_the_gradient_of_its_distances_logarithm():
    x, _, of_b = slopes(
        lambda *given, **key: (-fastnoise.beta(*given, **key)).log1p(),
        *torch.full((2, 50_000), 0.1),
    )
    assert (x == x.min()).double().mean() > 0.05
    want = mpmath.psi(1, 0.1) - mpmath.psi(1, 0.2)
    assert of_b.mean().item() == pytest.approx(float(want), rel=0.025)


@each(GAMMAS)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_at_any_concentration_gradients_are_finite_and_change_no_value(draw, dtype, device):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, 1e-20, 0.01, 1, 300, 1e10, 1e30, info.max]
    sizes = torch.tensor(sizes, dtype=torch.float64).clamp_max(info.max).to(device, dtype)
    x = torch.cartesian_prod(sizes, sizes).requires_grad_()
    sample = draw(x, generator=(g := Generator(1)))
    assert_same_bits(sample.detach(), draw(x.detach(), seed=1))
    assert g.offset == x.numel()
    # In float16, the exact gradient at two concentrations of about 0 would overflow without this.
    weights = torch.tensor([2**-14, 0], dtype=dtype, device=device).expand_as(x)
    (got,) = torch.autograd.grad(sample, x, weights)
    assert got[x.any(1) | (dtype != torch.float16)].isfinite().all()
    assert not got.isnan().any()


def test_each_back_end_keeps_a_beta_values_distance_from_1(backend):
    a, b = torch.tensor([[1e9, 2, 1, 1e-4], [2, 1e9, 1e-4, 1]]).repeat(1, 10)
    sample, _, of_b = slopes(fastnoise.beta, a.to(backend), b.to(backend))
    assert_same_bits(sample, fastnoise.beta(a, b, seed=1))
    assert of_b[::4].mean().item() == pytest.approx(-1e-9, rel=0.5)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_the_greatest_concentration_has_a_slope_of_1(dtype):
    _, slope = slopes(fastnoise.gamma, torch.full((100,), torch.finfo(dtype).max, dtype=dtype))
    assert (slope - 1).abs().max() < 0.01


@pytest.mark.parametrize("kind", ["gamma", "beta", "dirichlet"])
def test_graphs_from_1_2_0_call_the_operator_with_only_the_sample(kind):
    def as_exported(x, **key):
        sample = GAMMAS[kind](x.detach(), **key)
        second = x.flip(-1) if kind == "beta" else None
        return torch.ops.fastnoise.reparameterised(sample, x, second, kind)[:, 0]

    def now(x, **key):
        return GAMMAS[kind](x, **key)[:, 0]

    x = torch.tensor([2.0, 3.0]).repeat(1000, 1)
    torch.testing.assert_close(slopes(as_exported, x), slopes(now, x))
    x = torch.tensor([5, 1 / 16], dtype=torch.bfloat16).repeat(1000, 1)
    old, new = (slopes(draw, x)[1].float().mean(0) for draw in (as_exported, now))
    torch.testing.assert_close(old, new, rtol=0.1, atol=0)


def exported(function, x):
    module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: function(x)})()
    torch.export.save(torch.export.export(module, (x,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@each(GAMMAS)
def test_the_gradients_survive_compilers_transforms_and_checkpoints(draw):
    x = torch.tensor([[0.3, 1.0, 7.0], [2.0, 0.6, 4e3]], dtype=torch.bfloat16, requires_grad=True)

    def loss(x):
        return draw(x).square().sum()

    def batched(x):
        return torch.vmap(loss, randomness="different")(x[None]).sum()

    def gradient(function):
        torch.manual_seed(0)
        return torch.autograd.grad(function(x), x)[0]

    torch._dynamo.reset()
    want = gradient(loss)
    for way in (
        torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True),
        torch.compile(batched, backend="aot_eager", fullgraph=True),
        exported(loss, x),
        lambda x: fastnoise.checkpoint(loss, x),
        batched,
        torch.func.functionalize(loss),
    ):
        torch.testing.assert_close(gradient(way), want, rtol=0.02, atol=0)
    torch.manual_seed(0)
    torch.testing.assert_close(torch.func.grad(loss)(x), want, rtol=0.02, atol=0)


def test_inductor_draws_from_a_16_bit_parameter_as_it_was_rounded():
    def draws(x):
        return [draw(x * 1.001, seed=1) for draw in GAMMAS.values()]

    x = torch.logspace(-2, 1, 500).bfloat16().requires_grad_()
    for got, want in zip(torch.compile(draws, fullgraph=True)(x), draws(x), strict=True):
        assert_same_bits(got.detach(), want.detach())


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


@pytest.mark.gpu
@each(GAMMAS)
def test_the_backward_pass_does_not_wait_and_a_graph_holds_it(draw):
    def gradient(x, g):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(draw(x, generator=g).square().sum(), x)[0]

    x, g, h = torch.logspace(-2, 3, 40, device="cuda").bfloat16(), Generator(1), Generator(1)
    gradient(x, Generator(2))
    with no_host_sync():
        gradient(x, Generator(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = gradient(x, g)
    for _ in range(2):
        graph.replay()
        assert_same_bits(got, gradient(x, h))
