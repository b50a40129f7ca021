"""A small program for each public feature. Each yields its results.

Once a release has recorded a program, it must not be edited: add another. Results are fastnoise's
own bits, or come from arithmetic that is exact on every CPU, or else are marked `Near`.
"""

import functools
import hashlib
import json
import math
from typing import NamedTuple

import torch
from torch.nn import init

import fastnoise
from fastnoise import Generator, Normal
from fastnoise.distributions import MultivariateNormal

from .interface import command_line

REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOATING = (*REAL, torch.complex64, torch.complex128)
FILLS = {
    "normal_": functools.partial(fastnoise.normal_, sigma=0.3, mean=0.1),
    "add_normal_": functools.partial(fastnoise.add_normal_, sigma=0.3, alpha=-1.5),
    "uniform_": functools.partial(fastnoise.uniform_, low=-0.3, high=1.1),
    "trunc_normal_": functools.partial(fastnoise.trunc_normal_, sigma=0.3, mean=0.1, low=-0.2),
}
PROGRAMS = {}


class Near(NamedTuple):
    """Values that are not frozen to the bit."""

    values: torch.Tensor


def results(run):
    """What the generator function `run` yields, as JSON, with torch's CPU generator seeded."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(2024)
        return [json.loads(json.dumps(_plain(value), default=_plain)) for value in run()]


def _plain(value):
    if isinstance(value, Near):
        return {"near": value.values.flatten().tolist()}
    if not isinstance(value, torch.Tensor):
        return value
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
    digest = hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
    return f"{value.dtype} {list(value.shape)}{' grad' * value.requires_grad} {digest}"


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def for_each_fill(function):
    for name, fill in FILLS.items():
        PROGRAMS[f"{function.__name__}: {name}"] = functools.partial(function, fill)
    return function


def ramp(*shape, dtype=torch.float32):
    """1/8, 2/8, ..., 16/8, and round again. Every floating dtype holds these exactly."""
    return ((torch.arange(math.prod(shape)) % 16 + 1) / 8).view(shape).to(dtype)


def rows(count=3):
    return [Generator(5 + row, stream=row, offset=3 * row) for row in range(count)]


def position_of_torch():
    return torch.empty(1, dtype=torch.int64).random_().item()


@for_each_fill
def dtypes_and_strides(fill):
    for dtype in REAL if fill is FILLS["trunc_normal_"] else FLOATING:
        yield fill(ramp(5003, dtype=dtype), seed=1, offset=3)
        yield fill(ramp(7, 6, 10, dtype=dtype).permute(2, 0, 1)[::3], seed=1)
    yield fill.func(ramp(9), seed=1), fill(ramp(), seed=1), fill(ramp(0), seed=1)


@for_each_fill
def keys(fill):
    yield fill(ramp(9), seed=-1), fill(ramp(9), seed=2**64 - 2, offset=2**34 - 3)
    g = Generator(7, stream=2**63 + 1, offset=2**63 - 20)
    yield fill(ramp(9), generator=g), fill(ramp(3), generator=g), g.offset
    yield fill(ramp(9)), fill(ramp(0)), fill(ramp(9)), position_of_torch()
    each = rows()
    yield fill(ramp(3, 5), generator=each), [g.offset for g in each]
    yield fill(ramp(2, 5), generator=(each[0], each[0]))


@for_each_fill
def lists(fill):
    def tensors():
        return [ramp(3, 5), ramp(2, 3, dtype=torch.bfloat16).t(), ramp(3, dtype=torch.float64)]

    g = Generator(8)
    yield fill(tensors(), generator=g), g.offset
    yield fill(iter(tensors()), seed=8, offset=1)
    yield fill(tuple(tensors())), position_of_torch()
    yield fill(tensors(), generator=rows())
    yield fill([ramp(3), torch.empty(4, device="meta"), ramp(0), ramp(3)], seed=8)[-1]


@program
def tensor_parameters():
    for dtype in (*REAL, torch.complex64):
        x = functools.partial(ramp, 3, 5, dtype=dtype)
        yield fastnoise.normal_(x(), ramp(3, 1), mean=ramp(5), seed=2)
        yield fastnoise.normal_(x(), torch.tensor(0.3, dtype=torch.float64), mean=0.1, seed=2)
        yield fastnoise.add_normal_(x(), ramp(3, 5), alpha=0.3, generator=rows())


@program
def far_tails():
    yield fastnoise.randn(4, seed=12345, offset=1555107890)
    for dtype in REAL:
        yield fastnoise.trunc_normal_(ramp(99, dtype=dtype), low=4, high=math.inf, seed=3)
        yield fastnoise.trunc_normal_(ramp(99, dtype=dtype), low=-math.inf, high=-3, seed=3)


@program
def new_tensors():
    g = Generator(4)
    for new in (fastnoise.randn, fastnoise.rand):
        yield [new(3, 5, dtype=dtype, device="cpu", generator=g) for dtype in FLOATING]
        yield new((2, 3), seed=4, offset=5, requires_grad=True), new(()), new(3)
        yield new(3, 2, generator=rows())
    image = ramp(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    for options in ({}, {"memory_format": torch.contiguous_format, "dtype": torch.float64}):
        like = fastnoise.randn_like(image, generator=g, **options)
        yield like, like.stride()
    yield fastnoise.randperm(1001, generator=g), fastnoise.randperm(9, seed=4, offset=1), g.offset
    yield fastnoise.randperm(99, dtype=torch.int8), fastnoise.randperm(9, dtype=torch.float32)


@program
def gradients_of_fills():
    for fill in FILLS.values():
        x = ramp(4).requires_grad_()
        y = fill(x.clone(), seed=5)
        (y + x).sum().backward()
        yield y, x.grad


@program
def generators():
    g = Generator(-2, stream=6, offset=7)
    yield g.seed, g.stream, g.offset, g.state_dict()
    for child in (g.child(0), g.child("init"), g.child(-3, "é", 2**70), g.child(1).child("a")):
        yield child.state_dict(), fastnoise.randn(3, generator=child)
    g.offset = 2**40
    yield fastnoise.randn(3, generator=g), g.offset


@program
def back_ends():
    for name in ("auto", "cpu", "cpu-portable"):
        with fastnoise.use_backend(name):
            yield fastnoise.randn(99, seed=6)
    for name in ("cuda", "triton", "cpu-avx512", "cpu-avx2", "cpu-neon"):
        with fastnoise.use_backend(name):
            yield name


@program
def errors():
    g = Generator(0)
    for call in (
        lambda: fastnoise.normal_(ramp(2), -1.0, generator=g),
        lambda: fastnoise.normal_(ramp(2, dtype=torch.int32), generator=g),
        lambda: fastnoise.uniform_(ramp(2), 1, 0, generator=g),
        lambda: fastnoise.randn(2, generator=g, seed=1),
        lambda: fastnoise.patch(g)(torch.normal)(0.0, -1.0, (2,)),
        lambda: g.load_state_dict(g.state_dict() | {"version": 10**6}),
        lambda: fastnoise.use_backend("none such").__enter__(),
    ):
        try:
            yield call()
        except (TypeError, ValueError, RuntimeError) as error:
            yield [isinstance(error, kind) for kind in (TypeError, ValueError)], g.offset


@program
def normal_distribution():
    for dtype in REAL:
        d = Normal(0.1, 0.3, generator=Generator(9), dtype=dtype, device="cpu")
        yield d.sample(), d.sample((5003,)), d.rsample((2, 3)), d.loc, d.scale, d.sample((3,))
        yield d.expand((3, 2)).sample(generator=rows()), d.generator.offset
        yield Normal(ramp(3, 1, dtype=dtype), 0.3).sample((2,))
        for count in (4, 5003):
            loc, scale = (ramp(count, dtype=dtype).requires_grad_() for _ in range(2))
            x = Normal(loc, scale).rsample(generator=Generator(9))
            yield x, torch.autograd.grad(x.sum(), (loc, scale))
    yield Near(Normal(0.1, 0.3).log_prob(ramp(3))), position_of_torch()


@program
def multivariate_normal_distribution():
    g = Generator(10)
    for name in ("covariance_matrix", "precision_matrix", "scale_tril"):
        d = MultivariateNormal(ramp(2, 3), **{name: ramp(3).diag()}, generator=g)
        yield d.sample((4,)), d.expand((3, 2)).sample(generator=rows()), d.scale_diag.shape
        matrix = (ramp(3).diag() + 0.25).tril() if name == "scale_tril" else torch.eye(3) + 0.25
        x = MultivariateNormal(ramp(3), **{name: matrix.requires_grad_()}).rsample(generator=g)
        yield Near(x)
        yield Near(torch.autograd.grad(x.sum(), matrix)[0])
    loc, scale = ramp(5).requires_grad_(), ramp(5).requires_grad_()
    d = MultivariateNormal(loc, scale_diag=scale)
    x = d.rsample()
    yield x, torch.autograd.grad(x.sum(), (loc, scale)), g.offset
    other = MultivariateNormal(ramp(5).flip(0), scale_diag=ramp(5).flip(0))
    divergence = torch.distributions.kl_divergence(d, other)
    yield Near(torch.stack([d.log_prob(x), d.entropy(), divergence]))


@program
def sampler():
    order = fastnoise.data.RandomSampler(range(11), seed=11)
    yield list(order), list(order), order.state_dict()
    for drop_last in (False, True):
        share = fastnoise.data.RandomSampler(
            range(11), seed=-1, num_replicas=3, rank=2, drop_last=drop_last
        )
        share.set_epoch(7)
        yield len(share), list(torch.utils.data.DataLoader(share.data_source, 2, sampler=share))
        yield share.seed, share.num_replicas, share.rank, share.drop_last


def _torch_draws(**key):
    yield torch.randn(2, 3, **key), torch.rand(5, dtype=torch.float64, **key)
    yield torch.normal(0.1, 0.3, (4,), **key), torch.normal(ramp(3), ramp(2, 1), **key)
    yield ramp(4).normal_(0.1, 0.3, **key), ramp(4).uniform_(-0.3, 1.1, **key)
    yield ramp(2).uniform_(1, 1, **key), torch.randperm(9, **key)
    yield [f(ramp(3, 4), **key) for f in (init.normal_, init.uniform_, init.xavier_normal_)]
    yield init.kaiming_uniform_(ramp(3, 4), **key)
    if not key:
        yield torch.randn_like(ramp(3, 2).t()), torch.rand_like(ramp(3, dtype=torch.bfloat16))
        yield list(torch.nn.Linear(4, 3).parameters()), fastnoise.randn(3)
        yield torch.distributions.Normal(ramp(3), 0.3).sample()


@program
def patch():
    g = Generator(12)
    for block in (fastnoise.patch(), fastnoise.patch(g), fastnoise.patch(g, strict=True)):
        with block:
            yield from _torch_draws()
    with fastnoise.patch(g), fastnoise.patch():
        yield torch.randn(3)
    yield fastnoise.patch(g)(lambda: torch.randn(3))(), g.offset, position_of_torch()


@program
def patch_with_a_torch_generator():
    g = torch.Generator().manual_seed(2**40 + 13)
    with fastnoise.patch(Generator(0)):
        yield from _torch_draws(generator=g)
    yield torch.empty(1, dtype=torch.int64).random_(generator=g)


@program
def checkpoint():
    g, h = Generator(14), torch.Generator().manual_seed(14)
    for draw, options in (
        (lambda: fastnoise.randn(5, generator=g), {}),
        (lambda: fastnoise.randn(5, generator=g), {"use_reentrant": True}),
        (lambda: torch.randn(5), {}),
        (lambda: torch.rand(5, generator=h), {}),
    ):
        x = torch.ones(5, requires_grad=True)
        with fastnoise.patch(g):
            y = fastnoise.checkpoint(lambda x, draw=draw: x * draw(), x, **options)
        y.sum().backward()
        yield y, x.grad, g.offset


def every_operation(x, **key):
    """x has the shape (3, 4)."""
    return [
        *(fill(x.clone(), **key) for fill in FILLS.values()),
        fastnoise.randperm(7, **key),
        fastnoise.normal_(x.clone(), x[0], mean=x[:, :1], **key),
        *fastnoise.add_normal_([x.double(), x.bfloat16()], 0.3, **key),
    ]


@program
def compiled():
    def draws(x, g):
        return every_operation(x, generator=g), fastnoise.randn(3), fastnoise.rand(3, seed=15)

    g, function = Generator(15), torch.compile(draws, fullgraph=True, backend="aot_eager")
    yield function(ramp(3, 4), g)
    yield function(ramp(3, 4), g), g.offset


@program
def transforms():
    g = Generator(16)
    for key in ({}, {"seed": 16}, {"generator": g}):
        draws = functools.partial(every_operation, **key)
        yield torch.vmap(draws, randomness="different")(ramp(2, 3, 4))
        noise = functools.partial(fastnoise.randn_like, **key)
        yield torch.vmap(noise, randomness="same")(ramp(2, 3))
        yield torch.func.grad(lambda x, noise=noise: (x * noise(x)).sum())(ramp(3))
    yield g.offset


@program
def replay():
    for gpu in ("T4", "GTX 950M", "NVIDIA A100-SXM4-40GB", "H100 SXM", (2, 1024)):
        g = fastnoise.replay.Generator(12345, gpu=gpu)
        yield Near(g.randn(50001)[::25000])
        yield Near(g.randn(2, dtype=torch.float64, device="cpu"))
        yield g.seed, g.gpu, g.offset, g.state_dict()
    g.offset = 400
    with fastnoise.patch(g):
        yield Near(torch.randn(3))
        yield Near(ramp(2, 2).t().normal_(0.1, 0.3))
        yield fastnoise.randn(3), torch.randn(3, generator=torch.Generator().manual_seed(1))
    yield g.offset


@program
def commands():
    status, text = command_line("info", "--json")
    report = json.loads(text)
    yield status, report["ok"], report["versions"]["stream"], report["devices"][0]["device"]
    status, text = command_line("verify")
    yield status, text.splitlines()[-1]
