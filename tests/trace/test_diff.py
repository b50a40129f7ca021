"""`fastnoise diff` names the first draw that differs, and why."""

import json
import random
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

import fastnoise
from fastnoise._cli import main


@pytest.fixture
def diff(capsys):
    def run(*folders):
        """The exit status, the text and the report."""
        capsys.readouterr()
        status = main(["diff", *map(str, folders)])
        text = capsys.readouterr().out
        assert main(["diff", "--json", *map(str, folders)]) == status
        return status, text, json.loads(capsys.readouterr().out)

    return run


def steps(planted=lambda: None, size=4, p=0.5, rate=1.0, kind=torch.randn, count=50):
    g = fastnoise.Generator(1)
    for step in range(count):
        if step == 30:
            planted() if planted.__code__.co_argcount == 0 else planted(g)
        late = step >= 30
        x = (kind if late else torch.randn)(size if late else 4)
        functional.dropout(x, p if late else 0.5)
        fastnoise.poisson(torch.full((50,), rate if late else 1.0), generator=g)


def test_equal_runs(traced, diff):
    status, text, report = diff(traced(steps), traced(steps))
    assert (status, report["ok"], report["draws"]) == (0, True, 150)
    assert text.startswith("All 150 draws are the same.\nIf the runs differ, the cause lies in")


@pytest.mark.parametrize(
    ("change", "cause", "draw"),
    [
        ({"planted": lambda: torch.rand(7)}, "extra", 91),
        ({"planted": lambda: [torch.randn(5) for _ in range(9)]}, "extra", 91),
        ({"planted": lambda: fastnoise.rand(2, seed=1)}, "extra", 91),
        ({"planted": lambda: iter(DataLoader([0]))}, "extra", 91),
        ({"count": 51}, "extra", 151),
        ({"size": 5}, "shape", 91),
        ({"p": 0.1}, "numbers", 92),
        ({"kind": torch.rand}, "draw", 91),
        ({"planted": lambda: torch.manual_seed(1)}, "seed", 91),
        ({"planted": lambda g: setattr(g, "offset", 0)}, "offset", 93),
        ({"rate": 2.0}, "outcomes", 93),
        ({"planted": lambda: np.random.rand()}, "numpy", 129),
        ({"planted": lambda: random.random()}, "python", 129),
    ],
)
def test_each_cause(traced, diff, change, cause, draw):
    runs = [traced(steps), traced(lambda: steps(**change))]
    for changed in (1, 0):
        status, text, report = diff(*runs)
        found = report["difference"]
        assert (status, found["cause"], found["draw"]) == (1, cause, draw)
        assert found["run"] == (changed if cause == "extra" else None)
        assert f"draw {draw} of process main" in text
        assert f"{__file__}:" in text
        runs.reverse()


@pytest.mark.gpu
def test_a_gpu_run_that_lacked_match_cpu(traced, diff):
    def program(device, seed=0):
        torch.manual_seed(seed), torch.rand(2), fastnoise.rand(3, seed=1, device=device)
        torch.randn(3, device=device)

    def cause(*runs):
        found = diff(*runs)[2]["difference"]
        return found and (found["cause"], found["draw"])

    cpu, gpu = traced(program, "cpu"), traced(program, "cuda")
    assert cause(cpu, gpu) == cause(gpu, traced(program, "cpu", match_cpu=True)) == ("device", 3)
    assert "--match-cpu" in diff(cpu, gpu)[1]
    assert cause(cpu, matched := traced(program, "cuda", match_cpu=True)) is None
    assert cause(gpu, matched) == ("options", 3)
    assert f"match_cpu=False in {gpu} but True in {matched}" in diff(gpu, matched)[1]
    assert cause(cpu, traced(program, "cuda", 1)) == ("seed", 1)


def test_other_options_are_blamed_only_where_they_matter(traced, diff):
    def program(size):
        torch.rand(size), list(DataLoader(range(4), shuffle=True))

    plain, matched = traced(program, 2), traced(program, 2, match_cpu=True)
    assert diff(plain, matched)[2]["difference"]["cause"] == "options"
    assert "keep_cpu_generators=True in" in diff(plain, matched)[1]
    assert diff(plain, traced(program, 3, match_cpu=True))[2]["difference"]["cause"] == "shape"


def test_an_extra_draw_like_the_next_is_found_by_its_line(traced, diff):
    extra = lambda: torch.randn(4)  # noqa: E731
    _, text, report = diff(traced(steps), traced(steps, extra))
    assert (report["difference"]["cause"], report["difference"]["run"]) == ("extra", 1)
    assert "as early as draw 91" in text
    assert report["difference"]["other_lines"][0] == 91
    assert [*report] == ["ok", "runs", "draws", "processes", "difference", "cut", "uncovered"]
    fields = ["process", "draw", "cause", "records", "run", "other_lines", "settings"]
    assert [*report["difference"]] == fields
    assert f":{extra.__code__.co_firstlineno}." in text


@pytest.mark.parametrize(("module", "cause"), [(np.random, "numpy"), (random, "python")])
def test_a_shape_that_comes_from_an_unseeded_generator(tmp_path, diff, module, cause):
    for seed in (1, 2):
        torch.manual_seed(0), module.seed(seed), fastnoise.install(trace=tmp_path / str(seed))
        steps(), torch.rand(int(module.random() * 1000)), steps()
        fastnoise.uninstall()
    found = diff(tmp_path / "1", tmp_path / "2")[2]["difference"]
    assert (found["cause"], found["draw"]) == (cause, 151)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_workers(traced, diff):
    def program(batch=lambda: torch.rand(2), workers=2, start=None):
        options = {
            "num_workers": workers,
            "worker_init_fn": start,
            "multiprocessing_context": "fork",
        }
        list(DataLoader(range(4), collate_fn=lambda _: batch(), **options))

    def found(**change):
        difference = diff(traced(program), traced(lambda: program(**change)))[2]["difference"]
        return difference and (difference["cause"], difference["process"])

    assert found() is None
    assert found(start=lambda k: k and torch.rand(9)) == ("extra", "main-at1-worker1of2")
    assert found(start=lambda _: np.random.seed()) == ("numpy", "main-at1-worker0of2")
    assert found(workers=1)[0] == "process"
    for more_or_fewer in (lambda: (torch.rand(2), torch.rand(2)), lambda: 0):  # Each looks alike.
        assert found(batch=more_or_fewer) == ("extra", "main-at1-worker0of2")
    seeds = (lambda _: np.random.seed(1), lambda _: np.random.seed(2))
    runs = [traced(program, np.random.rand, 1, start) for start in seeds]  # torch draws nothing.
    assert diff(*runs)[2]["difference"]["cause"] == "numpy"


def test_a_killed_run_is_compared_as_far_as_it_goes(traced, diff):
    whole, killed = traced(steps), traced(steps)
    lines = (killed / "main.jsonl").read_bytes().splitlines(keepends=True)
    (killed / "main.jsonl").write_bytes(b"".join(lines[:41]) + lines[41][:30])
    status, text, report = diff(whole, killed)
    assert (status, report["cut"]) == (0, [{"run": str(killed), "process": "main", "draws": 40}])
    assert f"{killed} ends after 40 draws" in text
    assert "arithmetic" not in text
    assert diff(traced(lambda: (torch.rand(1), steps())), killed)[0] == 1


def test_one_process_is_rank_0_and_a_launcher_is_left_out(traced, diff):
    plain, launched = traced(steps), traced(steps)
    (launched / "main.jsonl").rename(launched / "rank0.jsonl")
    (traced(random.random) / "main.jsonl").rename(launched / "main.jsonl")
    (plain / "metrics.jsonl").write_text('{"loss": 1}\n')
    assert diff(plain, launched)[0] == 0
    (traced(steps) / "main.jsonl").rename(launched / "rank1.jsonl")
    assert diff(plain, launched)[2]["difference"]["process"] == "rank1"


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (None, "is not a folder"),
        (b"", "holds no trace"),
        (b"\xff\x00", "is not a fastnoise trace"),
        (b'{"loss": 1}\n', "is not a fastnoise trace"),
        (b"[1]\n", "is not a fastnoise trace"),
        (b'{"fastnoise trace": 3}\n', "upgrade fastnoise"),
        (b'{"fastnoise trace": 1}\n{"draw": 1}\n', "is damaged"),
        (b'{"fastnoise trace": 1}\nrubbish\n', "is damaged"),
    ],
)
def test_what_is_not_a_trace(traced, tmp_path, capsys, content, text):
    if content is not None:
        (tmp_path / "bad").mkdir()
        (tmp_path / "bad/main.jsonl").write_bytes(content)
    with pytest.raises(SystemExit) as stop:
        main(["diff", str(traced(steps)), str(tmp_path / "bad")])
    assert (stop.value.code, text in capsys.readouterr().err) == (2, True)
