"""Gamma, Dirichlet, Poisson and binomial draws, and stochastic rounding."""

import torch

import fastnoise
from benchmarks import installed
from benchmarks.row import OURS, TORCH, Row, plain


def mixed(count, low, high):
    """Parameters whose logarithms are uniform from 10^low to 10^high."""
    return lambda **options: (
        10 ** fastnoise.uniform_(torch.empty(count, **options), low, high, seed=1)
    )


def usual_rounding(target, source):
    noise = torch.randint_like(source, 0, 2**16, dtype=torch.int32)
    target.copy_(noise.add_(source.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32))


def rows(device, g):
    def binomial(function, **key):
        def prepare(x):
            count, prob = x.ceil(), fastnoise.rand_like(x, seed=2)
            return lambda _: function(count, prob, **key)

        return prepare

    def by_rows(function):
        return lambda x, **key: function(x.view(-1, 16), **key)

    cases = {
        "gamma": (fastnoise.gamma, torch._standard_gamma, (-2, 2)),
        "dirichlet": (by_rows(fastnoise.dirichlet), by_rows(torch._sample_dirichlet), (-2, 2)),
        "poisson": (fastnoise.poisson, torch.poisson, (-1, 3)),
        "binomial": (fastnoise.binomial, torch.binomial, (0, 3)),
    }
    for case, (ours, theirs, powers) in cases.items():
        contenders = plain(fastnoise=lambda x, f=ours: f(x, generator=g), torch=theirs)
        if case == "binomial":
            contenders = {OURS: binomial(ours, generator=g), TORCH: binomial(theirs)}
        yield Row(case, "2^20", torch.float32, mixed(2**20, *powers), contenders)
        unedited = dict.fromkeys((OURS, TORCH), contenders[TORCH])
        yield Row(f"{case} of 2^6", installed.SIZE, torch.float32, mixed(64, *powers), unedited)

    def rounding(function, **key):
        def prepare(x):
            source = fastnoise.randn(x.shape, device=device, seed=1)
            return lambda x: function(x, source, **key)

        return prepare

    contenders = {
        OURS: rounding(fastnoise.copy_stochastic_, generator=g),
        TORCH: rounding(usual_rounding),
    }
    yield Row("copy_stochastic_", "2^22", torch.bfloat16, mixed(2**22, 0, 1), contenders)
