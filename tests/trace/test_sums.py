"""A trace holds the numbers that a draw reads from its table of terms."""

import pytest
import torch

import fastnoise


def summed(number):
    fastnoise.add_normal_sum_(torch.ones(3), [1, 2**62 + number], [0.1, 0.2])


def added(number):
    with fastnoise.per_sample([4, 5], seed=0, step=0):
        summed(0)
        fastnoise.add_normal_(torch.ones(2, 3), alpha=torch.tensor(0.5), rounding_seed=number)


@pytest.mark.parametrize(("program", "name"), [(summed, "seeds"), (added, "rounding_seed")])
def test_another_seed_is_a_difference(traced, diff, program, name):
    first = traced(program, 1)
    assert diff(first, traced(program, 1))[0] == 0
    status, text, _ = diff(first, traced(program, 2))
    assert (status, f"{name}=" in text) == (1, True)
