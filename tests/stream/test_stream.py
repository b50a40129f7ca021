"""The frozen parts: tables, reference and known answers."""

import ast
import hashlib
import math
import random
import re
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from fastnoise import Generator, trunc_normal_, uniform_
from fastnoise._cli import answers
from fastnoise._stream import FOLDER, table32, table64
from spec import fit, reference
from tests.oracle import assert_same_bits, expected, expected_case

REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FROZEN = sorted(path.name for path in FOLDER.iterdir() if path.suffix in (".bin", ".txt"))
PAGE = (Path(__file__).parents[2] / "docs/stream.md").read_text("utf-8")


@pytest.mark.parametrize("name", FROZEN)
def test_frozen_files_have_the_documented_hash(name):
    documented = re.search(rf"`{name}`.*`([0-9a-f]{{64}})`", PAGE)[1]
    assert hashlib.sha256((FOLDER / name).read_bytes()).hexdigest() == documented


def test_the_script_fits_the_committed_tables():
    for row in (0, 171, 319, 320):
        assert fit.row32(row) == pytest.approx(table32()[row].tolist(), rel=2**-24 * (row == 320))
    for row in (0, 300, 511, 512):
        assert fit.row64(row) == table64()[row].tolist()


def test_philox_gives_the_published_answers():
    lines = answers.lines("philox")
    assert len(lines) == 3
    for question, answer in lines:
        seed, *counter = (int(word, 16) for word in question)
        assert [f"{word:08x}" for word in reference.philox(counter, seed)] == answer
    assert reference.words(20111115, 0, np.array([9999], np.uint64)) == 1955073260  # C++26's.


@pytest.mark.parametrize(
    ("key", "words", "single", "double"),
    [
        ((12345, 0, 0), "d1fa3e81 2f7fea51", [0.9162216, -0.8944313], 0.9162216466857858),
        ((12345, 0, 10239), "047ef3b8 14630b77", [-2.1069228, -1.4075222], -2.10692283663658),
        (
            (2**64 - 1, 7, 2**34 - 2),
            "811d0037 842510a9 8e1295cd",
            [0.0109010, 0.0405949, 0.1382310],
            0.010900960018855719,
        ),
        ((12345, 0, 1555107892), "00000000", [-6.2936244], -6.238020033687846),
    ],
)
def test_check_values_of_the_exact_formula(key, words, single, double):
    seed, stream, offset = key
    i = np.arange(offset, offset + len(single), dtype=np.uint64)
    assert " ".join(f"{word:08x}" for word in reference.words(seed, stream, i)) == words
    assert reference.normal(seed, stream, i, np.float32) == pytest.approx(single, rel=0, abs=1e-6)
    assert abs(reference.normal(seed, stream, i, np.float64)[0] - double) <= 1e-14
    assert key in [case[2:5] for case, _ in answers.known_answers()]  # So each back end gives them.


def test_the_reference_gives_the_known_answers():
    cases = list(answers.known_answers())
    assert len(cases) == 56
    for case, answer in cases:
        shape = (len(answer) // (1 + case.dtype.is_complex),)
        assert answers.hex_words(expected_case(case, shape)) == answer, case


def test_children_give_the_known_answers():
    lines = answers.lines("child")
    assert len({tuple(answer) for _, answer in lines}) == 6
    for (seed, stream, *labels), answer in lines:
        child = Generator(int(seed), stream=int(stream)).child(*map(ast.literal_eval, labels))
        assert [f"{child.seed:016x}", f"{child.stream:016x}"] == answer


def test_a_child_is_the_documented_hash():
    message = b"fastnoise child 1" + struct.pack("<QQ", 5, 6)
    message += b"i\2\0\0\0\0\0\0\0-3" + b"s\2\0\0\0\0\0\0\0\xc3\xa9"
    child = Generator(5, stream=6).child(-3, "é")
    assert struct.pack("<QQ", child.seed, child.stream) == hashlib.sha256(message).digest()[:16]


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_references_fma_rounds_once(real):
    rng, eps = np.random.default_rng(0), np.finfo(real).eps
    a, b = (1 + rng.integers(1, 2**12, (2, 500)) * eps).astype(real)
    a[250:] *= eps / 2  # A product just off half a step of c, where rounding twice goes wrong.
    b[250:] = 2 - a[250:] * 2 / eps
    c = np.concatenate([-a[:250] * b[:250], 1 + rng.integers(0, 99, 250) * eps]).astype(real)
    for *inputs, got in zip(a, b, c, reference.fma(a, b, c), strict=True):
        x, y, z = (Fraction(float(value)) for value in inputs)
        near = [got, np.nextafter(got, real(9)), np.nextafter(got, real(-9))]
        assert got == min(near, key=lambda value: abs(Fraction(float(value)) - (x * y + z)))


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_clamps_are_the_nearest_values_inside_the_bounds(dtype):
    def step(x, towards):
        return torch.nextafter(*torch.tensor([x, towards], dtype=torch.float64).to(dtype)).item()

    # Each range is a few steps wide, so that a thousand draws reach both its ends.
    info, rng = torch.finfo(dtype), random.Random(0)
    points = [0.0, 1.0, -1.0, -2.0, 0.1, 0.5, 1e-6, *(rng.uniform(-3, 3) for _ in range(25))]
    for point in points:
        width = max(abs(point), info.tiny) * info.eps * rng.uniform(3, 6)
        for low, high in ((point, point + width), (point - width, point)):
            x = uniform_(torch.empty(1000, dtype=dtype), low, high, seed=1)
            assert step(x.min().item(), -math.inf) < low <= x.min().item()
            assert x.max().item() == step(high, -math.inf) < high
            trunc_normal_(x, high - low, mean=low, low=low, high=high, seed=1)
            assert step(x.min().item(), -math.inf) < low <= x.min().item()
            assert x.max().item() <= high < step(x.max().item(), math.inf)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_any_bounds_give_the_documented_constants(dtype):
    rng, x = random.Random(1), torch.empty(64, dtype=dtype)
    pairs = [(rng.uniform(-3, 0), rng.uniform(0.1, 3)) for _ in range(10)]
    for low, high in [*pairs, (-1.0, -0.0), (-0.0, 1e-6), (5.0, 6.0)]:
        want = expected("uniform", (low, high), (1, 0, 0), x)
        assert_same_bits(uniform_(x, low, high, seed=1), want)
    cuts = [(rng.uniform(0.2, 2), rng.uniform(-1, 1), *pair) for pair in pairs]
    cuts += [(1, 0, 5, 6), (1, 0, -math.inf, -3), (1, -0.0, -math.inf, math.inf), (0, 0.3, -1, 1)]
    for sigma, mean, low, high in cuts:
        want = expected("truncated", (sigma, mean, low, high), (1, 0, 0), x)
        assert_same_bits(trunc_normal_(x, sigma, mean=mean, low=low, high=high, seed=1), want)
