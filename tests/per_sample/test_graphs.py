"""per_sample under checkpoints, compilers and CUDA graphs."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils import checkpoint

import fastnoise
from fastnoise._operations import attention
from tests.install.calls import assert_same
from tests.patch.test_backward import Reversible

from .test_draws import IDS, block

close = functools.partial(torch.testing.assert_close, check_device=False)


def layer(x):
    x = functional.dropout(x, 0.25) * torch.randn_like(x)
    x = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25)
    return fastnoise.dropout(x.sin()) * fastnoise.rand_like(x) + torch.rand((), device=x.device)


def step(function, device, ids=IDS[:3], where="after", **options):
    x = fastnoise.randn(len(ids), 3, 4, seed=1, device=device, requires_grad=True)
    with block(ids, **options):
        y = layer(function(function(x)))
        if where == "inside":
            y.sum().backward()
    if where == "thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(y.sum().backward).result()
    elif where != "inside":
        with block([1]) if where == "another block" else contextlib.nullcontext():
            y.sum().backward()
    return y.detach(), x.grad


def keep_normals(_, operator, *args, **kwargs):
    return "randn" in str(operator)


def torchs(function, **options):
    return functools.partial(checkpoint.checkpoint, function, **{"use_reentrant": False} | options)


selective = functools.partial(checkpoint.create_selective_checkpoint_contexts, keep_normals)
CHECKPOINTS = {
    "plain": torchs(layer),
    "reentrant": torchs(layer, use_reentrant=True),
    "unsaved": torchs(layer, preserve_rng_state=False),
    "nested": torchs(torchs(layer, use_reentrant=True), use_reentrant=True),
    "nested, not reentrant": torchs(torchs(layer)),
    "selective": torchs(layer, context_fn=selective),
    "fastnoise's": functools.partial(fastnoise.checkpoint, layer),
    "patched": fastnoise.patch()(lambda x: fastnoise.checkpoint(layer, x)),
}


@pytest.mark.parametrize("where", ["inside", "after", "thread", "another block"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_recomputation_gets_the_forward_noise(device, name, where):
    close(step(CHECKPOINTS[name], device, where=where), step(layer, device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint_and_a_checkpoint_outside_the_block(device, reentrant):
    def both(x):
        with block(IDS[:3]):
            x = layer(x)
        return layer(x)

    def gradient(wrap):
        torch.manual_seed(0)
        x = torch.ones(3, 3, 4, device=device, requires_grad=True)
        y = wrap(layer)(wrap(both)(x))
        with block(IDS[:3]):
            layer(y).sum().backward()
        return x.grad

    close(gradient(lambda f: torchs(f, use_reentrant=reentrant)), gradient(lambda f: f))


@pytest.mark.parametrize("where", ["inside", "after", "thread"])
@pytest.mark.parametrize("draw", [torch.randn_like, fastnoise.randn_like])
def test_any_other_draw_in_its_backward_pass_raises(device, where, draw):
    def hooked(x):
        x.register_hook(draw)
        return x * 2

    for function in (hooked, lambda x: Reversible.apply(x, lambda x: x * draw(x))):
        with pytest.raises(RuntimeError, match="backward pass of a fastnoise.per_sample"):
            step(function, device, where=where)
    hooked(torch.ones(2, device=device, requires_grad=True)).sum().backward()  # No block's.


def test_another_threads_backward_pass_may_draw():
    def in_a_block():
        with block():
            for _ in range(9):
                torch.ones((), requires_grad=True).sin()

    def outside():
        (x := torch.ones(2, requires_grad=True)).register_hook(torch.randn_like)
        x.sin().sum().backward()
        return x.grad

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(in_a_block).result()
        assert second.submit(outside).result().shape == (2,)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_code_follows_the_block_and_is_compiled_once_for_it(device, compiler, monkeypatch):
    monkeypatch.setattr(attention, "SMALL", 0)
    torch.compiler.reset()
    compiled = torch.compile(torchs(layer), backend=compiler, fullgraph=True)

    def outside(function):
        torch.manual_seed(0)
        return function(fastnoise.randn(3, 3, 4, seed=1, device=device, requires_grad=True))

    close(outside(compiled), outside(layer))  # Before the first block.
    close(step(compiled, device), step(layer, device))
    close(outside(compiled), outside(layer))
    with torch.compiler.set_stance("fail_on_recompile"):
        changed = {"ids": torch.tensor([4, 5, 6]), "seed": 1, "step": 2}
        close(step(compiled, device, **changed), step(layer, device, **changed))
        close(step(torchs(compiled), device), step(layer, device))
        with pytest.raises(RuntimeError, match="each of the 2 ids"), block([1, 2]):
            compiled(torch.ones(3, 3, 4, device=device, requires_grad=True))


def test_torchs_draws_alone_with_other_sizes_and_another_batch_dim(device):
    def function(x):
        return functional.dropout(mha(x, x, x)[0]) + torch.rand_like(x)

    torch.compiler.reset()
    mha = torch.nn.MultiheadAttention(4, 2, dropout=0.5, device=device)
    with block():
        pass
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for size in (3, 5):
        x = fastnoise.randn(size + 4, size, 4, seed=1, device=device)
        close(run(compiled, x), run(function, x))


def run(function, x):
    with block(IDS[: x.shape[1]], batch_dim=1):
        return function(x)


def test_a_block_inside_a_compiled_function():
    def function(x, number):
        with block(IDS[:3], step=number):
            return layer(x)

    torch.compiler.reset()
    compiled, x = torch.compile(function, backend="aot_eager"), torch.ones(3, 3, 4)
    close([compiled(x, number) for number in range(3)], [function(x, n) for n in range(3)])


def test_an_exported_draw_of_fastnoises_raises():
    class Noise(torch.nn.Module):
        def forward(self, x):
            return fastnoise.randn_like(x)

    program = torch.export.export(Noise(), (x := torch.ones(8),)).module()
    with block(), pytest.raises(RuntimeError, match="exported outside the block"):
        program(x)


@pytest.mark.gpu
def test_a_cuda_graph_reads_its_ids_seed_and_step_at_each_replay():
    numbers, graph = torch.tensor([1, 2, 3, 4, 5], device="cuda"), torch.cuda.CUDAGraph()
    given = {"ids": numbers[:3], "seed": numbers[3], "step": numbers[4]}
    function = torchs(layer, preserve_rng_state=False)
    with torch.cuda.graph(graph):
        got = step(function, "cuda", **given)
    for _ in range(2):
        numbers += 10
        graph.replay()
        *ids, seed, number = numbers.tolist()
        assert_same(got, step(layer, "cuda", ids, seed=seed, step=number))


@pytest.mark.gpu
def test_what_a_cuda_graph_would_get_wrong_raises():
    inside, outside, idle = (torch.cuda.CUDAGraph() for _ in range(3))
    x = torch.ones(8, device="cuda")
    with torch.cuda.graph(outside):
        torch.randn_like(x)
    with torch.cuda.graph(idle):
        x + 1
    with torch.cuda.graph(inside):
        with block():
            listed = torch.randn_like(x)
        with block(torch.tensor(IDS)), pytest.raises(RuntimeError, match="CPU tensor"):
            torch.randn_like(x)
    inside.replay()
    with block():
        assert_same(torch.randn_like(x), listed)
        idle.replay()
        for graph in (inside, outside):
            with pytest.raises(RuntimeError, match="replayed inside"):
                graph.replay()


@pytest.mark.gpu
def test_reduce_overhead():
    def function(x):
        return functional.dropout(x.sin()) * torch.randn_like(x)

    torch.compiler.reset()
    compiled, x = torch.compile(function, mode="reduce-overhead"), torch.ones(8, 4, device="cuda")
    for number in range(4):
        with block(step=number):
            got = compiled(x).clone()
        with block(step=number):
            close(got, function(x))
