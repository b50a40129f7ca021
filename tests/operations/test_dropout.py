"""Dropout's derivatives, and what it keeps for them. tests/backends checks its values."""

import copy
import functools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fastnoise
from benchmarks.memory import saved_bytes
from fastnoise import Generator, dropout
from fastnoise._checks import REAL
from tests.engine.test_compile import check, steps
from tests.engine.test_transforms import KEYS, Call, Watch, exported, exports, ramp, same
from tests.operations.test_draws import BAD_TENSORS, refused
from tests.oracle import assert_same_bits, expected

ALL_KEYS = KEYS | {"rows": lambda: {"generator": [Generator(row) for row in range(4)]}}
keys = pytest.mark.parametrize("key", ALL_KEYS.values(), ids=ALL_KEYS)
both_places = pytest.mark.parametrize("inplace", [False, True])


@pytest.fixture(autouse=True)
def _forget_compilations():
    yield
    torch._dynamo.reset()


def drop(x, key, inplace=False):
    """The same mask at each call."""
    torch.manual_seed(0)
    return dropout(x, 0.3, inplace=inplace, **key())


@keys
def test_it_keeps_what_bernoulli_marks(key, device, each_way):
    x = ramp(4, device=device)
    torch.manual_seed(0)
    mask = fastnoise.bernoulli_(torch.empty_like(x), 1 - 0.3, **key())
    assert 0 < mask.sum() < 24
    same(drop(x, key), x * (mask * (1 / 0.7)))


@keys
@both_places
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_every_derivative_is_the_same_draw(dtype, inplace, key, device, each_way):
    x = ramp(4, device=device).to(dtype).requires_grad_()
    u, v = (ramp(4, device=device).to(dtype).flip(d).requires_grad_() for d in (0, 1))
    copied = x.clone()
    y = drop(copied, key, inplace)
    assert (y is copied) == inplace
    state = torch.get_rng_state()
    (first,) = torch.autograd.grad(y, x, u, create_graph=True)
    (second,) = torch.autograd.grad(first, u, v)
    assert torch.equal(torch.get_rng_state(), state)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach().clone(), v.detach().clone())
        primal, tangent = forward_ad.unpack_dual(drop(dual, key, inplace))
    for got, given in [(y, x), (first, u), (second, v), (primal, x), (tangent, v)]:
        assert_same_bits(got, drop(given.detach(), key))


@pytest.mark.filterwarnings("ignore:.*performance drop", "ignore:`torch.jit")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: dropout(x, seed=1).square(),
        lambda x: dropout((y := x * x)[:, 1:], inplace=True, seed=1).sum() * y,
    ],
    ids=["new", "into a view"],
)
def test_against_finite_differences(function):
    x = ramp().double().requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)
    hessian = torch.func.jacfwd(torch.func.jacrev(lambda x: function(x).sum()), randomness="same")
    same(hessian(x), torch.autograd.functional.hessian(lambda x: function(x).sum(), x))


def test_gradients_that_are_not_plain_memory(device):
    x = ramp(4, device=device).requires_grad_()
    ones = dropout(torch.ones_like(x), seed=1)
    same(torch.autograd.grad(dropout(x, seed=1).sum(), x)[0], ones)  # Expanded.
    same(torch.autograd.grad(dropout(x, seed=1).sgn().sum(), x)[0], 0 * ones)  # Lazy zeros.
    same(torch.autograd.grad(dropout(x, seed=1), x, torch._neg_view(x.detach()))[0], -x * ones)
    y = dropout(x, generator=[Generator(1)] * 4)
    with Watch():  # Only backward is under a mode.
        same(torch.autograd.grad(y.sum(), x)[0], y.detach() / x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sparse_gradient_stays_sparse(dtype, device):
    table = torch.ones(9, 30, dtype=dtype, device=device, requires_grad=True)
    rows = torch.tensor([1, 7], device=device)

    def gradient(sparse):
        found = torch.nn.functional.embedding(rows, dropout(table, 0.3, seed=1), sparse=sparse)
        return torch.autograd.grad(found.square().sum(), table)[0]

    assert gradient(True).is_sparse
    assert torch.equal(gradient(True).to_dense(), gradient(False))


def test_no_mask_is_stored(device):
    x = torch.ones(4, 1000, device=device, requires_grad=True)
    assert saved_bytes(lambda: torch.nn.functional.dropout(x)) >= 4000
    assert saved_bytes(lambda: dropout(x)) == 0
    with Watch():
        assert saved_bytes(lambda: dropout(x)) == 0
    compiled = torch.compile(dropout, backend="aot_eager", fullgraph=True)
    assert saved_bytes(lambda: compiled(x)) == 24  # The key.


@pytest.mark.parametrize("compiled", [False, True])
def test_the_layout_is_torchs(compiled, device):
    ours = functools.partial(dropout, seed=1)
    ours = torch.compile(ours, backend="aot_eager", dynamic=False) if compiled else ours
    x = ramp(2, 4, device=device)
    for view in (x.contiguous(memory_format=torch.channels_last), x.transpose(0, 2), x[:, ::2]):
        assert ours(view).stride() == torch.nn.functional.dropout(view).stride()
        same(ours(view), dropout(view.contiguous(), seed=1))


@both_places
def test_with_nothing_to_drop_there_is_no_draw(inplace):
    x, g, state = torch.ones(3, requires_grad=True), Generator(0), torch.get_rng_state()
    for generator in (g, None):
        assert dropout(x, 0, True, inplace, generator=generator) is x
        assert dropout(x, 0.5, False, inplace, generator=generator) is x
        for empty in (x[:0] * 2, x.to("meta")):
            y = dropout(empty, inplace=inplace, generator=generator)
            assert torch.autograd.grad(y, empty, y)[0].shape == empty.shape
    assert g.offset == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert not dropout(x * 2, 1, inplace=inplace, generator=g).any()
    assert g.offset == 3


def test_threads_share_out_the_input(threads):
    threads(3)
    x = fastnoise.randn(400, 300, seed=1)
    for view in (x, x.T, x[:, ::2]):
        assert_same_bits(dropout(view, seed=2), expected("dropout", (0.5,), (2, 0, 0), view))


def test_autocast_keeps_the_inputs_dtype(device):
    layer, x = torch.nn.Linear(3, 3, device=device), ramp(device=device)
    with torch.autocast(device.type, torch.bfloat16):
        hidden = layer(x)
        y = dropout(hidden, seed=1)
        assert dropout(x).dtype == torch.float32
    assert_same_bits(y, dropout(hidden, seed=1))
    y.sum().backward()
    same(layer.bias.grad, dropout(torch.ones_like(x), seed=1).sum(0))


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}


@keys
@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_checkpoints_change_nothing(options, key, device):
    def step(wrap):
        torch.manual_seed(0)
        x, keywords = ramp(4, device=device).requires_grad_(), key()
        y = wrap(lambda x: dropout(dropout(x, **keywords).sin(), 0.1, **keywords).square(), x)
        y.sum().backward()
        return y, x.grad, fastnoise.rand(4, **keywords)

    wrap = fastnoise.checkpoint if "generator" in key() else checkpoint
    same(step(functools.partial(wrap, **options)), step(lambda f, x: f(x)))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_with_varying_sizes_and_rates(compiler, device):
    def function(x, g, p):
        y = checkpoint(lambda x: dropout(x.T, p).square(), x, use_reentrant=False)
        return dropout(y * 2, 0.25, inplace=True, generator=g)

    def program(function):
        rates = iter([0.1, 0.2, 0.7])
        return steps(lambda x, g: function(x, g, next(rates)), [(4, 5), (6, 7), (3, 9)], device)

    check(function, program, compiler, graphs=2, dynamic=True)


def test_compiled_transforms():
    def loss(x):
        return dropout(x, 0.3, seed=1).float().square().sum()

    def function(x):
        each = torch.vmap(torch.func.grad(loss), randomness="different")(x)
        with forward_ad.dual_level():
            _, tangent = forward_ad.unpack_dual(dropout(forward_ad.make_dual(x, x), seed=1))
        return each, tangent, torch.func.jvp(lambda x: dropout(x, 0.3, seed=1), (x,), (x,))

    check(function, lambda function: function(ramp(4).bfloat16()))


@exports
def test_an_exported_program_can_be_trained(trace):
    x = ramp().requires_grad_()
    program = trace(Call(fastnoise.nn.Dropout(0.3)), x)
    torch.manual_seed(0)
    y = program(x)
    same(y, drop(x, dict))
    same(torch.autograd.grad(y, x, x)[0], y)


def test_an_exported_program_has_every_derivative():
    program, x = exported(functools.partial(dropout, seed=1), ramp()), ramp()
    with forward_ad.dual_level():
        same(*forward_ad.unpack_dual(program(forward_ad.make_dual(x, x))))
    same(*torch.func.jvp(program, (x,), (x,)))
    same(torch.func.grad(lambda y: (program(y) * x).sum())(x), program(x))


@pytest.mark.parametrize("p", [-0.1, 1.5, math.nan, math.inf, "0.5", True, torch.tensor(0.5)])
@pytest.mark.parametrize("training", [False, True])
def test_bad_probabilities(p, training):
    error = ValueError if isinstance(p, float) else TypeError
    refused(error, "p must", lambda x, g: dropout(x, p, training, True, generator=g))
    with pytest.raises(error, match="p must"):
        fastnoise.nn.Dropout(p)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", BAD_TENSORS)
def test_bad_tensors(name, each_way):
    error, text, make = BAD_TENSORS[name]
    text = "must be a tensor" if name == "array" else text
    refused(error, text, lambda x, g: dropout(make(), inplace=True, generator=g))
    if error is TypeError or text in ("no memory", "storage"):
        refused(error, text, lambda x, g: dropout(make(), generator=g))


def test_bad_keys():
    refused(ValueError, "not both", lambda x, g: dropout(x, 0, generator=Generator(0), seed=1))
    refused(ValueError, "3 generators", lambda x, g: dropout(x, generator=[Generator(0)] * 3))
    refused(ValueError, "past 2", lambda x, g: dropout(x, inplace=True, seed=1, offset=2**63 - 5))


def test_the_module():
    module, x = fastnoise.nn.Dropout(0.3, generator=Generator(5)), ramp()
    assert isinstance(module, torch.nn.Dropout)
    assert module.state_dict() == {}
    same(module(x), dropout(x, 0.3, seed=5))
    same(copy.deepcopy(module)(x), dropout(x, 0.3, seed=5, offset=6))
    assert module.eval()(x) is x
    assert module.generator.offset == 6
    assert fastnoise.nn.Dropout(inplace=True)(x) is x
    assert (x == 0).any()


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes():
    g, x = Generator(1), torch.ones(1000, device="cuda", requires_grad=True)
    with torch.cuda.stream(torch.cuda.Stream()):  # As torch asks before it captures a backward.
        torch.autograd.grad(dropout(x, seed=0).sum(), x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dropout(x, generator=g)
        (grad,) = torch.autograd.grad(y.sum(), x)
    for offset in (0, 1000):
        graph.replay()
        same((y, grad), (dropout(x, seed=1, offset=offset),) * 2)
