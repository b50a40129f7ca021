import contextlib
import io
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint as plain_checkpoint

import fastnoise
from fastnoise import Generator, patch, replay
from fastnoise._keys import torch_generator as torch_keys


def z(*size, offset=0, seed=7, **options):
    return fastnoise.randn(*size, seed=seed, offset=offset, **options)


def normal(like, sigma, mean):
    return fastnoise.normal_(torch.empty_like(like), sigma, mean=mean, seed=7)


def uniform(like, low=0, high=1):
    return fastnoise.uniform_(torch.empty_like(like), low, high, seed=7)


def on(x):
    return {"device": x.device}


def permutation(x):
    return fastnoise.randperm(12, seed=7, **on(x))


# Each is given a (3, 4) tensor holding 1 to 12: the call, and what it must equal.
CALLS = {
    "randn": (lambda x: torch.randn(3, 4, **on(x)), lambda x: z(3, 4, **on(x))),
    "size=": (
        lambda x: torch.randn(size=x.shape, dtype=torch.half, layout=torch.strided, **on(x)),
        lambda x: z(3, 4, **on(x)).half(),
    ),
    "complex": (
        lambda x: torch.randn(6, dtype=torch.cfloat, requires_grad=True, generator=None, **on(x)),
        lambda x: z(6, dtype=torch.cfloat, **on(x)),
    ),
    "out=": (lambda x: torch.randn(12, out=x.new_empty(0)), lambda x: z(12, **on(x))),
    "strided out=": (lambda x: torch.randn(4, 3, out=x.T), lambda x: z(4, 3, **on(x))),
    "randn_like": (lambda x: torch.randn_like(x.T), lambda x: z(4, 3, **on(x))),
    "memory_format": (
        lambda x: torch.randn_like(input=x.view(1, 3, 2, 2), memory_format=torch.channels_last),
        lambda x: z(1, 3, 2, 2, **on(x)),
    ),
    "rand": (lambda x: torch.rand([3, 4], **on(x)), uniform),
    "rand_like": (lambda x: torch.rand_like(x.long(), dtype=torch.float32), uniform),
    "normal_": (lambda x: x.normal_(5, 2), lambda x: normal(x, 2, 5)),
    "normal_ std=0": (lambda x: x.normal_(std=0, mean=3), lambda x: torch.full_like(x, 3)),
    "uniform_": (lambda x: x.uniform_(-1, 3), lambda x: uniform(x, -1, 3)),
    "from=": (lambda x: x.uniform_(**{"from": 2, "to": 3}), lambda x: uniform(x, 2, 3)),
    "from == to": (lambda x: x.uniform_(2, 2), lambda x: torch.full_like(x, 2)),
    "normal": (lambda x: torch.normal(5, 2, (3, 4), **on(x)), lambda x: normal(x, 2, 5)),
    "0-d std": (
        lambda x: torch.normal(mean=5, std=x[0, 1], size=(3, 4), **on(x)),
        lambda x: normal(x, 2, 5),
    ),
    "mean": (lambda x: torch.normal(x), lambda x: normal(x, 1, x)),
    "std": (lambda x: torch.normal(3, x.double()), lambda x: normal(x.double(), x, 3)),
    "broadcast": (
        lambda x: torch.normal(x[0], std=x[:, :1].double()),
        lambda x: normal(x, x[:, :1], x[0]),
    ),
    "out is mean": (lambda x: torch.normal(x, 2, out=x), lambda x: normal(x, 2, x)),
    "randperm": (lambda x: torch.randperm(12, **on(x)), permutation),
    "randperm out=": (
        lambda x: torch.randperm(n=12, out=x.new_empty(0)),
        lambda x: permutation(x).float(),
    ),
    "init.normal_": (lambda x: nn.init.normal_(nn.Parameter(x), 5, 2), lambda x: normal(x, 2, 5)),
    "init.uniform_": (lambda x: nn.init.uniform_(nn.Parameter(x), b=2), lambda x: uniform(x, 0, 2)),
    "kaiming_uniform_": (
        lambda x: nn.init.kaiming_uniform_(nn.Parameter(x), 0, "fan_out", "linear"),
        lambda x: uniform(x, -1, 1),
    ),
    "kaiming_normal_": (lambda x: nn.init.kaiming_normal_(x), lambda x: normal(x, 0.5**0.5, 0)),
    "Normal": (lambda x: torch.distributions.Normal(x, 2).sample(), lambda x: normal(x, 2, x)),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_calls(name, strict, device):
    def x():
        return torch.arange(1.0, 13, device=device).view(3, 4).clone()

    call, expected = CALLS[name]
    native, state, g = call(x()), torch.get_rng_state(), Generator(7)
    with patch(g, strict=strict):
        got = call(x())
    assert torch.equal(got, expected(x()))
    for attribute in ("shape", "dtype", "device", "requires_grad", "is_leaf"):
        assert getattr(got, attribute) == getattr(native, attribute)
    assert got.stride() == native.stride()
    assert g.offset == 12
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "call",
    [
        lambda **g: torch.randn(3, dtype=torch.int64, **g),
        lambda **g: torch.randn(-1, **g),
        lambda **g: torch.randn(3, dtype=torch.float64, out=torch.empty(3), **g),
        lambda **g: torch.randn(3, layout=torch.sparse_coo, **g),
        lambda **g: torch.normal(0, -1, (3,), **g),
        lambda **g: torch.normal(0, torch.tensor([1, -1.0]), **g),
        lambda **g: torch.normal(0, torch.tensor([1, math.nan]), **g),
        lambda **g: torch.normal(torch.ones(2), torch.ones(3), **g),
        lambda **g: torch.normal(torch.ones(2, requires_grad=True), out=torch.ones(2), **g),
        lambda **g: torch.ones(3).normal_(0, math.nan, **g),
        lambda **g: torch.ones(3).uniform_(1, 0, **g),
        lambda **g: torch.ones(3, dtype=torch.half).uniform_(0, 1e6, **g),
        lambda **g: torch.ones(3, requires_grad=True).normal_(**g),
        lambda **g: torch.ones(1).expand(3).uniform_(**g),
        lambda **g: torch.randperm(5000, dtype=torch.half, **g),
        lambda **g: nn.init.kaiming_uniform_(torch.ones(2, 2), mode="sideways", **g),
    ],
)
def test_what_torch_refuses_is_refused_before_anything_moves(call):
    with pytest.raises((RuntimeError, ValueError)) as native:
        call()
    kind = RuntimeError if issubclass(native.type, RuntimeError) else ValueError
    ours, theirs = Generator(7), torch.Generator().manual_seed(1)
    for options in ({}, {"generator": theirs}):
        with patch(ours), pytest.raises(kind):
            call(**options)
    assert ours.offset == 0
    assert torch.equal(theirs.get_state(), torch.Generator().manual_seed(1).get_state())


def test_out_is_returned():
    out = torch.empty(0)
    with patch():
        assert torch.rand(2, 3, out=out) is out
        assert torch.normal(0, 1, (2, 3), out=out) is out
        assert out.normal_() is out


@pytest.mark.gpu
def test_pinned_memory():
    with patch(Generator(7)):
        x = torch.randn(5, pin_memory=True)
    assert x.is_pinned()
    assert torch.equal(x, z(5))


def test_gradients_are_torchs():
    def gradients():
        mean, std = torch.ones(3, requires_grad=True), torch.ones(2, 1, requires_grad=True)
        x = torch.ones(3, requires_grad=True)
        drawn, y = torch.normal(mean, std), x * 2
        y[:2].normal_()
        return drawn, [g.tolist() for g in torch.autograd.grad((drawn + y).sum(), (mean, std, x))]

    with patch(Generator(7)):
        drawn, got = gradients()
    assert got == gradients()[1] == [[0, 0, 0], [[0], [0]], [0, 0, 4]]
    assert torch.equal(drawn, z(2, 3) + 1)


@pytest.mark.parametrize("g", [Generator(7), replay.Generator(7, "T4")], ids=["stream", "replay"])
def test_meta_and_empty_draws_move_nothing(g):
    theirs, native = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    with torch.device("meta"):
        normal_device = torch.normal(0, 1, (0,)).device
    with patch(g, strict=True), torch.device("meta"):
        assert nn.Linear(3, 3).weight.is_meta
        assert torch.randn(3, generator=theirs).is_meta
        assert F.dropout(torch.randperm(3).float()).is_meta
        assert torch.rand(0, device="cpu", generator=theirs).shape == (0,)
        assert torch.normal(0, 1, (0,)).device == normal_device
    assert g.offset == 0
    assert torch.equal(theirs.get_state(), native.get_state())


@pytest.mark.parametrize(
    "init",
    [
        nn.init.xavier_uniform_,
        nn.init.xavier_normal_,
        nn.init.kaiming_uniform_,
        nn.init.orthogonal_,
        lambda x: nn.init.sparse_(x, 0.5),
        lambda x: nn.init.trunc_normal_(x, 1, 2, -1, 3),
        lambda x: nn.init.trunc_normal_(x, 0, 1, 1, 1.5),
    ],
)
def test_initialisers_keep_their_distributions(init):
    def patched(seed):
        with patch(Generator(seed), strict=True):
            return init(torch.empty(200, 100))

    torch.manual_seed(0)
    native, got = init(torch.empty(200, 100)), patched(0)
    assert torch.equal(got, patched(0))
    assert not torch.equal(got, patched(1))
    levels = torch.linspace(0.05, 0.95, 9)
    assert (got.quantile(levels) - native.quantile(levels)).abs().max() < 0.08 * native.std()


def test_with_no_generator_the_key_is_fastnoises_default(device):
    torch.manual_seed(3)
    want = [fastnoise.randn(5), fastnoise.rand(5)]
    torch.manual_seed(3)
    with patch():
        got = [torch.randn(5, device=device), torch.rand(5, device=device)]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(got, want, strict=True))


def assert_unpatched():
    torch.manual_seed(0)
    assert torch.randn(()).item() == pytest.approx(1.5410, abs=1e-4)
    assert fastnoise._keys.threads.per_thread.generator is None
    assert not torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()


def test_nesting_and_exceptions():
    with patch(Generator(7)):
        parts = [torch.randn(2)]
        with contextlib.suppress(KeyError), patch(Generator(8), strict=True):
            assert torch.equal(torch.randn(2), z(2, seed=8))
            raise KeyError
        parts.append(fastnoise.randn(2))
        with patch():
            parts += [torch.randn(2), fastnoise.randn(2)]
        torch.randint(2, (3,))
    assert torch.equal(torch.cat(parts), z(8))
    with pytest.raises(KeyError), patch(Generator(7), strict=True):
        raise KeyError
    assert_unpatched()


def test_decorator_recursion_and_generator_functions():
    @patch(Generator(7))
    def recurse(depth):
        """Kept."""
        return [torch.randn(1), *(recurse(depth - 1) if depth else []), torch.randn(1)]

    @patch(Generator(7))
    def lazily():
        yield torch.randn(2)
        yield torch.randn(2)

    assert (recurse.__name__, recurse.__doc__) == ("recurse", "Kept.")
    assert torch.equal(torch.cat(recurse(1) + recurse(0)), z(6))
    for k, part in enumerate(lazily()):
        assert_unpatched()
        assert torch.equal(part, z(2, offset=2 * k))


def test_threads_share_a_decorator_but_not_a_block():
    inside = threading.Barrier(3, timeout=60)

    @patch(Generator(7))
    def draw(_):
        inside.wait()
        return torch.randn(1).item()

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(draw, range(3))) == sorted(z(3).tolist())
        with patch(Generator(7)):
            pool.submit(assert_unpatched).result()


def test_bad_arguments():
    async def coroutine():
        pass

    with pytest.raises(TypeError, match=r"Pass fastnoise.Generator\(seed\)"):
        patch(torch.Generator())
    with pytest.raises(TypeError, match=r"Write @fastnoise.patch\(\)"):
        patch(lambda: None)
    with pytest.raises(TypeError, match="strict"):
        patch(strict="no")
    with pytest.raises(TypeError, match="async"):
        patch()(coroutine)


def test_vmap_follows_its_randomness():
    def draw(randomness):
        with patch(Generator(7)):
            return torch.vmap(lambda x: x + torch.randn(2), randomness=randomness)(torch.zeros(3))

    assert torch.equal(draw("different"), z(3, 2))
    assert torch.equal(draw("same"), z(2).expand(3, 2))
    with pytest.raises(RuntimeError, match="randomness"):
        draw("error")


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_compiled_code_gets_the_same_noise(inside, strict):
    def function(x):
        x = torch.normal(x * 2, 1.0) + torch.randn_like(x) + torch.rand_like(x) + torch.randperm(4)
        return x + torch.randn(4) + torch.rand(4) + torch.empty_like(x).normal_(1, 2)

    torch.compiler.reset()
    with patch(Generator(7)):
        want = [function(torch.ones(4)) for _ in range(3)]
    block = patch(Generator(7), strict=strict)
    if inside:
        compiled = torch.compile(block(function), backend="aot_eager")
    else:
        compiled = torch.compile(function, backend="aot_eager")
        compiled(torch.ones(4))  # This graph must not serve inside the block.
        compiled = block(compiled)
    for each in want:
        assert torch.equal(compiled(torch.ones(4)), each)
    assert_unpatched()


def test_compiler_imported_inside_the_block():
    script = """
import sys, torch, fastnoise
with fastnoise.patch(fastnoise.Generator(7)):
    torch.randn(2)
    assert "torch._dynamo" not in sys.modules
    got = torch.compile(lambda x: x + torch.randn_like(x), backend="aot_eager")(torch.zeros(2))
assert torch.equal(got, fastnoise.randn(2, seed=7, offset=2))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


# torch.Generator


@pytest.mark.parametrize("seed", [0, 6, 2**32 + 6, 2**64 - 1])
def test_the_mapping_is_as_documented(seed, device):
    twister = np.random.RandomState(seed % 2**32)
    g = torch.Generator(device).manual_seed(seed)
    for n in (5, 100_000, 1):
        a, b, c, d = map(int, twister.randint(2**32, size=4, dtype=np.uint32))
        stream = Generator((a ^ seed >> 32) << 32 | b, stream=c << 32 | d)
        with patch(Generator(9), strict=True):
            got = torch.randn(n, generator=g, device=device)
        assert torch.equal(got.cpu(), fastnoise.randn(n, generator=stream))
    assert g.initial_seed() == seed


@patch()
def test_the_mapping_is_frozen(device):
    g = torch.Generator(device).manual_seed(12345)
    got = [torch.randn(2, generator=g, device=device).view(torch.int32).tolist() for _ in range(2)]
    assert got == [[1070991221, 1063384371], [-1104268481, 1053029281]]


@patch()
def test_reseeding_and_restoring(device):
    def draws(g):
        return [torch.rand(3, generator=g, device=device).tolist() for _ in range(2)]

    g = torch.Generator(device).manual_seed(6)
    first, saved = draws(g), io.BytesIO()
    torch.save(g.get_state(), saved)
    later = draws(g)
    assert len({tuple(each) for each in first + later}) == 4
    assert draws(g.manual_seed(6)) == first
    torch_keys._shadows.clear()  # As in a new process.
    saved.seek(0)
    other = torch.Generator(device)
    other.set_state(torch.load(saved))
    assert draws(other) == later


class Counting:
    """What patch uses of a CUDA generator: a seed and an offset."""

    device = torch.device("cuda")

    def __init__(self, seed, offset=0):
        self.seed, self.offset = seed, offset

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


def test_an_offset_counts_calls_as_the_cpu_generator_does(monkeypatch):
    monkeypatch.setattr(torch_keys, "_shadows", {})
    monkeypatch.setattr(torch_keys, "_SHADOWS", 3)
    seed, cpu = 2**40 + 5, torch.Generator()
    cpu.manual_seed(seed)
    keys = [torch_keys._take_as_on_cpu(cpu) for _ in range(2**16 + 9)]
    for calls in (0, 1, 1, 2**16 + 5, 7, 2, 30, 0, 2**16 + 7):
        g = Counting(seed, 4 * calls)
        assert [torch_keys._take_as_on_cpu(g), torch_keys._take_as_on_cpu(g)] == keys[
            calls : calls + 2
        ]
        assert g.offset == 4 * (calls + 2)
    assert len(torch_keys._shadows) == 3
    with pytest.raises(ValueError, match="seed it again"):
        torch_keys._take_as_on_cpu(Counting(seed, 2**40))


def test_a_trace_refuses_a_torch_generator():
    g = torch.Generator()
    with patch(), pytest.raises(RuntimeError, match="would repeat"):
        make_fx(lambda x: x + torch.randn(2, generator=g))(torch.ones(2))


# strict


def attention(x, p):
    return F.scaled_dot_product_attention(*[x.expand(1, 2, 8, 8).contiguous()] * 3, dropout_p=p)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: F.dropout1d(x, 0.5),
        lambda x: F.alpha_dropout(x, 0.5, training=True),
        lambda x: F.rrelu(x, training=True),
        lambda x: F.gumbel_softmax(x),
        lambda x: F.fractional_max_pool2d(x[None], 2, output_size=3),
        lambda x: attention(x, 0.5),
        lambda x: nn.GRU(8, 8, 2, dropout=0.5).to(x.device)(x),
        lambda x: nn.MultiheadAttention(8, 2, dropout=0.5).to(x.device)(x, x, x),
        lambda x: torch.randint(5, (2,), device=x.device),
        lambda x: x.long()[0, :1].random_(5),
        lambda x: x.long().random_(),
        lambda x: torch.multinomial(x, 1),
        lambda x: x.bernoulli_(0.0),
        lambda x: x.exponential_(),
        lambda x: torch.ops.aten.randn([2], device=x.device),
        lambda x: torch.distributions.Gamma(x, x).sample(),
    ],
)
def test_strict_catches(call, mode, device):
    with mode(), patch(strict=True), patch(), pytest.raises(RuntimeError, match="does not cover"):
        call(torch.ones(8, 8, device=device))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_strict_allows_what_draws_nothing(mode, device):
    with patch(Generator(7), strict=True), mode():
        x, state = torch.ones(8, 8, device=device, requires_grad=True), torch.get_rng_state()
        results = [
            F.dropout(x, 0.0),
            F.dropout(x, 1.0),
            F.dropout(x, 0.5, training=False),
            F.rrelu(x),
            attention(x, 0.0),
            nn.LSTM(8, 8, 2).to(device)(x)[0],
            nn.TransformerEncoderLayer(8, 2, 8).to(device).eval()(x),
            nn.GRU(8, 8, 2, dropout=0.5).to(device).eval()(x.detach())[0].detach(),
        ]
        if torch.is_grad_enabled():
            sum(result.sum() for result in results).backward()
    assert torch.equal(torch.get_rng_state(), state)


def test_strict_sees_into_higher_order_operators():
    def branch(taken):
        return torch.cond(
            torch.tensor(taken), lambda x: x.bernoulli(), lambda x: -x, (torch.ones(2),)
        )

    with patch(strict=True):
        assert branch(False).tolist() == [-1, -1]
        with pytest.raises(RuntimeError, match="does not cover"):
            branch(True)


def test_strict_allows_seeds():
    def epoch():
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(range(20), batch_size=20, shuffle=True)
        return next(iter(loader)).tolist(), fastnoise.randn(2).tolist(), torch.randn(2).tolist()

    assert patch(strict=True)(epoch)() == patch()(epoch)() != epoch()


# Checkpointing

SOURCES = {
    "no generator": lambda: (None, None),
    "Generator": lambda: (Generator(7), None),
    "replay": lambda: (replay.Generator(7, "T4"), None),
    "torch.Generator": lambda: (None, torch.Generator().manual_seed(7)),
    "torch's own": lambda: (None, torch.default_generator),
}


def train(wrap, source, device, backward_inside=False):
    """The gradient, and the draw that comes next."""
    torch.manual_seed(0)
    default, passed = SOURCES[source]()

    def noise():
        return torch.randn(16, generator=passed, device=device)

    def layer(x):
        with torch.no_grad():
            scale = noise()
        return F.dropout(x * scale * noise(), 0.25).sin()

    x = torch.ones(16, device=device, requires_grad=True)
    with patch(default):
        loss = wrap(layer, wrap(layer, x)).sum()
        if backward_inside:
            loss.backward()
    if not backward_inside:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result()
    return x.grad.tolist(), patch(default)(noise)().tolist()


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_fastnoise_checkpoint_repeats_the_noise(source, reentrant, backward_inside, device):
    def once(function, x):
        return fastnoise.checkpoint(function, x, use_reentrant=reentrant)

    want = train(lambda function, x: function(x), source, device)
    assert train(once, source, device, backward_inside) == want
    assert (
        train(lambda f, x: once(lambda y: once(f, y), x), source, device, backward_inside) == want
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_plain_checkpoint_is_right_unless_the_block_has_a_generator(
    source, reentrant, backward_inside, device
):
    def plain(function, x):
        return plain_checkpoint(function, x, use_reentrant=reentrant)

    want = train(lambda function, x: function(x), source, device)
    for wrap in (
        plain,
        lambda f, x: plain(lambda y: plain(f, y), x),
        lambda f, x: plain(lambda y: fastnoise.checkpoint(f, y), x),
        lambda f, x: fastnoise.checkpoint(lambda y: plain(f, y), x),
    ):
        if source in ("Generator", "replay"):
            with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
                train(wrap, source, device)
        else:
            assert train(wrap, source, device, backward_inside) == want


def test_compiled_checkpoints():
    def run(checkpoint, generator):
        def function(x):
            return checkpoint(lambda x: x * torch.randn_like(x), x + 0, use_reentrant=False)

        torch.compiler.reset()
        x = torch.ones(4, requires_grad=True)
        with patch(generator):
            y = torch.compile(function, backend="aot_eager")(x)
        return y, *torch.autograd.grad(y.sum(), x)

    assert all(torch.equal(each, z(4)) for each in run(fastnoise.checkpoint, Generator(7)))
    assert torch.equal(*run(plain_checkpoint, None))
    with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        run(plain_checkpoint, Generator(7))


def test_checkpoint_by_module_hooks():
    composable = pytest.importorskip("torch.distributed._composable")

    class Noisy(nn.Module):
        def forward(self, x):
            return x * torch.randn_like(x)

    x = torch.ones(2, requires_grad=True)
    y = patch()(composable.checkpoint(Noisy()).__call__)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    with patch(Generator(7)), pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
        composable.checkpoint(Noisy())(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_plain_checkpoint_where_it_is_right(reentrant):
    def noisy(x):
        return x * torch.randn_like(x)

    def check(function, block):
        x = torch.ones(4, requires_grad=True)
        with block:
            y = plain_checkpoint(function, x, use_reentrant=reentrant)
        with patch():
            y.sum().backward()
        assert torch.equal(x.grad, y)

    check(noisy, contextlib.nullcontext())
    check(patch()(noisy), contextlib.nullcontext())
    check(patch()(noisy), patch())
    check(lambda x: patch(Generator(1))(noisy)(x), patch(Generator(7)))
    check(lambda x: patch(replay.Generator(1, "T4"))(noisy)(x), patch())
    check(lambda x: x * x.detach(), patch(Generator(7)))
    for g in (Generator(7), replay.Generator(7, "T4")):
        with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
            check(patch(g)(noisy), contextlib.nullcontext())
        with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
            check(patch()(noisy), patch(g))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_plain_checkpoint_with_no_gradient(reentrant):
    with patch(Generator(7)), torch.no_grad():
        got = plain_checkpoint(torch.randn_like, torch.ones(4), use_reentrant=reentrant)
    assert torch.equal(got, z(4))


# With a replay.Generator


def normal_calls(device):
    """Each kind of normal draw. torch on a GPU fills in the order of memory."""
    x = torch.arange(1.0, 601, device=device).view(2, 3, 10, 10) / 512
    return [
        torch.randn(5, device=device),
        torch.randn_like(x.contiguous(memory_format=torch.channels_last)),
        x.clone()[:, :, ::2].transpose(0, 3).normal_(1, 0.5),
        torch.normal(1, 0.5, (7,), device=device),
        torch.normal(x, 0.5),
        torch.normal(1, x),
        torch.normal(x, x[0]),
        nn.init.normal_(nn.Parameter(x.clone()), std=0.5).detach(),
    ]


def test_replay_drives_normal_draws(device):
    with patch(replay.Generator(12345, "T4"), strict=True), patch():
        got = normal_calls(device)
    x, next_ = torch.arange(1.0, 601).view(2, 3, 10, 10) / 512, replay.Generator(12345, "T4").randn
    want = [
        next_(5),
        next_(2, 10, 10, 3).permute(0, 3, 1, 2),
        next_(2, 3, 5, 10).transpose(0, 3) / 2 + 1,
        next_(7) / 2 + 1,
        next_(x.shape) / 2 + x,
        next_(x.shape) * x + 1,
        next_(x.shape) * x[0] + x,
        next_(x.shape) / 2,
    ]
    torch.testing.assert_close(got, want, check_device=False, rtol=0, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.hardware("does not give the values of torch's own normal draws")
def test_replay_drives_normal_draws_as_the_real_card_does():
    card = torch.cuda.get_device_properties(0)
    torch.manual_seed(5)
    want = normal_calls("cuda:0")
    gpu = card.multi_processor_count, card.max_threads_per_multi_processor
    with patch(replay.Generator(5, gpu)):
        got = normal_calls("cpu")
    torch.testing.assert_close(got, want, check_device=False, rtol=0, atol=1e-5)


def test_draws_that_replay_does_not_model():
    def others():
        torch.manual_seed(0)
        passed = torch.rand(2, generator=torch.Generator().manual_seed(1))
        return torch.cat([passed, fastnoise.randn(2), F.dropout(torch.ones(8))])

    g, x, want = replay.Generator(7, "T4"), torch.ones(3), patch()(others)()
    with patch(Generator(1)), patch(g):
        for call in (lambda: torch.rand(2), lambda: torch.randperm(2), x.uniform_):
            with pytest.raises(RuntimeError, match="models only normal draws"):
                call()
        with patch(Generator(7)):
            assert torch.equal(torch.rand(3), uniform(x))
        assert torch.equal(others(), want)
    assert g.offset == 0
    assert x.tolist() == [1, 1, 1]


def test_dtensor():
    dist = torch.distributed
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        x = DTensor.from_local(torch.zeros(2, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
        for call in (torch.randn_like, torch.normal, nn.init.normal_):
            with patch(Generator(7), strict=True):
                assert torch.equal(call(x).to_local(), z(4, 3)[2:])
        with patch(replay.Generator(7, "T4")), pytest.raises(RuntimeError, match="DTensor"):
            x.normal_()
    finally:
        dist.destroy_process_group()


def _sampling_loop(w):
    for _ in range(2):
        w = w + torch.randn(w.shape, dtype=w.dtype, device=w.device)
        a, b = w.T, w.data
    return a - b


def _torchs_normal(w):
    return torch.distributions.Normal(w, 1.0, validate_args=False).rsample()


@pytest.mark.parametrize("function", [_sampling_loop, _torchs_normal])
def test_compiled_code_that_falls_back_to_eager(function):
    torch._dynamo.reset()
    results = []
    for each in (function, torch.compile(function, backend="aot_eager")):
        with patch(Generator(7)):
            results.append(each(torch.arange(4.0).view(2, 2)))
    assert torch.equal(*results)


def test_a_plain_checkpoint_round_a_compiled_draw_is_refused():
    torch._dynamo.reset()
    compiled = torch.compile(lambda x: x * fastnoise.randn_like(x), backend="aot_eager")
    x = torch.ones(3, requires_grad=True)
    with patch(Generator(7)):
        with pytest.raises(RuntimeError, match="use fastnoise.checkpoint"):
            plain_checkpoint(compiled, x, use_reentrant=False)
        y = fastnoise.checkpoint(compiled, x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], z(3))


class _Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.cat([torch.randn(1), fastnoise.randn(1)])


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("generator", [Generator(7), replay.Generator(7, "T4")])
def test_workers_forked_in_a_block_do_not_repeat(generator):
    loader = torch.utils.data.DataLoader(_Noise(), num_workers=2, multiprocessing_context="fork")
    with patch(generator):
        values = torch.cat([*loader, *loader])
    assert len(values.unique()) == 16


def test_uniform_bounds_that_round_to_one_value():
    with patch():
        assert torch.empty(3, dtype=torch.bfloat16).uniform_(0.999, 1.001).tolist() == [1.0] * 3
