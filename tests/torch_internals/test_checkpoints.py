"""On a torch that has not been tested, an experiment shows whether checkpoints are recognised."""

import pytest
import torch
from torch.utils import checkpoint

import fastnoise
from fastnoise._torch import checkpoints, names


@pytest.fixture(autouse=True)
def _untested_torch(monkeypatch):
    monkeypatch.setattr(checkpoints, "TESTED", False)
    checkpoints._recognised.cache_clear()
    yield
    checkpoints._recognised.cache_clear()


def gradient(wrapper, **key):
    x = torch.ones(3, requires_grad=True)
    y = wrapper(lambda x: x * fastnoise.randn(3, **key), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def rename(monkeypatch, function, name):
    """Renames `function`, or the one of this name inside it."""

    def renamed(code):
        if getattr(code, "co_name", None) != name:
            return code
        return code.replace(co_name="other")

    code = renamed(function.__code__)
    monkeypatch.setattr(
        function, "__code__", code.replace(co_consts=(*map(renamed, code.co_consts),))
    )


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        *((each, True) for each in ("2.11.0", "2.14.1+cu130", "2.13.0+cpu")),
        *((each, False) for each in ("2.17.0", "2.17.0.dev20261201+cu130", "2.14.0a0+git1f2")),
        *((each, False) for each in ("2.14.0rc1", "2.110.0", "2.1.1", "12.11.0", "2.14")),
    ],
)
def test_which_releases_count_as_tested(version, is_tested):
    assert names.is_tested(version) is is_tested


def test_the_experiment_passes_and_moves_nothing():
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        gradient(checkpoint.checkpoint, generator=fastnoise.Generator(0))
    assert checkpoints._recognised()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["recompute_fn", "backward", "forward"])
def test_a_renamed_function_is_noticed(monkeypatch, name):
    functions = [*vars(checkpoint).values(), *vars(checkpoint.CheckpointFunction).values()]
    for function in (getattr(each, "__func__", each) for each in functions):
        if type(function) is type(rename) and function.__module__ == checkpoint.__name__:
            rename(monkeypatch, function, name)
    with pytest.raises(RuntimeError, match="cannot recognise activation checkpointing"):
        gradient(checkpoint.checkpoint, generator=fastnoise.Generator(0))
    gradient(checkpoint.checkpoint)
    gradient(checkpoint.checkpoint, seed=1)
    gradient(fastnoise.checkpoint, generator=fastnoise.Generator(0))
