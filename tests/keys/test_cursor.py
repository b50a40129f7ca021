"""A Generator's position in device memory, under a simulated capture on a simulated GPU."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fastnoise
from fastnoise import Generator
from fastnoise._keys import cursor, source
from tests import targets
from tests.oracle import assert_same_bits, expected


class Graph(TorchFunctionMode):
    """Records kernels, and the operations of torch's that move a cursor, without running them."""

    current = None

    def __init__(self):
        self.nodes, self.alive, self.stream = [], [], 1

    def __torch_function__(self, func, types, args=(), kwargs=None):
        call = functools.partial(func, *args, **kwargs or {})
        if func is torch.Tensor.add_:
            return self.nodes.append(call)
        result = call()
        self.alive.append(result)  # As a graph's own pool keeps its memory.
        if func in (torch.Tensor.clone, torch.cat):
            result.fill_(-1)
            self.nodes.append(lambda: result.copy_(call()))
        return result

    def replay(self):
        for node in self.nodes:
            node()


@contextlib.contextmanager
def capture():
    with Graph() as graph, mock.patch.object(Graph, "current", graph), targets.no_shortcut():
        yield graph


@contextlib.contextmanager
def outside_capture(device):
    with mock.patch.object(Graph, "current", None):
        yield


@pytest.fixture(autouse=True, params=["cuda", "triton"])
def _gpu(request, monkeypatch):
    load = getattr(targets, f"{request.param}_loader")(90)

    def recording(device, variant):
        def kernel(*args):
            if Graph.current and args[-1]:  # The guard's launches come first, and are run.
                return Graph.current.nodes.append(functools.partial(run, *args))
            run(*args)

        run = load(device, variant)
        return kernel

    for module in (cursor, source):
        monkeypatch.setattr(module, "capturing", lambda _: Graph.current is not None)
    monkeypatch.setattr(cursor, "capture_id", lambda _: (id(Graph.current), Graph.current.stream))
    monkeypatch.setattr(cursor, "outside_capture", outside_capture)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    with targets.serving_cpu({request.param: recording}):
        fastnoise.randn(2, 2, seed=0), fastnoise.normal_(torch.empty(2, 2).T, seed=0)
        yield


def reference(*size, **key):
    with fastnoise.use_backend("cpu"):
        return fastnoise.randn(*size, **key)


def test_replays_mix_with_eager_draws_and_loaded_states():
    g, want = Generator(2, offset=2**34 - 12), reference(7, 5, seed=2, offset=2**34 - 12)
    with capture() as graph:
        first, second = fastnoise.randn(5, generator=g), fastnoise.randn(5, generator=g)
    assert g.offset == 2**34 - 12
    for row in (0, 3):
        graph.replay()
        eager = fastnoise.randn(5, generator=g)
        assert_same_bits(torch.stack([first, second, eager]), want[row : row + 3])
    assert g.offset == 2**34 + 18
    g.load_state_dict(Generator(3).state_dict())
    del g
    graph.replay()
    assert_same_bits(second, reference(5, seed=3, offset=5))


def test_a_generator_for_each_row():
    rows, eager = ([g := Generator(1), Generator(2), g] for _ in range(2))
    with capture() as graph:
        out = fastnoise.randn(3, 5, generator=rows)
    for _ in range(2):
        graph.replay()
        assert_same_bits(out, reference(3, 5, generator=eager))
    assert [g.offset for g in rows] == [20, 10, 20]


def test_dropout_and_its_backward_share_each_replays_key():
    g, x = Generator(1), torch.ones(50, requires_grad=True)
    fastnoise.dropout(x, seed=0), fastnoise.dropout(torch.ones(1).expand(50), seed=0)
    grad = torch.ones(50)
    with capture() as graph:
        y = fastnoise.dropout(x, generator=g)
        back = y.grad_fn.apply(grad)[0]
    for offset in (0, 50):
        graph.replay()
        want = expected("dropout", (0.5,), (1, 0, offset), grad)
        assert_same_bits(torch.stack([y, back]), torch.stack([want, want]))


def test_what_a_capture_refuses():
    g = Generator(0)
    with capture() as graph:
        fastnoise.randn(5, generator=g)
        with pytest.raises(RuntimeError, match="before or after the capture"):
            g.state_dict()
        graph.stream = 2
        with pytest.raises(RuntimeError, match="two streams"):
            fastnoise.randn(5, generator=g)
        with pytest.raises(ValueError, match=r"at most 2\*\*62"):
            fastnoise.randn(5, generator=Generator(0, offset=2**62 + 1))
    g.offset = 2**62 - 3
    other = Generator(1)
    with pytest.raises(ValueError, match=r"at most 2\*\*62"):
        fastnoise.randn(2, 5, generator=[other, g])
    assert (other.offset, g.offset) == (0, 2**62 - 3)
