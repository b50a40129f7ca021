"""Dropout, Bernoulli, integers and exponentials."""

import torch

import fastnoise
from benchmarks.row import DEFAULT_KEY, OURS, TORCH, Row, plain, zeros

SINGLE = torch.float32


def with_backward(dropout):
    def prepare(x):
        x, grad = torch.ones_like(x, requires_grad=True), torch.ones_like(x)

        def step(_):
            return torch.autograd.grad(dropout(x), x, grad)

        def on_this_thread(_):
            """Forcing Triton keeps backward on this thread, so every contender's stays there."""
            with torch.autograd.set_multithreading_enabled(False):
                return step(_)

        return on_this_thread if x.is_cuda else step

    return prepare


def rows(device, g):
    where = {} if device == "cpu" else {"device": device}
    dropouts = {
        OURS: lambda x: fastnoise.dropout(x, 0.1, generator=g),
        TORCH: lambda x: torch.nn.functional.dropout(x, 0.1),
        DEFAULT_KEY: lambda x: fastnoise.dropout(x, 0.1),
    }
    trained = {name: with_backward(dropout) for name, dropout in dropouts.items()}
    both = "dropout and backward"
    for dtype in (SINGLE, torch.bfloat16, torch.float16):
        yield Row(both, "8x512x768", dtype, zeros(8, 512, 768), trained)

    def images(**options):
        return torch.zeros(8, 96, 64, 64, **options).to(memory_format=torch.channels_last)

    yield Row(f"{both}, channels_last", "8x96x64x64", SINGLE, images, trained)
    yield Row(both, "2^6", SINGLE, zeros(64), trained)
    yield Row("dropout", "2^6", SINGLE, zeros(64), plain(**dropouts))

    def integers(high):
        return (
            lambda x, key=None: fastnoise.randint(high, x.shape, generator=key, **where),
            lambda x: torch.randint(high, x.shape, **where),
        )

    for power in (6, 22):
        p = torch.full((2**power,), 0.3, device=device)
        cases = {
            "bernoulli_": (
                (SINGLE, torch.bool),
                lambda x, key=None: fastnoise.bernoulli_(x, 0.3, generator=key),
                lambda x: x.bernoulli_(0.3),
            ),
            "bernoulli_, tensor p": (
                (SINGLE,),
                lambda x, key=None, p=p: fastnoise.bernoulli_(x, p, generator=key),
                lambda x, p=p: x.bernoulli_(p),
            ),
            "exponential_": (
                (SINGLE, torch.float64),
                lambda x, key=None: fastnoise.exponential_(x, generator=key),
                lambda x: x.exponential_(),
            ),
            "randint below 1000": ((torch.int64,), *integers(1000)),
            "randint below 10^18": ((torch.int64,), *integers(10**18)),
            "randint_like": (
                (torch.int64,),
                lambda x, key=None: fastnoise.randint_like(x, 1000, generator=key),
                lambda x: torch.randint_like(x, 1000),
            ),
            "rand_like": (
                (SINGLE,),
                lambda x, key=None: fastnoise.rand_like(x, generator=key),
                lambda x: torch.rand_like(x),
            ),
        }
        for case, (dtypes, ours, theirs) in cases.items():
            functions = {OURS: lambda x, f=ours: f(x, g), TORCH: theirs, DEFAULT_KEY: ours}
            for dtype in dtypes:
                yield Row(case, f"2^{power}", dtype, zeros(2**power), plain(**functions))
