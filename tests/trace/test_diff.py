"""`fastnoise diff` names the first draw that differs, and why."""

import random
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

import fastnoise
from fastnoise._trace.compare import compare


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
    fields = ["ok", "runs", "draws", "processes", "difference", "cut", "uncovered"]
    assert [*report] == [*fields, "warnings", "samples", "skipped"]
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
    assert (status, report["cut"]) == (3, [{"run": str(killed), "process": "main", "draws": 40}])
    assert f"{killed} ends after 40 draws" in text
    assert not report["ok"]
    assert ("arithmetic" in text, "are the same" in text) == (False, False)
    assert diff(traced(lambda: (torch.rand(1), steps())), killed)[0] == 1


def test_one_process_is_rank_0_and_a_launcher_is_left_out(traced, diff):
    plain, launched = traced(steps), traced(steps)
    (launched / "main.jsonl").rename(launched / "rank0.jsonl")
    (traced(random.random) / "main.jsonl").rename(launched / "main.jsonl")
    (plain / "metrics.jsonl").write_text('{"loss": 1}\n')
    assert diff(plain, launched)[0] == 0
    (traced(steps) / "main.jsonl").rename(launched / "rank1.jsonl")
    assert diff(plain, launched)[2]["difference"]["process"] == "rank1"


def one(value, device):
    return torch.tensor(value, device=device)


def half(device):
    return torch.full((4,), 0.5, device=device)


laws = torch.distributions
# Each takes 0.25 or 0.2501, and a device. Draws of four values seldom show that in their outcomes.
WITH_A_NUMBER = {
    "gamma": lambda n, d: fastnoise.gamma(n),
    "beta": lambda n, d: fastnoise.beta(half(d), n),
    "poisson": lambda n, d: fastnoise.poisson(n),
    "binomial's prob": lambda n, d: fastnoise.binomial(half(d) * 4, n),
    "binomial's count": lambda n, d: fastnoise.binomial(round(n * 1e4), half(d) * 0),
    "sigma": lambda n, d: fastnoise.normal_(half(d), one(n, "cpu")),
    "mean": lambda n, d: fastnoise.normal_([half(d), half(d)], mean=one(n, d).double()),
    "added": lambda n, d: fastnoise.add_normal_(half(d), one(n, "cpu")),
    "p": lambda n, d: half(d).bernoulli_(one(n, "cpu")),
    "bound": lambda n, d: fastnoise.trunc_normal_(half(d), high=n),
    "NumPy's bound": lambda n, d: fastnoise.trunc_normal_(half(d), low=np.float64(n)),
    "Normal": lambda n, d: laws.Normal(one(0.0, d), one(n, d)).sample((3,)),
    "Gamma": lambda n, d: laws.Gamma(one(n, d), 1.0).sample((3,)),
    "our Normal": lambda n, d: fastnoise.Normal(half(d), one(n, d).requires_grad_()).rsample(),
    "torch's own": lambda n, d: torch.poisson(one(n, "cpu"), generator=torch.Generator()),
}
WITH_A_TENSOR = {
    "dirichlet": lambda n, d: fastnoise.dirichlet(one([1, 2, n], d)),
    "Beta": lambda n, d: laws.Beta(one(1.0, d), one(n, d)).sample((3,)),
    "gamma's": lambda n, d: fastnoise.gamma(one([[1, n], [2, 3]], d).T),
}


@pytest.mark.parametrize("name", [*WITH_A_NUMBER, *WITH_A_TENSOR])
def test_every_argument_that_changes_values_counts(traced, diff, device, name, each_way):
    draw = (WITH_A_NUMBER | WITH_A_TENSOR)[name]
    first, again, other = (traced(draw, n, device) for n in (0.25, 0.25, 0.2501))
    status, _, report = diff(first, again)
    assert (status, report["draws"], report["uncovered"]) == (0, 1, [])
    status, text, report = diff(first, other)
    cause = "numbers" if name in WITH_A_NUMBER else "parameters"
    assert (status, report["difference"]["cause"]) == (1, cause)
    calls = [line.partition("test_diff.py")[2] for line in text.splitlines()[1:3]]
    assert calls[0] != calls[1]


def test_a_lone_upper_bound_is_not_a_lower_one(traced, diff):
    def program(*bounds):
        torch.empty(2).random_(*bounds, generator=torch.Generator())

    assert diff(traced(program, 5), traced(program, 5, None))[0] == 1


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda p, g: torch.multinomial(p, 50, True, generator=g), "outcomes"),
        (lambda p, g: torch.bernoulli(p, generator=g), "outcomes"),
        (lambda p, g: torch.empty(50).bernoulli_(p, generator=g), "outcomes"),
        (lambda p, g: torch.poisson(p, generator=g), "outcomes"),
        (lambda p, g: torch.binomial(p * 0 + 9, p, generator=g), "outcomes"),
        (lambda p, g: laid_out(p).uniform_(generator=g), "draw"),
        (lambda p, g: laid_out(p).long().random_(generator=g), "draw"),
    ],
)
def test_other_values_from_one_state_of_a_cpu_generator(traced, diff, draw, cause):
    def program(start):
        results.append(draw(torch.linspace(start, 1 - start, 50), torch.Generator()))

    results = []
    first, again, other = (traced(program, start) for start in (0, 0, 1))
    assert not torch.equal(results[0], results[2])
    assert (diff(first, again)[0], diff(first, other)[2]["difference"]["cause"]) == (0, cause)


def laid_out(p):
    return torch.zeros(3, 3).T if p[0] else torch.zeros(3, 3)


@pytest.mark.parametrize("name", ["gamma", "beta", "sigma", "Gamma", "dirichlet"])
def test_compiled_code_records_the_same_arguments(traced, diff, name):
    draw = (WITH_A_NUMBER | WITH_A_TENSOR)[name]
    compiled = torch.compile(draw, backend="aot_eager")
    first = traced(compiled, 0.25, "cpu")
    status, _, report = diff(traced(draw, 0.25, "cpu"), first)
    assert (status, report["uncovered"]) == (0, [])
    assert diff(first, traced(compiled, 0.2501, "cpu"))[0] == 1


def test_replay_has_its_sigma(traced, diff):
    def program(sigma):
        with fastnoise.patch(fastnoise.replay.Generator(0, "T4")):
            torch.empty(3).normal_(0, sigma)

    assert [diff(traced(program, 1), traced(program, n))[0] for n in (1, 2)] == [0, 1]


def test_the_same_noise_with_other_arithmetic_is_reported_once(traced, diff):
    def program(dtype=torch.float32, mean=0.0, last=1):
        for _ in range(3):
            torch.normal(torch.tensor([1, mean], dtype=dtype))
        torch.rand(last)

    plain = traced(program)
    for other, name in (
        (traced(program, torch.float64), "dtype"),
        (traced(program, None, 2.0), "mean"),
    ):
        status, text, report = diff(plain, other)
        assert (status, report["draws"], len(report["uncovered"])) == (0, 4, 1)
        assert (
            f"draw 1 of process main has the same noise in both runs, but another {name}," in text
        )
    assert diff(plain, traced(program, torch.float64, 2.0, 2))[2]["difference"]["draw"] == 4
    runs = [traced(lambda d=d: torch.randn(2, dtype=d)) for d in (torch.float32, torch.complex64)]
    assert diff(*runs)[0] == 1


class Noisy(torch.nn.Module):
    def forward(self, x):
        return fastnoise.randn_like(x)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: torch.poisson(torch.ones(2**16 + 1)), "only up to the 65,536th"),
        (lambda: fastnoise.gamma(torch.ones(2**16 + 1)), "only up to the 65,536th"),
        (lambda: torch.vmap(fastnoise.gamma, randomness="different")(torch.ones(2, 2)), "vmap"),
        (lambda: torch.empty(2).uniform_(3, 3), "did not suit its dtype"),
        (lambda: torch.export.export(Noisy(), (torch.ones(2),)).module(), "exported program"),
    ],
)
def test_what_a_trace_cannot_vouch_for_is_reported(traced, diff, program, message):
    _, text, report = diff(folder := traced(program), folder)
    assert (len(report["uncovered"]), message in text, "cause lies" in text) == (1, True, False)


@pytest.mark.parametrize(("change", "cause"), [({"seed": 9}, "seed"), ({"offset": 9}, "offset")])
def test_a_later_row_is_blamed_for_what_differs_in_it(traced, diff, change, cause):
    def program(seed=3, offset=0):
        rows = [fastnoise.Generator(1), fastnoise.Generator(seed, offset=offset)]
        fastnoise.randn(2, 3, generator=rows)

    _, text, report = diff(traced(program), traced(lambda: program(**change)))
    assert report["difference"]["cause"] == cause
    assert "row 1, seed 0x3, stream 0x0, offset 0" in text


def test_a_key_for_very_many_rows_has_a_line_of_bounded_length(traced):
    def program(last):
        seeds = torch.full((2**17 + 9,), -1)
        seeds[-1] = last
        fastnoise.randn(len(seeds), seed=seeds)

    found = compare([traced(program, 1), traced(program, 2)]).difference
    assert (found.cause, len(found.records[0]["key"])) == ("seed", 3 * 2**17 + 3)


@pytest.mark.parametrize("use", [random.random, np.random.rand, lambda: np.random.randint(9)])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_generator_that_was_used_before_install_is_reported(tmp_path, diff, use, seed):
    for run, before in enumerate([int, int, use]):
        # NumPy starts with an unseeded state of this kind.
        (
            torch.manual_seed(0),
            random.seed(seed),
            np.random.set_state(np.random.RandomState(seed).get_state()),
        )
        before(), fastnoise.install(trace=tmp_path / str(run)), fastnoise.uninstall()
    assert diff(tmp_path / "0", tmp_path / "1")[2]["uncovered"] == []
    assert "used before the trace began" in diff(tmp_path / "0", tmp_path / "2")[1]
