"""Whether single values follow the right law."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.polynomial.hermite_e import herme2poly
from scipy import stats

import fastnoise

from .result import Result, at_most, by_chance, chi_square, count_p, scaled
from .sources import CHUNK, chunks


class Histogram:
    """Equal bins, narrow beside the Kolmogorov-Smirnov distance that `count` values give."""

    def __init__(self, low: float, high: float, count: int) -> None:
        self.bins = 2 ** math.ceil(math.log2(64 * math.sqrt(count)))
        self.low, self.high = low, high
        self.counts = np.zeros(self.bins + 1, np.int64)  # The last holds `high` itself.
        self.edges = np.linspace(low, high, self.bins + 1)
        self.outside = 0

    def add(self, x: np.ndarray) -> None:
        x = x.astype(np.float64, copy=False)
        if not (x.min() >= self.low and x.max() <= self.high):
            inside = (x >= self.low) & (x <= self.high)
            self.outside += np.count_nonzero(~inside)
            x = x[inside]
        index = x - self.low
        index *= self.bins / (self.high - self.low)
        np.add.at(self.counts, index.astype(np.intp), 1)

    def results(self, name: str, law: Any) -> Iterator[Result]:
        yield at_most(f"{name}: out of range", self.outside, 0)
        n = int(self.counts.sum())
        below = np.concatenate([[0], self.counts[:-2].cumsum(), [n]])
        seen, cdf = below / n, law.cdf(self.edges)
        # Both functions rise, so inside a bin they are no further apart than its opposite corners.
        least = np.abs(seen - cdf).max()
        most = max((seen[1:] - cdf[:-1]).max(), (cdf[1:] - seen[:-1]).max())
        p = stats.kstwobign.sf(least * math.sqrt(n))
        yield by_chance(f"{name}: Kolmogorov-Smirnov", f"{least:.3g} to {most:.3g}", p)
        # This sees a ripple, such as one wrong table row, long before the distance does.
        cuts = np.unique([0, *np.searchsorted(cdf, np.arange(1, 1024) / 1024), self.bins])
        yield chi_square(name, np.diff(below[cuts]), n * np.diff(cdf[cuts]))


def normal(name: str, noise: Iterable[np.ndarray], count: int) -> Iterator[Result]:
    """Moments, distance and tails of `count` values that should be standard normal."""
    histogram, powers, largest = Histogram(-8, 8, count), np.zeros(7), 0.0
    for chunk in noise:
        x = torch.from_numpy(chunk).double()  # NumPy's products would start a pool of threads.
        x2 = x * x
        x3 = x2 * x
        powers += len(x), *map(float, (x.sum(), x @ x, x2 @ x, x2 @ x2, x3 @ x2, x3 @ x3))
        largest = max(largest, chunk.max(), -chunk.min())
        histogram.add(x.numpy())
    # Unlike plain powers, Hermite polynomials are uncorrelated, with mean 0 and variance k!.
    for k in range(1, 7):
        mean = herme2poly([0] * k + [1]) @ powers[: k + 1] / count
        p = 2 * stats.norm.sf(abs(mean) * math.sqrt(count / math.factorial(k)))
        yield by_chance(f"{name}: moment {k}", f"{mean:+.2e}", p)
    yield from histogram.results(name, stats.norm)
    for sigmas in (3, 4, 5, 5.5, 6):
        chance = stats.norm.sf(sigmas)
        sides = {f"below -{sigmas}": histogram.edges < -sigmas}
        sides[f"above {sigmas}"] = histogram.edges >= sigmas
        for side, bins in sides.items():
            seen = histogram.counts[bins].sum()
            measured = f"{seen}, expected {count * chance:.1f}"
            yield by_chance(f"{name}: {side}", measured, float(count_p(seen, count, chance)))
    yield Result(f"{name}: largest size", f"{largest:.3f}", "", True)


def run(scale: float) -> Iterator[Result]:
    for seed, dtype, log2_count in ((2, torch.float32, 34), (3, torch.float64, 30)):
        count = scaled(log2_count, scale, CHUNK)
        # Across position 2^34, where the counter carries into its second word.
        generator = fastnoise.Generator(seed, offset=max(2**34 - count // 2, 0))
        name = str(dtype).removeprefix("torch.")
        yield from normal(name, chunks(count, generator, dtype=dtype), count)
