"""A trace has one line for each draw, and the same lines however the program is run."""

import functools
import json
import sys
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fastnoise
from fastnoise._trace.compare import compare
from tests import targets
from tests.engine.test_transforms import DRAWS, Watch, ramp
from tests.install.calls import OPERATORS, arguments, assert_same, call, seeded


def records(folder, name="main"):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def draws(folder):
    return [each for each in records(folder) if "draw" in each]


def assert_agree(first, second, least):
    found = compare([first, second])
    assert (found.difference, found.cut, found.uncovered) == (None, [], [])
    assert found.draws >= least


def test_the_format(traced):
    def program():
        fastnoise.normal_(torch.empty(2, 3), 0.5, seed=2**64 - 1, offset=7)
        np.random.rand()
        fastnoise.trunc_normal_([torch.empty(2), torch.empty(3)], high=float("inf"), seed=1)
        fastnoise.poisson(torch.zeros(2), generator=[fastnoise.Generator(n) for n in (1, 2)])

    header, first, moved, second, third, checksum, end = records(traced(program))
    at = f"{__file__}:{program.__code__.co_firstlineno + 1}"
    call = {"draw": "normal", "shape": [2, 3], "numbers": [0.5, 0.0]}
    assert first == call | {"key": [2**64 - 1, 0, 7], "arithmetic": {"dtype": "float32"}, "at": at}
    assert list(header)[:5] == ["fastnoise trace", "run", "ranks", "numpy", "python"]
    assert (len(header), header["used"], header["daemon"]) == (8, [], False)
    assert list(header.values())[:3] == [2, None, None]
    options = {"match_cpu": False, "keep_cpu_generators": True, "attention": "fastnoise"}
    assert header["setting"] == {"device": "cpu", **options}
    assert (list(moved["generators"]), end) == (["numpy"], {"end": True})
    assert (second["shape"], second["numbers"][-1]) == ([5], "inf")
    assert (third["key"], third["outcomes"]) == ([1, 0, 0, 2, 0, 0], 3971697493)
    lines = (json.dumps(each).partition(', "at": ')[0] for each in (first, moved, second, third))
    assert checksum == {"checksum": zlib.crc32("".join(lines).encode())}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool])
@pytest.mark.parametrize("size", [(3, 5), (300, 300)])
def test_the_checksum_is_that_of_the_first_outcomes_as_float64s(traced, dtype, size):
    targets = torch.empty(size, dtype=dtype), torch.empty(size[::-1], dtype=dtype).T
    p = torch.full(size, 0.5)
    folder = traced(lambda: [fastnoise.bernoulli_(each, p, seed=1) for each in targets])
    want = zlib.crc32(targets[0].flatten()[: 2**16].double().numpy())
    assert [each["outcomes"] for each in draws(folder)] == [want, want]


def own_draws(x, g):
    keys = [{"generator": g}, {}, {"seed": -3}] * len(DRAWS)
    results = [draw(x, **key) for draw, key in zip(DRAWS.values(), keys, strict=False)]
    results.append(x * fastnoise.multinomial(x, 1) * fastnoise.multinomial(x, 3, True, seed=1))
    results.append(fastnoise.Normal(x, 0.5).rsample() + fastnoise.Normal(0, 2).sample().item())
    return torch.stack(results) if x.requires_grad else results


def test_each_draw_has_one_line_and_keeps_its_values(traced, device, each_way):
    def program(results):
        results.append(own_draws(ramp(device=device), fastnoise.Generator(1)))
        results += [call(name, arguments(name, device)) for name in OPERATORS]
        results.append(fastnoise.replay.Generator(0, "T4").randn(3))
        results.append(torch.rand(3, device=device))

    folder = traced(program, got := [])
    assert len(draws(folder)) == len(DRAWS) + 4 + len(OPERATORS) + 2
    assert all(each["at"].startswith(str(Path(__file__).parents[1])) for each in draws(folder))
    fastnoise.install()
    try:
        torch.manual_seed(0), program(want := [])
    finally:
        fastnoise.uninstall()
    assert_same(got, want)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x, g, p):
        x = checkpoint(self.layer, x + torch.randn_like(x), use_reentrant=False)
        x = fastnoise.dropout(x, p, generator=g) * torch.bernoulli(torch.full_like(x, 0.5))
        x = fastnoise.scaled_dot_product_attention(x, x, x, dropout_p=0.1, seed=3)
        fastnoise.rand(3, seed=1, device=x.device)  # Nothing uses it.
        rates = torch.ones(5, 4, device=x.device)
        picks = fastnoise.multinomial(rates, 1) + fastnoise.poisson(rates) + rates.multinomial(1)
        return functional.rrelu(x, training=True).sum() + picks.sum()


def training(device="cpu", wrap=lambda model: model, steps=4):
    model, g = wrap(Model().to(device)), fastnoise.Generator(1)
    x = torch.rand(2, 6, 8, device=device, requires_grad=True)
    x.register_hook(lambda grad: grad + torch.randn_like(grad))
    for _ in range(steps):
        model.zero_grad()
        model(x, g, 0.25).backward()
        x.grad = None


def test_fastnoises_checkpoint_adds_no_draw(traced):
    def program(call):
        call(
            lambda x: functional.dropout(x).sin(), torch.ones(3, requires_grad=True)
        ).sum().backward()

    assert_agree(traced(program, fastnoise.checkpoint), traced(program, lambda f, x: f(x)), 1)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_code_equals_eager(traced, compiler):
    compiled = functools.partial(torch.compile, backend=compiler, fullgraph=True)
    first, second = traced(training), traced(training, "cpu", compiled)
    assert_agree(first, second, 55)
    assert all(each["at"].startswith(__file__) for each in draws(second))
    assert ["outcomes" in x for x in draws(first)] == ["outcomes" in x for x in draws(second)]


@pytest.mark.parametrize("grad", [False, True])
def test_each_of_our_draws_compiled_and_under_a_mode_equals_eager(traced, grad):
    def program(function):
        with torch.set_grad_enabled(grad):
            function(ramp().requires_grad_(grad), fastnoise.Generator(1))

    def watched(*given):
        with Watch():
            own_draws(*given)

    want = traced(program, own_draws)
    assert_agree(want, traced(program, torch.compile(own_draws, backend="aot_eager")), len(DRAWS))
    assert_agree(want, traced(program, watched), len(DRAWS))


def test_vmap_and_export(traced):
    class Noisy(nn.Module):
        def forward(self, x):
            return fastnoise.poisson(x) + fastnoise.multinomial(x, 1)

    def program():
        torch.vmap(Noisy(), randomness="different")(ramp(4))
        assert "note" not in str(torch.export.export(Noisy(), (ramp(),)).graph)

    assert [len(each["key"]) for each in draws(traced(program))] == [12, 12]


def test_attention_without_dropout_and_empty_draws_have_no_line(traced):
    x = torch.ones(1, 2, 3, 4)
    assert not draws(
        traced(lambda: (functional.scaled_dot_product_attention(x, x, x), torch.rand(0)))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "reduce-overhead"])
def test_a_gpu_equals_the_cpu(traced, mode):
    def program(device):
        is_compiled = device == "cuda" and mode != "eager"
        training(
            device, functools.partial(torch.compile, mode=mode) if is_compiled else lambda m: m
        )
        nn.LSTM(3, 3, 2, dropout=0.5).to(device)(torch.ones(4, 2, 3, device=device))
        own_draws(ramp(device=device), fastnoise.Generator(1))

    assert_agree(*(traced(program, device, match_cpu=True) for device in ("cpu", "cuda")), 90)


@pytest.mark.gpu
@pytest.mark.parametrize("match_cpu", [False, True])
def test_replays_equal_eager_steps_and_nothing_waits(traced, match_cpu):
    def program(device, is_graphed):
        x, g = ramp(device=device), fastnoise.Generator(1)
        seeds = torch.tensor([5, 6], device=device)

        def step():
            functional.dropout(x), x.multinomial(1), fastnoise.randn_like(x, seed=seeds)
            fastnoise.poisson(x, generator=g), fastnoise.rand_like(x, seed=9), seeds.add_(1)
            fastnoise.beta(x, 2.0, generator=g), fastnoise.normal_(x + 0, seeds[0] + x[0, 0])
            match_cpu or x.long().random_()

        step()
        if is_graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        with targets.no_host_sync():
            for _ in range(3):
                graph.replay() if is_graphed else step()
                torch.rand(2), x.multinomial(1)

    eager = traced(program, "cpu" if match_cpu else "cuda", False, match_cpu=match_cpu)
    assert_agree(eager, traced(program, "cuda", True, match_cpu=match_cpu), 26)


@pytest.mark.gpu
def test_noise_that_stays_torchs_is_named(traced):
    x = torch.ones(1, 2, 8, 8, device="cuda", dtype=torch.float16)
    with pytest.warns(RuntimeWarning, match="fused"):
        folder = traced(
            functional.scaled_dot_product_attention, x, x, x, None, 0.1, attention="torch"
        )
    assert "fused attention" in compare([folder, folder]).uncovered[0]


def batch(_):
    return torch.rand(2) + np.random.rand()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_workers_are_named_by_their_place_and_may_read_ahead(traced):
    def program(context, ahead):
        options = {"multiprocessing_context": context, "prefetch_factor": ahead}
        next(iter(DataLoader(range(30), collate_fn=batch, num_workers=1, **options)))

    forked, spawned = traced(program, "fork", 1), traced(program, "spawn", 9)
    for folder in (forked, spawned):
        assert sorted(path.stem for path in folder.iterdir()) == ["main", "main-at1-worker0of1"]
    assert_agree(forked, spawned, 2)


def test_memory_does_not_grow(traced):
    def program(sizes):
        x = torch.empty(1)
        tracemalloc.start()
        for step in range(6000):
            fastnoise.normal_(x, 1 + step / 8)
            sizes += [tracemalloc.get_traced_memory()[0]] * (step in (3000, 5999))
        tracemalloc.stop()

    traced(program, sizes := [])
    assert sizes[1] - sizes[0] < 60_000


def test_an_earlier_trace_is_refused_and_nothing_is_installed(traced, monkeypatch, tmp_path):
    folder = traced(torch.rand, 1)
    before, plain = records(folder), seeded(torch.rand, 3)
    for rank in ("", "1"):
        monkeypatch.setenv("RANK", rank)
        with pytest.raises(FileExistsError, match="already holds a trace"):
            fastnoise.install(trace=folder)
    assert_same(seeded(torch.rand, 3), plain)
    assert (len(list(folder.iterdir())), records(folder)) == (1, before)

    def join(rank, ranks):
        monkeypatch.setenv("RANK", rank), monkeypatch.setenv("WORLD_SIZE", ranks)
        fastnoise.install(trace=tmp_path / "ranks"), fastnoise.uninstall()

    join("0", "2"), join("1", "2")
    for late in (("1", "2"), ("2", "4")):
        with pytest.raises(FileExistsError):
            join(*late)


def test_a_second_call_cannot_move_the_trace(traced, tmp_path):
    def program():
        fastnoise.install(trace=tmp_path / "run0"), fastnoise.install(), torch.rand(1)
        with pytest.raises(ValueError, match="is traced into"):
            fastnoise.install(trace=tmp_path / "other")

    assert len(draws(traced(program))) == 1


def test_another_bit_generator_in_numpy(traced):
    def program():
        usual = np.random.get_bit_generator()
        np.random.set_bit_generator(np.random.PCG64(0)), torch.rand(1)
        np.random.set_bit_generator(usual)

    assert "numpy" in records(traced(program))[1]["generators"]


def test_a_draw_that_is_left_to_torch_has_its_arguments_and_dtype(traced):
    def program(high, dtype):
        torch.randint(high, (3,), dtype=dtype, generator=torch.Generator().manual_seed(1))

    cases = (10, torch.int32), (11, torch.int32), (10, torch.int64)
    first, *others = (traced(program, *case, keep_cpu_generators=True) for case in cases)
    assert [compare([first, each]).difference.cause for each in others] == ["numbers", "draw"]


def test_a_trace_needs_a_folder():
    for path, error in (("", ValueError), (__file__, NotADirectoryError)):
        with pytest.raises(error, match="folder"):
            fastnoise.install(trace=path)
