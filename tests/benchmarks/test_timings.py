"""How the benchmarks record their timings, and what the report makes of them."""

import json
import sys
from unittest import mock

import pytest
import torch

from benchmarks import report, test_speed
from benchmarks.row import OURS, TORCH, Row, plain, zeros
from fastnoise import _backends

ROW = Row("fill", "2^2", torch.float32, zeros(4), plain(fastnoise=torch.sin, torch=torch.cos))


def test_a_back_end_that_fell_back_fails_ours_and_records_nothing(monkeypatch):
    def time(name):
        benchmark, timings = mock.Mock(stats={"median": 1.0}), []
        given = "cpu", torch.get_num_threads(), ROW, name, 0
        test_speed.test_speed(benchmark, lambda **timing: timings.append(timing), *given)
        return [timing["contender"] for timing in timings]

    assert time(OURS) == [OURS]
    monkeypatch.setitem(_backends.failures, ("cuda", torch.device("cuda:0")), "no NVRTC")
    assert time(TORCH) == [TORCH]
    with pytest.raises(AssertionError, match="a slower way"):
        time(OURS)


def test_the_report_takes_a_run_that_was_cut_short_and_repeated(tmp_path, monkeypatch, capsys):
    usual = {"device": "H100", "dtype": "float32", "threads": 2, "turn": 0, "case": "fill"}
    usual |= {"cpu": "Xeon", "cores": 2, "width": "AVX2", "versions": "torch 2"}
    taken = [("2^6", OURS, 9), ("2^6", TORCH, 3), ("2^6", OURS, 2), ("2^9", TORCH, 1)]
    lines = (json.dumps(usual | {"size": s, "contender": c, "seconds": t}) for s, c, t in taken)
    (path := tmp_path / "timings.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "argv", ["report", "--print", str(path)])
    report.main()
    text = capsys.readouterr().out
    assert text.startswith("Timed on one H100, driven by Xeon (2 logical cores, AVX2). torch 2.")
    assert "| fill | 2^6 | float32 | 2.00 s | 3.00 s | 1.50x |" in text
    assert "2^9" not in text
