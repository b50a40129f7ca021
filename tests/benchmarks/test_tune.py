"""`make gpu-tune` from start to finish, on a simulated GPU whose clock the test controls."""

from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from benchmarks.tune import __main__ as tune
from benchmarks.tune import candidates
from benchmarks.tune.cases import CASES, Case
from fastnoise._backends import cpu
from tests import simulated_cuda

SMALL = [Case("normal", torch.float32, 13, layout) for layout in ("odd offset", "channels_last")]


class SimulatedGpu:
    """A launch takes as many microseconds as its block has threads."""

    name, arch, device, most_draws = "Simulated", 90, torch.device("cpu"), 1

    def __init__(self):
        self.compiler, self.machine = simulated_cuda.compiler(90), simulated_cuda.Machine((90, 1))

    def load(self, variant, tuning, program):
        return self.machine.load(variant, compiled=program, **tuning._asdict())

    def works(self):
        return True

    def timer(self, work):
        launches = self.machine.driver.launches
        launches.clear()
        work()
        time = sum(launch.block[0] for launch in launches) or 1
        return lambda: time


def keep(monkeypatch, *words):
    """Compiling every candidate would take minutes."""

    def some(variant, arch):
        listed = candidates.candidates(variant, arch)
        named = (next((c for c in listed if word in c.name), None) for word in words)
        return [*listed[:2], *filter(None, named)]

    monkeypatch.setattr(tune, "candidates", some)


def test_it_checks_times_and_names_the_winners(monkeypatch, capsys):
    keep(monkeypatch, "FP64")
    assert tune.main(["--turns=3", "--all"], SimulatedGpu(), SMALL) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[-2].startswith("| normal float32 2^13, odd offset | 512.0 | 512.0 | 1.0 |")
    assert "FP64 multiplies (512.0, 1.00x)" in lines[-2]
    winner = "| 512.0 | 128.0 | 1.0 | 1.0.0's choices (128.0, 4.00x);"
    assert lines[-1].startswith(f"| normal float32 2^13, channels_last {winner}")


def test_it_takes_an_input_and_bytes(monkeypatch, capsys):
    monkeypatch.setattr(tune, "candidates", in_use)
    cases = [Case("dropout", torch.bfloat16, 12), Case("bernoulli", torch.uint8, 12)]
    assert tune.main(["--turns=1"], SimulatedGpu(), cases) == 0
    assert capsys.readouterr().out.count("| 256.0 | 256.0 | 1.0 | none |") == 2


@pytest.mark.gpu
@pytest.mark.kernels
def test_it_compares_attentions_tiles(monkeypatch, capsys):
    other = tune.attention.Tiles(64, 32, 4, 2)
    monkeypatch.setattr(tune.attention, "SHAPES", [other, other._replace(keys=33)])
    case = tune.attention.Case("forward", 64, (1, 1, 64))
    assert tune.main(["--turns=1", "--all"], None, [case]) == 0
    *_, winners, left_out, _ = capsys.readouterr().out.split("|")
    assert str(other) in winners
    assert "keys=33" in left_out


def in_use(variant, arch):
    """Under both names, so that nothing new is compiled."""
    first = candidates.candidates(variant, arch)[0]
    return first, first._replace(name=candidates.RELEASED)


class Spoiled(SimulatedGpu):
    """The CPU's kernel stands for each candidate, but the `bad`th that is loaded goes wrong."""

    def __init__(self, fault, bad):
        self.fault, self.bad, self.loaded, self.compiler = fault, bad, 0, mock.Mock()

    def load(self, *_):
        self.loaded += 1
        kernel, is_bad = cpu.load(), self.loaded == self.bad
        if is_bad and self.fault != "wrong bits":
            raise RuntimeError(self.fault)
        # The guard's keys are not the tuner's, so this passes the guard.
        return lambda job, seed, *rest: kernel(job, seed + (is_bad and seed == tune.KEY[0]), *rest)

    def works(self):
        return self.fault != "illegal address"

    def timer(self, work):
        return lambda: 1


@pytest.mark.parametrize("fault", ["wrong bits", "too many registers"])
@pytest.mark.parametrize(("bad", "status"), [(3, 0), (1, 1)])
def test_a_bad_candidate_is_named_and_the_run_goes_on(capsys, fault, bad, status):
    assert tune.main(["--rehearse"], Spoiled(fault, bad), SMALL) == status
    first, second = capsys.readouterr().out.splitlines()[-2:]
    name = candidates.candidates(SMALL[0].variant, 90)[bad - 1].name
    assert f"| none | {name} (RuntimeError: " in first
    assert fault in first
    assert second.endswith("channels_last | 1.0 | 1.0 | 1.0 | none |  |")


def test_after_a_fault_on_the_gpu_a_new_process_goes_on(monkeypatch, capsys):
    def call(command):
        return tune.main(command[3:], Spoiled("nothing", 0), SMALL)

    monkeypatch.setattr(tune.subprocess, "call", call)
    assert tune.main(["--rehearse"], Spoiled("illegal address", 5), SMALL) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if "normal float32" in line]
    assert ["odd offset" in rows[0], len(rows)] == [True, 2]
    assert rows[1].endswith("| none | 1.0.0's choices (it faulted on the GPU) |")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_case_fills_its_tensor_and_each_candidate_fits_the_source(case):
    out = torch.full((2**14,), 99, dtype=case.dtype)
    cpu.load()(case.job(out), *tune.KEY)
    may_stay = case.operation in ("add", "added", "sum", "poisson")
    assert (out != 99).float().mean() > 0.5 if may_stay else (out != 99).all()
    listed = candidates.candidates(case.variant, 90)
    assert len({each.name for each in listed}) == len(listed)
    assert all(each.tuning.threads // 32 % each.tuning.team == 0 for each in listed)
    edited = [each.sources(case.variant) for each in listed if each.edit]
    assert listed[0].sources(case.variant) not in edited
