"""CUDA graphs and streams. The kernels' side runs in simulation; torch's side needs a GPU."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastnoise
from fastnoise import Generator
from fastnoise._backends.job import CODES, Dim, Job, Variant, views
from fastnoise._engine import plan
from fastnoise._keys import source
from fastnoise._keys.cursor import key_table
from fastnoise._operations.normal import NORMAL
from tests import simulated_cuda, targets
from tests.oracle import assert_same_bits


@pytest.mark.parametrize("strided", [False, True])
def test_a_replayed_launch_reads_its_key_from_memory(strided):
    simulated_cuda.compiler(90)
    machine = simulated_cuda.Machine((90, 2))
    kernel = machine.load_bare(Variant(CODES["normal"], 2, strided))
    machine.streams[0] = stream = machine.driver.create_stream(0)
    out, key = torch.zeros(1201), key_table([(2**64 - 1, 5, 2**34 - 1800)])
    job = Job(CODES["normal"], 2, (1.0, 0.0), (out.data_ptr(), 0, len(out)))
    g = Generator(2**64 - 1, stream=5, offset=2**34 - 1800)
    with machine.driver.devices[0].memory.mapped(
        (out.data_ptr(), out.nbytes), (key.data_ptr(), 24)
    ):
        with machine.driver.capture(stream) as graph:
            kernel(
                next(views(job, [Dim(len(out), 1, 1)])) if strided else job, 0, 0, 0, key.data_ptr()
            )
        for _ in range(3):
            graph.replay()
            key[0, 2] += len(out)
            assert_same_bits(out, fastnoise.randn(len(out), generator=g))


def test_a_key_in_memory_serves_a_list(backend):
    got = [torch.empty(n, device=backend) for n in (1201, 7)]
    windows = [plan.Window(got[0], 0), plan.Window(got[1], 1201)]
    plan.Plan(NORMAL, (1.0, 0.0), windows, False).run(key_table([(2**63, 0, 2**34 - 601)]))
    assert_same_bits(torch.cat(got), fastnoise.randn(1208, seed=2**63, offset=2**34 - 601))


def test_the_default_key_is_refused_during_capture(monkeypatch):
    monkeypatch.setattr(source, "capturing", lambda _: True)
    with targets.no_shortcut(), pytest.raises(RuntimeError, match="pass generator="):
        fastnoise.uniform_(torch.empty(3))


on_gpu = pytest.mark.parametrize("backend", targets.GPUS[:2], indirect=True)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@on_gpu
@pytest.mark.parametrize("count", [1001, 2**21 + 1])
def test_three_replays_equal_three_eager_draws(backend, count):
    def step(g, device):
        x = fastnoise.randn(count, device=device, generator=g)
        parts = fastnoise.add_normal_([x[:7], x[7:].double()], 0.1, generator=g)
        return torch.cat([*parts, fastnoise.randperm(9, device=device, generator=g)])

    g, eager = Generator(1, offset=5), Generator(1, offset=5)
    graph, out = capture(lambda: step(g, backend))
    assert g.offset == 5
    for _ in range(3):
        graph.replay()
        assert_same_bits(out, step(eager, "cpu"))
    assert g.state_dict() == eager.state_dict()


@on_gpu
def test_replays_mix_with_eager_draws_and_loaded_states(backend):
    g, want = Generator(2), fastnoise.randn(4, 5, seed=2)
    graph, out = capture(lambda: fastnoise.randn(5, device=backend, generator=g))
    graph.replay()
    assert_same_bits(fastnoise.randn(5, device=backend, generator=g), want[1])
    assert_same_bits(fastnoise.randn(5, generator=g), want[2])
    graph.replay()
    assert_same_bits(out, want[3])
    g.load_state_dict(Generator(3).state_dict())
    g = None
    gc.collect()
    graph.replay()
    assert_same_bits(out, fastnoise.randn(5, seed=3))


@on_gpu
def test_a_generator_for_each_row_and_a_fixed_seed(backend):
    rows, eager = [Generator(1), Generator(2)], [Generator(1), Generator(2)]
    graph, (moving, fixed) = capture(
        lambda: [
            fastnoise.rand(2, 5, device=backend, **k) for k in ({"generator": rows}, {"seed": 3})
        ]
    )
    for _ in range(3):
        graph.replay()
        assert_same_bits(moving, fastnoise.rand(2, 5, generator=eager))
        assert_same_bits(fixed, fastnoise.rand(2, 5, seed=3))


@pytest.mark.gpu
def test_what_cannot_be_captured_raises():
    x, g, side = fastnoise.randn(5, device="cuda"), Generator(0), torch.cuda.Stream()

    def body():
        with pytest.raises(RuntimeError, match="pass generator="):
            fastnoise.normal_(x)
        with fastnoise.use_backend("cpu"), pytest.raises(RuntimeError, match="on the CPU"):
            fastnoise.normal_(x, seed=1)
        fastnoise.normal_(x, generator=g)
        with pytest.raises(RuntimeError, match="before or after"):
            g.state_dict()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), pytest.raises(RuntimeError, match="two streams"):
            fastnoise.normal_(x, generator=g)
        torch.cuda.current_stream().wait_stream(side)

    capture(body)[0].replay()
    assert_same_bits(x, fastnoise.randn(5, seed=0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_process_whose_first_draw_is_captured(name):
    code = f"""
import torch, fastnoise
graph, g = torch.cuda.CUDAGraph(), fastnoise.Generator(1)
with fastnoise.use_backend("{name}"), torch.cuda.graph(graph):
    x = fastnoise.randn(5, device="cuda", generator=g)
graph.replay(), graph.replay()
assert torch.equal(x.cpu(), fastnoise.randn(5, seed=1, offset=5))
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


@on_gpu
def test_draws_neither_wait_nor_allocate(backend):
    x, sigma = torch.empty(4, 2**19, device=backend), torch.ones(4, 1, device=backend)

    def draws():
        fastnoise.normal_(x)
        fastnoise.add_normal_(x.t(), 0.1)
        fastnoise.normal_(x, sigma, mean=sigma)
        fastnoise.trunc_normal_(list(x))

    draws()  # A kernel's first use waits for its check.
    torch.cuda.reset_peak_memory_stats()
    with targets.no_host_sync():
        draws()
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        fastnoise.normal_(x, torch.tensor(2.0), generator=[Generator(row) for row in range(4)])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto", "cuda", "triton"])
def test_a_fresh_thread_and_its_own_stream(name):
    x, y = torch.empty(2, 1000, device="cuda")

    def draw():
        with fastnoise.use_backend(name):
            fastnoise.normal_(x, seed=1)
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(10**8)
                y.zero_()  # Would wipe a draw that ran on any other stream.
                fastnoise.add_normal_(y, seed=1)

    for _ in range(2):  # The second thread finds the kernels loaded.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(draw).result()
        torch.cuda.synchronize()
        assert_same_bits(torch.stack([x, y]), fastnoise.randn(1000, seed=1).repeat(2, 1))
