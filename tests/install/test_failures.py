"""A call that fails moves nothing, and a fault of fastnoise's own is never hidden."""

import contextlib
import os
import subprocess
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
from torch.nn import functional

import fastnoise
from fastnoise._engine.operation import Operation
from fastnoise._install import fallback
from fastnoise._install.table import Kind, row_of
from fastnoise._torch import dispatcher
from tests import targets

from .calls import OPERATORS, arguments, assert_same, call, past_float32, seeded

NAN = torch.tensor([1.0, torch.nan])
REFUSED = [
    lambda **g: torch.multinomial(NAN, 1, **g),
    lambda **g: torch.poisson(-torch.ones(2), **g),
    lambda **g: torch.ones(2).uniform_(2, 1, **g),
    lambda **g: torch.ones(2).geometric_(2.0, **g),
    lambda **g: torch.ones(1).expand(2).normal_(**g),
]


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("scope", ["install", "patch"])
def test_an_internal_error_is_not_taken_for_a_refusal(monkeypatch, error, scope):
    def constants(*_):
        raise error("a fault")

    draws = [lambda: torch.rand(2), lambda: torch.normal(0.0, torch.ones(2))]
    draws.append(lambda: torch.randn(2, generator=torch.Generator()))
    if scope == "install":
        fastnoise.install(keep_cpu_generators=False)
        draws.append(lambda: functional.dropout(torch.ones(2)))
    monkeypatch.setattr(Operation, "constants", constants)
    with targets.no_shortcut(), fastnoise.patch() if scope == "patch" else contextlib.nullcontext():
        for draw in draws:
            with pytest.raises(error, match="a fault"):
                draw()


def test_writing_to_an_expanded_tensor_takes_no_key(installed, device, each_way):
    tried = 0
    for name, operator in OPERATORS.items():
        if row_of(operator.name()).kind is Kind.COMPOSITE or "dropout" in name:
            continue
        for written in dispatcher.written(operator):
            given, state = arguments(name, device), torch.get_rng_state()
            given[written] = given[written][..., :1].expand_as(given[written])
            with pytest.raises(RuntimeError, match="single memory location"):
                call(name, given)
            assert torch.equal(torch.get_rng_state(), state), name
            tried += 1
    assert tried > 20


@pytest.mark.parametrize("scope", ["default", "generator", "patch"])
def test_a_refused_draw_does_not_undo_another_threads(scope):
    """The other thread draws at the start of every Python call that the refused draw makes."""
    given = {} if scope == "default" else {"generator": torch.Generator()}
    seen, refused = [], REFUSED[4:] if scope == "patch" else REFUSED

    def draw():
        seen.append(torch.empty((), dtype=torch.int64).random_(**given).item())

    def interrupt(frame, event, _):
        if event == "call":
            (other := threading.Thread(target=draw)).start()
            other.join()

    if scope != "patch":
        fastnoise.install()
    for refuse in refused:
        with fastnoise.patch() if scope == "patch" else contextlib.nullcontext():
            sys.setprofile(interrupt)
            try:
                with pytest.raises(RuntimeError):
                    refuse(**given)
            finally:
                sys.setprofile(None)
        draw()
    assert len(set(seen)) == len(seen) > 20


def test_the_fallback_uses_the_key_that_it_takes_if_another_thread_came_first(installed):
    on_cpu = fallback._on_cpu
    want, state = seeded(lambda: (torch.rand(1), past_float32())[1])
    intruders = [lambda: torch.rand(1), lambda: None]
    with mock.patch.object(fallback, "_on_cpu", lambda *a: (intruders.pop(0)(), on_cpu(*a))[1]):
        assert_same(seeded(past_float32), (want, state))


@pytest.mark.parametrize("mean", [0.5, torch.zeros(3, 4)])
def test_normal_resizes_an_out_as_torch_does(mean):
    def outcome(std, shape):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                result = torch.normal(mean, std, out=torch.empty(shape)).shape
            except RuntimeError:
                result = None
        return result, sum("was resized" in str(each.message) for each in said)

    stds = [torch.ones(3, 4), *[2.0] * torch.is_tensor(mean)]
    cases = [(std, shape) for std in stds for shape in [(5,), (4,), (3, 4), (2, 3, 4)]]
    want = [outcome(*case) for case in cases]
    fastnoise.install()
    assert [outcome(*case) for case in cases] == want


def test_warnings_point_at_the_users_line_and_name_fastnoise(installed):
    with pytest.warns(Warning, match="fastnoise") as said:
        torch.normal(0.0, torch.ones(3), out=torch.empty(5))
    assert [each.filename for each in said] == [__file__]


def test_uninstall_while_another_thread_is_inside_a_kernel():
    program = """
import sys, threading, torch, fastnoise
inside, uninstalled, results = threading.Event(), threading.Event(), []

def pause(frame, event, _):
    if event == "call" and "_install" in frame.f_code.co_filename:
        sys.setprofile(None), inside.set(), uninstalled.wait()

def run(draw):
    sys.setprofile(pause)
    results.append(draw().shape)

x = torch.ones(9)
for draw in lambda: torch.dropout(x, 0.5, True), lambda: x.uniform_(1, 1), x.bernoulli:
    fastnoise.install(), inside.clear(), uninstalled.clear()
    (thread := threading.Thread(target=run, args=[draw])).start()
    inside.wait(), fastnoise.uninstall(), uninstalled.set(), thread.join()
assert results == [(9,)] * 3, results
"""
    scribbling = os.environ | {"MALLOC_PERTURB_": "165", "PYTHONMALLOC": "malloc"}
    subprocess.run([sys.executable, "-c", program], env=scribbling, check=True, timeout=100)


def test_a_renamed_dtensor_factory_costs_only_its_own_feature():
    program = """
import pytest, torch, fastnoise
from fastnoise._install import sharded
sharded.DTENSOR_FACTORY += "_renamed"
fastnoise.install(strict=True)
import torch.distributed.tensor
with pytest.raises(RuntimeError, match="_renamed"):
    torch.distributed.tensor.randn(3)
torch.manual_seed(0); want = fastnoise.randn(3); torch.manual_seed(0)
assert torch.equal(torch.randn(3), want)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
