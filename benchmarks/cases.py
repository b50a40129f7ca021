"""What is timed."""

import functools
import os

import torch

import fastnoise
from benchmarks import (
    attention,
    draws,
    gpu_steps,
    installed,
    multinomial,
    peers,
    small,
    sums,
    variates,
)
from benchmarks.row import DEFAULT_KEY, LIMIT, OURS, TORCH, Row, plain, zeros
from fastnoise._checks import REAL

SHAPE = (1024, 128, 128)


def fills(device, threads, g):
    gpu = device == "cuda"
    for dtype in REAL:
        for power in (6, 10, 14, 18, 22, 24, 28) if dtype == torch.float32 else (10, 24, 28):
            contenders = plain(
                **{
                    OURS: lambda x: fastnoise.normal_(x, generator=g),
                    TORCH: lambda x: x.normal_(),
                    DEFAULT_KEY: lambda x: fastnoise.normal_(x),
                    LIMIT: lambda x: x.fill_(1.5),
                }
            )
            single = dtype == torch.float32
            if power in ((28,) if gpu else (24,)) or (single and power == 10):
                rivals = {
                    "torch.func._random": (peers.stateless, True),
                    "NumPy": (peers.numpy, not gpu and dtype.itemsize > 2),
                    "randompack": (peers.randompack, not gpu and dtype.itemsize > 2),
                    "MKL": (peers.mkl, not gpu and single and threads == 1),
                    # JAX always uses every core, and float64 is off by default.
                    "JAX": (peers.jax, dtype.itemsize < 8 and (gpu or threads == os.cpu_count())),
                    "cuRAND": (peers.curand, gpu and single),
                    "tl.randn4x": (peers.randn4x, gpu and dtype.itemsize < 8),
                }
                contenders |= {name: peer for name, (peer, fits) in rivals.items() if fits}
            yield Row("fill", f"2^{power}", dtype, zeros(2**power), contenders)


def transformer(**options):
    return [p.detach() for p in torch.nn.Transformer(batch_first=True, **options).parameters()]


def tensors(device, g):
    power = 26 if device == "cuda" else 24
    size, flat = f"2^{power}", zeros(2**power)
    fill = plain(fastnoise=lambda x: fastnoise.normal_(x, generator=g), torch=lambda x: x.normal_())
    odd = fill | plain(fastnoise=lambda x: fastnoise.normal_(x, seed=1, offset=1))
    phases = {OURS: odd[OURS], **plain(baseline=lambda x: fastnoise.normal_(x, seed=1))}
    allocate = plain(
        fastnoise=lambda x: fastnoise.randn_like(x, generator=g), torch=torch.randn_like
    )

    def add(x):
        return fastnoise.add_normal_(x, 0.1, generator=g)

    def add_each(xs):
        for x in xs:
            x.add_(torch.randn_like(x), alpha=0.1)

    def images(**options):
        shape = 2 ** (power - 18), 64, 64, 64
        return torch.zeros(shape, **options).to(memory_format=torch.channels_last)

    def little(**options):
        return [torch.zeros(4096, **options) for _ in range(200)]

    for dtype in (torch.float32, torch.bfloat16):
        yield Row("odd offset, against offset 0", size, dtype, flat, phases)
        yield Row("odd offset", size, dtype, flat, odd)
        yield Row("allocate", size, dtype, flat, allocate)
        yield Row("add", size, dtype, flat, plain(fastnoise=add, torch=lambda x: add_each([x])))
    lists, single = plain(fastnoise=add, torch=add_each), torch.float32
    if device == "cpu":
        parts = plain(baseline=lambda x: [fastnoise.normal_(x[: 2**24], seed=1) for _ in range(16)])
        whole = {OURS: fill[OURS], **parts}
        yield Row("one fill, against 16 of 2^24", "16 x 2^24", single, zeros(2**28), whole)
    yield Row("allocate", "2^6", single, zeros(64), allocate)
    yield Row("add to a list", "200 x 2^12", single, little, lists)
    yield Row("add to a list", "nn.Transformer", single, transformer, lists)
    yield Row("channels_last", size, single, images, fill)
    yield Row("transposed", size, single, lambda **o: flat(**o).view(2**12, -1).t(), fill)
    others = {
        "uniform_": (fastnoise.uniform_, torch.Tensor.uniform_),
        "trunc_normal_": (fastnoise.trunc_normal_, torch.nn.init.trunc_normal_),
        "randperm": tuple(
            lambda x, f=f: f(len(x), device=x.device) for f in (fastnoise.randperm, torch.randperm)
        ),
    }
    for case, (ours, theirs) in others.items():
        contenders = plain(fastnoise=ours, torch=theirs)
        if case == "randperm":
            yield Row(case, "2^20", torch.int64, zeros(2**20), contenders)
        else:
            yield Row(case, size, single, flat, contenders)


def distributions(device):
    single, nothing = torch.float32, zeros(0)

    def ours():
        return fastnoise.Normal(0.0, 0.1, device=device)

    def theirs():
        scalars = (0.0, 0.1) if device == "cpu" else torch.tensor([0.0, 0.1], device=device)
        return torch.distributions.Normal(*scalars)

    def sampling(make, shape):
        return lambda _: (lambda distribution: lambda _: distribution.sample(shape))(make())

    for shape in ((64,), SHAPE, (1024, 256, 256)):
        contenders = {OURS: sampling(ours, shape), TORCH: sampling(theirs, shape)}
        yield Row("Normal.sample", "x".join(map(str, shape)), single, nothing, contenders)
    shape = (64,) if device == "cpu" else SHAPE
    contenders = plain(
        fastnoise=lambda _: ours().sample(shape),
        torch=lambda _: torch.distributions.Normal(0.0, 0.1).sample(shape).to(device),
    )
    case = "construct and sample" if device == "cpu" else "torch samples on the CPU and copies"
    yield Row(case, "x".join(map(str, shape)), single, nothing, contenders)

    def diagonal(kind):
        return lambda eye: kind(eye.new_zeros(len(eye)), covariance_matrix=eye).sample((5,))

    contenders = plain(
        fastnoise=diagonal(fastnoise.distributions.MultivariateNormal),
        torch=diagonal(torch.distributions.MultivariateNormal),
    )
    yield Row(
        "MultivariateNormal", "16384", single, functools.partial(torch.eye, 16384), contenders
    )
    if device == "cpu":
        replay = fastnoise.replay.Generator(0, gpu="T4")
        for power in (6, 12, 14, 24):  # 2^14 is one Stable Diffusion latent.
            functions = {OURS: replay.randn, TORCH: torch.randn}
            contenders = plain(**{k: lambda _, f=f, n=2**power: f(n) for k, f in functions.items()})
            yield Row("replay.randn", f"2^{power}", single, nothing, contenders)


def rows(device, threads, is_rehearsal=False):
    g = fastnoise.Generator(0)
    yield from fills(device, threads, g)
    yield from tensors(device, g)
    if device == "cuda" or threads == 1:
        yield from small.rows(device, g)
        yield from draws.rows(device, g)
        yield from multinomial.rows(g)
        yield from variates.rows(device, g)
        yield from sums.rows(device, is_rehearsal)
        yield from attention.rows(device, is_rehearsal)
        yield from installed.rows(device)
    if device == "cuda":
        yield from gpu_steps.rows(gpu_steps.TINY if is_rehearsal else gpu_steps.Size())
    if device == "cuda" or threads == os.cpu_count():
        yield from distributions(device)
