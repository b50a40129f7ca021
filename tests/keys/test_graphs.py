"""CUDA graphs and streams."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastnoise
from fastnoise import Generator
from fastnoise._backends.job import SMALL
from fastnoise._engine import plan
from fastnoise._keys.tables import key_table
from fastnoise._operations.normal import NORMAL
from tests import targets
from tests.oracle import assert_same_bits, expected


def test_a_key_in_memory_serves_a_list(backend):
    got = [torch.empty(n, device=backend) for n in (1201, 7)]
    windows = [plan.Window(got[0], 0, (None, None)), plan.Window(got[1], 1201, (None, None))]
    plan.Plan(NORMAL, (1.0, 0.0), windows, False).run(key_table([(2**63, 0, 2**34 - 601)]))
    assert_same_bits(torch.cat(got), fastnoise.randn(1208, seed=2**63, offset=2**34 - 601))


on_gpu = pytest.mark.parametrize("backend", targets.KERNELS[:2], indirect=True)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@on_gpu
@pytest.mark.parametrize("count", [1001, SMALL + 1])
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
    rows, eager = ([g := Generator(1, offset=2**34 - 12), Generator(2), g] for _ in range(2))
    graph, (moving, fixed) = capture(
        lambda: [
            fastnoise.rand(3, 5, device=backend, **k) for k in ({"generator": rows}, {"seed": 3})
        ]
    )
    for _ in range(3):
        graph.replay()
        assert_same_bits(moving, fastnoise.rand(3, 5, generator=eager))
        assert_same_bits(fixed, fastnoise.rand(3, 5, seed=3))
    assert [g.offset for g in rows] == [2**34 + 18, 15, 2**34 + 18]


@on_gpu
def test_dropout_and_its_backward_share_each_replays_key(backend):
    g, grad = Generator(1), torch.ones(50, device=backend)

    def step():
        y = fastnoise.dropout(x := grad.clone().requires_grad_(), generator=g)
        return torch.stack([y.detach(), *torch.autograd.grad(y, x, grad)])

    graph, both = capture(step)
    for offset in (0, 50):
        graph.replay()
        assert_same_bits(both, expected("dropout", (0.5,), (1, 0, offset), grad).repeat(2, 1))


@pytest.mark.gpu
def test_a_captured_generator_stays_far_from_the_streams_end():
    g, other = Generator(0), Generator(1)

    def body():
        fastnoise.randn(5, device="cuda", generator=g)
        with pytest.raises(ValueError, match=r"at most 2\*\*62"):
            fastnoise.randn(5, device="cuda", generator=Generator(0, offset=2**62 + 1))

    capture(body)
    g.offset = 2**62 - 3
    with pytest.raises(ValueError, match=r"at most 2\*\*62"):
        fastnoise.randn(2, 5, generator=[other, g])
    assert (other.offset, g.offset) == (0, 2**62 - 3)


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
        for generator in (g, Generator(1)):
            with pytest.raises(RuntimeError, match="cannot be set during"):
                generator.offset = 0
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), pytest.raises(RuntimeError, match="two streams"):
            fastnoise.normal_(x, generator=g)
        torch.cuda.current_stream().wait_stream(side)

    capture(body)[0].replay()
    assert_same_bits(x, fastnoise.randn(5, seed=0))


@pytest.mark.gpu
@pytest.mark.kernels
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
    x, sigma = torch.empty(4, SMALL // 4, device=backend), torch.ones(4, 1, device=backend)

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
@pytest.mark.kernels
@pytest.mark.parametrize("name", ["auto", "cuda", "triton"])
@pytest.mark.parametrize("index", [0, -1])
def test_a_fresh_thread_and_its_own_stream(name, index):
    x, y = torch.empty(2, 1000, device=range(torch.cuda.device_count())[index])

    def draw():
        with fastnoise.use_backend(name):
            fastnoise.normal_(x, seed=1)
            with torch.cuda.stream(torch.cuda.Stream(y.device)):
                torch.cuda._sleep(10**8)
                y.zero_()  # Would wipe a draw that ran on any other stream.
                with torch.cuda.device(0):
                    fastnoise.add_normal_(y, seed=1)

    for _ in range(2):  # The second thread finds the kernels loaded.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(draw).result()
        torch.cuda.synchronize(y.device)
        assert_same_bits(torch.stack([x, y]), fastnoise.randn(1000, seed=1).repeat(2, 1))
