"""exponential_, bernoulli_, dropout, randint and multinomial."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from scipy import special, stats

import fastnoise
from fastnoise._engine.fill import fill
from fastnoise._engine.operation import Operation
from fastnoise._operations.multinomial import CHOICE, RACE

from . import independence
from .bounded import follows
from .result import Result, at_most, by_chance, chi_square, count_p, scaled
from .sources import CHUNK, chunks

RANGES = {
    "6": 6,
    "1000": 1000,
    "3 * 2^30": 3 * 2**30,  # Three quarters of a word's values show any bias most.
    "2^32 + 1": 2**32 + 1,
    "3 * 2^62": 3 * 2**62,
    "2^64 - 1": 2**64 - 1,
    "2^64": 2**64,
}
ZIPF = np.where(np.arange(64) % 7 == 3, 0, 1 / np.arange(1, 65))
FEW = np.array([8, 0, 4, 2, 1, 1, 0.25])


def happens(name: str, count: int, trials: int, chance: float) -> Result:
    measured = f"{count}, expected {trials * chance:.1f}"
    return by_chance(name, measured, float(count_p(count, trials, chance)))


def rate(name: str, noise: Iterable[np.ndarray], chance: float) -> Result:
    """How many values are not zero."""
    count, trials = np.sum([(np.count_nonzero(x), x.size) for x in noise], 0)
    return happens(name, count, trials, chance)


def exponential(name: str, noise: Iterable[np.ndarray], count: int) -> Iterator[Result]:
    """Values that should be exponential with rate 1. Both ends count, as a race divides by them."""
    ends = []

    def watched() -> Iterator[np.ndarray]:
        for x in noise:
            ends.append(x[(x < 1e-3) | (x > 7)])
            yield x

    yield from follows(name, watched(), count, stats.expon(), math.ulp(0), math.inf)
    far = np.concatenate(ends)
    for x in (1e-3, 1e-5, 1e-7):
        yield happens(f"{name}: below {x:g}", (far < x).sum(), count, -math.expm1(-x))
    for x in (7, 12, 17):
        yield happens(f"{name}: above {x}", (far > x).sum(), count, math.exp(-x))


def patterns(name: str, noise: Iterable[np.ndarray], chance: float) -> Result:
    """Which of eight neighbours are not zero."""
    counts = sum(np.bincount(np.packbits(x != 0), minlength=256) for x in noise)
    ones = np.array([k.bit_count() for k in range(256)])
    return chi_square(name, counts, counts.sum() * chance**ones * (1 - chance) ** (8 - ones))


def integers(name: str, noise: Iterable[np.ndarray], size: int) -> Iterator[Result]:
    """uint64 values that should be uniform below `size`, in their high digits and their low."""
    width, modulus = -(-size // 1024), min(size, 3 * 256)
    cells = [min(width, size - start) for start in range(0, size, width)]
    residues = [(size - r - 1) // modulus + 1 for r in range(modulus)]
    high, low, outside = np.zeros(len(cells), np.int64), np.zeros(modulus, np.int64), 0
    for x in noise:
        inside = x[x <= size - 1]
        outside += len(x) - len(inside)
        high += np.bincount((inside // width).astype(np.intp), minlength=len(high))
        low += np.bincount((inside % modulus).astype(np.intp), minlength=modulus)
    yield at_most(f"{name}: out of range", outside, 0)
    for what, counts, shares in (("high digits", high, cells), ("low digits", low, residues)):
        if what == "high digits" or width > 1:
            result = chi_square("", counts, counts.sum() * np.array([s / size for s in shares]))
            yield result._replace(name=f"{name}: {what}")


def categories(name: str, batches: Iterable[np.ndarray], weights: np.ndarray) -> Iterator[Result]:
    """Each row of a batch is a draw without replacement. Every order has its own chance."""
    counts, n = 0, len(weights)
    for batch in batches:
        shape = (n,) * batch.shape[1]
        counts = counts + np.bincount(
            np.ravel_multi_index(batch.T, shape), minlength=n ** len(shape)
        )
    chances = np.zeros(shape)
    for order in itertools.permutations(np.flatnonzero(weights), len(shape)):
        taken = weights[list(order)]
        chances[order] = np.prod(taken / (weights.sum() - taken.cumsum() + taken))
    possible = chances.ravel() > 0
    yield at_most(f"{name}: impossible samples", counts[~possible].sum(), 0)
    yield chi_square(name, counts[possible], counts.sum() * chances.ravel()[possible])


def races(
    count: int, weights: torch.Tensor, samples: int, g: fastnoise.Generator
) -> Iterator[np.ndarray]:
    rows = weights.repeat(2**12, 1)
    for _ in range(0, count, len(rows)):
        yield fastnoise.multinomial(rows, samples, generator=g).numpy()


def choices(count: int, weights: torch.Tensor, g: fastnoise.Generator) -> Iterator[np.ndarray]:
    for _ in range(0, count, CHUNK):
        yield fastnoise.multinomial(weights, CHUNK, True, generator=g).numpy()[:, None]


def randint_(out: torch.Tensor, high: int, generator: fastnoise.Generator) -> torch.Tensor:
    return fastnoise.randint_like(out, high, generator=generator)


def dropout_(out: torch.Tensor, p: float, generator: fastnoise.Generator) -> torch.Tensor:
    return fastnoise.dropout(out.fill_(1), p, generator=generator)


def _kernel(operation: Operation, input: torch.Tensor) -> Callable[..., torch.Tensor]:
    return lambda out, generator: fill(out, operation, (input,), (generator, None, 0))


def kinds(count: int, seed: int) -> Iterator[np.ndarray]:
    """All nine kinds of draw at the same positions of one stream, each made standard normal."""
    g = [fastnoise.Generator(seed) for _ in range(5)]
    for others, size, bit, integer, e, score, point in zip(
        independence.kinds(count, seed),
        chunks(count, fastnoise.Generator(seed + 1)),  # A bit gives only the sign.
        chunks(count, g[0], fastnoise.bernoulli_),
        chunks(count, g[1], randint_, torch.int64, high=2**52),
        chunks(count, g[2], fastnoise.exponential_),
        chunks(count, g[3], _kernel(RACE, torch.ones(1)), torch.float64),
        chunks(count, g[4], _kernel(CHOICE, torch.tensor([2**52])), torch.int64),
        strict=True,
    ):
        uniforms = [(x + 0.5) / 2**52 for x in (integer, point)]
        uniforms += [-np.expm1(-x) for x in (e.astype(np.float64), 1 / score)]
        yield np.vstack([others, np.copysign(size, 0.5 - bit), special.ndtri(uniforms)])


def run(scale: float) -> Iterator[Result]:
    root = fastnoise.Generator(13)
    for dtype, power in ((torch.float32, 30), (torch.float64, 28)):
        name, count = (
            f"{str(dtype).removeprefix('torch.')} exponential",
            scaled(power, scale, CHUNK),
        )
        noise = chunks(count, root.child(name), fastnoise.exponential_, dtype)
        yield from exponential(name, noise, count)

    for p, power in ((0.5, 30), (0.1, 30), (1e-4, 30), (1e-6, 32), (1e-8, 33), (1 - 1e-8, 33)):
        name, count = f"Bernoulli({p})", scaled(power, scale, CHUNK)
        noise = chunks(count, root.child(name), fastnoise.bernoulli_, torch.bool, p=p)
        if p > 0.5:
            name, noise, p = f"{name}: zeros", map(np.logical_not, noise), 1 - p
        yield rate(name, noise, p)
    noise = chunks(scaled(30, scale, 16 * CHUNK), root.child("dropout"), dropout_, p=0.3)
    yield patterns("dropout(0.3) in eights", noise, 0.7)

    for name, size in RANGES.items():
        noise = chunks(
            scaled(26, scale, CHUNK), root.child(name), randint_, torch.uint64, high=size
        )
        yield from integers(f"integers below {name}", noise, size)

    for dtype in (torch.float32, torch.float64):
        kind = str(dtype).removeprefix("torch.")
        zipf, few, g = (
            torch.tensor(ZIPF, dtype=dtype),
            torch.tensor(FEW, dtype=dtype),
            root.child(kind),
        )
        count = scaled(22, scale, CHUNK)
        yield from categories(f"{kind} one of 64", races(count, zipf, 1, g), ZIPF)
        yield from categories(f"{kind} three of 7", races(count, few, 3, g), FEW)
        yield from categories(f"{kind} with replacement", choices(16 * count, zipf, g), ZIPF)
    # float32 cannot add this weight to the other.
    rare, g = torch.tensor([1, 2.0**-24]), root.child("rare")
    chance = 1 / (2**24 + 1)
    yield rate(
        "a rare category, with replacement", choices(scaled(30, scale, CHUNK), rare, g), chance
    )
    rare, chance = torch.tensor([1, 2.0**-20]), 1 / (2**20 + 1)
    yield rate("a rare category, in a race", races(scaled(26, scale, CHUNK), rare, 1, g), chance)

    yield from independence.correlations("the nine kinds", kinds(scaled(25, scale, CHUNK), 14))
