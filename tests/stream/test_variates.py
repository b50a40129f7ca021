"""The definitions of the later draws, against exact arithmetic."""

import itertools

import mpmath
import numpy as np
import pytest

from fastnoise._cli import answers
from spec import variates
from tests.oracle import expected_in_part_3

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_the_reference_gives_the_known_answers():
    cases = list(answers.known_answers(3))
    assert len(cases) > 50
    for case, answer in cases:
        assert answers.hex_words(expected_in_part_3(case, (len(answer),))) == answer, case


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_elementary_functions_are_within_three_steps(real):
    x = np.concatenate([np.geomspace(1e-30, 1e30, 300), np.linspace(0.7, 1.42, 300)]).astype(real)
    powers = np.linspace(-87, 87, 601).astype(real)
    for got, exact, given in [
        (variates.logarithm(x, x - 1).value, mpmath.log, x),
        (variates.exponential(powers), mpmath.exp, powers),
        (variates.reciprocal_root(x, 3 if real == np.float32 else 4), lambda v: v**-0.5, x),
    ]:
        with mpmath.workprec(120):
            pairs = zip(got.tolist(), given.tolist(), strict=True)
            worst = max(abs(y / exact(mpmath.mpf(v)) - 1) for y, v in pairs)
        assert worst < 3 * np.finfo(real).eps


def law(mean, p):
    """A p of 0 gives Poisson's."""
    n = np.ceil(mean / p) if p else None
    return variates.Law(np.array([n * p if p else mean]), np.array([p]), n)


def acceptances(law, reach, count):
    spread = np.sqrt(law.mean * (1 - law.p))
    j = np.unique(np.round(np.linspace(-reach, reach, count) * spread))
    k, w, height = law.at(j)
    inside = (k >= 0) & (k <= (law.n or np.inf))
    return j[inside], (height / ((4.24 + 1.2 * law.tau) * w))[inside]


def test_no_count_has_a_chance_of_acceptance_over_one():
    means = [*np.linspace(variates.SWITCH, 30, 150), *np.geomspace(30, 1e18, 100)]
    for mean, p in itertools.product(means, (0.0, 1e-6, 0.05, 0.2, 0.35, 0.45, 0.5)):
        assert 0.95 < acceptances(law(mean, p), 12, 301)[1].max() < 1, (mean, p)


@pytest.mark.parametrize("p", [0.0, 2**-10, 0.25, 0.5])
@pytest.mark.parametrize("mean", [variates.SWITCH, 40.3, 1e4, 1e9, 1e15])
def test_proposal_times_acceptance_is_in_proportion_to_the_exact_chance(mean, p):
    if mean / (p or 1) > 2**53:
        mean = 2.0**53 * p
    counts, ratios = law(mean, p), []
    with mpmath.workprec(200):
        mu, width, centre = (
            mpmath.mpf(x.item()) for x in (counts.mean, counts.width, counts.centre)
        )
        for j, acceptance in zip(*acceptances(counts, 5, 41), strict=True):
            k, n = mpmath.floor(mu) + j, counts.n
            ends = [1 / (1 + mpmath.exp((centre - j - half) * width)) for half in (0.5, -0.5)]
            log = k * mpmath.log(mu if n is None else p / mpmath.mpf(1 - p)) - mpmath.loggamma(
                k + 1
            )
            log -= 0 if n is None else mpmath.loggamma(n - k + 1)
            ratios.append(
                (
                    k if n is None else min(k, n - k),
                    mpmath.log((ends[0] - ends[1]) * acceptance) - log,
                )
            )
        middle = ratios[len(ratios) // 2][1]
        for k, ratio in ratios:  # Stirling's series is least exact for a count of 1.
            assert abs(ratio - middle) < (2e-5 if k < 5 else 1e-9), k


def test_the_search_ends_for_the_greatest_uniform():
    for mean, p in itertools.product(np.linspace(1e-9, variates.SWITCH, 40), (0.0, 0.01, 0.5)):
        counts = law(mean, p)
        assert counts.search(np.array([1 - 2.0**-53])) <= min(counts.n or 63, 63)
