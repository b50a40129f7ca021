"""How exactly a uniform becomes a normal. These are worst cases, not statistics."""

import math
from collections.abc import Callable, Iterator

import mpmath
import numpy as np
import torch
from scipy import special

import fastnoise
from spec import reference

from .result import Result, at_most, scaled

Quantile = Callable[[np.ndarray], np.ndarray]
LIMIT32, LIMIT64 = 1e-6, 1e-14


def float32_sweep(per_row: int, quantile: Quantile = reference.quantile) -> Iterator[Result]:
    """`per_row` values of t from each row, ends included; 2^20 is all. Negative t mirrors them."""
    inside = np.linspace(0, 2**20 - 1, min(per_row, 2**20)).round().astype(np.uint32)
    first = (127 - 9) * 8
    parts = np.array_split(inside, math.ceil(len(inside) / 2**13))
    table = total = fall = 0.0
    peak, wrong = -np.inf, 0
    for row in range(first, first + 321):
        for part in parts if row < first + 320 else [inside[:1]]:
            t = (part + np.uint32(row << 20)).view(np.float32)
            z = quantile(t).astype(np.float64)
            exact = special.ndtri(t.astype(np.float64) / 2**32)
            error = np.abs(z - exact)
            # How far w + f can lie from t. Below 2^15 the sum is exact; near 2^24, f is lost.
            slack = np.where(t < 2**15, 0, np.spacing(t) / 2) + (t >= 2**23)
            slope = math.sqrt(2 * math.pi) / 2**32 * np.exp(exact**2 / 2)
            peaks = np.maximum.accumulate(np.maximum(z, peak))
            table = np.maximum(table, error.max())
            total = np.maximum(total, (error + slack * slope).max())
            peak, fall = peaks[-1], np.maximum(fall, (peaks - z).max())
            wrong += np.count_nonzero(~(z < 0))
    yield at_most("float32: error at t", table, LIMIT32)
    yield at_most("float32: error with t's roundings", total, LIMIT32)
    yield at_most("float32: zero or wrong sign", wrong, 0)
    yield at_most("float32: step backwards", fall, 5e-7)


def float64_sweep(per_row: int, quantile: Quantile = reference.quantile) -> Iterator[Result]:
    """`per_row` values of t from each row: both ends, and random ones between."""
    inside = np.sort(np.random.default_rng(0).integers(2**49, size=(512, per_row)))
    inside[:, 0], inside[:, -1] = 0, 2**49 - 1
    rows = np.arange(512)[:, None] + (1023 - 33) * 8
    t = np.append(((rows << 49) + inside).view(np.float64), 2.0**31)
    z = quantile(t)
    mp = mpmath.MPContext()
    mp.prec = 120
    # One Newton step from z measures its error, to a relative 1e-13.
    miss = [float(mp.ncdf(b) * 2**32 - a) for a, b in zip(t.tolist(), z.tolist(), strict=True)]
    slope = math.sqrt(2 * math.pi) / 2**32 * np.exp(z**2 / 2)
    total = (np.abs(miss) + np.spacing(t) / 2) * slope
    yield at_most("float64: error at t", np.max(np.abs(miss) * slope), LIMIT64)
    yield at_most("float64: error with t's rounding", total.max(), LIMIT64)
    yield at_most("float64: zero or wrong sign", np.count_nonzero(~(z < 0)), 0)


def exact_masses(seed: int, count: int, kind: int) -> np.ndarray:
    """The float32 uniforms with no rounding: the mass below, or minus the mass above."""
    w = reference.words(seed, 0, np.arange(count, dtype=np.uint64), kind)
    neighbour = w.reshape(-1, 2)[:, ::-1].ravel()
    return (w.view(np.int32) + ((neighbour & 255) + 0.5) / 256) / 2**32


def against_formula(z: np.ndarray, seed: int) -> Result:
    """`z` is the start of the float32 stream of `seed`."""
    mass = exact_masses(seed, len(z), reference.NORMAL)
    exact = np.sign(mass) * special.ndtri(np.abs(mass))
    return at_most("float32: kernel against the formula", np.abs(z - exact).max(), LIMIT32)


def duplicates(name: str, z: np.ndarray) -> Result:
    return at_most(f"{name}: share of duplicates", 1 - len(np.unique(z)) / len(z), 0.06)


def run(scale: float) -> Iterator[Result]:
    yield from float32_sweep(scaled(20, scale, 64))
    yield against_formula(fastnoise.randn(scaled(22, scale, 2**16), seed=1).numpy(), 1)
    yield from float64_sweep(scaled(8, scale, 4))
    yield duplicates("float32", fastnoise.randn(2**22, seed=1).numpy())
    theirs = torch.randn(2**22, generator=torch.Generator().manual_seed(1))
    yield duplicates("torch.randn", theirs.numpy())
