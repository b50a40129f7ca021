"""Draws under forward-mode AD, and in checkpoints that modes and compilers also have a hand in."""

import contextlib
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import fastnoise

from .calls import OPERATORS, arguments, assert_same, call, seeded

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
aten = torch.ops.aten


def noisy(x, dropout=functional.dropout):
    x = dropout(x, 0.3) * torch.rand(0, device=x.device).sum().exp()
    return dropout(x * torch.rand_like(x), 0.4) * torch.poisson(torch.full_like(x, 5.0))


def gradient(device, forward, backward=contextlib.nullcontext):
    x = torch.ones(64, device=device, requires_grad=True)
    y = forward(x)
    with backward():
        y.sum().backward()
    return y.detach(), x.grad


def test_every_operator_inside_a_dual_level(installed, device, each_way):
    for name in OPERATORS:
        want = seeded(call, name, arguments(name, device))
        with forward_ad.dual_level():
            assert_same(seeded(call, name, arguments(name, device)), want, name)


def test_our_own_draws_on_inference_tensors_inside_a_dual_level(each_way):
    with torch.inference_mode():
        p = torch.full((9,), 0.5)
    want = fastnoise.dropout(p, seed=1), fastnoise.multinomial(p, 2, seed=1)
    with forward_ad.dual_level():
        assert_same((fastnoise.dropout(p, seed=1), fastnoise.multinomial(p, 2, seed=1)), want)


def test_jvp(installed, device, each_way):
    def function(x):
        return noisy(x * torch.bernoulli(p) * torch.normal(p, p))

    p = torch.full((30,), 0.5, device=device)
    value, tangent = torch.func.jvp(function, (p,), (p,))
    assert value.any()
    torch.testing.assert_close(value, tangent)


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize(
    "kept",
    [{aten.native_dropout}, {aten.rand_like}, {aten.native_dropout, aten.rand_like, aten.poisson}],
)
def test_a_selective_checkpoint_that_keeps_some_draws(installed, device, kept, preserve):
    def policy(_, operator, *args, **kwargs):
        # With no saved state, the recomputation is right only if it draws nothing.
        is_kept = operator.overloadpacket in kept or not preserve
        is_draw = torch.Tag.nondeterministic_seeded in operator.tags
        return (
            CheckpointPolicy.MUST_SAVE if is_kept and is_draw else CheckpointPolicy.PREFER_RECOMPUTE
        )

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    options = {"use_reentrant": False, "context_fn": contexts, "preserve_rng_state": preserve}
    got = seeded(gradient, device, functools.partial(checkpoint, noisy, **options))
    assert_same(got, seeded(gradient, device, noisy))


@pytest.mark.parametrize("dropout", [functional.dropout, fastnoise.dropout])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_with_a_mode_round_one_of_its_passes(installed, device, watched, dropout):
    modes = {"forward": contextlib.nullcontext, "backward": contextlib.nullcontext}
    modes[watched] = functools.partial(FlopCounterMode, display=False)

    def forward(x):
        with modes["forward"]():
            return checkpoint(noisy, x, dropout, use_reentrant=False)

    assert_same(
        seeded(gradient, device, forward, modes["backward"]), seeded(gradient, device, noisy)
    )


def test_a_mode_that_makes_its_own_mask_gets_that_masks_gradient(installed):
    class Fixed(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return (
                (args[0] * mask * 2, mask) if func is aten.native_dropout.default else func(*args)
            )

    def forward(x):
        with Fixed():
            return functional.dropout(x)

    mask = torch.arange(64) % 3 == 0
    assert_same(gradient("cpu", forward), (mask * 2.0, mask * 2.0))


@pytest.mark.parametrize("compiled", ["autograd", "block"])
def test_compiling_during_a_recomputation(installed, compiled):
    compile = torch.compile(backend="aot_eager")
    backward = functools.partial(torch._dynamo.compiled_autograd._enable, compile)
    block, backward = (
        (noisy, backward) if compiled == "autograd" else (compile(noisy), torch.no_grad)
    )
    forward = functools.partial(checkpoint, block, use_reentrant=True)

    def run():
        x = torch.ones(64, requires_grad=True)
        loss = (y := forward(x)).sum()
        with backward():
            loss.backward()
        return y.detach(), x.grad

    assert_same(seeded(run), seeded(gradient, "cpu", noisy))


def seed_on_the_device(x):
    return x * (torch.empty_like(x, dtype=torch.int64).random_() % 7)


def keeping_uniforms():
    return create_selective_checkpoint_contexts([aten.rand_like.default])


WRAPPERS = [
    functools.partial(checkpoint, use_reentrant=False),
    functools.partial(checkpoint, use_reentrant=False, context_fn=keeping_uniforms),
    fastnoise.checkpoint,
    functools.partial(fastnoise.checkpoint, preserve_rng_state=False),
    functools.partial(fastnoise.checkpoint, context_fn=keeping_uniforms),
]


@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("inner", WRAPPERS[::2] + WRAPPERS[3:4])
def test_each_kind_of_checkpoint_inside_each(each_rule, device, outer, inner):
    def nested(outer, inner):
        def body(x):
            return noisy(inner(lambda x: noisy(seed_on_the_device(x)).sin(), noisy(x))).sin()

        return seeded(gradient, device, lambda x: outer(body, x))

    assert_same(nested(outer, inner), nested(lambda f, x: f(x), lambda f, x: f(x)))


@pytest.mark.gpu
def test_a_patch_block_accepts_a_recomputation_that_restores_only_the_gpu(installed):
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.state = torch.cuda.get_rng_state()
            return x * torch.randn_like(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.random.fork_rng([0]), torch.enable_grad():
                torch.cuda.set_rng_state(ctx.state)
                return grad * torch.randn_like(grad)

    assert_same(*gradient("cuda", lambda x: (fastnoise.patch()(Again.apply)(x), torch.rand(1))[0]))
