"""Draws under torch's transforms, tracers and modes, and into tensors that are not plain memory."""

import functools
import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fastnoise
from fastnoise import Generator

same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def halves(x, **key):
    y = x.clone()
    fastnoise.add_normal_([y[..., :1], y[..., 1:]], **key)
    return y


def rounded_halves(x, **key):
    y, other = x.detach().bfloat16(), x.detach() / 3
    fastnoise.add_stochastic_([y[:, :1], y[:, 1:]], [other[:, :1], other[:, 1:]], alpha=0.1, **key)
    return x * y


def conjugate(x, **key):
    y = torch.complex(x, x)
    fastnoise.add_normal_(y.conj(), **key)
    return y.imag


def negative(x, **key):
    y = torch.complex(x, x)
    fastnoise.normal_(y.conj().imag, **key)
    return y.imag


def own_sigma(x, **key):
    y = x.clone()
    fastnoise.normal_([y, z := x.clone()], y.detach(), **key)
    return y + z


# Each makes one draw, and takes a positive float32 `x` of shape (2, 3).
DRAWS = {
    "randn": lambda x, **key: x * fastnoise.randn(x.shape, device=x.device, **key),
    "randn_like": lambda x, **key: x * fastnoise.randn_like(x.T, **key).T,
    "rand": lambda x, **key: x * fastnoise.rand(2, 3, device=x.device, **key),
    "randperm": lambda x, **key: x * fastnoise.randperm(6, device=x.device, **key).view(2, 3),
    "normal_": lambda x, **key: fastnoise.normal_(x.clone(), 0.3, mean=-2, **key),
    "tensors": lambda x, **key: fastnoise.normal_(
        x.clone(), x.detach()[0], mean=x.detach()[0, 0], **key
    ),
    "add_normal_": lambda x, **key: fastnoise.add_normal_(x * x, 0.3, alpha=-0.7, **key),
    "tensor alpha": lambda x, **key: fastnoise.add_normal_(
        x * x, x.detach()[0], alpha=torch.full((), -0.7, device=x.device), rounding_seed=1, **key
    ),
    "trunc_normal_": lambda x, **key: fastnoise.trunc_normal_(x.double(), low=0.5, **key).float(),
    "uniform_": lambda x, **key: fastnoise.uniform_(x.clone(), -3, 5, **key),
    "rand_like": lambda x, **key: x * fastnoise.rand_like(x.T, **key).T,
    "bernoulli_": lambda x, **key: x * fastnoise.bernoulli_(x > 0, 0.6, **key),
    "probabilities": lambda x, **key: fastnoise.bernoulli_(x.clone(), x[0].double() / 256, **key),
    "exponential_": lambda x, **key: fastnoise.exponential_(x.clone(), 0.3, **key),
    "randint": lambda x, **key: (
        x * (fastnoise.randint(-(2**63), 2**63, (2, 3), device=x.device, **key) % 1000)
    ),
    "randint_like": lambda x, **key: x * fastnoise.randint_like(x.T, -9, 999, **key).T,
    "dropout": lambda x, **key: fastnoise.dropout(x.T, 0.3, **key).T,
    "dropout in place": lambda x, **key: fastnoise.dropout(x * x, 0.5, inplace=True, **key),
    "gamma": lambda x, **key: x * fastnoise.gamma(x.detach().T, **key).T,
    "beta": lambda x, **key: x * fastnoise.beta(x.detach()[0], x.detach(), **key),
    "dirichlet": lambda x, **key: x * fastnoise.dirichlet(x.detach(), **key),
    "poisson": lambda x, **key: x * fastnoise.poisson(x * 4, **key),
    "binomial": lambda x, **key: x * fastnoise.binomial(90, 1 / x, **key),
    "rounding": rounded_halves,
    "list": halves,
    "own_sigma": own_sigma,
}
draws = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
KEYS = {
    "default": dict,
    "seed": lambda: {"seed": 2**64 - 2, "offset": 2**63 - 100},
    "generator": lambda: {"generator": Generator(2**64 - 1, stream=5, offset=3)},
}
keys = pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)


def ramp(*batch, device="cpu"):
    shape = torch.Size((*batch, 2, 3))
    return torch.arange(1.0, shape.numel() + 1, device=device).view(shape)


def outcome(run, draw, key):
    """What `run(f)` gives, where f is the draw with its key bound, and the state that it leaves."""
    torch.manual_seed(0)
    key = key()
    result = run(lambda x: draw(x, **key))
    return result, getattr(key.get("generator"), "offset", 0), torch.get_rng_state()


def untouched(g, state):
    return g.offset == 0 and torch.equal(torch.get_rng_state(), state)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def watched(f, x):
    with Watch() as mode:
        y = f(x)
    assert any(name.startswith(("fastnoise.fill", "fastnoise.multiplied")) for name in mode.seen)
    return y


def under(context):
    def run(f, x):
        with context():
            return f(x)

    return run


def wrapped(f, x):
    y = f(TwoTensor(x, x.clone()))
    same(y.a, y.b)
    return y.a


WAYS = {
    "mode": watched,
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[0],
    "subclass": wrapped,
    "inference": under(torch.inference_mode),
    "inference_and_mode": lambda f, x: watched(torch.inference_mode()(f), x),
    "autocast": lambda f, x: under(lambda: torch.autocast(x.device.type))(f, x),
    "default_device": under(lambda: torch.device("meta")),
    "default_device_and_mode": lambda f, x: watched(
        lambda x: under(lambda: torch.device("meta"))(f, x), x
    ),
}


@draws
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_equals_eager(way, draw, device):
    x = ramp(device=device)
    for key in KEYS.values():
        same(outcome(lambda f: way(f, x), draw, key), outcome(lambda f: f(x), draw, key))


@keys
@pytest.mark.parametrize("draw", [conjugate, negative])
def test_lazy_views_under_a_mode(draw, key, device):
    x = ramp(device=device)
    same(outcome(lambda f: watched(f, x), draw, key), outcome(lambda f: f(x), draw, key))


def test_the_default_device_places_new_tensors(device):
    expected = fastnoise.randn(3, seed=0)
    with torch.device("meta"):
        assert fastnoise.randn(3).is_meta
        assert fastnoise.randperm(3).is_meta
    with device:
        got = fastnoise.randn(3, generator=Generator(0))
    same(got, expected.to(device))


def gradient(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad((f(x) * x).sum(), x)[0]


@draws
def test_derivatives_equal_eager(draw, each_way):
    x, key = ramp(), KEYS["generator"]
    expected = outcome(lambda f: gradient(f, x), draw, key)
    for run in (
        lambda f: torch.func.grad(lambda x: (f(x) * x).sum())(x),
        lambda f: gradient(lambda x: watched(f, x), x),
        lambda f: torch.func.jvp(lambda x: f(x) * x, (x,), (torch.ones_like(x),))[1],
    ):
        same(outcome(run, draw, key), expected)


@keys
@draws
def test_vmap_same_gives_each_member_one_draw(draw, key, device):
    x = ramp(4, device=device)
    each = [outcome(lambda f, member=member: f(member), draw, key) for member in x]
    got = outcome(lambda f: torch.vmap(f, 1, randomness="same")(x.transpose(0, 1)), draw, key)
    same(got, (torch.stack([result for result, *_ in each]), *each[0][1:]))


@pytest.mark.parametrize("key", ["default", "generator"])
@draws
def test_vmap_different_equals_a_loop(draw, key, device):
    x = ramp(2, 4, device=device)
    vmap = functools.partial(torch.vmap, randomness="different")
    got = outcome(lambda f: vmap(vmap(f))(x).flatten(0, 1), draw, KEYS[key])
    same(got, outcome(lambda f: torch.stack([*map(f, x.flatten(0, 1))]), draw, KEYS[key]))


def test_vmap_different_reads_consecutive_windows_of_a_seed():
    got = torch.vmap(lambda _: fastnoise.randn(5, seed=1, offset=2), randomness="different")(ramp())
    same(got, fastnoise.randn(2, 5, seed=1, offset=2))


@pytest.mark.parametrize("outer", ["same", "different"])
def test_vmap_levels_may_differ_and_take_a_list_of_generators(outer):
    rows = [Generator(1), Generator(2)]
    inner = torch.vmap(
        lambda x: fastnoise.randn_like(x, generator=rows),
        randomness="same" if outer == "different" else "different",
    )
    got = torch.vmap(inner, randomness=outer)(ramp(4, 4))
    expected = torch.stack([fastnoise.randn(4, 3, seed=seed) for seed in (1, 2)], 1)
    same(got, expected.unsqueeze(int(outer == "different")).expand(4, 4, 2, 3))
    assert [g.offset for g in rows] == [12, 12]


def test_per_sample_gradients():
    g, x = Generator(0), ramp(4)
    loss = torch.func.grad(lambda x: fastnoise.add_normal_(x.clone(), generator=g).square().sum())
    same(torch.vmap(loss, randomness="different")(x), 2 * fastnoise.add_normal_(x.clone(), seed=0))


@draws
def test_vmap_refuses_by_default(draw):
    g, state = Generator(0), torch.get_rng_state()
    for key in ({}, {"generator": g}, {"seed": 0}):
        with pytest.raises(RuntimeError, match="randomness"):
            torch.vmap(lambda x, key=key: draw(x, **key))(ramp(4))
    assert untouched(g, state)


def test_vmap_refuses_different_draws_into_one_tensor():
    g, state, shared = Generator(0), torch.get_rng_state(), torch.zeros(3)
    with pytest.raises(RuntimeError, match="unbatched"):
        torch.vmap(lambda _: fastnoise.normal_(shared, generator=g), randomness="different")(ramp())
    assert untouched(g, state)
    assert not shared.any()


@draws
def test_fake_tensors_take_no_key(draw):
    g, state = Generator(0), torch.get_rng_state()
    with FakeTensorMode():
        x = ramp()
        results = [draw(x), draw(x, generator=g), draw(x, generator=Generator(1)), draw(x, seed=1)]
    assert all(isinstance(y, FakeTensor) and y.shape == (2, 3) for y in results)
    assert untouched(g, state)


def test_a_gpu_draw_can_be_traced_with_no_gpu():
    with FakeTensorMode():
        x = torch.empty(2, 3, device="cuda")
        y = fastnoise.randn_like(x, generator=[Generator(0), Generator(1)])
    assert (y.device, y.shape) == (x.device, x.shape)


def test_a_fake_tensor_outside_its_mode_takes_no_key():
    g, state = Generator(0), torch.get_rng_state()
    with FakeTensorMode():
        x = torch.empty(2**21)
    assert fastnoise.normal_(x) is x
    assert isinstance(fastnoise.randn_like(x, generator=g), FakeTensor)
    assert untouched(g, state)


@pytest.mark.parametrize("fill", [fastnoise.normal_, fastnoise.add_normal_, fastnoise.uniform_])
@pytest.mark.parametrize(
    "transform",
    [torch.func.functionalize, lambda f: torch.func.grad(lambda x: f(x).sum())],
    ids=["functionalize", "grad"],
)
def test_a_tensor_that_escaped_a_transform(transform, fill):
    escaped = []
    transform(lambda x: escaped.append(x.detach() + 0) or x)(ramp())
    assert torch.equal(fill(escaped[0], seed=3), fill(ramp(), seed=3))


@pytest.mark.parametrize("way", [watched, wrapped, WAYS["functionalize"]])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda x, g: fastnoise.normal_(x, 1e39, generator=g), "beyond the range"),
        (lambda x, g: fastnoise.normal_(x, MINUS, generator=g), "must not be negative"),
        (lambda x, g: fastnoise.normal_(x[0].expand(2, 3), generator=g), "share memory"),
        (lambda x, g: fastnoise.normal_(LEAF, generator=g), "leaf"),
    ],
)
def test_bad_input_changes_nothing(bad, message, way):
    g, state, x = Generator(0), torch.get_rng_state(), ramp()
    with pytest.raises(ValueError, match=message):
        way(lambda x: bad(x, g), x)
    assert untouched(g, state)
    same(x, ramp())


MINUS, LEAF = -torch.ones(3), torch.ones(3, requires_grad=True)


def three_calls(f, x):
    return [f(x) for _ in range(3)]


def traced_calls(trace, x):
    def run(f):
        state = torch.get_rng_state()
        traced = trace(f, x)
        torch.set_rng_state(state)  # Tracing may run the function.
        return three_calls(traced, x)

    return run


@keys
@pytest.mark.parametrize("name", ["randn", "add_normal_", "list", "tensors"])
def test_make_fx(name, key):
    x = ramp()
    run = traced_calls(lambda f, x: make_fx(f, tracing_mode="symbolic")(x), x)
    same(outcome(run, DRAWS[name], key), outcome(lambda f: three_calls(f, x), DRAWS[name], key))


def test_a_graph_whose_generator_is_gone_raises():
    graph = make_fx(lambda x: fastnoise.randn_like(x, generator=Generator(0)))(ramp())
    with pytest.raises(RuntimeError, match="no longer exists"):
        graph(ramp())


def test_make_fx_refuses_a_recomputed_draw():
    def step(x):
        y = checkpoint(DRAWS["randn"], x, use_reentrant=False)
        return torch.autograd.grad(y.sum(), x)

    with pytest.raises(RuntimeError, match="recomputed draw"):
        make_fx(step)(ramp().requires_grad_())


class Call(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


def exported(f, x, strict=False):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Call(f), (x,), strict=strict), file)
    file.seek(0)
    return torch.export.load(file).module()


exports = pytest.mark.parametrize(
    "trace", [exported, functools.partial(exported, strict=True)], ids=["plain", "strict"]
)


@exports
@pytest.mark.parametrize("key", ["default", "seed"])
def test_an_exported_program_equals_eager_at_each_call(key, trace):
    def draw(x, **key):
        return halves(DRAWS["randn"](x, **key), **key)

    x = ramp()
    expected = outcome(lambda f: three_calls(f, x), draw, KEYS[key])
    same(outcome(traced_calls(trace, x), draw, KEYS[key]), expected)


@exports
def test_an_exported_program_cannot_hold_a_generator(trace):
    g = Generator(0)
    with pytest.raises(Exception, match="pass the noise in as an input"):
        trace(lambda x: fastnoise.randn_like(x, generator=g), ramp())
    assert g.offset == 0


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_jit_trace_takes_only_a_seed():
    g, state = Generator(0), torch.get_rng_state()
    traced = torch.jit.trace(lambda x: fastnoise.add_normal_(x.clone(), seed=1), ramp())
    same(three_calls(traced, ramp(4)), [fastnoise.add_normal_(ramp(4), seed=1)] * 3)
    for refused in (
        fastnoise.randn_like,
        lambda x: fastnoise.randn_like(x, generator=g),
        lambda x: halves(x, seed=1),
    ):
        with pytest.raises(RuntimeError, match="pass the noise in as an input"):
            torch.jit.trace(lambda x, f=refused: f(x), ramp())
    assert untouched(g, state)
