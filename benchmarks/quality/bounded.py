"""uniform_, trunc_normal_ and randperm."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats

import fastnoise
from spec import reference

from .result import Result, at_most, chi_square, scaled
from .shape import Histogram
from .sources import CHUNK, chunks, sort_keys_
from .transform import LIMIT32, exact_masses

LARGEST32 = -stats.norm.ppf(2.0**-41)  # Where the float32 table ends.


class Truncation(NamedTuple):
    low: float
    high: float
    sigma: float = 1.0
    mean: float = 0.0

    def law(self) -> Any:
        a, b = ((bound - self.mean) / self.sigma for bound in (self.low, self.high))
        return stats.truncnorm(a, b, self.mean, self.sigma)

    def __str__(self) -> str:
        return f"N({self.mean:g}, {self.sigma:g}) in [{self.low:g}, {self.high:g}]"


TRUNCATIONS = [
    Truncation(-2, 2),
    Truncation(5, 6),
    Truncation(-6, -5),
    Truncation(-2, 2, sigma=0.02),
    Truncation(0, math.inf),
    Truncation(5, math.inf),
    Truncation(-math.inf, -3),
    Truncation(-math.inf, math.inf),
    Truncation(-0.1, 0.7, sigma=0.5, mean=0.25),
]


def follows(
    name: str, noise: Iterable[np.ndarray], count: int, law: Any, low: float, high: float
) -> Iterator[Result]:
    """Range, distance and chi-square. Bins stop short of a bound that no sample can approach."""
    low, high = max(low, law.ppf(1e-13) - law.std()), min(high, law.isf(1e-13) + law.std())
    histogram = Histogram(low, high, count)
    for chunk in noise:
        histogram.add(chunk)
    yield from histogram.results(name, law)


def against_inverse(x: np.ndarray, seed: int, cut: Truncation) -> Result:
    """Each float32 value against SciPy's quantile of the same uniform, in standard deviations."""
    mass = exact_masses(seed, len(x), reference.TRUNCATED)
    a, b = cut.law().args[:2]
    # The upper half by symmetry, since 1 + mass would lose the tail.
    exact = np.empty_like(mass)
    exact[mass > 0] = stats.truncnorm.ppf(mass[mass > 0], a, b)
    exact[mass < 0] = -stats.truncnorm.ppf(-mass[mass < 0], -b, -a)
    z = (x.astype(np.float64) - cut.mean) / cut.sigma
    error = np.abs(z - exact.clip(-LARGEST32, LARGEST32)).max()
    return at_most(f"float32 {cut}: error", error, LIMIT32)


def permutations(name: str, batches: Iterable[np.ndarray], n: int) -> Result:
    """Each row of a batch is a permutation of n things; all n! should be equally common."""
    counts = np.zeros(math.factorial(n), np.int64)
    for batch in batches:
        if not (np.sort(batch) == np.arange(n)).all():
            return Result(name, "not a permutation", "", False)
        rank = np.zeros(len(batch), np.intp)
        for k in range(n):  # Its Lehmer code.
            rank = rank * (n - k) + (batch[:, k + 1 :] < batch[:, k, None]).sum(1)
        np.add.at(counts, rank, 1)
    return chi_square(name, counts, counts.mean())


def randperms(count: int, n: int, generator: fastnoise.Generator) -> np.ndarray:
    return np.array([fastnoise.randperm(n, generator=generator).numpy() for _ in range(count)])


def run(scale: float) -> Iterator[Result]:
    root, count = fastnoise.Generator(4), scaled(26, scale, CHUNK)
    for dtype in (torch.float32, torch.float64):
        kind = str(dtype).removeprefix("torch.")
        for low, high in ((0, 1), (-3, 0.1)):
            name = f"{kind} uniform in [{low}, {high})"
            noise = chunks(count, root.child(name), fastnoise.uniform_, dtype, low=low, high=high)
            law = stats.uniform(low, high - low)
            yield from follows(name, noise, count, law, low, math.nextafter(high, low))
        for cut in TRUNCATIONS:
            name = f"{kind} {cut}"
            noise = chunks(count, root.child(name), fastnoise.trunc_normal_, dtype, **cut._asdict())
            yield from follows(name, noise, count, cut.law(), cut.low, cut.high)
    for cut in TRUNCATIONS:
        x = fastnoise.trunc_normal_(torch.empty(scaled(20, scale, 2**12)), **cut._asdict(), seed=4)
        yield against_inverse(x.numpy(), 4, cut)
    for n in (3, 4, 5, 6):
        batch = randperms(scaled(16, scale, 2**13), n, root.child(n))
        yield permutations(f"randperm({n})", [batch], n)
    # What as many calls of randperm(8) would give, without the cost of each call.
    keys = chunks(8 * scaled(24, scale, 2**19), root.child(8), sort_keys_, torch.int64)
    batches = (chunk.reshape(-1, 8).argsort(kind="stable") for chunk in keys)
    yield permutations("sort keys in eights", batches, 8)
