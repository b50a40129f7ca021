import sys
import time

import psutil
import pytest

import gpu_check
import launch_kernels
from fastnoise import _backends
from fastnoise._backends.job import CODES, VARIANTS, Variant
from tests import targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses process groups")


def test_a_step_that_overruns_is_ended_with_all_that_it_started(tmp_path):
    step = gpu_check.Step(["sh", "-c", "sleep 60 & echo $!; wait"])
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
    assert gpu_check.run(gpu_check.Step([command]), tmp_path / "log", 10).startswith(verdict)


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
