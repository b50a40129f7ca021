"""Gamma, Beta, Dirichlet, Poisson and binomial draws, those built for install, and rounding."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import mpmath
import numpy as np
import torch
from scipy import special, stats

import fastnoise
from fastnoise._checks import REAL
from fastnoise._install import draws as installed
from fastnoise._keys.source import source
from spec.variates import SWITCH

from .draws import happens
from .result import Result, at_most, chi_square, scaled
from .sources import CHUNK

CONCENTRATIONS = 1e-4, 0.01, 0.5, 1, 3, 100, 1e6
BETAS = (1e-4, 1e-4), (0.001, 0.001), (0.5, 0.5), (1e-4, 3), (2, 5), (1e6, 0.3), (1e6, 1e6)
ROWS = [1e-4] * 3, [0.5, 2, 100], [1e6, 1e6, 1], [0.1] * 8
# For the gradients only. Most of these laws' values are clamped, or are a few steps from an end.
LOPSIDED_BETAS = (5, 0.05), (0.3, 1e6), (1e4, 60), (66_000, 1.5), (1e6, 1e-4)
LOPSIDED_ROWS = [1e6, 0.3, 0.01], [0.01, 1e6]
RATES = 1e-3, 1, math.nextafter(SWITCH, 0), SWITCH, 100, 1e6, 1e15
TRIALS = (1, 0.3), (25, 0.5), (26, 0.5), (26, 0.5001), (1000, 0.0125), (1000, 0.0126)
TRIALS += (1000, 0.999), (1e6, 0.3), (1e15, 1e-14), (1e15, 2e-14), (2e15, 0.5), (4e15, 0.25)
LEVELS = np.concatenate([[1e-6, 1e-4], np.arange(1, 256) / 256, [1 - 1e-4, 1 - 1e-6]])
Sample = Callable[[], torch.Tensor]


class HugeCounts:
    """The normal law with a term for the skew, whose error falls as 1 / variance."""

    def __init__(self, mean: float, p: float) -> None:
        self.mean, self.spread, self.skew = mean, math.sqrt(mean * (1 - p)), 1 - 2 * p

    def ppf(self, levels: np.ndarray) -> np.ndarray:
        return np.round(self.mean + self.spread * special.ndtri(levels))

    def cdf(self, x: np.ndarray) -> np.ndarray:
        z = (np.floor(x) - self.mean + 0.5) / self.spread
        return special.ndtr(z) - stats.norm.pdf(z) * (z * z - 1) * self.skew / self.spread / 6


def counts_law(n: float | None, p: float) -> Any:
    """With no n, p is Poisson's rate. SciPy's own laws lose their digits at huge arguments."""
    if (n or 1) * p > 1e9:
        return HugeCounts(p, 0) if n is None else HugeCounts(n * p, p)
    return stats.binom(n, p) if n and n < 1e9 else stats.poisson((n or 1) * p)


def fits(name: str, sample: Sample, count: int, law: Any) -> Iterator[Result]:
    """A chi-square over up to 256 cells, and the count beyond the outermost edge on each side."""
    first = sample()
    real, info = first.numpy().dtype, torch.finfo(first.dtype)
    edges = np.unique(law.ppf(LEVELS).astype(real))
    # A result is rounded, and is clamped next to 0 and 1.
    edges = edges[(edges % 1 == 0) | ((abs(edges) > 2 * info.tiny) & (abs(edges - 1) > 1e-6))]
    is_discrete = isinstance(law, HugeCounts) or hasattr(law, "pmf")
    if not is_discrete:
        edges = np.union1d(edges[(edges != 0) & (edges != 1)], real.type(1e-30))
        # Narrower cells would measure the last bit, which `last_bits` judges by itself.
        stretch = np.abs(edges).astype(real).view(f"i{real.itemsize}") // 1024
        edges = edges[np.diff(stretch, prepend=-1) != 0]
    below = law.cdf((edges.astype(float) + np.nextafter(edges, real.type(np.inf))) / 2)
    below = law.cdf(edges.astype(float)) if is_discrete else below
    usable = (below > 1e-7) & (below < 1 - 1e-7)
    edges, chances = edges[usable], np.diff([0, *below[usable], 1])
    counts = np.zeros(len(chances), np.int64)
    for turn in range(count // len(first)):
        values = (sample() if turn else first).numpy()
        counts += np.bincount(np.searchsorted(edges, values), minlength=len(counts))
    many = chances * count >= 20
    if many.sum() > 2:
        yield chi_square(
            name, counts[many], counts[many].sum() * chances[many] / chances[many].sum()
        )
    for side, cell in (("lowest", 0), ("highest", -1)):
        yield happens(f"{name}: {side} cell", counts[cell], count, chances[cell])


def steady(name: str, draw: Callable[[float], torch.Tensor]) -> Result:
    """`draw(factor)` has its parameters multiplied by that. Much is 5%, and more than one count."""
    before, after = draw(1), draw(1 + 1e-4)
    slack = 0.05 * before + float((before % 1 == 0).all())
    changed = ((after - before).abs() > slack).double().mean().item()
    return at_most(f"{name}: share that a change of 1e-4 moves by much", changed, 0.002)


def rounding(
    name: str, rounded: torch.Tensor, value: float, low: float, high: float
) -> Iterator[Result]:
    highs = (rounded == high).sum().item()
    yield at_most(
        f"{name}: not a neighbour", len(rounded) - highs - (rounded == low).sum().item(), 0
    )
    yield happens(f"{name}: mean", highs, len(rounded), (value - low) / (high - low))


def _first_share(alpha: torch.Tensor, generator: fastnoise.Generator) -> torch.Tensor:
    return fastnoise.dirichlet(alpha.expand(CHUNK // 8, -1), generator=generator)[:, 0]


def laws(g: fastnoise.Generator) -> Iterator[tuple[str, Sample, Any]]:
    def of(draw: Any, dtype: torch.dtype, *numbers: float) -> Sample:
        return partial(draw, *(torch.full((CHUNK,), x, dtype=dtype) for x in numbers), generator=g)

    keys = source((g, None, 0))
    for dtype in (torch.float32, torch.float64):
        kind, out = str(dtype).removeprefix("torch."), torch.empty(CHUNK, dtype=dtype)
        for a in CONCENTRATIONS:
            yield f"{kind} Gamma({a:g})", of(fastnoise.gamma, dtype, a), stats.gamma(a)
        for a, b in BETAS:
            yield f"{kind} Beta({a:g}, {b:g})", of(fastnoise.beta, dtype, a, b), stats.beta(a, b)
        for row in ROWS:
            sample = partial(_first_share, torch.tensor(row, dtype=dtype), g)
            yield f"{kind} Dirichlet({row})", sample, stats.beta(row[0], sum(row[1:]))
        yield (
            f"{kind} log-normal",
            partial(installed.log_normal_, keys, out, 0, 2),
            stats.lognorm(2),
        )
        yield f"{kind} Cauchy", partial(installed.cauchy_, keys, out, 3, 2), stats.cauchy(3, 2)
    for p in (1e-9, 0.3):
        yield f"geometric({p:g})", partial(installed.geometric_, keys, out, p), stats.geom(p)
    for rate in RATES:
        yield f"Poisson({rate})", of(fastnoise.poisson, dtype, rate), counts_law(None, rate)
    for n, p in TRIALS:
        yield f"binomial({n:g}, {p:g})", of(fastnoise.binomial, dtype, n, p), counts_law(n, p)


def last_bits() -> Iterator[Result]:
    """Where a law is narrow, float32 has few values in it. float64 draws from the same noise."""
    x = torch.full((CHUNK,), 1e6)
    for name, draw in (
        ("Gamma(1e+06)", fastnoise.gamma),
        ("Beta(1e+06, 1e+06)", partial(fastnoise.beta, 1e6)),
    ):
        error = (draw(x, seed=1) / draw(x.double(), seed=1) - 1).abs().max().item()
        yield at_most(f"float32 {name}: relative distance from float64", error, 2**-21)


def steadiness() -> Iterator[Result]:
    x = torch.logspace(-2, 6, CHUNK)
    p = fastnoise.rand(CHUNK, seed=2) * 0.999
    yield steady("gamma", lambda f: fastnoise.gamma(x * f, seed=1))
    yield steady("beta", lambda f: fastnoise.beta(x * f, x.roll(CHUNK // 5) / f, seed=1))
    yield steady("dirichlet", lambda f: fastnoise.dirichlet(x.view(-1, 16) * f, seed=1))
    yield steady("poisson", lambda f: fastnoise.poisson(x * f, seed=1))
    yield steady("binomial", lambda f: fastnoise.binomial(x.ceil(), p * f, seed=1))


def gamma_moments(a: Any, rate: Any = 1) -> tuple[Any, Any, Any]:
    """The means of x, of its square and of its logarithm."""
    return a / rate, a * (a + 1) / rate**2, mpmath.digamma(a) - mpmath.log(rate)


def share_moments(*row: Any) -> tuple[Any, Any, Any]:
    """The same for a Beta value, or for the first of a Dirichlet row."""
    a, n = row[0], sum(row)
    return a / n, a * (a + 1) / (n * (n + 1)), mpmath.digamma(a) - mpmath.digamma(n)


def exact_gradients(moments: Any, numbers: Sequence[float]) -> torch.Tensor:
    """A row for each of the three means, and a column for each parameter."""
    with mpmath.workdps(50):
        jacobian = mpmath.jacobian(moments, numbers)
    return torch.tensor(np.array(jacobian.tolist(), float))


def gradient_fits(
    name: str, draw: Any, moments: Any, numbers: Sequence[float], dtype: torch.dtype, count: int
) -> Iterator[Result]:
    """The mean of `count` samples' gradients must be within five standard errors of the exact one,
    plus 0.2% and the dtype's rounding. The parameter that comes nearest to that limit is shown.
    """
    info, size = torch.finfo(dtype), math.gcd(count, CHUNK)
    numbers = [torch.tensor(min(x, info.max), dtype=dtype).item() for x in numbers]
    exact = exact_gradients(moments, numbers)
    # As in training, a loss scale keeps the gradients within float16's range.
    scales = (2 ** (1 / 8 / exact.abs().amax(1)).log2().floor()).clamp_max(2**14)
    slopes = {"mean": torch.ones_like, "square": lambda x: 2 * x, "logarithm": torch.reciprocal}
    if dtype == torch.float16:  # It cannot hold the reciprocals of its own least values.
        del slopes["logarithm"]
    sums, squares = torch.zeros_like(exact), torch.zeros_like(exact)
    for _ in range(count // size):
        given = [torch.full((size,), x, dtype=dtype, requires_grad=True) for x in numbers]
        x = draw(*given)
        for k, slope in enumerate(slopes.values()):
            outer = (slope(x.detach().double()) * scales[k]).to(dtype)
            got = torch.stack(torch.autograd.grad(x, given, outer, retain_graph=True))
            errors = got.double() / scales[k] / exact[k, :, None] - 1
            sums[k] += errors.sum(1)
            squares[k] += errors.square().sum(1)
    bias = sums / count
    noise = ((squares / count - bias**2).clamp_min(0) / count).sqrt()
    underflow = info.tiny * info.eps / 2 / scales[:, None] / exact.abs()
    limit = 5 * noise + 0.002 + info.eps + underflow
    for k, statistic in enumerate(slopes):
        worst = k, (bias[k].abs() / limit[k]).argmax()
        yield Result(
            f"{name}: gradient of the {statistic}",
            f"{bias[worst]:+.3%} ± {noise[worst]:.3%}",
            f"limit {limit[worst]:.2%}",
            bool((bias[k].abs() <= limit[k]).all() and limit[k].isfinite().all()),
        )


def gradients(count: int) -> Iterator[Result]:
    g = fastnoise.Generator(16)

    def with_rate(a: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
        return fastnoise.distributions.Gamma(a, rate, generator=g).rsample()

    def first_share(*row: torch.Tensor) -> torch.Tensor:
        return fastnoise.dirichlet(torch.stack(row, -1), generator=g)[:, 0]

    families = (
        ("Gamma", partial(fastnoise.gamma, generator=g), gamma_moments, [*zip(CONCENTRATIONS)]),
        ("Gamma", with_rate, gamma_moments, [(0.01, 100), (3, 0.01)]),
        ("Beta", partial(fastnoise.beta, generator=g), share_moments, BETAS + LOPSIDED_BETAS),
        ("Dirichlet", first_share, share_moments, ROWS + LOPSIDED_ROWS),
    )
    for dtype, (family, draw, moments, cases) in itertools.product(REAL, families):
        for numbers in cases:
            # Under a small concentration, about that share of the samples carries the gradient.
            # With few of those, the standard error could not be trusted.
            if min(numbers) * count >= 150:
                listed = ", ".join(f"{x:g}" for x in numbers)
                name = f"{str(dtype).removeprefix('torch.')} {family}({listed})"
                yield from gradient_fits(name, draw, moments, numbers, dtype, count)


def run(scale: float) -> Iterator[Result]:
    g, count = fastnoise.Generator(15), scaled(24, scale, CHUNK)
    for name, sample, law in laws(g):
        yield from fits(name, sample, count, law)
    yield from last_bits()
    yield from steadiness()
    yield from gradients(scaled(21, scale, 2**12))
    for dtype, low, step in (
        (torch.bfloat16, 1, 2**-7),
        (torch.float16, -1, -(2**-10)),
        (torch.float16, 0, 2**-24),
    ):
        for fraction in (2**-13, 0.375):
            value, out = low + step * fraction, torch.empty(count, dtype=dtype)
            fastnoise.copy_stochastic_(out, torch.tensor(value), generator=g)
            yield from rounding(f"{value!r} to {dtype}", out, value, low, low + step)
