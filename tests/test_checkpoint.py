"""Activation checkpointing gives an unchecked run's values, gradients and offsets, or raises."""

import contextlib
import copy
import functools
import gc
import threading
import weakref

import pytest
import torch
from torch.utils import checkpoint as plain

import fastnoise
from fastnoise import Generator

same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
either = pytest.mark.parametrize("reentrant", [False, True])


def unchecked(function, *args, use_reentrant=None, context_fn=None, **kwargs):
    return function(*args, **kwargs)


def noisy(x, generator):
    return (x * fastnoise.randn_like(x, generator=generator)).square()


def backward(y):
    y.sum().backward()


def outcome(program, checkpoint, device="cpu", backward=backward, **options):
    """Everything that two steps of `program(checkpoint, x, g, h)` leave behind."""
    torch.manual_seed(0)
    g, h = Generator(1), Generator(2, offset=3)
    x = torch.arange(1.0, 7.0, device=device).view(2, 3).requires_grad_()
    values = []
    for _ in range(2):
        values.append(program(functools.partial(checkpoint, **options), x, g, h))
        values.append(fastnoise.randn(1, generator=g))  # Backward must not undo this one.
        backward(values[-2])
    return values, x.grad, g.offset, h.offset, torch.get_rng_state()


def two_generators(checkpoint, x, g, h):
    return checkpoint(lambda x: noisy(noisy(noisy(x, g), h), g), x)


def default_key(checkpoint, x, g, h):
    return checkpoint(lambda x: noisy(noisy(x, None), None), x)


def by_row(checkpoint, x, g, h):
    return checkpoint(noisy, x, [g, h])


def in_sequence(checkpoint, x, g, h):
    return checkpoint(noisy, noisy(checkpoint(noisy, x, g), g), g)


def nested(checkpoint, x, g, h):
    return checkpoint(lambda x: noisy(checkpoint(noisy, noisy(x, g), g), g), x)


def without_grad(checkpoint, x, g, h):
    def function(x):
        with torch.no_grad():
            noise = fastnoise.randn_like(x, generator=g)
        return x * noise

    return checkpoint(function, x)


def made_inside(checkpoint, x, g, h):
    return checkpoint(lambda x: noisy(noisy(x, g.child("layer")), Generator(5)), x)


def copied_inside(checkpoint, x, g, h):
    return checkpoint(lambda x: noisy(x, copy.copy(g)), x)


def moved_by_hand(checkpoint, x, g, h):
    def function(x):
        noise = fastnoise.randn_like(x, seed=g.seed, offset=g.offset)
        g.offset += 10
        return x * noise

    return checkpoint(function, x)


def moved_last(checkpoint, x, g, h):  # The recomputation stops before the move.
    def function(x):
        y = x * fastnoise.randn_like(x, seed=g.seed, offset=g.state_dict()["offset"])
        g.offset += 10
        return y

    return checkpoint(function, checkpoint(function, x))


def reloaded(checkpoint, x, g, h):
    def function(x, seed):
        h.load_state_dict(Generator(seed).state_dict())
        return noisy(x, h.child("layer")) * fastnoise.randn_like(x, seed=h.seed)

    return checkpoint(function, checkpoint(function, x, 5), 6)


def drawn_last(checkpoint, x, g, h):  # The recomputation stops before this draw.
    return checkpoint(lambda x: noisy(x, g) + fastnoise.rand(3, generator=h, device=x.device), x)


def sampled(checkpoint, x, g, h):
    return checkpoint(lambda x: fastnoise.Normal(x, x, generator=g).rsample().square(), x)


REPLAYED = [two_generators, by_row, in_sequence, nested, without_grad, copied_inside, sampled]


@either
@pytest.mark.parametrize(
    "program", [*REPLAYED, default_key, made_inside, moved_by_hand, reloaded, drawn_last]
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_equals_an_unchecked_run(program, reentrant, device):
    got = outcome(program, fastnoise.checkpoint, device, use_reentrant=reentrant)
    same(got, outcome(program, unchecked, device))


@either
@pytest.mark.parametrize("program", [default_key, made_inside, moved_by_hand, moved_last, reloaded])
def test_plain_checkpoint_serves_where_no_generator_draws(program, reentrant, device):
    got = outcome(program, plain.checkpoint, device, use_reentrant=reentrant)
    same(got, outcome(program, unchecked, device))


@either
@pytest.mark.parametrize("program", REPLAYED)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_plain_checkpoint_refuses_to_draw_again(program, reentrant, device):
    with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        outcome(program, plain.checkpoint, device, use_reentrant=reentrant)


@either
@pytest.mark.parametrize("ours_outside", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_one_plain_checkpoint_in_a_nest_refuses(ours_outside, reentrant):
    outer, inner = (fastnoise.checkpoint, plain.checkpoint)[:: 1 if ours_outside else -1]
    g = Generator(0)
    x = torch.ones(3, requires_grad=True)
    y = outer(
        lambda x: inner(noisy, x, g, use_reentrant=reentrant).sin(), x, use_reentrant=reentrant
    )
    with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        backward(y)
    assert g.offset == 3


def test_a_library_s_own_reentrant_checkpoint_refuses():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.run_function, ctx.x = function, x.detach().requires_grad_()
            return function(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return None, *torch.autograd.grad(ctx.run_function(ctx.x), ctx.x, grad)

    g = Generator(0)
    with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        backward(Recompute.apply(lambda x: noisy(x, g), torch.ones(3, requires_grad=True)))


def twice(y):
    y.sum().backward(retain_graph=True)
    y.sum().backward()


def on_another_thread(y):
    thread = threading.Thread(target=backward, args=(y,))
    thread.start()
    thread.join()


@either
@pytest.mark.parametrize("backward", [twice, on_another_thread])
def test_backward_may_repeat_or_change_thread(backward, reentrant):
    got = outcome(two_generators, fastnoise.checkpoint, backward=backward, use_reentrant=reentrant)
    same(got, outcome(two_generators, unchecked, backward=backward))


@either
def test_another_thread_may_draw_meanwhile(reentrant):
    g = Generator(0)
    x = torch.ones(3, requires_grad=True)

    def function(x):
        first = fastnoise.randn(3, generator=g)
        thread = threading.Thread(target=lambda: fastnoise.randn(5, generator=g))
        thread.start()
        thread.join()
        return x * (first * fastnoise.randn(3, generator=g))

    y = fastnoise.checkpoint(function, x, use_reentrant=reentrant)
    backward(y)
    same(x.grad, y.detach())
    assert g.offset == 3 + 5 + 3 + 5


@either
@pytest.mark.parametrize("patched", ["forward", "backward"])
def test_the_patch_is_the_one_that_forward_saw(patched, reentrant, device):
    def function(x):
        return x * (fastnoise.randn_like(x) * torch.randn_like(x))

    g, x = Generator(0), torch.ones(3, device=device, requires_grad=True)
    with fastnoise.patch(g) if patched == "forward" else contextlib.nullcontext():
        y = fastnoise.checkpoint(function, x, use_reentrant=reentrant)
    with fastnoise.patch(g) if patched == "backward" else contextlib.nullcontext():
        backward(y)
    same(x.grad, y.detach())
    fastnoise.randn(1)  # Outside every patch again.
    assert g.offset == (6 if patched == "forward" else 0)


@either
def test_plain_checkpoint_refuses_the_patch_s_generator(reentrant):
    g, x = Generator(0), torch.ones(3, requires_grad=True)
    with fastnoise.patch(g), pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        plain.checkpoint(noisy, x, None, use_reentrant=reentrant)
    gc.collect()  # Some versions of torch leave their hooks in place while the traceback lives.
    assert g.offset == 0


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_hook_may_draw(create_graph, device):
    g = Generator(0)
    x = torch.ones(3, device=device, requires_grad=True)
    x.register_hook(lambda grad: grad * fastnoise.randn_like(grad, generator=g))
    x.sum().backward(create_graph=create_graph)
    same(x.grad.detach(), fastnoise.randn_like(x, seed=0))


@either
@pytest.mark.parametrize("checkpoint", [plain.checkpoint, fastnoise.checkpoint])
def test_a_hook_inside_a_checkpoint_may_draw(checkpoint, reentrant):
    g = Generator(0)
    x, weight = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    weight.register_hook(lambda grad: grad * fastnoise.randn_like(grad, generator=g))
    backward(checkpoint(lambda x: x * weight, x, use_reentrant=reentrant))
    same(weight.grad, fastnoise.randn(3, seed=0))
    assert g.offset == 3


@either
def test_default_keys_repeat_without_preserve_rng_state(reentrant, device):
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    got = outcome(default_key, fastnoise.checkpoint, device, **options)
    same(got, outcome(default_key, unchecked, device))


def test_second_derivatives():
    def program(checkpoint, x, g, h):
        y = two_generators(checkpoint, x, g, h)
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0]

    same(outcome(program, fastnoise.checkpoint), outcome(program, unchecked))


@pytest.mark.parametrize("program", [two_generators, default_key])
def test_selective_checkpointing(program):
    def policy(context, op, *args, **kwargs):
        return op is torch.ops.aten.mul.Tensor or "take" in str(op)

    context_fn = functools.partial(plain.create_selective_checkpoint_contexts, policy)
    same(outcome(program, fastnoise.checkpoint, context_fn=context_fn), outcome(program, unchecked))


def test_keywords_reach_the_function():
    y = fastnoise.checkpoint(noisy, torch.ones(3), generator=Generator(0), early_stop=False)
    same(y, fastnoise.randn(3, seed=0).square())


def test_different_draws_when_recomputed_raise():
    g, sizes = Generator(0), [1, 3]
    x = torch.ones(3, requires_grad=True)
    y = fastnoise.checkpoint(lambda x: x * fastnoise.randn(sizes.pop(), generator=g), x)
    with pytest.raises(RuntimeError, match="1 x 3 positions at first, but for 1 x 1"):
        backward(y)
    same(fastnoise.randn(2, generator=g), fastnoise.randn(2, seed=0, offset=3))


def test_nothing_waits_for_the_garbage_collector():
    x = torch.ones(3, requires_grad=True).clone()
    alive = weakref.ref(x)
    backward(fastnoise.checkpoint(noisy, x.clone().detach().requires_grad_(), Generator(0)))
    gc.disable()
    try:
        backward(fastnoise.checkpoint(noisy, x, Generator(0)))
        del x
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_a_captured_checkpoint_moves_on_and_recomputes_alike():
    def step(g):
        # torch cannot save its own CUDA state during a capture.
        y = fastnoise.checkpoint(noisy, x, g, preserve_rng_state=False)
        return torch.autograd.grad(y.sum(), x)[0]

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.ones(100, device="cuda", requires_grad=True)
        eager, g = Generator(0), Generator(0)
        expected = [step(eager) for _ in range(3)]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        grad = step(g)
    for each in expected:
        graph.replay()
        same(grad, each)
    assert g.offset == 300
