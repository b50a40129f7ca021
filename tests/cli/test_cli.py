import json
import os
import subprocess
import sys

import pytest
import torch

from fastnoise.__main__ import main
from fastnoise._backends import cpu
from fastnoise._cli import answers, timing
from tests import targets


def run(*args, **environment):
    command = [sys.executable, "-m", "fastnoise", *args]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_verify_ends_in_one_line_to_compare(capsys):
    assert main(["verify"]) == 0
    *checks, last = capsys.readouterr().out.splitlines()
    assert last == f"fastnoise stream 1 sha256 {answers.expected_digest()}"
    assert [line.split()[1:] for line in checks[: len(cpu.PATHS)]] == [
        [f"cpu-{path}", "ok"] for path in cpu.PATHS
    ]


@pytest.mark.parametrize(
    ("name", "fault", "text"),
    [
        ("expected_digest", lambda: "0" * 64, "the digest is"),
        ("hex_words", lambda _: ["0"], "known answers differ"),
        ("digest", lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_verify_fails_honestly(monkeypatch, capsys, name, fault, text):
    monkeypatch.setattr(answers, "LONG_DRAWS", answers.LONG_DRAWS[-1:])
    monkeypatch.setattr(answers, name, fault)
    assert main(["--json", "verify"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["digest"]) == (False, None)
    assert text in report["checks"][0]["problem"]


def test_info_says_why_a_back_end_was_passed_over(capsys):
    with targets.serving_cpu({"cuda": lambda *_: 1 / 0}):
        assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["torch"] == torch.__version__
    assert report["devices"][0]["backend"] == f"cpu-{cpu.PATHS[0]}"
    assert "cuda failed: ZeroDivisionError" in report["devices"][0]["why"]


def test_the_environment_forces_a_back_end():
    absent = "cpu-avx2" if "neon" in cpu.PATHS else "cpu-neon"
    done = run("info", FASTNOISE_BACKEND=absent)
    assert (done.returncode, "cannot run" in done.stdout) == (1, True)
    assert "FASTNOISE_BACKEND must be one of" in run("info", FASTNOISE_BACKEND="gpu").stderr


@pytest.mark.parametrize(("args", "status"), [(["--help"], 0), ([], 2), (["verify", "--fast"], 2)])
def test_usage(capsys, args, status):
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code == status
    assert "usage: fastnoise" in "".join(capsys.readouterr())


def test_bench_reports_each_case(monkeypatch, capsys):
    times = iter([6.0, 2.0] * 99)

    def once(call, *_):
        call()
        return next(times)

    assert timing.microseconds(lambda: None, targets.CPU, 0.001) > 0
    monkeypatch.setattr(timing, "microseconds", once)
    assert main(["bench"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("cpu ")]
    assert [row.split()[-1] for row in rows] == ["3.0x"] * 4
