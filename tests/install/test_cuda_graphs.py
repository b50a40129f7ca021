"""A replay draws what the same step draws eagerly, and leaves torch's generators there too."""

import functools
import gc
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fastnoise
import simulated_gpu

from .calls import OPERATORS, arguments, assert_same, call, seed, seeded

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]
# Before torch 2.13, its own checkpoint cannot read a GPU's generator during a capture.
recomputed = functools.partial(fastnoise.checkpoint, preserve_rng_state=False)
CHECKPOINTS = [
    recomputed,
    *[functools.partial(checkpoint, use_reentrant=False), fastnoise.checkpoint]
    * (torch.__version__ >= "2.13"),
]


def noisy(x):
    return functional.dropout(x, 0.25) * torch.randn_like(x) + fastnoise.rand_like(x)


def captured(function, *args, device=0):
    """A function that replays the call, and returns copies of its results."""
    graph, state = torch.cuda.CUDAGraph(), torch.get_rng_state()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = function(*args)
    assert torch.equal(torch.get_rng_state(), state)

    def replay(*_):
        graph.replay()
        return torch.utils._pytree.tree_map(torch.clone, results)

    replay.graph = graph
    return replay


def steps(*functions):
    """They take turns, with draws on the host and a new seed in between."""
    results = []
    for turn in range(3):
        for function in functions:
            results += function(), torch.rand(2), torch.empty((), dtype=torch.int64).random_()
        if turn == 1:
            torch.manual_seed(7)
    return results


def assert_replays_as_eager(*functions):
    want = seeded(steps, *functions)
    assert_same(seeded(steps, *map(captured, functions)), want)


@pytest.fixture
def x(each_rule):
    return torch.linspace(1, 2, 40, device="cuda")


only_match_cpu = pytest.mark.parametrize("each_rule", [True], indirect=True)


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_several_graphs_in_turn(x, backend):
    with fastnoise.use_backend(backend):
        assert_replays_as_eager(lambda: noisy(x), lambda: [torch.multinomial(x, 3, True), noisy(x)])


def test_every_operator_that_has_a_kernel(each_rule):
    def draw(name, given):
        return call(name, {k: v.clone() if torch.is_tensor(v) else v for k, v in given.items()})

    names = list(OPERATORS)
    assert len(names) > 70
    given = {name: arguments(name, "cuda") for name in names}
    assert_replays_as_eager(lambda: [draw(*each) for each in given.items()])


def test_two_gpus(each_rule):
    last = torch.cuda.device_count() - 1
    draws = [functools.partial(noisy, torch.ones(9, device=index)) for index in (0, last)]
    want = seeded(steps, *draws)
    assert_same(seeded(steps, captured(draws[0]), captured(draws[1], device=last)), want)


@only_match_cpu
def test_host_draws_and_rewinds_inside_the_step(x):
    def step():
        first, state = noisy(x), torch.get_rng_state()
        second = noisy(x)
        (
            torch.rand(1),
            torch.empty((), dtype=torch.int64).random_(),
        )  # As LayerDrop and loaders draw.
        third = noisy(x)
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            return [first, second, third, *(noisy(x) for _ in range(5))]

    assert_replays_as_eager(step, lambda: noisy(x))


@only_match_cpu
def test_more_draws_than_one_table_holds(x):
    assert_replays_as_eager(
        lambda: torch.stack([torch.randn(1, device="cuda") for _ in range(600)])
    )


def test_rows_with_no_generator(x):
    def run(wrap):
        rows = [fastnoise.Generator(1), None, fastnoise.Generator(2), None]
        return seeded(steps, wrap(lambda: fastnoise.rand(4, 3, device="cuda", generator=rows)))

    assert_same(run(captured), run(lambda function: function))


@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_forward_and_backward_with_a_checkpoint(x, wrap):
    def step(wrap=wrap):
        leaf = x.clone().requires_grad_()
        y = functional.dropout(wrap(lambda x: noisy(x) * x, leaf))
        return [y.detach(), *torch.autograd.grad(y, leaf, x)]

    assert_same(seeded(steps, captured(step)), seeded(steps, lambda: step(lambda f, x: f(x))))


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), *CHECKPOINTS])
def test_make_graphed_callables(x, wrap):
    """Backward is a graph of its own, which has to find the keys of the forward graph's replay."""

    def train(first, second):
        def step():
            leaf = x.clone().requires_grad_()
            (y := second(first(leaf) + torch.randn_like(x))).backward(x)
            return y.detach().clone(), leaf.grad.clone()

        return seeded(steps, step)

    blocks = lambda x: wrap(lambda x: noisy(x) * x, x), lambda x: wrap(noisy, x)
    samples = tuple((x.clone().requires_grad_(),) for _ in blocks)
    assert_same(train(*torch.cuda.make_graphed_callables(blocks, samples)), train(*blocks))


@pytest.mark.parametrize("each_rule", [False], indirect=True)
@pytest.mark.parametrize("wrap", CHECKPOINTS)
def test_a_seed_that_a_graphed_checkpoint_takes_on_the_device(x, wrap):
    def layer(x):
        return wrap(lambda x: noisy(x * (torch.empty_like(x, dtype=torch.int64).random_() % 7)), x)

    def step(function):
        function(leaf := x.clone().requires_grad_()).backward(x)
        return leaf.grad.clone()

    graphed = torch.cuda.make_graphed_callables(layer, (x.clone().requires_grad_(),))
    assert_same(*(seeded(steps, functools.partial(step, each)) for each in (graphed, layer)))


@pytest.mark.parametrize("each_rule", [False], indirect=True)
def test_a_reentrant_checkpoint_round_reduce_overhead(x):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: functional.dropout(x), mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        y = checkpoint(compiled, leaf := x.clone().requires_grad_(), use_reentrant=True)
        want = y.detach().clone()
        y.backward(x)
        assert_same(leaf.grad, want)


def test_the_host_may_run_ahead_and_change_streams(x):
    def on_a_late_stream():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(10**8)
            return [replay(), replay()]

    want, replay = seeded(lambda: [noisy(x) for _ in range(2)])[0], captured(noisy, x)
    got = seeded(on_a_late_stream)[0]
    torch.cuda.synchronize()
    assert_same(got, want)


@only_match_cpu
def test_keys_are_not_written_while_a_replay_on_another_stream_may_read_them(x):
    graph, late, early = captured(noisy, x).graph, torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(late):
        torch.cuda._sleep(10**8)
        graph.replay()
    first_is_done = late.record_event()
    with torch.cuda.stream(early):
        graph.replay()
    early.synchronize()
    assert first_is_done.query()


@only_match_cpu
@pytest.mark.skipif(not simulated_gpu.MODE, reason="a real GPU does not survive an assertion")
def test_a_replay_from_cpp_does_not_repeat_the_last_one(x):
    replay = captured(noisy, x)
    replay()
    with pytest.raises(RuntimeError):
        torch._C._CUDAGraph.replay(replay.graph), torch.cuda.synchronize()


def test_a_graph_outlives_install_and_torch_is_restored_after_it(each_rule):
    fastnoise.uninstall(), gc.collect(), fastnoise.install(match_cpu=True), fastnoise.uninstall()
    before = dict(vars(torch.cuda.CUDAGraph))
    fastnoise.install(match_cpu=each_rule)
    replay = captured(draw := lambda: torch.randn(5, device="cuda"))
    want = seeded(lambda: [draw(), draw()])[0]
    fastnoise.uninstall()
    seed()
    assert_same([replay(), replay()], want)
    del replay
    gc.collect(), fastnoise.install(match_cpu=True), fastnoise.uninstall()
    assert dict(vars(torch.cuda.CUDAGraph)) == before


@only_match_cpu
def test_a_graph_with_no_default_key_leaves_the_generator_as_it_did(x):
    def program(capture):
        g, graph = fastnoise.Generator(1), torch.cuda.CUDAGraph()
        with capture(graph):
            on_host, noise = torch.rand(3), fastnoise.randn_like(x, generator=g)
        return on_host, noise, graph

    gc.collect()
    (on_host, noise, graph), state = seeded(program, torch.cuda.graph)
    assert_same((on_host, state), seeded(torch.rand, 3))
    graph.replay()
    assert_same((noise, torch.get_rng_state()), (fastnoise.randn(40, seed=1), state))


def test_another_threads_draw_during_a_capture_is_not_repeated(x):
    seen, graph = [], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (other := threading.Thread(target=lambda: seen.append(torch.rand(40)))).start()
        other.join()
        noise = torch.rand_like(x)
    seen += [torch.rand(40), torch.rand(40), (graph.replay(), noise.cpu())[1]]
    assert len(torch.stack(seen).unique(dim=0)) == 4


@only_match_cpu
def test_what_would_repeat_noise_raises(x):
    generator, earlier = torch.Generator("cuda"), torch.manual_seed(3).get_state()
    inner, graph = captured(noisy, x), torch.cuda.CUDAGraph(keep_graph=True)
    state = torch.manual_seed(0).get_state()
    with torch.cuda.graph(graph):
        noisy(x)
        for draw, words in [
            (lambda: x.clone().random_(2**30), "draws on the CPU"),
            (lambda: x.long().random_(), "draws on the CPU"),
            (lambda: x.clone().normal_(generator=generator), "torch.Generator"),
            (inner, "inside another capture"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                draw()
        with torch.random.fork_rng(devices=[]), pytest.raises(RuntimeError, match="was seeded"):
            torch.set_rng_state(earlier), torch.rand(50), torch.rand(50), torch.rand(50), noisy(x)
    assert torch.equal(torch.get_rng_state(), state)
    for handle in (graph.raw_cuda_graph, graph.raw_cuda_graph_exec):
        with pytest.raises(RuntimeError, match=r"call replay\(\)"):
            handle()


@only_match_cpu
def test_so_does_a_seed_after_the_last_draw(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        noisy(x), torch.default_generator.manual_seed(99)
        with pytest.raises(RuntimeError, match="was seeded"):
            graph.capture_end()
    with pytest.raises(RuntimeError, match="has no keys"):
        graph.replay()


def test_so_does_a_capture_that_began_before_install():
    x = fastnoise.randn(3, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        fastnoise.install(match_cpu=True)
        with pytest.raises(RuntimeError, match="while install was in force"):
            torch.randn_like(x + 1)


class Block(nn.Module):
    def forward(self, x):
        for _ in range(4):
            x = functional.dropout(x * 2, 0.5)
        return x * torch.randn_like(x)


def test_reduce_overhead_makes_one_graph_in_each_direction(x, monkeypatch):
    def train(block):
        def step():
            torch.compiler.cudagraph_mark_step_begin()
            (y := block(leaf := x.clone().requires_grad_())).backward(x)
            return y.detach().clone(), leaf.grad.clone()

        return seeded(steps, step, step)

    compiled, replays = torch.compile(Block(), mode="reduce-overhead", fullgraph=True), []
    assert_same(train(compiled), want := train(Block()))
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (replays.append(g), replay(g)))
    monkeypatch.setattr(fastnoise._keys.source.Source, "take", None)
    assert_same(train(compiled)[0][0], want[0][0])
    assert (len(replays), len(set(replays))) == (12, 2)


def test_reduce_overhead_leaves_out_what_needs_the_host(x):
    def function(x, g, sigma):
        x = fastnoise.add_normal_(torch.poisson(x * 4), sigma) * torch.rand_like(x)
        return x * fastnoise.rand_like(x, generator=g) + fastnoise.multinomial(x.abs() + 1, 1)

    def program(function):
        generators = [fastnoise.Generator(seed) for seed in range(5)]
        return [function(x, g, 0.5 + g.seed).clone() for g in generators]

    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    torch.testing.assert_close(seeded(program, compiled), seeded(program, function))


@pytest.mark.skipif(not simulated_gpu.MODE, reason="only the simulated GPU counts")
@only_match_cpu
def test_a_replay_is_one_launch_and_no_wait(x):
    graph = captured(noisy, x).graph
    with simulated_gpu.counting() as counts:
        graph.replay()
    assert (counts.launches, counts.waits) == (1, 0)
