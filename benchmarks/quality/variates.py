"""Gamma, Beta, Dirichlet, Poisson and binomial draws, those built for install, and rounding."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import special, stats

import fastnoise
from fastnoise._install import draws as installed
from fastnoise._stream.variates import SWITCH

from .draws import happens
from .result import Result, at_most, chi_square, scaled
from .sources import CHUNK

CONCENTRATIONS = 1e-4, 0.01, 0.5, 1, 3, 100, 1e6
BETAS = (1e-4, 1e-4), (0.001, 0.001), (0.5, 0.5), (1e-4, 3), (2, 5), (1e6, 0.3), (1e6, 1e6)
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

    for dtype in (torch.float32, torch.float64):
        kind, out = str(dtype).removeprefix("torch."), torch.empty(CHUNK, dtype=dtype)
        for a in CONCENTRATIONS:
            yield f"{kind} Gamma({a:g})", of(fastnoise.gamma, dtype, a), stats.gamma(a)
        for a, b in BETAS:
            yield f"{kind} Beta({a:g}, {b:g})", of(fastnoise.beta, dtype, a, b), stats.beta(a, b)
        for row in ([1e-4] * 3, [0.5, 2, 100], [1e6, 1e6, 1], [0.1] * 8):
            sample = partial(_first_share, torch.tensor(row, dtype=dtype), g)
            yield f"{kind} Dirichlet({row})", sample, stats.beta(row[0], sum(row[1:]))
        yield f"{kind} log-normal", partial(installed.log_normal_, g, out, 0, 2), stats.lognorm(2)
        yield f"{kind} Cauchy", partial(installed.cauchy_, g, out, 3, 2), stats.cauchy(3, 2)
    for p in (1e-9, 0.3):
        yield f"geometric({p:g})", partial(installed.geometric_, g, out, p), stats.geom(p)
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


def run(scale: float) -> Iterator[Result]:
    g, count = fastnoise.Generator(15), scaled(24, scale, CHUNK)
    for name, sample, law in laws(g):
        yield from fits(name, sample, count, law)
    yield from last_bits()
    yield from steadiness()
    for dtype, low, step in (
        (torch.bfloat16, 1, 2**-7),
        (torch.float16, -1, -(2**-10)),
        (torch.float16, 0, 2**-24),
    ):
        for fraction in (2**-13, 0.375):
            value, out = low + step * fraction, torch.empty(count, dtype=dtype)
            fastnoise.copy_stochastic_(out, torch.tensor(value), generator=g)
            yield from rounding(f"{value!r} to {dtype}", out, value, low, low + step)
