"""The exponential's tables, against exact arithmetic."""

import math

import mpmath
import numpy as np
import pytest
import torch

from fastnoise._stream import exponential32, exponential64
from spec import fit, reference
from tests.oracle import expected, key_with_words
from tests.stream.test_stream import PAGE, REAL


def test_the_script_fits_the_committed_tables():
    for row in (0, 288, 289, 319, 320, 321, 500, 640, 641):
        assert fit.exponential_row32(row) == exponential32()[row].tolist()
    for row in (0, 400, 512, 513, 1024, 1025):
        assert fit.exponential_row64(row) == exponential64()[row].tolist()


@pytest.mark.parametrize(
    ("real", "least", "error"), [(np.float32, -9, 2e-6), (np.float64, -33, 1e-14)]
)
def test_every_row_keeps_the_promised_error_at_its_edges_and_middle(real, least, error):
    starts = np.outer(2.0 ** np.arange(least, 31), np.arange(8, 16) / 8).ravel()
    edges = np.append(starts, 2**31).astype(real)
    x = np.concatenate([edges, np.nextafter(edges[1:], real(0)), (edges[1:] + edges[:-1]) / 2])
    t = np.concatenate([x, -x])
    with mpmath.workprec(100):
        for at, got in zip(t.tolist(), reference.exponential_quantile(t).tolist(), strict=True):
            exact = -mpmath.log1p(-at / 2**32) if at > 0 else -mpmath.log(-at / 2**32)
            assert abs(got / exact - 1) < error, at


@pytest.mark.parametrize(("real", "error"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_a_draw_is_the_inverse_cdf_of_its_words(real, error):
    i, stream = np.arange(2000, dtype=np.uint64), 7 ^ reference.EXPONENTIAL
    w = reference.words(1, stream, i)
    if real is np.float32:
        f = (w[i ^ 1] % 256 + 0.5) / 2**8
    else:
        f = (reference.words(1, stream, i, second=True) + 0.5) / 2**32
    with mpmath.workprec(100):
        exact = [
            float(-mpmath.log1p(-(mpmath.mpf(int(a)) + b) / 2**32))
            for a, b in zip(w, f, strict=True)
        ]
    np.testing.assert_allclose(reference.exponential(1, 7, i, real), exact, rtol=error)


def test_the_page_gives_the_extremes():
    single, double = (
        reference.exponential_quantile(np.array([t, -t], real))
        for t, real in ((2.0**-9, np.float32), (2.0**-33, np.float64))
    )
    assert f"| Least `E` | {single[0]:.4g} | {double[0]:.4g} |" in PAGE
    assert f"| Largest `E` | {single[1]:.4g} | {double[1]:.4g} |" in PAGE


def test_forty_rows_give_the_float32_table():
    table = exponential32()
    assert np.array_equal(table[:321], table[np.arange(321).clip(288, 319)])
    for row in range(321, 642):
        octaves, j = divmod(row - 633, 8)
        n, top = -octaves, table[633 + j]
        assert table[row, 0] == reference.fma(np.float32([n]), np.float32(math.log(2)), top[0])
        assert table[row, 1:].tolist() == [float(top[k]) * 2.0 ** (k * n) for k in (1, 2, 3)]


def test_no_coefficient_is_subnormal():  # Those are slow on x86.
    for table in (exponential32(), exponential64()):
        assert np.abs(table[table != 0]).min() >= np.finfo(table.dtype).tiny


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_extreme_words_and_rates_give_neither_zero_nor_infinity(dtype):
    info, x = torch.finfo(dtype), torch.empty(2, dtype=dtype)
    least, most = (key_with_words("exponential", w, w) for w in (0, 2**32 - 1))
    assert expected("exponential", (16 / info.max,), most, x).tolist() == [info.max] * 2
    assert (expected("exponential", (1 / info.tiny,), least, x) > 0).all()
