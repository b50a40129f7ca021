"""`diff --resumed` compares a resumed run with an unbroken one, from where they meet."""

import copy
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

import fastnoise
from tests.trace.test_processes import as_version_1, in_turn

BATCHES = 4


def train(
    states, start=0, lost=(), end=12, seed=0, each_epoch=None, noise=np.random.rand, **loading
):
    """Saves each step's states, or goes on from those of step `start`, apart from those `lost`."""
    torch.manual_seed(seed), torch.nn.Linear(2, 2)
    own, order = fastnoise.Generator(1), fastnoise.data.RandomSampler(range(BATCHES), seed=0)
    restorers = {"torch": torch.set_rng_state, "numpy": np.random.set_state}
    restorers["own"] = own.load_state_dict

    def restore():
        [restorers[name](states[start][name]) for name in restorers if name not in lost]

    step, position = start, start % BATCHES * ("position" not in lost)
    if start and not start % BATCHES:
        restore()
    for epoch in range(start // BATCHES * ("epoch" not in lost), 9):
        order.set_epoch(epoch)
        each_epoch and each_epoch(epoch)
        batches = iter(DataLoader(range(BATCHES), sampler=[*order][position:], **loading))
        if step == start and start % BATCHES:
            restore()
        for _ in batches:
            functional.dropout(torch.ones(3)), fastnoise.rand(2, generator=own), noise()
            step, position = step + 1, 0
            now = {"torch": torch.get_rng_state(), "numpy": np.random.get_state()}
            states.setdefault(step, now | {"own": copy.copy(own.state_dict())})
            if step == end:
                return end == 12 and fastnoise.rand(1, seed=0)  # Even a wrong resume ends alike.


@pytest.fixture
def verdict(traced, diff):
    def run(start, both=None, **changes):
        states, both = {}, both or {}
        whole = traced(lambda: train(states, **both))
        resumed = traced(lambda: train(states, start, **both | changes))
        status, text, report = diff("--resumed", whole, resumed)
        return report["difference"]["cause"] if status == 1 else (status, text, report)

    return run


@pytest.mark.parametrize("start", [1, 4, 6, 11])
def test_a_correct_resume(verdict, start):
    status, text, report = verdict(start)
    assert (status, report["uncovered"]) == (0, [])
    assert report["draws"] == 2 * (12 - start) + 2 * ((12 - start) // BATCHES) + 1
    assert report["skipped"] == [2 + 2 * start + 2 * -(-start // BATCHES), 2 + 2 * (start != 4)]
    assert "meet, after {} draws of the first and {} of the".format(*report["skipped"]) in text


def test_without_the_option_it_is_a_difference(traced, diff):
    status, text, _ = diff(traced(train, states := {}), traced(train, states, 4))
    assert (status, "pass --resumed" in text) == (1, True)


@pytest.mark.parametrize("start", [4, 6, 11])
@pytest.mark.parametrize("lost", [["torch"], ["own"], ["numpy"], ["torch", "own", "epoch"]])
def test_a_generator_that_was_not_restored(verdict, start, lost):
    assert verdict(start, lost=lost) == ("numpy" if lost == ["numpy"] else "resume")


@pytest.mark.parametrize(("start", "lost"), [(4, "epoch"), (6, "position"), (10, "position")])
def test_data_that_is_repeated(verdict, start, lost):
    assert verdict(start, lost=[lost]) in ("order", "resume")


def test_the_order_counts_where_the_steps_draw_nothing(traced, diff):
    def program(items):
        list(DataLoader(range(4), sampler=items))

    whole = traced(program, [0, 1, 2, 3])
    assert diff("--resumed", whole, traced(program, [2, 3]))[0] == 0
    assert diff("--resumed", whole, traced(program, [0, 1]))[2]["difference"]["cause"] == "order"


def test_repeating_the_first_steps_noise_is_not_meeting_there(traced, diff):
    def program(start, restored):
        if not start:  # A validation before training, as Lightning has.
            list(DataLoader(range(3)))
        own = fastnoise.Generator(1)
        own.offset = 2 * start * restored
        for _ in DataLoader(range(6), sampler=range(start, 6)):
            fastnoise.rand(2, generator=own)

    whole = traced(program, 0, False)
    assert diff("--resumed", whole, traced(program, 4, True))[0] == 0
    assert diff("--resumed", whole, traced(program, 4, False))[2]["difference"]["cause"] == "resume"


def test_wrong_steps_are_found_though_the_next_epoch_is_seeded_afresh(verdict):
    assert verdict(6, {"each_epoch": torch.manual_seed})[0] == 0
    assert verdict(6, {"each_epoch": torch.manual_seed}, lost=["torch"]) == "resume"


def test_other_initial_weights_are_reported_and_are_no_difference(verdict):
    status, text, _ = verdict(6, seed=1)
    assert (status, "only if the checkpoint replaces them" in text) == (0, True)


def test_runs_that_end_at_other_steps_differ(verdict):
    assert verdict(4, {"end": 11}, end=10) == verdict(4, {"end": 11}, end=14) == "extra"


@pytest.mark.parametrize("side", [0, 1])
def test_either_run_may_have_been_killed(traced, diff, side):
    runs = traced(train, states := {}), traced(train, states, 6)
    lines = (file := runs[side] / "main.jsonl").read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:-14]))
    status, _, report = diff("--resumed", *runs)
    assert (status, report["skipped"], report["draws"] > 4) == (3, [18, 4], True)
    assert report["cut"][0]["draws"] == report["skipped"][side] + report["draws"]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_workers(verdict):
    def loading(noise):
        return {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": noise}

    augmented = loading(lambda _: torch.rand(2))
    status, _, report = verdict(4, augmented)
    assert (status, report["processes"], report["uncovered"]) == (0, 3, [])
    assert verdict(4, augmented, collate_fn=lambda _: torch.rand(3)) == "shape"
    assert verdict(6, augmented) == verdict(6, loading(lambda _: np.random.rand())) == "workers"
    assert verdict(2, augmented) == "workers"  # It repeats the noise of the first batches.
    status, _, report = verdict(6, loading(None))
    assert (status, report["uncovered"]) == (0, [])
    status, text, _ = verdict(6, loading(lambda batch: fastnoise.rand(2, seed=batch[0])))
    assert (status, "began before the runs meet" in text) == (0, True)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_training_in_a_child(traced, diff):
    traced(train, states := {})

    def run(*given):
        return traced(in_turn, (lambda: train(states, *given), None))

    whole = run()
    assert [diff("--resumed", whole, run(6, lost))[0] for lost in ([], ["torch"])] == [0, 1]


def test_version_1_is_refused(traced, diff, capsys):
    with pytest.raises(SystemExit):
        diff("--resumed", as_version_1(traced(train, {})), traced(train, {}))
    assert "needs traces of version 2" in capsys.readouterr().err
