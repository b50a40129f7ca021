"""`diff` pairs the right processes, and knows which of their draws count."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they fork")


def fork():
    return multiprocessing.get_context("fork")


def in_turn(*children):
    """Each child is a function and a name."""
    for target, name in children:
        (child := fork().Process(target=target, name=name)).start()
        child.join()


def draw(size):
    return lambda: torch.rand(size)


def cause(diff, *runs):
    status, _, report = diff(*runs)
    return report["difference"]["cause"] if status == 1 else status


def use(seed):
    seed is None or random.seed(seed)
    return random.random()


def in_a_pool(seed, context=None):
    with (context or fork()).Pool(1) as pool:
        pool.map(use, [seed])


def in_another_librarys_pool(seed):
    in_a_pool(seed, pytest.importorskip("multiprocess").get_context("fork"))


def killed_after_its_answer(seed):
    ours, theirs = fork().Pipe()
    child = fork().Process(target=lambda: (theirs.send(use(seed)), signal.pause()), daemon=True)
    child.start(), ours.recv(), child.kill(), child.join()


def in_a_process(seed):
    in_turn((lambda: use(seed), None))


def in_a_bare_fork(seed):
    if not (child := os.fork()):
        use(seed), os._exit(0)
    os.waitpid(child, 0)


@pytest.mark.parametrize(
    "program",
    [in_a_pool, in_another_librarys_pool, killed_after_its_answer, in_a_process, in_a_bare_fork],
)
def test_pythons_generator_in_a_forked_child(traced, diff, program):
    seeded = traced(program, 1)
    assert cause(diff, seeded, traced(program, 1)) == 0
    assert cause(diff, seeded, traced(program, 2)) == "python"
    assert cause(diff, traced(program, None), traced(program, None)) == "python"


def one_number(_):
    return torch.rand(1).item()


def test_a_pool_that_was_killed_equals_one_that_ended(traced, diff):
    def program(tasks, is_killed):
        with fork().Pool(1) as pool:
            pool.map(one_number, range(tasks)), pool.map(use, [0])
            is_killed or (pool.close(), pool.join())

    def killed(tasks):
        """Whether a pool's process gets to write its end is a race, so it is taken away here."""
        file = next((folder := traced(program, tasks, True)).glob("*process*"))
        lines = file.read_text().splitlines(keepends=True)
        last = max(place for place, line in enumerate(lines) if "pending" in line)
        file.write_text("".join(lines[: last + 1]))
        return folder

    assert cause(diff, killed(1), traced(program, 1, False)) == 0
    assert cause(diff, killed(1), killed(100)) == "extra"


def test_a_process_that_draws_nothing_renumbers_no_other(traced, diff):
    first, second = (draw(1), None), (draw(2), None)
    plain = traced(in_turn, first, second)
    for idle in (int, lambda: np.random.seed(3)):
        assert cause(diff, plain, traced(in_turn, *[(idle, None)] * 8, first, second)) == 0
    assert cause(diff, plain, traced(in_turn, second, first)) == "shape"
    assert cause(diff, plain, traced(in_turn, first, second, second)) == "process"


def test_processes_are_matched_by_their_names(traced, diff):
    actor, critic = (draw(1), "actor/1"), (draw(2), "critic 1")
    plain = traced(in_turn, actor, critic)
    assert cause(diff, plain, traced(in_turn, critic, actor)) == 0
    assert (
        cause(diff, plain, traced(in_turn, (draw(1), "critic 1"), (draw(2), "actor/1"))) == "shape"
    )
    # A name may hold something that is new in each run.
    assert cause(diff, plain, traced(in_turn, (draw(1), "job 4711"), critic)) == 0


@pytest.mark.parametrize(
    "stop", [lambda: 1 / 0, lambda: sys.exit(2), lambda: os.kill(os.getpid(), signal.SIGKILL)]
)
def test_a_child_that_fails_has_broken_off(traced, diff, stop):
    def program(between):
        in_turn((lambda: (torch.rand(1), use(0), between(), torch.rand(1)), None))

    assert cause(diff, traced(program, int), traced(program, stop)) == 3


def loading(batches, ahead=2, noise=lambda: torch.rand(2), kind=DataLoader):
    options = {"num_workers": 2, "prefetch_factor": ahead, "multiprocessing_context": "fork"}
    loader = kind(range(400), collate_fn=lambda _: noise() is None, shuffle=True, **options)
    for _ in itertools.islice(loader, batches):
        pass


def stateful(*arguments, **options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(*arguments, **options)


@pytest.mark.parametrize("kind", [DataLoader, stateful])
@pytest.mark.parametrize("noise", [lambda: torch.rand(2), np.random.rand])
def test_workers_count_as_far_as_the_program_took_their_batches(traced, diff, noise, kind):
    few = traced(loading, 2, 1, noise, kind)
    status, _, report = diff(few, traced(loading, 2, 50, noise, kind))
    assert (status, report["uncovered"]) == (0, [])
    status, text, report = diff(few, many := traced(loading, 200, 1, noise, kind))
    assert (status, report["difference"]["cause"]) == (1, "batches")
    assert f"the program in {many} took more batches" in text


def test_more_batches_with_no_noise_are_no_difference(traced, diff):
    assert cause(diff, traced(loading, 2, 1, int), traced(loading, 20, 1, int)) == 0


def test_a_workers_file_that_lacks_batches_has_broken_off(traced, diff):
    whole, short = traced(loading, 20), traced(loading, 20)
    file = next(short.glob("*worker1*"))
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:5]))
    assert cause(diff, whole, short) == 3


def test_a_run_that_was_killed_while_it_loaded(traced, diff):
    whole, killed = traced(loading, 20), traced(loading, 2)
    lines = (file := killed / "main.jsonl").read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:-2]))
    assert cause(diff, whole, killed) == 3


def as_version_1(folder):
    """Drops what release 1 did not write."""
    for file in folder.iterdir():
        header, *records = map(json.loads, file.read_text().splitlines())
        header = {name: header[name] for name in ("run", "ranks", "numpy", "python")}
        records = [
            {
                name: value
                for name, value in each.items()
                if name not in ("parameters", "arithmetic")
            }
            for each in records
            if each.keys() & {"draw", "generators", "batch", "end"}
        ]
        file.unlink()
        if "process" not in file.name or any("draw" in each for each in records):
            lines = [
                json.dumps(each) + "\n" for each in ({"fastnoise trace": 1} | header, *records)
            ]
            file.with_name(file.name.replace("_actor", "")).write_text("".join(lines))
    return folder


def test_version_1_compares_equal(traced, diff):
    def program(batches=4):
        torch._standard_gamma(torch.tensor(2.0)), in_a_pool(1), in_turn((draw(1), "actor"))
        killed_after_its_answer(1), loading(batches)

    old = as_version_1(traced(program))
    assert cause(diff, old, new := traced(program)) == cause(diff, new, old) == 0
    assert "do not show whether the program took" in diff(old, traced(program, 99))[1]


def test_a_python_that_the_trace_does_not_reach_is_reported(traced, diff):
    def program(*command):
        subprocess.run(command, check=True)

    folder = traced(program, sys.executable, "-c", "pass")
    assert "does not reach" in diff(folder, folder)[1]
    assert diff(folder := traced(program, "true"), folder)[2]["uncovered"] == []
