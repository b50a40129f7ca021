"""Whether values that should be unrelated are."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from scipy import special, stats

import fastnoise

from .result import Result, by_chance, count_p, scaled
from .sources import CHUNK, chunks, sort_keys_

LAGS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 256, 1024)
TAIL = 3


def correlations(
    name: str, blocks: Iterable[np.ndarray], against_first: bool = False
) -> Iterator[Result]:
    """Each row of a block should be standard normal, and unrelated to the other rows.

    Reports the worst pair of rows, with its p corrected for the number of pairs.
    """
    n, sums = 0, 0.0
    for x in blocks:
        n += x.shape[1]
        square = x * x
        tail = (square > TAIL**2).astype(x.dtype)
        square -= 1
        features = map(torch.from_numpy, (x, square, tail))  # torch keeps to its thread count.
        products = [(f[: 1 if against_first else None] @ f.T).numpy() for f in features]
        sums = sums + np.array(products, np.float64)
    values, squares, tails = (s[np.triu_indices(len(s), 1, s.shape[1])] for s in sums)

    def worst(what: str, measured: str, p: float) -> Result:
        return by_chance(f"{name}: {what}", measured, stats.binom.sf(0, len(values), p))

    for what, r in (("values", values / n), ("squares", squares / 2 / n)):
        r = r[np.abs(r).argmax()]
        yield worst(what, f"{r:+.1e}", 2 * stats.norm.sf(abs(r) * math.sqrt(n)))
    chance = (2 * stats.norm.sf(TAIL)) ** 2
    p = count_p(tails, n, chance)
    yield worst("tails", f"{tails[p.argmin()]:.0f}, expected {n * chance:.1f}", p.min())


def lagged(noise: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    for x in noise:
        yield np.stack([x[lag : len(x) - LAGS[-1] + lag] for lag in (0, *LAGS)])


def in_blocks(noise: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Row k holds what word k of each Philox block became."""
    for x in noise:
        yield np.ascontiguousarray(x.reshape(-1, 4).T)


def beside_tails(noise: Iterable[np.ndarray], sigmas: float) -> Result:
    """Positions i and i ^ 1 share bits, which count for most when one is far out."""
    others = np.concatenate([x[np.flatnonzero(np.abs(x) > sigmas) ^ 1] for x in noise])
    test = stats.ks_1samp(others, stats.norm.cdf)
    measured = f"{test.statistic:.2g} over {len(others)}"
    return by_chance(f"beside a value beyond {sigmas}: Kolmogorov-Smirnov", measured, test.pvalue)


def side_by_side(count: int, generators: Sequence[fastnoise.Generator]) -> Iterator[np.ndarray]:
    """Row k holds the stream of generator k."""
    for _ in range(0, count, 2**12):
        yield fastnoise.randn(len(generators), 2**12, generator=generators).numpy()


def openings(generators: Iterable[fastnoise.Generator]) -> list[np.ndarray]:
    """The first four values of each stream, against those of the next."""
    x = np.array([fastnoise.randn(4, generator=g).numpy() for g in generators])
    return [np.stack([x[:-1].ravel(), x[1:].ravel()])]


def kinds(count: int, seed: int) -> Iterator[np.ndarray]:
    """The four kinds of draw at the same positions of one stream, each made standard normal."""
    a, b, c, d = (fastnoise.Generator(seed) for _ in range(4))
    for z, u, cut, key in zip(
        chunks(count, a),
        chunks(count, b, fastnoise.uniform_),
        chunks(count, c, fastnoise.trunc_normal_, low=-math.inf, high=math.inf),
        chunks(count, d, sort_keys_, torch.int64),
        strict=True,
    ):
        # Unsigned, so that a key would equal z if the two shared their words.
        key = ((key.view(np.uint64) >> 12) + 0.5) / 2**52
        yield np.stack([z, special.ndtri(u.astype(np.float64) + 2**-25), cut, special.ndtri(key)])


def run(scale: float) -> Iterator[Result]:
    new, count = fastnoise.Generator, scaled(30, scale, 16 * CHUNK)
    yield from correlations("lags", lagged(chunks(count, new(5))), against_first=True)
    yield from correlations("in a block", in_blocks(chunks(4 * count, new(6))))
    yield beside_tails(chunks(4 * count, new(7)), 4)

    count, many, parent = scaled(24, scale, CHUNK), range(scaled(18, scale, 2**12)), new(8)
    families = {
        "seeds": lambda k: new(k),
        "streams": lambda k: new(9, stream=k),
        "children": lambda k: parent.child(k),
    }
    for name, member in families.items():
        yield from correlations(f"64 {name}", side_by_side(count, [member(k) for k in range(64)]))
        yield from correlations(f"openings of {name}", openings(map(member, many)))
    flipped = [new(10), *(new(10 ^ 1 << bit) for bit in range(64))]
    yield from correlations("seeds a bit apart", side_by_side(count, flipped), against_first=True)
    family = [parent, *(parent.child(f"layer{k}") for k in range(15))]
    yield from correlations("a parent and named children", side_by_side(count, family))
    yield from correlations("the four kinds", kinds(scaled(27, scale, CHUNK), 11))
