"""The kinds that have a constant of their own: their words and their known answers."""

import itertools
import re

import numpy as np
import torch

from fastnoise._cli.answers import hex_words
from fastnoise._stream import FOLDER
from spec import reference, variates
from tests.oracle import expected, key_with_words, kind_constant, read_question
from tests.stream.test_stream import PAGE

KINDS = ("bernoulli", "integers", "exponential", "race", "choice")
VARIATES = "gamma", "beta", "dirichlet", "poisson", "binomial", "log_normal", "cauchy", "geometric"


def test_the_constants_are_the_documented_hashes():
    documented = dict(re.findall(r"(?m)^\| `(\w+)` \| `(0x[0-9A-F]{16})` \|", PAGE))
    assert tuple(documented) == (*KINDS, *VARIATES, "rounding")
    for name, constant in documented.items():
        assert (
            int(constant, 16)
            == kind_constant(name)
            == (vars(reference) | vars(variates))[name.upper()]
        )


def test_no_two_kinds_meet_in_streams_that_count_up_or_down():
    first = [0, *map(kind_constant, (*KINDS, "rounding"))]
    for a, b in itertools.combinations(first, 2):
        assert 2**56 < a ^ b < 2**64 - 2**56
    salted = [kind_constant(name) * (2 * j + 1) % 2**64 for name in VARIATES for j in range(32)]
    for a, b in itertools.combinations(first + salted, 2):
        assert 2**40 < a ^ b < 2**64 - 2**40


def test_a_key_can_be_found_for_any_words():
    seed, stream, offset = key_with_words("race", 0, 2**32 - 1, seed=2**64 - 3)
    i = np.array([offset, offset + 1], np.uint64)
    assert reference.words(seed, stream ^ reference.RACE, i).tolist() == [0, 2**32 - 1]


def test_the_reference_gives_the_known_answers():
    lines = re.findall(
        r"(?m)^draw (.*) : (.*)$", (FOLDER / "known_answers_2.txt").read_text("utf-8")
    )
    assert len(lines) == 146
    for question, answer in lines:
        draw, scalars, key, dtype, given = read_question(question.split())
        old = torch.empty(len(answer.split()), dtype=dtype) if given is None else given
        assert hex_words(expected(draw, scalars, key, old)) == answer.split(), question
