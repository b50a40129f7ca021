"""Graphs name an operation by a code and a flag, whose meanings never change."""

import pytest
import torch

from fastnoise._engine.operation import BY_CODE, Operation, Request
from fastnoise._engine.operators.encoding import encode
from fastnoise._operations import bernoulli, counts, dropout, gamma, normal


@pytest.mark.parametrize(
    ("code", "if_false", "if_true"),
    [
        (0, normal.NORMAL, normal.SAMPLE),
        (5, bernoulli.BERNOULLI, dropout.MASK),
        (8, dropout.DROPOUT, dropout.DROPOUT),
        (14, gamma.GAMMA, gamma.TORCH_GAMMA),
        (15, gamma._SIGNED_BETA, gamma.BETA),
        (21, counts.TORCH_BINOMIAL, counts.BINOMIAL),
    ],
)
def test_what_a_stored_pair_means(code, if_false, if_true):
    assert (BY_CODE[code, False], BY_CODE[code, True]) == (if_false, if_true)


def test_every_operation_comes_back_from_a_graph():
    for operation in BY_CODE.values():
        request = Request(operation, (), (None,) * len(operation.operands))
        assert encode(request).request().operation is operation


@pytest.mark.parametrize("flag", [None, False, True])
def test_no_operation_can_take_the_pair_of_another(flag):
    with pytest.raises(AssertionError, match="graph_flag"):
        Operation("uniform", (torch.float32,), tuple, tuple, graph_flag=flag)
