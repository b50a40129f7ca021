"""`make gpu-tune` from start to finish, on a simulated GPU whose clock the test controls."""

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
    assert "| normal float32 2^13, odd offset | 512.0 | 512.0 | 1.0 | none |" in lines
    winner = "| 512.0 | 128.0 | 1.0 | 1.0.0's choices (4.00x) |"
    assert f"| normal float32 2^13, channels_last {winner}" in lines
    assert "    512.0 1.000x FP64 multiplies" in lines


def test_it_takes_an_input_and_bytes(monkeypatch, capsys):
    monkeypatch.setattr(tune, "candidates", in_use)
    cases = [Case("dropout", torch.bfloat16, 12), Case("bernoulli", torch.uint8, 12)]
    assert tune.main(["--turns=1"], SimulatedGpu(), cases) == 0
    assert capsys.readouterr().out.count("| 256.0 | 256.0 | 1.0 | none |") == 2


@pytest.mark.gpu
@pytest.mark.kernels
def test_it_compares_attentions_tiles(monkeypatch, capsys):
    other = tune.attention.Tiles(64, 32, 4, 2)
    monkeypatch.setattr(tune.attention.works, "__defaults__", ([other],))
    case = tune.attention.Case("forward", 64, (1, 1, 64))
    assert tune.main(["--turns=1", "--all"], None, [case]) == 0
    assert f"x {other}" in capsys.readouterr().out


def in_use(variant, arch):
    """Under both names, so that nothing new is compiled."""
    first = candidates.candidates(variant, arch)[0]
    return first, first._replace(name=candidates.RELEASED)


def test_wrong_bits_stop_it():
    kernel = cpu.load()
    kernels = {"right": kernel, "wrong": lambda job, seed, *rest: kernel(job, seed + 1, *rest)}
    with pytest.raises(RuntimeError, match="'wrong' gives wrong bits"):
        tune.check(SimulatedGpu, SMALL[0], kernels)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_case_fills_its_tensor_and_each_candidate_fits_the_source(case):
    out = torch.full((2**14,), 99, dtype=case.dtype)
    cpu.load()(case.job(out), *tune.KEY)
    may_stay = case.operation in ("add", "poisson")
    assert (out != 99).float().mean() > 0.5 if may_stay else (out != 99).all()
    listed = candidates.candidates(case.variant, 90)
    assert len({each.name for each in listed}) == len(listed)
    assert all(each.tuning.threads // 32 % each.tuning.team == 0 for each in listed)
    edited = [each.sources(case.variant) for each in listed if each.edit]
    assert listed[0].sources(case.variant) not in edited
