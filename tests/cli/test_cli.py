import hashlib
import itertools
import json
import os
import subprocess
import sys

import pytest
import torch

from fastnoise import _backends, _install
from fastnoise.__main__ import main
from fastnoise._backends import cpu
from fastnoise._backends.job import CODES, DTYPE_CODES, VARIANTS, Variant
from fastnoise._cli import answers, reports, timing
from tests import targets
from tests.oracle import expected

NOTHING = hashlib.sha256().hexdigest()


def run(*args, **environment):
    command = [sys.executable, "-m", "fastnoise", *args]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_verify_ends_in_lines_to_compare(capsys):
    assert main(["verify"]) == 0
    *checks, fourth, third, second, last = capsys.readouterr().out.splitlines()
    assert last == f"fastnoise stream 1 sha256 {answers.expected_digest()}"
    assert second == f"fastnoise stream 1 part 2 sha256 {answers.expected_digest(2)}"
    assert third == f"fastnoise stream 1 part 3 sha256 {answers.expected_digest(3)}"
    assert fourth == f"fastnoise stream 1 part 4 sha256 {answers.expected_digest(4)}"
    assert [line.split()[1:] for line in checks[: len(cpu.PATHS)]] == [
        [f"cpu-{path}", "ok"] for path in cpu.PATHS
    ]


@pytest.mark.parametrize(
    ("name", "fault", "text"),
    [
        ("expected_digest", lambda _: "0" * 64, "the digest is"),
        ("expected_digest", lambda part: NOTHING if part == 1 else "0", "the digest_2 is"),
        ("hex_words", lambda _: ["0"], "known answers differ, first Case(draw='normal'"),
        ("multinomial", lambda x, *_, **__: x, "known answers differ, first Case(draw='multi"),
        ("digest", lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_verify_fails_honestly(monkeypatch, capsys, name, fault, text):
    monkeypatch.setattr(answers, "LONG_DRAWS", {part: [] for part in answers.FILES})
    monkeypatch.setattr(answers, "expected_digest", lambda _: NOTHING)
    monkeypatch.setattr(answers, name, fault)
    assert main(["--json", "verify"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["digest"], report["digest_2"]) == (False, None, None)
    assert text in report["checks"][0]["problem"]


class NoFloat64(torch.overrides.TorchFunctionMode):
    """Makes "cpu:1" a device that refuses as MPS does."""

    DEVICE = torch.device("cpu:1")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        wide = kwargs.get("dtype") in (torch.float64, torch.complex128)
        if wide and kwargs.get("device") == self.DEVICE:
            raise TypeError("the MPS framework doesn't support float64")
        return function(*args, **kwargs)


def test_verify_skips_only_what_a_device_cannot_hold(monkeypatch):
    monkeypatch.setattr(reports, "_devices", lambda: [NoFloat64.DEVICE])
    monkeypatch.setattr(reports, "_present", lambda _: ["cpu"])
    tensor, there = answers.Case.tensor, set()

    def spy(case, shape, device):
        there.update([case.dtype] * (device == NoFloat64.DEVICE))
        return tensor(case, shape, device)

    monkeypatch.setattr(answers.Case, "tensor", spy)
    with NoFloat64():
        report, text = reports.verify()
    assert text[0].endswith("ok (skipped float64 and complex128, which this device cannot hold)")
    assert report["checks"][0]["skipped"] == ["float64", "complex128"]
    assert report["digest"] == answers.expected_digest()
    every = {case.dtype for part in answers.FILES for case, _ in answers.known_answers(part)}
    assert there == every - {torch.float64, torch.complex128}


def from_the_oracle(case, shape):
    """The second digest is the SHA-256 of these, for LONG_DRAWS[2]. That takes over a minute."""
    draw, scalars, old = case.draw, case.scalars, case.tensor(shape, targets.CPU)
    if draw == "bernoulli_tensor":
        draw, scalars, old = "bernoulli", (old,), old.to(*scalars)
    if draw == "multinomial":
        scalars, old = scalars[:2], old.view(scalars[2], -1)
    return answers.little_endian(expected(draw, scalars, case[2:5], old))


def test_the_second_digests_draws_start_as_the_oracle_says(device):
    for case, shape in answers.LONG_DRAWS[2]:
        if len(shape) == 1 and case.offset % 2:
            shape = shape if case.draw == "multinomial" else (100,)
            if case.draw != "multinomial" or case.dtype == torch.float32:
                assert answers.little_endian(case.run(shape, device)) == from_the_oracle(
                    case, shape
                )


def test_the_digests_reach_every_kernel(monkeypatch):
    reached, choose = set(), _backends.choose
    monkeypatch.setattr(_backends, "choose", lambda d, v: reached.add(v) or choose(d, v))
    with targets.no_shortcut():
        for case, shape in itertools.chain(*answers.LONG_DRAWS.values()):
            case.run(shape if case.draw == "multinomial" else (9, 7)[: len(shape)], targets.CPU)
    sort_keys = Variant(CODES["permutation"], DTYPE_CODES[torch.int64], True)  # Short, on a GPU.
    assert reached | {sort_keys} == set(VARIANTS)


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


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs it on one device with small tensors. torch takes 6 us, and ours 3, or 2 if installed."""
    cases, times = timing.cases, itertools.cycle([6.0, 3.0])

    def small(device):
        for case in cases(device):
            yield case._replace(shape=(*(min(size, 2) for size in case.shape[:-1]), 64))

    def once(call, *_):
        call()
        return next(times) - (_install._undo is not None)

    def run(device):
        monkeypatch.setattr(reports, "_devices", lambda: [device])
        status = main(["bench"])
        return status, capsys.readouterr().out.splitlines()[1:-1]

    monkeypatch.setattr(timing, "cases", small)
    monkeypatch.setattr(timing, "microseconds", once)
    return run


def test_a_call_is_timed():
    assert timing.microseconds(lambda: None, targets.CPU, 0.001) > 0


def test_bench_reports_each_case(bench, device):
    status, rows = bench(device)
    assert (status, [row.split()[-1] for row in rows]) == (0, ["2.00x"] * 8 + ["3.00x"])
    assert ["attention" in rows[-2], "step under install" in rows[-1]] == [True, True]
    assert _install._undo is None


def test_bench_gives_no_time_for_a_back_end_that_fell_back(bench, monkeypatch):
    monkeypatch.setitem(_backends.failures, ("cuda", targets.CPU), "no NVRTC")
    status, rows = bench(targets.CPU)
    assert status == 1
    assert [row.partition("FAILED: ")[2] for row in rows] == ["cuda fell back: no NVRTC"] * 9


def test_bench_names_attention_that_goes_by_chunks(bench, monkeypatch):
    monkeypatch.setitem(_backends.failures, ("attention", targets.CPU), "no Triton")
    status, rows = bench(targets.CPU)
    assert (status, ", by chunks" in rows[-2], rows[-2].split()[-1]) == (0, True, "2.00x")


def test_bench_goes_on_after_a_case_that_does_not_fit(bench, monkeypatch):
    def too_large(_):
        raise torch.OutOfMemoryError("out of memory\nand some advice")

    monkeypatch.setattr(timing, "_adds", too_large)
    status, rows = bench(targets.CPU)
    assert status == 1
    assert [row.endswith("FAILED: out of memory") for row in rows] == ["add_" in r for r in rows]
