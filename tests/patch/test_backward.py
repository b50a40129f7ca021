"""Noise that backward draws again is right, or backward raises."""

import contextlib
import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastnoise
from fastnoise import Generator, patch, replay

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
anywhere = pytest.mark.parametrize("where", ["inside", "outside", "thread", "another block"])


def noise(x, state):
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        return torch.randn_like(x)


class Redraws(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = torch.get_rng_state()
        return x * torch.randn_like(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * noise(grad, ctx.state)


class Handed(torch.autograd.Function):
    """It has no ctx in forward, and its noise may have been drawn beforehand."""

    @staticmethod
    def forward(x, state, drawn):
        return x * (torch.randn_like(x) if drawn is None else drawn)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.state = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad * noise(grad, ctx.state), None, None


class Seeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * torch.randn_like(x, generator=torch.Generator(x.device).manual_seed(3))

    @staticmethod
    def backward(ctx, x):
        return x * torch.randn_like(x, generator=torch.Generator(x.device).manual_seed(3))


class Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer, before=lambda: None):
        ctx.x, ctx.layer, ctx.before = x.detach(), layer, before
        ctx.state = torch.get_rng_state()
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(ctx.state)
            ctx.before()
            y = ctx.layer(ctx.x.requires_grad_())
        return torch.autograd.grad(y, ctx.x, grad)[0], None, None


class Unpacks(Redraws):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return Redraws.forward(ctx, x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors  # Under a checkpoint, this runs the recomputation.
        return grad * noise(x, ctx.state)


def noisy(x):
    return x * torch.randn_like(x)


def hooked(x):
    state = torch.get_rng_state()
    y = x + (x * torch.randn_like(x) - x).detach()
    y.register_hook(lambda grad: grad * noise(grad, state))
    return y


LAYERS = {
    "state": Redraws.apply,
    "seed": Seeded.apply,
    "setup_context": lambda x: Handed.apply(x, torch.get_rng_state(), None),
    "handed": lambda x: Handed.apply(x, torch.get_rng_state(), torch.randn_like(x)),
    "reversible": lambda x: Reversible.apply(x, noisy),
    "nested": lambda x: Reversible.apply(x, lambda x: checkpoint(noisy, x, use_reentrant=False)),
    "unpacks": lambda x: checkpoint(Unpacks.apply, x, use_reentrant=False),
    "hook": hooked,
}


def step(layer, where, device, block=patch):
    x = torch.ones(5, device=device, requires_grad=True)
    with block():
        y = layer(layer(x))
        if where == "inside":
            y.sum().backward()
    if where == "thread":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(y.sum().backward).result()
    elif where != "inside":
        with block() if where == "another block" else contextlib.nullcontext():
            y.sum().backward()
    assert not torch._C._len_torch_function_stack()
    return x.grad, y.detach()


@anywhere
@pytest.mark.parametrize("name", LAYERS)
def test_a_redraw_gets_its_forward_noise(name, where, device):
    torch.testing.assert_close(*step(LAYERS[name], where, device))


@anywhere
@pytest.mark.parametrize("name", sorted({*LAYERS} - {"seed", "nested", "unpacks"}))
def test_a_redraw_from_the_blocks_generator_raises(name, where, device):
    with pytest.raises(RuntimeError, match="fastnoise.patch.. with no generator"):
        step(LAYERS[name], where, device, lambda: patch(Generator(0)))


@anywhere
def test_so_does_one_by_fastnoises_own_functions(where, device):
    def layer(x):
        return Reversible.apply(x, lambda x: x * fastnoise.randn_like(x))

    with pytest.raises(RuntimeError, match="fastnoise"):
        step(layer, where, device, lambda: patch(Generator(0)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_does_not_restore_torchs_generator_is_right(reentrant, device):
    def layer(x):
        return checkpoint(noisy, x, use_reentrant=reentrant, preserve_rng_state=False)

    torch.testing.assert_close(*step(layer, "outside", device))


@anywhere
def test_noise_that_a_saved_tensors_hook_draws_again_is_right(where, device):
    def layer(x):
        state = torch.get_rng_state()
        drawn = torch.randn_like(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda _: 0, lambda _: noise(x, state)):
            return x * drawn

    torch.testing.assert_close(*step(layer, where, device))


def test_a_branch_that_is_not_taken_is_no_redraw():
    def hook(grad, again=False):
        if again:
            with torch.enable_grad(), torch.random.fork_rng():
                pass
        return fastnoise.randn_like(grad, generator=g)

    x, g = torch.ones(3, requires_grad=True), Generator(0)
    (y := x * fastnoise.randn(3, generator=g)).register_hook(hook)
    y.sum().backward()
    assert g.offset == 6


@pytest.mark.parametrize("generator", [None, Generator(0)])
def test_new_noise_in_backward_is_still_torchs(generator):
    x = torch.ones(3, requires_grad=True)
    x.register_hook(torch.randn_like)
    with patch(generator):
        y = noisy(x).sum()
        state = torch.get_rng_state()
        y.backward()
    assert torch.equal(x.grad, noise(x, state))


def test_what_forward_drew_outside_the_block_is_redrawn_outside_it():
    x = torch.ones(3, requires_grad=True)
    y = Reversible.apply(Seeded.apply(x), noisy)
    with patch():
        (y + torch.randn(3)).sum().backward()
    torch.testing.assert_close(x.grad, y.detach())


def test_other_modes_and_subclasses_still_see_backward():
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    x, state = torch.ones(3, requires_grad=True), torch.get_rng_state()
    x.register_hook(lambda grad: noise(grad, state))
    with Mode(), patch(), patch():
        y = noisy(x)
        y.sum().as_subclass(Subclass).backward()
    assert seen.count(torch.Tensor.backward) == 2
    assert torch.equal(x.grad, y)


def test_an_error_in_backward_leaves_no_mode_on_and_the_graph_is_freed():
    x = torch.ones(3, requires_grad=True)
    with patch():
        y = Reversible.apply(x, noisy, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward()
    assert not torch._C._len_torch_function_stack()
    node = weakref.ref(y.grad_fn)
    del y
    gc.collect()
    assert node() is None


# Generators in a recomputation that is not a checkpoint's.


def by_hand(x, g):
    g.offset += 8
    return x * fastnoise.randn_like(x, seed=0, offset=g.offset)


def draws(x, g):
    if isinstance(g, replay.Generator):
        return x * g.randn(x.shape, device=x.device)
    return x * fastnoise.randn_like(x, generator=g)


kinds = pytest.mark.parametrize("make", [Generator, lambda seed: replay.Generator(seed, "T4")])


@kinds
@pytest.mark.parametrize("use", [draws, by_hand])
def test_a_generator_that_has_moved_on_raises(use, make, device):
    g = make(0)
    with pytest.raises(RuntimeError, match="fastnoise.Generator has moved on"):
        step(
            lambda x: Reversible.apply(x, lambda x: use(x, g)), "thread", device, torch.enable_grad
        )


@kinds
@pytest.mark.parametrize("way", ["rewound", "copied", "made inside"])
def test_a_generator_that_is_put_back_is_right_and_quiet(way, make, device):
    g = make(0)

    def layer(x):
        state, copies = g.state_dict(), [copy.copy(g), g]
        if way == "rewound":
            return Reversible.apply(x, lambda x: draws(x, g), lambda: g.load_state_dict(state))
        return Reversible.apply(x, lambda x: draws(x, copies.pop() if way == "copied" else make(1)))

    torch.testing.assert_close(*step(layer, "outside", device, torch.enable_grad))


def test_an_optimizer_may_step_and_draw_in_backward(device):
    g, x = Generator(0), torch.ones(3, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([x])

    def step(parameter):
        optimizer.step(lambda: fastnoise.add_normal_(parameter.detach(), generator=g))

    x.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        x.sum().backward(retain_graph=True)
    assert g.offset == 6


def test_a_function_may_draw_new_noise_in_both_directions(device):
    g = Generator(0)

    class Rounds(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return draws(x, g)

        @staticmethod
        def backward(ctx, grad):
            return draws(grad, g)

    step(Rounds.apply, "outside", device, torch.enable_grad)
    assert g.offset == 20


def scaled(x):
    return x * torch.randn_like(x)


def assert_gradient_is_the_result(x, y):
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


@pytest.mark.parametrize("generator", [None, Generator(0)], ids=["bare", "generator"])
def test_separate_blocks_meet_a_nested_backward(generator, device):
    @patch(generator)
    def layer(x):
        return (fastnoise.checkpoint if generator else checkpoint)(scaled, x, use_reentrant=True)

    x = torch.ones(4, device=device, requires_grad=True)
    assert_gradient_is_the_result(x, layer(layer(x)))


def test_a_block_for_each_step_of_a_long_chain():
    torch.manual_seed(0)
    x = y = torch.full((4,), 1e200, dtype=torch.float64, requires_grad=True)
    for _ in range(1000):  # Deeper than Python's stack, if each block followed all the nodes.
        with patch():
            y = Redraws.apply(y)
    y.sum().backward()
    torch.testing.assert_close(x.grad * x, y, atol=0, rtol=1e-9)


def test_a_draw_in_inference_mode_inside_a_reentrant_checkpoint():
    def layer(x):
        with torch.inference_mode():
            z = torch.randn(4)
        return x * z.clone()

    x = torch.ones(4, requires_grad=True)
    with patch(Generator(0)), pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        checkpoint(layer, x, use_reentrant=True)
    with patch():
        y = checkpoint(layer, x, use_reentrant=True)
    assert_gradient_is_the_result(x, y)


@pytest.mark.parametrize("wrapper", [checkpoint, fastnoise.checkpoint])
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_unpatched_checkpoint_stays_so_though_the_block_had_its_seed(wrapper, reentrant):
    x = torch.ones(4, requires_grad=True)
    torch.manual_seed(7)
    y = wrapper(scaled, x, use_reentrant=reentrant)
    with patch():
        torch.manual_seed(7)
        torch.randn(4)
        assert_gradient_is_the_result(x, y)


@pytest.mark.parametrize(
    "layer", [Redraws.apply, lambda x: checkpoint(scaled, x, use_reentrant=False)]
)
def test_backward_inside_another_block_leaves_its_generator_alone(layer, device):
    x, g = torch.ones(4, device=device, requires_grad=True), Generator(0)
    with patch():
        y = layer(x)
    with patch(g):
        assert_gradient_is_the_result(x, y)
    assert g.offset == 0


def test_our_own_redraw_inside_a_later_block_raises():
    x = torch.ones(4, requires_grad=True)
    y = Reversible.apply(x, lambda x: x * fastnoise.randn_like(x))
    with patch(Generator(0)), pytest.raises(RuntimeError, match="outside that block"):
        y.sum().backward()
