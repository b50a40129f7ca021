"""Small, seeded runs of benchmarks/quality. Each check must also catch a flaw made for it."""

import math
import shutil

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise import Generator
from spec import reference

pytest.importorskip("scipy")

from scipy import stats

from benchmarks.quality import __main__ as command
from benchmarks.quality import (
    bounded,
    dieharder,
    draws,
    independence,
    samples,
    shape,
    transform,
    variates,
)
from benchmarks.quality.result import at_most
from benchmarks.quality.sources import chunks, sort_keys_, words

pytestmark = pytest.mark.usefixtures("one_thread")
DTYPES = [torch.float32, torch.float64]


@pytest.fixture
def one_thread():
    """The chunks are too small to share, and waiting threads spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def failed(results):
    results = list(results)
    assert results
    return {result.name.split(": ")[-1] for result in results if not result.passed}


def noise(count, seed=1, **arguments):
    return chunks(count, Generator(seed), **arguments)


# The transform

SWEEPS = {"float32": (transform.float32_sweep, 2**10), "float64": (transform.float64_sweep, 3)}


@pytest.mark.parametrize(("sweep", "per_row"), SWEEPS.values(), ids=SWEEPS)
def test_the_transform_is_within_its_limits_on_every_row(sweep, per_row):
    assert not failed(sweep(per_row))


@pytest.mark.parametrize(
    ("sweep", "shift", "expected"),
    [
        (transform.float32_sweep, -2e-6, {"error with t's roundings", "step backwards"}),
        (transform.float64_sweep, -2e-14, {"error with t's rounding"}),
    ],
)
def test_a_sweep_catches_one_shifted_row(sweep, shift, expected):
    def flawed(t):
        return reference.quantile(t) + shift * ((t >= 2**20) & (t < 2**20 * 1.125))

    assert failed(sweep(2, flawed)) == {"error at t", *expected}


@pytest.mark.parametrize("sweep", [transform.float32_sweep, transform.float64_sweep])
def test_a_sweep_catches_a_zero(sweep):
    assert failed(sweep(2, lambda t: reference.quantile(t) * (t < 2**31))) == {"zero or wrong sign"}


def test_the_kernel_follows_the_formula(device):
    z = fastnoise.randn(2**18, seed=1, device=device).cpu().numpy()
    assert transform.against_formula(z, 1).passed
    z[7] += 2e-6
    assert not transform.against_formula(z, 1).passed


def test_duplicates_are_as_rare_as_documented():
    z = fastnoise.randn(2**22, seed=1).numpy()
    assert transform.duplicates("", z).passed
    assert not transform.duplicates("", (z + 1) - 1).passed  # Coarser steps near zero.


# The shape


@pytest.mark.parametrize("dtype", DTYPES)
def test_normals_have_the_right_shape(dtype):
    assert not failed(shape.normal("", noise(2**24, dtype=dtype), 2**24))


def with_outliers(z):
    z[:2] = -6.1, 6.1
    return z


SIDES = {f"{side}{sigmas}" for side in ("below -", "above ") for sigmas in (5, 5.5, 6)}
MISSHAPEN = {
    "shifted": (lambda z: z + 0.01, {"moment 1", "Kolmogorov-Smirnov"}),
    "wide": (lambda z: z * 1.05, {"moment 2", "below -3", "above 3"}),
    "skewed": (lambda z: z + 0.005 * (z * z - 1), {"moment 3"}),
    "lopsided": (lambda z: np.minimum(z, 2.5), {"moment 5"}),
    "clipped": (lambda z: z.clip(-2.9, 2.9), {"moment 4", "moment 6", "below -4", "above 4"}),
    "outliers": (with_outliers, SIDES),
    "rippled": (lambda z: z + 1e-3 * np.sin(100 * z), {"chi-square"}),
    "nan": (lambda z: np.where(z > 4, np.nan, z), {"out of range", "moment 1"}),
}


@pytest.mark.parametrize(("flaw", "expected"), MISSHAPEN.values(), ids=MISSHAPEN)
def test_a_wrong_shape_is_caught(flaw, expected):
    assert failed(shape.normal("", map(flaw, noise(2**20)), 2**20)) >= expected


def test_noise_that_is_too_even_is_caught():
    z = stats.norm.ppf((np.arange(2**16) + 0.5) / 2**16)
    assert failed(shape.normal("", [z], len(z))) == {"chi-square"}


def test_the_histogram_brackets_the_exact_distance():
    (z,) = noise(2**16)
    histogram = shape.Histogram(-8, 8, len(z))
    histogram.add(z)
    _, distance, _ = histogram.results("", stats.norm)
    least, most = map(float, distance.measured.split(" to "))
    assert least <= float(f"{stats.ks_1samp(z, stats.norm.cdf).statistic:.3g}") <= most
    assert most - least < 0.15 / math.sqrt(len(z))


# Independence


def test_lags_blocks_and_kinds_are_unrelated():
    lags = independence.lagged(noise(2**22))
    assert not failed(independence.correlations("", lags, against_first=True))
    assert not failed(independence.correlations("", independence.in_blocks(noise(2**24))))
    assert not failed(independence.correlations("", independence.kinds(2**21, 1)))
    assert independence.beside_tails(noise(2**24), 4).passed


FAMILIES = {
    "seeds": Generator,
    "streams": lambda k: Generator(1, stream=k),
    "children": Generator(1).child,
}


@pytest.mark.parametrize("member", FAMILIES.values(), ids=FAMILIES)
def test_neighbouring_generators_are_unrelated(member):
    rows = independence.side_by_side(2**20, [member(k) for k in range(8)])
    assert not failed(independence.correlations("", rows))
    openings = independence.openings(map(member, range(2**12)))
    assert not failed(independence.correlations("", openings))


def test_samples_that_share_their_noise_are_caught(monkeypatch, request):
    fastnoise.install(), request.addfinalizer(fastnoise.uninstall)
    assert not failed(samples.neighbours("ids", 2**16, 2**10))
    block = fastnoise.per_sample
    monkeypatch.setattr(fastnoise, "per_sample", lambda ids, **k: block([i // 2 for i in ids], **k))
    assert failed(samples.neighbours("ids", 2**16, 2**10)) == {"values", "squares", "tails"}


def test_related_generators_are_caught():
    rows = independence.side_by_side(2**16, [Generator(k) for k in (0, 1, 2, 1)])
    assert failed(independence.correlations("", rows)) == {"values", "squares", "tails"}
    openings = independence.openings(Generator(k // 2) for k in range(2**12))
    assert failed(independence.correlations("", openings)) == {"values", "squares", "tails"}


@pytest.mark.parametrize("lag", [1, independence.LAGS[-1]])
def test_an_echo_is_caught(lag):
    echoed = (z + 0.01 * np.roll(z, lag) for z in noise(2**20))
    results = independence.correlations("", independence.lagged(echoed), against_first=True)
    assert failed(results) == {"values"}


def sharing_sizes(count, where):
    """Each value is still exactly normal, and uncorrelated with its neighbour."""
    for z in noise(count):
        a, b = z[2::4], z[3::4]
        b[where(a, b)] = np.copysign(a, b)[where(a, b)]
        yield z


def test_neighbours_that_share_a_size_are_caught():
    flawed = sharing_sizes(2**22, lambda a, b: (abs(a) < 2) & (abs(b) < 2))
    assert failed(independence.correlations("", independence.in_blocks(flawed))) == {"squares"}


def test_neighbours_that_share_only_their_tails_are_caught():
    flawed = sharing_sizes(2**22, lambda a, b: (abs(a) > 3) & (abs(b) < 0.02))
    assert "tails" in failed(independence.correlations("", independence.in_blocks(flawed)))
    assert not independence.beside_tails(sharing_sizes(2**23, lambda a, b: abs(a) > 4), 4).passed


def test_kinds_that_share_their_words_are_caught(monkeypatch):
    def untruncated(x, low, high, generator):
        return fastnoise.normal_(x, generator=generator)

    monkeypatch.setattr(fastnoise, "trunc_normal_", untruncated)
    assert "values" in failed(independence.correlations("", independence.kinds(2**16, 1)))


# Uniforms, truncated normals and permutations

COUNT = 2**18


@pytest.mark.parametrize("dtype", DTYPES)
def test_uniforms_are_uniform(dtype):
    def check(flaw):
        u = map(flaw, noise(COUNT, draw=fastnoise.uniform_, dtype=dtype, low=-3, high=1))
        return failed(bounded.follows("", u, COUNT, stats.uniform(-3, 4), -3, math.nextafter(1, 0)))

    assert not check(lambda u: u)
    assert check(lambda u: np.where(u > 0.9999, 1, u)) == {"out of range"}
    assert "chi-square" in check(lambda u: np.floor(u * 64) / 64)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cut", bounded.TRUNCATIONS, ids=str)
def test_truncated_normals_follow_their_law(cut, dtype):
    x = noise(COUNT, draw=fastnoise.trunc_normal_, dtype=dtype, **cut._asdict())
    assert not failed(bounded.follows("", x, COUNT, cut.law(), cut.low, cut.high))


@pytest.mark.parametrize("cut", bounded.TRUNCATIONS, ids=str)
def test_truncated_normals_invert_their_uniforms(cut, device):
    x = fastnoise.trunc_normal_(torch.empty(2**14, device=device), **cut._asdict(), seed=1)
    x = x.cpu().numpy()
    assert bounded.against_inverse(x, 1, cut).passed
    assert not bounded.against_inverse(x + 2e-6 * cut.sigma, 1, cut).passed


@pytest.mark.parametrize(("low", "high"), [(0, 0.00101), (6, 6.00101), (7, 7.14), (5.3, math.inf)])
def test_bounds_that_float32_only_just_accepts(low, high):
    cut = bounded.Truncation(low, high)
    x = fastnoise.trunc_normal_(torch.empty(2**14), **cut._asdict(), seed=1).numpy()
    assert bounded.against_inverse(x, 1, cut).passed


def test_clipping_is_not_taken_for_truncation():
    x = (z.clip(-2, 2) for z in noise(COUNT))
    results = bounded.follows("", x, COUNT, bounded.Truncation(-2, 2).law(), -2, 2)
    assert failed(results) == {"Kolmogorov-Smirnov", "chi-square"}


def test_permutations_are_equally_likely():
    assert bounded.permutations("", [bounded.randperms(2**12, 4, Generator(1))], 4).passed


def test_uneven_permutations_are_caught():
    (keys,) = noise(2**16, draw=sort_keys_, dtype=torch.int64)
    keys = keys.reshape(-1, 4)
    # The full run sorts keys in batches, which must be what randperm does.
    assert np.array_equal(keys[:50].argsort(), bounded.randperms(50, 4, Generator(1)))
    assert bounded.permutations("", [keys.argsort()], 4).passed
    assert not bounded.permutations("", [(keys >> 60).argsort(kind="stable")], 4).passed  # Ties.
    assert not bounded.permutations("", [keys.argsort() + 1], 4).passed


# Exponentials, Bernoulli, dropout, integers and multinomial


def test_the_other_draws_pass_on_small_samples():
    assert not failed(draws.run(1e-4))


def with_ends(e):
    e[:4] = 1e-8, 1e-8, 18, 18
    return e


NOT_EXPONENTIAL = {
    "wide": (lambda e: e * 1.02, {"Kolmogorov-Smirnov", "chi-square"}),
    "clipped": (lambda e: e.clip(2e-3, 6.9), {"below 0.001", "above 7"}),
    "zero": (lambda e: np.floor(e * 2**12) / 2**12, {"out of range"}),
    "outliers": (with_ends, {"below 1e-05", "below 1e-07", "above 12", "above 17"}),
}


@pytest.mark.parametrize(("flaw", "expected"), NOT_EXPONENTIAL.values(), ids=NOT_EXPONENTIAL)
def test_a_wrong_exponential_is_caught(flaw, expected):
    e = map(flaw, noise(2**20, draw=fastnoise.exponential_))
    assert failed(draws.exponential("", e, 2**20)) >= expected


@pytest.mark.parametrize(("p", "bits"), [(0.1, 4), (1e-4, 10), (1e-8, 16)])
def test_a_rate_from_too_few_bits_is_caught(p, bits):
    ones = (np.floor(u * 2**bits) < p * 2**bits for u in noise(2**20, draw=fastnoise.uniform_))
    assert not draws.rate("", ones, p).passed


def test_a_mask_that_repeats_is_caught():
    (kept,) = noise(2**16, draw=draws.dropout_, p=0.3)
    assert draws.patterns("", [kept], 0.7).passed
    kept[4::32] = kept[::32]
    assert draws.rate("", [kept], 0.7).passed
    assert not draws.patterns("", [kept], 0.7).passed


NOT_UNIFORM = {
    "remainder": (lambda x: x % (3 * 2**62), {"high digits"}),
    "no spare bits": (lambda x: (x.astype(object) * 3 // 4).astype(np.uint64), {"low digits"}),
    "float64": (lambda x: (x * 0.75).astype(np.uint64), {"low digits"}),
    "too wide": (lambda x: x, {"out of range"}),
}


@pytest.mark.parametrize(("flaw", "expected"), NOT_UNIFORM.values(), ids=NOT_UNIFORM)
def test_biased_integers_near_two_to_the_64_are_caught(flaw, expected):
    x = map(flaw, noise(2**16, draw=draws.randint_, dtype=torch.uint64, high=2**64))
    assert failed(draws.integers("", x, 3 * 2**62)) == expected


def test_wrong_categories_are_caught():
    def check(batches):
        return failed(draws.categories("", batches, draws.FEW))

    weights, g = torch.tensor(draws.FEW), Generator(1)
    assert not check(draws.races(2**16, weights, 2, g))
    assert check(np.sort(x) for x in draws.races(2**16, weights, 2, g)) == {"chi-square"}
    assert check(draws.races(2**16, weights + 1e-3, 1, g)) == {"impossible samples"}
    repeats = (x.reshape(-1, 2) for x in draws.choices(2**16, weights, g))
    assert "impossible samples" in check(repeats)
    # A uniform in place of the exponential.
    (u,) = noise(7 * 2**13, draw=fastnoise.uniform_)
    assert check([(draws.FEW / u.reshape(-1, 7)).argmax(1)[:, None]]) == {"chi-square"}


def test_a_rare_category_that_is_lost_is_caught():
    weights = torch.tensor([1, 2.0**-13])
    assert draws.rate("", draws.choices(2**18, weights, Generator(1)), 1 / 8193).passed
    rounded = weights.half().cumsum(0).diff(prepend=torch.zeros(1))
    assert not draws.rate("", draws.choices(2**18, rounded, Generator(1)), 1 / 8193).passed


@pytest.mark.parametrize(
    ("name", "flawed"),
    [
        ("bernoulli_", lambda x, generator: fastnoise.uniform_(x, generator=generator).lt_(0.5)),
        ("exponential_", lambda x, generator: -fastnoise.uniform_(x, generator=generator).log()),
    ],
)
def test_a_later_kind_that_shares_words_is_caught(monkeypatch, name, flawed):
    monkeypatch.setattr(fastnoise, name, flawed)
    assert "values" in failed(independence.correlations("", draws.kinds(2**16, 1)))


# dieharder, and the command


def test_the_words_are_the_streams():
    (w,) = words(1000, Generator(1, stream=2))
    positions = np.arange(1000, dtype=np.uint64)
    assert np.array_equal(w, reference.words(1, 2, positions, reference.PERMUTATION))


def test_the_variates_pass():
    assert failed(variates.run(1e-3)) == set()


def test_flawed_variates_fail():
    x, g, count = torch.full((2**16,), 3.0), Generator(1), 2**20

    def judged(sample, law):
        return failed(variates.fits("", sample, count, law))

    assert "chi-square" in judged(lambda: fastnoise.gamma(x * 1.01, generator=g), stats.gamma(3))
    cut = judged(lambda: fastnoise.poisson(x, generator=g).clamp_min(1), stats.poisson(3))
    assert "lowest cell" in cut
    huge = torch.full((2**16,), 1e15, dtype=torch.float64)
    wide = judged(
        lambda: (fastnoise.poisson(huge, generator=g) - 1e15) * 1.01 + 1e15,
        variates.counts_law(None, 1e15),
    )
    assert "chi-square" in wide
    assert not variates.steady("", lambda f: fastnoise.gamma(x, seed=int(f > 1))).passed
    nearest = torch.full((9999,), 1 + 2**-9).bfloat16()
    assert failed(variates.rounding("", nearest, 1 + 2**-9, 1, 1 + 2**-7)) == {"mean"}


def test_flawed_gradients_fail():
    g = Generator(1)

    def judged(draw, *numbers):
        fits = variates.gradient_fits
        return failed(fits("", draw, variates.share_moments, numbers, torch.float32, 2**15))

    def steeper(a, b):
        x = fastnoise.beta(a, b, generator=g)
        return x + (x - x.detach()) * 0.01

    def only_the_means(a, b):
        return fastnoise.beta(a, b, generator=g).detach() + (a / (a + b) - (a / (a + b)).detach())

    def infinite(a, b):
        return fastnoise.beta(a, b, generator=g) + (a - a.detach()).sqrt()

    mean, square, log = (f"gradient of the {each}" for each in ("mean", "square", "logarithm"))
    assert judged(steeper, 300, 200) == judged(infinite, 2, 5) == {mean, square, log}
    assert judged(only_the_means, 2, 5) == {square, log}


@pytest.mark.skipif(not shutil.which("dieharder"), reason="needs dieharder")
def test_dieharder_passes_the_words_and_fails_a_stuck_bit():
    assert dieharder.dieharder(100, 0, words(2**30, Generator(1))).passed
    assert not dieharder.dieharder(100, 0, (w | 1 for w in words(2**30, Generator(1)))).passed
    with pytest.raises(RuntimeError, match="no result"):
        dieharder.dieharder(100, 0, words(100, Generator(1)))


@pytest.mark.parametrize("last", ["PASSED", "WEAK", "FAILED"])
def test_a_weak_result_is_reported_with_its_outcome(last):
    report = (
        f"  sts_runs|   2|    100000|     100|0.002|   WEAK  \n sts_runs|2|100000|200|0.1|{last}"
    )
    result = dieharder.summary(101, report)
    assert result.criterion.startswith(f"WEAK 0.002 at 100; {last}")
    assert result.passed == (last == "PASSED")


def test_the_command_reports_and_exits_honestly(capsys, monkeypatch):
    arguments = ["--only", "shape", "independence", "--scale", "1e-4"]
    assert command.main(arguments) == 0
    assert "| float32: moment 1 |" in capsys.readouterr().out
    monkeypatch.setitem(command.PARTS, "shape", lambda scale: [at_most("error", math.nan, 1)])
    assert command.main(["--only", "shape"]) == 1
    assert "| error | nan | limit 1 | FAILED |" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        command.main(["--scale", "0"])
    assert "--scale must be a positive number" in capsys.readouterr().err
