import sys
import time
import types

import psutil
import pytest

import gpu_check
import launch_kernels
from fastnoise import _backends
from fastnoise._backends.job import CODES, VARIANTS, Variant
from tests import targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses process groups")


def test_a_step_that_overruns_is_ended_with_all_that_it_started(tmp_path):
    step = gpu_check.Step(1, ["sh", "-c", "sleep 60 & echo $!; wait"])
    assert gpu_check.run(step, tmp_path / "log", 0.5) == "FAILED (out of time)"
    child = int((tmp_path / "log").read_text())
    for _ in range(100):
        try:
            if psutil.Process(child).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail("the step's child is still running")


@pytest.mark.parametrize(
    ("command", "verdict"), [("true", "passed"), ("false", "FAILED"), ("absent-tool", "skipped")]
)
def test_verdicts(tmp_path, command, verdict):
    assert gpu_check.run(gpu_check.Step(1, [command]), tmp_path / "log", 10).startswith(verdict)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Steps take all of their limits, on a clock of the test's. It returns those that it ran."""
    now, ran = [0], []
    limits = {"first": 300, "bad": 100, "long": 400, **dict.fromkeys("abc", 300), "last": 10}
    steps = {name: gpu_check.Step(limit, [name]) for name, limit in limits.items()}

    def run(step, log, limit):
        assert limit >= step.limit
        now[0] += step.limit
        ran.extend(step.command)
        log.write_text("## first: is no heading\n")
        return "FAILED (out of time)" if step.command == ["bad"] else "passed"

    def command(*named, is_limited=True):
        ran.clear()
        return ran, gpu_check.check(steps, list(named), tmp_path / "report.md", is_limited)

    monkeypatch.setattr(gpu_check, "run", run)
    monkeypatch.setattr(gpu_check, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    return command


def test_each_command_goes_on_from_the_last_until_the_budget_is_spent(command):
    left = "failed: bad\nnot run yet: long, a, b, c, last (run it again)"
    assert command() == (["first", "bad"], left)
    assert [command()[0].copy() for _ in range(3)] == [["long"], ["a"], ["b"]]
    ran, problems = command()
    assert (ran, problems.endswith("c, last (the budget is spent; --no-limits goes on)")) == ([], 1)
    assert command(is_limited=False) == (["c", "last"], "failed: bad")
    assert command() == ([], "failed: bad")


def test_a_named_step_runs_again(command):
    command()
    assert command("first") == (["first"], "")


def test_every_step_fits_a_command_and_the_first_eight_fit_the_budget_at_their_slowest(tmp_path):
    steps = gpu_check.steps(tmp_path)
    limits = [step.limit for step in steps.values()]
    assert max(limits) <= gpu_check.COMMAND
    assert sum(limits[:8]) <= gpu_check.BUDGET
    assert {"keys", "verify", "bench-fills", "bench-attention", "bench-steps"} < {*list(steps)[:8]}
    paths = [word for word in steps["keys"].command if word.startswith("tests/")]
    assert [(gpu_check.ROOT / path).exists() for path in paths] == [True, True]


def test_an_unknown_step_is_refused(capsys):
    with pytest.raises(SystemExit):
        gpu_check.main(["memchek"])
    assert "memcheck" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_caller_chooses_the_steps_and_the_folder(tmp_path, monkeypatch):
    tool = tmp_path / "compute-sanitizer"
    tool.write_text('#!/bin/sh\necho "$@" $PYTORCH_NO_CUDA_MEMORY_CACHING; exit 1\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    assert gpu_check.main(["racecheck", "info", f"--report={tmp_path}/new"]) == "failed: racecheck"
    first, second = (tmp_path / "new/report.md").read_text().split("## ")[1:]
    assert first.startswith("racecheck: FAILED")
    assert "--tool racecheck" in first
    assert "tools.launch_kernels 1" in first
    assert second.startswith("info: passed")
    assert "cuda:0" in second


@pytest.mark.gpu
def test_the_sanitizers_script_launches_every_kernel():
    launched = set()

    def noting(name, load):
        def load_noting(device, variant):
            kernel = load(device, variant)
            return lambda *job: (launched.add((name, variant)), kernel(*job))

        return load_noting

    with targets.serving({name: noting(name, load) for name, load in _backends.LOADERS.items()}):
        launch_kernels.main()
    assert launched == {(name, variant) for name in ("cuda", "triton") for variant in VARIANTS}
    assert ("cuda", Variant(CODES["dropout"], 2, False)) in launched
