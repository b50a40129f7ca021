"""Compiled draws equal eager ones in value, in gradient, and in where they leave generators."""

import functools

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint as plain

import fastnoise
from fastnoise import Generator
from fastnoise._backends.job import CODES
from fastnoise._engine.operators import fills, keys
from tests.engine.test_transforms import DRAWS, Watch, negative, ramp

same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
compilers = pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])


@pytest.fixture(autouse=True)
def _forget_compilations():
    torch._dynamo.reset()


def check(function, program, compiler="aot_eager", graphs=1, **options):
    """`program(function)` gives the same with `function` compiled. Returns what it gave."""
    compiled = torch.compile(function, backend=compiler, fullgraph=graphs is not None, **options)
    results = []
    for each in (function, compiled):
        torch.manual_seed(0)
        with torch._dynamo.config.patch(recompile_limit=graphs or 8):  # Fatal, with fullgraph.
            results.append((program(each), torch.get_rng_state()))
    same(results[1], results[0])
    return results[1][0]


def steps(function, shapes=((2, 3),) * 3, device="cpu"):
    """Training steps on `function(x, g)`, with eager draws between, and two Generators in turn."""
    generators, seen = [Generator(1), Generator(2**64 - 1, stream=9, offset=2**62 + 1)], []
    for step, shape in enumerate(shapes):
        g, x = generators[step % 2], torch.full(shape, 2.0, device=device, requires_grad=True)
        y = function(x, g)
        between = fastnoise.randn(1, generator=g), fastnoise.randn(1)
        seen.append((y, between, torch.autograd.grad(y, x, torch.ones_like(y)), g.offset))
    return seen


@compilers
@pytest.mark.parametrize("stateful", ["default", "generator"])
def test_two_draws_three_times_give_six_results(stateful, compiler, device):
    def function(g):
        return [fastnoise.randn(4, device=device, generator=g) for _ in range(2)]

    def program(function):
        g = Generator(0) if stateful == "generator" else None
        return [value for _ in range(3) for value in function(g)]

    assert len(torch.cat(check(function, program, compiler)).unique()) == 24


def test_every_draw(device):
    def function(x, g):
        keys = [{"generator": g}, {}, {"seed": -3}] * len(DRAWS)
        pairs = zip(DRAWS.values(), keys, strict=False)
        return torch.stack([draw(x, **key) for draw, key in pairs]) * x

    check(function, functools.partial(steps, device=device))


def test_views_that_change_the_values():
    def function(x, g):
        bits = torch.zeros(2, 3, dtype=torch.int32)
        fastnoise.normal_(bits.view(torch.float32)[1], generator=g)
        pairs = torch.view_as_real(z := torch.complex(x, x))
        fastnoise.add_normal_(pairs[0], generator=g)
        return bits, z, negative(x, generator=g)

    check(function, lambda function: function(ramp(), Generator(0)))


def test_without_gradients_a_new_tensor_is_one_operator(device):
    def function(x, sigma, g):
        fastnoise.rand(2, device=x.device)
        return (
            fastnoise.Normal(x, x[0], False).sample(),
            fastnoise.Normal(x, sigma, False, generator=g).rsample((2,)),
            fastnoise.randint(-(2**63), 2**63, x.shape, generator=g, device=x.device),
            fastnoise.randn(0, device=x.device),
            fastnoise.randperm(x.numel(), device=x.device),
        )

    def program(function):
        g = Generator(1)
        with torch.no_grad():
            return [function(ramp(device=device), 0.5**k, g) for k in range(1, 5)], g.offset

    check(function, program, graphs=2)
    with torch.no_grad():
        graph = torch._dynamo.explain(function)(ramp(device=device), 0.5, Generator(1)).graphs[0]
    names = [str(node.target) for node in graph.graph.nodes if "fastnoise" in str(node.target)]
    assert names == ["fastnoise.draw_like.default"] * 6


def test_that_operator_of_release_1_still_draws():
    drawn = torch.ops.fastnoise.draw
    torch.manual_seed(0)
    want = fastnoise.normal_(torch.empty(2, 3), 0.5, mean=1.0)
    torch.manual_seed(0)
    same(drawn(torch.empty(0), [2, 3], [], 0, [0.5, 1.0], None, None, False), want)


@torch.no_grad()
def test_that_operator_takes_the_key_and_raises_the_errors_of_eager_code():
    compiled = torch.compile(lambda t: fastnoise.randn(3, dtype=t), backend="aot_eager")
    with fastnoise.patch(g := Generator(5)):
        same(compiled(torch.float32), fastnoise.randn(3, seed=5))
        with pytest.raises(TypeError, match="dtype must be"):
            compiled(torch.int32)
    assert g.offset == 3


@pytest.mark.parametrize(
    ("library", "grad"), [(fastnoise, False), (fastnoise, True), (torch, True)]
)
def test_inductor_keeps_the_order_where_another_would_save_memory(library, grad, request):
    def function():
        return library.randn(4000), library.randn(9000).kthvalue(1)[0]

    if library is torch:
        request.addfinalizer(fastnoise.uninstall)
        fastnoise.install()
    with torch.set_grad_enabled(grad):
        check(function, lambda function: function(), "inductor")


@compilers
def test_order_and_unused_draws(compiler, device):
    def function(x, g):
        draws = [fastnoise.randn_like(x, generator=key) for key in (g, None) * 4]
        rows = fastnoise.randn_like(x, generator=[g, g])
        return rows, draws[:1:-1]  # Backwards, and with two left out.

    def program(function):
        g, x = Generator(0), ramp(device=device)
        return [(function(x, g), g.offset) for _ in range(2)]

    check(function, program, compiler)


@compilers
def test_dynamic_shapes(compiler, device):
    def function(x, g):
        noise = fastnoise.add_normal_(fastnoise.randn(x.shape, device=device), 0.5, generator=g)
        return noise, fastnoise.randperm(x.shape[0], generator=g, device=device)

    def program(function):
        g = Generator(0)
        return [(function(ramp(n, device=device), g), g.offset) for n in (5, 7, 4)]

    check(function, program, compiler, dynamic=True)


def test_a_size_that_depends_on_data():
    def program(function):
        g = Generator(0)
        return [(function(ramp(), limit, g), g.offset) for limit in torch.tensor([2, 9, 4])]

    def function(x, limit, g):
        return fastnoise.randn_like(x[x > limit], generator=g), fastnoise.randn_like(x[x > limit])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(function, program)


@compilers
def test_seeds_and_offsets_vary_without_recompiling(compiler, device):
    seeds = [5, 6, 0, 1, 2**32, 2**63, 2**64 - 1, -1, -(2**63)]
    offsets = [7, 8, 1, 0, 2**63 - 4, 2**32, 2**34 - 1, 5, 2**62]
    check(
        lambda seed, offset: fastnoise.randn(4, device=device, seed=seed, offset=offset),
        lambda function: [*map(function, seeds, offsets)],
        compiler,
        graphs=2,  # Dynamo takes an integer for a constant until it first changes.
    )


@compilers
def test_a_changing_sigma_is_never_stale(compiler):
    check(
        lambda x, sigma: fastnoise.add_normal_(x, sigma, alpha=-sigma, seed=0),
        lambda function: [function(ramp(), sigma) for sigma in (0.1, 0.2, 0.1)],
        compiler,
        graphs=2,
        dynamic=True,
    )


def test_modules_that_own_generators_share_a_graph():
    class Layer(torch.nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.generator = Generator(seed)

        def forward(self, x):
            return fastnoise.randn_like(x, generator=self.generator)

    check(lambda layer: layer(ramp()), lambda function: [function(Layer(i)) for i in range(4)])


@compilers
def test_rsample(compiler, device, monkeypatch):
    # Only a process's first compilation does this, and another test's fixture may have undone it.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)

    def function(x, g):
        return fastnoise.Normal(x, x.detach() * 2, generator=g).rsample() * 2 + 0 * x

    def both(x, g):
        return fastnoise.Normal(x.detach(), x, validate_args=False).rsample(), function(x, g)

    check(lambda x, g: torch.stack(both(x, g)), functools.partial(steps, device=device), compiler)


def noisy(x, g):
    for key in (g, None):
        x = x * fastnoise.randn_like(x, generator=key)
    return x


def nothing_saved(context, op, *args, **kwargs):
    return plain.CheckpointPolicy.MUST_RECOMPUTE


SELECTIVE = functools.partial(plain.create_selective_checkpoint_contexts, nothing_saved)
CHECKPOINTS = {
    "ours": lambda x, g: fastnoise.checkpoint(noisy, x, g),
    "reentrant": lambda x, g: fastnoise.checkpoint(noisy, x, g, use_reentrant=True),
    "torch": lambda x, g: plain.checkpoint(noisy, x, g, use_reentrant=False),
    "selective": lambda x, g: fastnoise.checkpoint(noisy, x, g, context_fn=SELECTIVE),
    "nested": lambda x, g: fastnoise.checkpoint(
        lambda x: noisy(fastnoise.checkpoint(noisy, x, g), g), x
    ),
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "aot_eager") for name in CHECKPOINTS), ("ours", "inductor")]
)
def test_a_checkpoint_inside(name, compiler, device):
    reference = (lambda x, g: noisy(noisy(x, g), g)) if name == "nested" else noisy
    torch.manual_seed(0)
    expected = steps(reference, device=device)
    compiled = torch.compile(CHECKPOINTS[name], backend=compiler, fullgraph=True)
    torch.manual_seed(0)
    same(steps(compiled, device=device), expected)


def test_a_checkpoint_keeps_keys_and_not_noise():
    saved = []
    compiled = torch.compile(CHECKPOINTS["ours"], backend="aot_eager", fullgraph=True)
    x = torch.ones(1000, requires_grad=True)
    compiled(x, Generator(0))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(x, Generator(0))
    assert sum(t.numel() for t in saved if t is not x) == 6


def test_a_checkpoint_that_breaks_the_graph():
    def function(x, g):
        return fastnoise.checkpoint(lambda x: noisy(noisy(x, g), g.child(g.offset)), x * 2)

    check(function, steps, graphs=None)


def test_a_checkpoint_outside():
    def program(function):
        return steps(lambda x, g: fastnoise.checkpoint(function, x, g))

    check(noisy, program)
    compiled = torch.compile(noisy, backend="aot_eager")
    with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        steps(lambda x, g: plain.checkpoint(compiled, x, g, use_reentrant=False))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="it is refused")
@pytest.mark.parametrize("budget", [1e-9, 0.5])
def test_a_memory_budget(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check(lambda x, g: noisy(noisy(x, g), g), steps, "aot_eager_decomp_partition")


def test_a_memory_budget_that_would_take_new_keys_is_refused():
    low = 0.5 if torch.__version__ < "2.14" else 0
    budget = torch._functorch.config.patch(activation_memory_budget=low)
    with budget, pytest.raises(Exception, match="set the budget above 0"):
        check(noisy, steps, "aot_eager_decomp_partition")


def test_a_draw_in_backward():
    class Shake(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, g):
            ctx.g = g
            return noisy(x, g)

        @staticmethod
        def backward(ctx, grad):
            return noisy(grad, ctx.g), None

    check(lambda x, g: Shake.apply(x, g), steps)


def test_inductor_fills_in_place(device):
    def function(x, parameters, g):
        with torch.no_grad():
            fastnoise.add_normal_(parameters, 0.1, generator=g)
        fastnoise.normal_(x, generator=g)
        return fastnoise.randn(50, device=device)

    def program(function):
        x = ramp(device=device)
        parameters = [torch.nn.Parameter(ramp(n, device=device)) for n in (1, 2)]
        result = function(x, parameters, Generator(0))
        assert all(tensor._version for tensor in (x, *parameters))
        return result, x, parameters

    _, (code,) = run_and_get_code(check, function, program, "inductor")
    calls = code[code.index("def partition_0" if "def partition_0" in code else "def call") :]
    assert [calls.count(f"= torch.ops.fastnoise.{name}") for name in ("take", "draw_like")] == [
        2,
        1,
    ]
    assert "_fused" not in calls  # Inductor's name for any kernel of its own.
    assert ".copy_(" not in calls


VIEWS = {
    "rows": lambda x, **key: fastnoise.normal_(x[1:], **key),
    "column": lambda x, **key: fastnoise.add_normal_(x[:, 1], **key),
    "transposed": lambda x, **key: fastnoise.uniform_(x.T, **key),
    "list": lambda x, **key: fastnoise.add_normal_([x[2, ::2], x[0]], **key),
    "detached": lambda x, **key: fastnoise.add_normal_(x.T[1:].detach(), **key),
    "whole": lambda x, **key: fastnoise.add_normal_(x.detach(), **key),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("compiler", "dynamic"), [("aot_eager", False), ("aot_eager", True), ("inductor", None)]
)
def test_a_view_of_an_input_that_is_a_slice(compiler, dynamic, mode, device):
    def function(parts, g):
        for x, fill in zip(parts, VIEWS.values(), strict=True):
            fill(x, generator=g)

    @mode()
    def program(function):
        g, seen = Generator(0), []
        for first in (0, 1, 2):
            seen.append([torch.ones(7, 4, device=device) for _ in VIEWS])
            function([each[first : first + 3] for each in seen[-1]], g)
        return seen

    check(function, program, compiler, graphs=2, dynamic=dynamic)


def test_inductor_keeps_copies_of_a_filled_input_apart_from_it(device):
    def function(x, y, z, saved, g):
        copies = [fastnoise.add_normal_(each, generator=g).clone() for each in (x, y)]
        saved.copy_(fastnoise.uniform_(z, generator=g))
        x.mul_(2), fastnoise.normal_(z, generator=g)
        return copies

    def program(function):
        tensors = [ramp(device=device) for _ in range(4)]
        copies = function(*tensors, Generator(0))
        tensors[1].zero_()
        return copies, tensors

    check(function, program, "inductor")


def test_in_place_on_a_tracked_input():
    def function(x, y, g):
        fastnoise.add_normal_(x, generator=g)
        fastnoise.normal_(y[0], generator=g)

    def step(function, x, g):
        function(a := x * 3, b := x * 5, g)
        return a * b

    check(function, lambda function: steps(functools.partial(step, function)))


def test_empty_and_meta_tensors_take_no_key():
    def function(g):
        fastnoise.randn(3, device="meta", generator=g), fastnoise.randn(3, device="meta")
        return fastnoise.randn(0), fastnoise.randn(2, 0, generator=[g, g])

    check(function, lambda function: (function(g := Generator(0)), g.offset))


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_under_a_context(context):
    def function(x, g):
        return [DRAWS[name](x, generator=g) for name in ("randn", "list", "tensors")], negative(x)

    def program(function):
        x = ramp()
        with context():
            return function(x, Generator(0))

    check(function, program)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_inside(randomness):
    def function(x, g):
        return torch.vmap(lambda row: noisy(row, g) * fastnoise.rand(3), randomness=randomness)(x)

    check(function, steps)


def test_the_generator_of_a_patch():
    def program(function):
        g, x = Generator(0), ramp()
        results = [function(x)]
        for each in (g, Generator(1), g):
            with fastnoise.patch(each):
                results.append(function(x))
        return results, function(x), g.offset

    check(lambda x: fastnoise.randn_like(x), program, graphs=2)


def test_a_dtensor_is_filled_in_a_graph_and_under_a_mode():
    dist = torch.distributed
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def function(x):
        return fastnoise.add_normal_(x * 2, seed=1) * 2

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        x = distribute_tensor(ramp(), DeviceMesh("cpu", [0, 1]), [Shard(0)], src_data_rank=None)
        with Watch():
            watched = function(x)
        for y in (watched, torch.compile(function, backend="aot_eager", fullgraph=True)(x)):
            same(y.to_local(), function(ramp())[1:])
        with pytest.raises(RuntimeError, match="draw it outside"):
            make_fx(function)(x)
    finally:
        dist.destroy_process_group()


def test_state_is_read_and_set_between_graphs():
    def function(x, g):
        x = noisy(x, g)
        seen, state = g.offset, g.state_dict()
        g.offset += 5
        x = noisy(x, g.child(seen))
        g.load_state_dict(state | {"seed": 7})
        return noisy(noisy(x, g), Generator(seen))

    check(function, steps, graphs=None)


@pytest.mark.parametrize("use", [lambda g: g.offset, lambda g: g.child(0), lambda g: Generator(0)])
def test_one_graph_cannot_hold_state(use):
    compiled = torch.compile(lambda x, g: (x + 1, use(g)), backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="outside the compiled function"):
        compiled(ramp(), Generator(0))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda x, g: fastnoise.normal_(x, -1.0, generator=g), "must not be negative"),
        (lambda x, g: fastnoise.normal_(x, 1e39, generator=g), "beyond the range"),
        (lambda x, g: fastnoise.normal_(x[0].expand(2, 3), generator=g), "share memory"),
        (lambda x, g: fastnoise.normal_(x, generator=[g]), "one for each row"),
        (lambda x, g: fastnoise.normal_(x, seed=0, offset=2**63 - 1), "would end past"),
        (lambda x, g: fastnoise.normal_(x, -x, seed=0), "must not be negative"),
    ],
)
def test_bad_input_changes_nothing(bad, message):
    x, g = ramp(), Generator(0)
    with pytest.raises(Exception, match=message):
        torch.compile(bad, backend="aot_eager")(x, g)
    same((x, g.offset), (ramp(), 0))


def test_a_leaf_is_refused():
    compiled = torch.compile(lambda x: fastnoise.add_normal_(x, seed=0), backend="aot_eager")
    with pytest.raises(Exception, match="leaf"):
        compiled(ramp().requires_grad_())


def test_opcheck(device):
    like, x = torch.empty(0, device=device), ramp(device=device)
    key = torch.tensor([[1, 2, 3], [4, 5, 6]], device=device)
    opcheck = torch.library.opcheck
    opcheck(keys.take, (like, 6, [], False))
    g = Generator(0)
    opcheck(keys.take, (like, 0, [g._handle], True))  # Moving it would make two runs differ.
    opcheck(keys.window, (like.expand(2, 0), 6, [1, 2, 3, 4]))
    opcheck(
        fills.fill_,
        ([x.clone(), x.double()], key, 2, CODES["add"], [1.0, 0.5], x[0], None, False),
    )
    opcheck(
        fills.fill_, ([x.clone().T], key[0], 0, CODES["uniform"], [0.0, 1.0], None, None, False)
    )
    opcheck(fills.fill_one_, (x.clone(), key, 2, CODES["add"], [1.0, 0.5], x[0], None, False))
    opcheck(fills.filled, (x, key, 2, CODES["normal"], [1.0, 0.0], x[0], x, False))


def captured(function):
    function()  # Compiles.
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        return graph, function()


@pytest.mark.gpu
@compilers
def test_capture_of_compiled_code_moves_on(compiler):
    def function(g):
        draw = functools.partial(fastnoise.randn, 100, device="cuda")
        return draw(generator=g), draw(generator=g), draw(seed=2**64 - 1, offset=5)

    g, eager = Generator(0), Generator(0, offset=200)
    compiled = torch.compile(function, backend=compiler, fullgraph=True)
    graph, results = captured(lambda: compiled(g))
    for _ in range(3):
        graph.replay()
        same(results, function(eager))
    assert g.offset == eager.offset


@pytest.mark.gpu
def test_capture_of_compiled_code_refuses_the_default_key():
    compiled = torch.compile(lambda x: fastnoise.randn_like(x + 1), backend="aot_eager")
    x = ramp(device="cuda")
    with pytest.raises(RuntimeError, match="would repeat the noise"):
        captured(lambda: compiled(x))


@pytest.mark.gpu
def test_reduce_overhead_moves_on():
    def function(x, g, seed):
        return noisy(x * 2, g) * fastnoise.randn_like(x, seed=seed)

    def program(function):
        g, x = Generator(0), ramp(device="cuda")
        return [function(x, g, seed).clone() for seed in range(2, 8)], g.offset

    results = []
    for each in (function, torch.compile(function, mode="reduce-overhead", fullgraph=True)):
        torch.manual_seed(0)
        results.append(program(each))
    same(*results)


def test_inductor_keeps_every_operator_out_of_its_cuda_graphs(monkeypatch):
    """Inductor is told that the CPU is a GPU, and stopped once it has chosen."""
    from torch._inductor import scheduler

    kept_out = {}

    def choose(self):
        for node in self.nodes:
            if operator := getattr(getattr(node, "node", None), "op_overload", None):
                kept_out[operator.name()] = bool(self.should_partition(node))
        raise StopIteration

    monkeypatch.setattr(scheduler.BaseSchedulerNode, "is_gpu", lambda _: True)
    monkeypatch.setattr(scheduler.Scheduler, "codegen", choose)
    compiled = torch.compile(
        lambda g, x: (
            fastnoise.randn(3, generator=g) + fastnoise.randn(3, seed=1),
            fastnoise.add_normal_(x, seed=2).shape,
            fastnoise.randn(1000, generator=g),
        ),
        mode="reduce-overhead",
    )
    with pytest.raises(Exception, match="StopIteration"):
        compiled(Generator(0), ramp())
    names = "draw_like", "take", "window", "filled", "fill_one_"
    assert kept_out == {f"fastnoise::{name}": True for name in names}


SCHEDULED = {
    "normal": lambda x, v, **key: fastnoise.normal_(x, v, mean=-v, **key),
    "add": lambda x, v, **key: fastnoise.add_normal_(x, v, alpha=1 - v, **key),
    "uniform": lambda x, v, **key: fastnoise.uniform_(x, -v, v, **key),
    "truncated": lambda x, v, **key: fastnoise.trunc_normal_(
        x, v, mean=v, low=-v, high=4 * v, **key
    ),
    "Normal": lambda x, v, **key: fastnoise.Normal(-v, v, False, **key).sample(x.shape),
    "Normal of a tensor": lambda x, v, **key: fastnoise.Normal(x, v, False, **key).rsample(),
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "aot_eager") for name in SCHEDULED), ("add", "inductor")]
)
def test_a_schedule_of_floats_compiles_at_most_twice(name, compiler, device):
    def program(function):
        g = Generator(0)
        return [function(ramp(device=device), 0.9**step, g) for step in range(1, 6)], g.offset

    check(lambda x, v, g: SCHEDULED[name](x, v, generator=g), program, compiler, graphs=2)


@pytest.mark.parametrize(
    ("draw", "good", "bad", "text"),
    [
        (
            lambda x, v, g: fastnoise.trunc_normal_(x, low=v, high=9.0, generator=g),
            0.5,
            8.0,
            "tail",
        ),
        (
            lambda x, v, g: fastnoise.normal_(x, v, generator=g),
            torch.ones(()),
            -torch.ones(()),
            "neg",
        ),
    ],
)
def test_a_value_that_only_the_running_graph_sees_is_refused_before_the_key(draw, good, bad, text):
    compiled, x, g = torch.compile(draw, backend="aot_eager", fullgraph=True), ramp(), Generator(0)
    compiled(x, good, g), compiled(x, good / 2, g)
    before = x.clone(), g.offset
    with pytest.raises(ValueError, match=text):
        compiled(x, bad, g)
    same((x, g.offset), before)
