"""Threads, backward, TorchScript, checkpoints, transforms and compilers, and the traps."""

import contextlib
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.data import DataLoader

import fastnoise
from tests.engine.test_subgraphs import twice_in_subgraphs

from .calls import OPERATORS, arguments, assert_same, call, seeded

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def noisy(x):
    return functional.dropout(x, 0.25) * torch.randn_like(x)


def expected(x):
    return fastnoise.dropout(x, 0.25) * fastnoise.randn_like(x)


def in_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(noisy, x).result()


def in_backward(x):
    (leaf := x.clone().requires_grad_()).register_hook(noisy)
    leaf.backward(x)
    return leaf.grad


def watched(x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        return noisy(x)


WAYS = {
    "thread": in_thread,
    "backward": in_backward,
    "ops": lambda x: torch.ops.aten.dropout(x, 0.25, True) * torch.ops.aten.randn_like(x),
    "script": lambda x: torch.jit.script(noisy)(x),
    "inference": torch.inference_mode()(noisy),
    "mode": watched,
    "vmap": lambda x: torch.vmap(noisy, randomness="different")(x),
    "jvp": lambda x: torch.func.jvp(noisy, (x,), (x,))[1],
}


@pytest.mark.parametrize("way", WAYS)
def test_it_reaches(each_rule, device, way):
    if way == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    x = torch.ones(4, 25, device=device)
    assert_same(seeded(WAYS[way], x), seeded(expected, x.cpu()))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("p", [0.15, 1.0])
def test_dropout_is_the_same_inside_torch_func(installed, device, p, dtype, inplace):
    """torch.func's own dropout would round the scale in another way, and take no key at p=1."""

    def drop(x):
        return functional.dropout(x.clone(), p, inplace=inplace)

    x = torch.linspace(-1, 1, 400).view(4, 100).to(device, dtype)
    want = seeded(fastnoise.dropout, x.cpu(), p)
    assert_same(seeded(torch.vmap(drop, randomness="different"), x), want)
    assert_same(seeded(lambda: torch.func.vjp(drop, x)[0]), want)
    rows, state = seeded(torch.vmap(drop, randomness="same"), x[:1].repeat(2, 1))
    assert_same((rows, state), (want[0][:1].expand(2, -1), want[1]))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(drop)(x)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("outer", ["same", "different"])
@pytest.mark.parametrize("inner", ["same", "different"])
def test_dropout_in_nested_vmaps(installed, outer, inner, inplace):
    def drop(x):
        return functional.dropout(x.clone(), inplace=inplace)

    nested = torch.vmap(torch.vmap(drop, randomness=inner), randomness=outer)
    y, state = seeded(nested, torch.ones(2, 2, 100))
    assert set(y.unique().tolist()) == {0, 2}
    assert torch.equal(y[0], y[1]) == (outer == "same")
    assert torch.equal(y[:, 0], y[:, 1]) == (inner == "same")
    assert_same(state, seeded(torch.rand, 1)[1])  # It took one key.


def test_a_spawned_worker_draws_as_a_forked_one(installed):
    def noise(method):
        options = {"num_workers": 1, "multiprocessing_context": method}
        return list(DataLoader([torch.ones(9)], None, collate_fn=torch.rand_like, **options))

    def in_this_process():
        torch.manual_seed(torch.empty((), dtype=torch.int64).random_())  # The worker's seed.
        return [fastnoise.rand(9)]

    want = seeded(in_this_process)[0]
    for method in ("spawn", "fork") if sys.platform == "linux" else ("spawn",):
        assert_same(seeded(noise, method)[0], want, method)


def with_gradient(function, x):
    result = function(leaf := x.clone().requires_grad_())
    result.sum().backward()
    return result.detach(), leaf.grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(each_rule, device, reentrant, each_way):
    x = torch.ones(100, device=device)
    got = seeded(with_gradient, lambda x: checkpoint(noisy, x, use_reentrant=reentrant), x)
    assert_same(got, seeded(with_gradient, expected, x.cpu()))


def test_fastnoises_checkpoint_replays_a_torch_generator(each_rule, device):
    def gradient(call):
        generator, x = torch.Generator(device).manual_seed(1), torch.ones(50, device=device)

        def function(x):
            return x * x * torch.randint(9, x.shape, device=device, generator=generator)

        return with_gradient(lambda x: call(function, x), x), generator.get_state()

    assert_same(gradient(fastnoise.checkpoint), gradient(lambda function, x: function(x)))


def test_every_operator_is_compiled_to_its_eager_noise(installed):
    from functorch.compile import aot_function, nop

    # torch cannot trace these.
    names = [n for n in OPERATORS if "out" not in n.partition(".")[2] and "like.Tensor" not in n]
    names = [n for n in names if "names" not in n] + ["randn.out", "bernoulli.out", "randperm.out"]
    given = {name: arguments(name) for name in names}
    tensors = {n: {k: v for k, v in given[n].items() if torch.is_tensor(v)} for n in names}

    def draws(tensors):
        copies = {n: {k: v.clone() for k, v in tensors[n].items()} for n in names}
        return {name: call(name, given[name] | copies[name]) for name in names}

    graphs = []
    compiled = aot_function(draws, lambda graph, inputs: graphs.append(graph) or nop(graph, inputs))
    assert_same(seeded(compiled, tensors), seeded(draws, tensors))
    targets = [node.target for node in graphs[0].graph.nodes]
    assert not [each for each in targets if each in OPERATORS.values()]


def model(x):
    torch.rand(3, device=x.device)  # Unused, but it takes a key.
    early, late = torch.randint(5, x.shape, device=x.device), torch.empty_like(x).uniform_()
    chosen = torch.multinomial(late, 1) + torch.randperm(len(x), device=x.device)[:, None]
    x = checkpoint(lambda x: noisy(x) * x, x, use_reentrant=False)
    return torch.where(late < 0.5, x, early + chosen)


def test_inductor_gives_the_eager_noise_and_shares_no_graph(device):
    x, compiled = torch.ones(6, 50, device=device), torch.compile(model, fullgraph=True)

    def small(x):
        return torch.rand_like(x)

    other = torch.compile(small, fullgraph=True)
    before = seeded(other, x)
    fastnoise.install(strict=True)
    with ThreadPoolExecutor(1) as pool:  # torch's settings may hold for one thread alone.
        assert_same(pool.submit(seeded, other, x).result(), seeded(small, x))
    assert_same(seeded(with_gradient, compiled, x), seeded(with_gradient, model, x.cpu()))
    fastnoise.uninstall()
    assert_same(seeded(other, x), before)


def test_a_compiled_selective_checkpoint_does_not_draw_again(installed):
    def contexts():
        return create_selective_checkpoint_contexts(
            lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE
        )

    def function(x):
        return checkpoint(lambda x: noisy(x) * x, x, use_reentrant=False, context_fn=contexts)

    x, compiled = torch.ones(50), torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_same(seeded(with_gradient, compiled, x), seeded(with_gradient, function, x))


def test_dynamic_shapes_and_graph_breaks(installed):
    def function(x):
        x = noisy(x) + torch.randint(len(x), (len(x),))
        return x + torch.randn(len(x), generator=torch.Generator().manual_seed(1))

    compiled = torch.compile(function, backend="aot_eager", dynamic=True)
    for x in (torch.ones(10), torch.ones(20)):
        assert_same(seeded(compiled, x), seeded(function, x))


def test_an_exported_program_keeps_torchs_operators(installed):
    x = torch.ones(50)
    program = torch.export.export(torch.nn.Dropout(0.25), (x,)).run_decompositions()
    assert "fastnoise" not in program.graph_module.code
    assert_same(seeded(program.module(), x), seeded(fastnoise.dropout, x, 0.25))


@pytest.mark.parametrize("joint", [{}, {"trace_joint": True, "output_loss_index": 0}])
def test_aot_export_gives_torchs_graph(joint):
    from torch._functorch.aot_autograd import aot_export_module

    class Loss(torch.nn.Module):
        def forward(self, x):
            return ((torch.native_dropout(x, 0.5, True)[0] * torch.randn_like(x)).sum(),)

    def exported():
        x = torch.ones(8, requires_grad=True)
        graph, signature = aot_export_module(Loss(), (x,), **{"trace_joint": False} | joint)
        return graph.code, signature

    want = exported()
    fastnoise.install()
    assert exported() == want


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_compiled_step_may_write_to_an_input_that_overlaps_another(installed, requires_grad):
    def step(a, b):
        return functional.dropout(a.add_(torch.randn_like(a)) * b * weight)

    def run(function):
        return function(memory := torch.ones(3, 4), memory[0]).detach(), memory

    weight = torch.ones(4, requires_grad=requires_grad)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert_same(seeded(run, compiled), seeded(run, step))


def dropped(x):
    attended = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    return functional.dropout(x) + 0 * (attended + torch.randn_like(x))


SUBGRAPHS = twice_in_subgraphs(dropped)


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "aot_eager") for name in SUBGRAPHS), ("region", "inductor")]
)
def test_a_draw_in_a_subgraph_compiles_as_in_torch_and_says_so(device, name, compiler):
    fastnoise.install()
    x = torch.ones(2, 8, 64, device=device, requires_grad=name == "region")
    compiled = torch.compile(SUBGRAPHS[name], backend=compiler, fullgraph=True)
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        pytest.warns(RuntimeWarning) as said,
    ):
        first = seeded(compiled, x)[0]
    assert any("compiler's own noise" in str(each.message) for each in said)
    assert set(first.unique().tolist()) == {0, 4}
    assert 0.18 < first.bool().float().mean() < 0.32
    assert torch.equal(seeded(compiled, x)[0], first)
    assert not torch.equal(compiled(x), compiled(x))
    if x.requires_grad:
        assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())


@pytest.mark.parametrize("name", SUBGRAPHS)
@pytest.mark.parametrize("promise", ["match_cpu", "per_sample"])
def test_a_draw_in_a_subgraph_raises_where_the_compilers_noise_would_be_wrong(name, promise):
    fastnoise.install(match_cpu=promise == "match_cpu")
    block = fastnoise.per_sample([0, 1], seed=0, step=0) if promise == "per_sample" else None
    x, before = torch.ones(2, 2, 2, 64, requires_grad=name == "region"), torch.get_rng_state()
    with (
        block or contextlib.nullcontext(),
        pytest.raises(RuntimeError, match="draw before the call"),
    ):
        torch.compile(SUBGRAPHS[name], backend="aot_eager", fullgraph=True)(x)
    assert_same(torch.get_rng_state(), before)


def test_strict_uses_no_graph_that_was_compiled_without_it():
    compiled = torch.compile(SUBGRAPHS["region"], fullgraph=True)
    fastnoise.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled(x := torch.ones(2, 8, 64, requires_grad=True)).sum().backward()
    fastnoise.install(strict=True)
    with pytest.raises(RuntimeError, match="compiler's own noise"):
        compiled(x)


def test_a_region_keeps_its_gradients_where_the_compiled_function_turns_them_on():
    fastnoise.install()
    region, x = torch.compiler.nested_compile_region(dropped), torch.ones(2, 8, 8).requires_grad_()
    step = torch.enable_grad()(lambda x: region(x * 1) + region(x * 2))
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch.no_grad(),
        pytest.warns(RuntimeWarning),
    ):
        y = torch.compile(step, backend="aot_eager", fullgraph=True)(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


@torch.no_grad()
def test_a_region_without_gradients_has_the_eager_noise(installed):
    compiled = torch.compile(SUBGRAPHS["region"], backend="aot_eager", fullgraph=True)
    assert_same(seeded(compiled, x := torch.ones(2, 8, 8)), seeded(SUBGRAPHS["region"], x))


def test_compiled_autograd_follows_an_eager_dropout(installed, device):
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for _ in range(3):  # Each has a key of its own.
        y = functional.dropout(x := torch.ones(64, device=device, requires_grad=True))
        with torch._dynamo.compiled_autograd._enable(compiler):
            y.sum().backward()
        assert_same(x.grad, y.detach())


def test_uninstall_undoes_what_was_wrapped_at_a_later_import():
    program = """
import fastnoise
fastnoise.install()
from torch.distributed.tensor import _api
wrapper = _api._dtensor_init_helper
fastnoise.uninstall()
assert _api._dtensor_init_helper is wrapper.__wrapped__
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_install_survives_a_back_end_whose_reset_calls_disable():
    """Inductor's does, by an import, if mode="reduce-overhead" has compiled nothing yet."""
    resets = []

    def backend(graph, _):
        return graph

    backend.reset = lambda: resets.append(torch.compiler.disable(dropped))
    torch.compile(dropped, backend="eager")  # The first in a process calls `disable` for itself.
    torch.compiler.reset()
    torch.compile(dropped, backend=backend)
    fastnoise.install()
    assert len(resets) == 1


def test_another_thread_compiles_after_a_strict_export(installed):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return fastnoise.randn_like(x)

    x, compiled = torch.ones(3), torch.compile(torch.rand_like, backend="aot_eager")
    torch.export.export(Noisy(), (x,), strict=True)
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(seeded, compiled, x).result(), seeded(torch.rand_like, x))
