"""One line of the report, and the two ways to judge it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

# A full run has about 400 p-values, so a sound stream fails one run in several hundred.
LEAST_P = 1e-5


class Result(NamedTuple):
    name: str
    measured: str
    criterion: str
    passed: bool


def at_most(name: str, value: float, limit: float) -> Result:
    return Result(name, f"{value:.3g}", f"limit {limit:g}", bool(value <= limit))


def by_chance(name: str, measured: str, p: float) -> Result:
    return Result(name, measured, f"p = {p:.2g}", bool(p >= LEAST_P))


def count_p(observed: ArrayLike, trials: int, chance: float) -> np.ndarray:
    """Two-sided, and exact, since a tail holds too few for the normal approximation."""
    law, observed = stats.binom(trials, chance), np.asarray(observed)
    return np.minimum(2 * np.minimum(law.cdf(observed), law.sf(observed - 1)), 1)


def chi_square(name: str, observed: np.ndarray, expected: np.ndarray | float) -> Result:
    """Two-sided: counts that are too even are as wrong as counts that are too uneven."""
    value, freedom = np.sum((observed - expected) ** 2 / expected), observed.size - 1
    p = 2 * min(stats.chi2.cdf(value, freedom), stats.chi2.sf(value, freedom))
    return by_chance(f"{name}: chi-square", f"{value:.0f} on {freedom} d.f.", p)


def scaled(log2_count: int, scale: float, least: int) -> int:
    """2^log2_count * scale, rounded up to a multiple of `least`."""
    return math.ceil(2**log2_count * scale / least) * least
