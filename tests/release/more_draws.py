"""The programs and saved files for dropout, the discrete draws and install.

Importing it adds them to those of programs.py and saved.py, whose rules hold here too.
"""

import functools

import torch
from torch.nn import functional

import fastnoise
from fastnoise import Generator

from .interface import command_line
from .programs import REAL, position_of_torch, program, ramp, rows
from .saved import KEY, callable_, export, generator, partial, run_on_two_sizes, run_twice, saved


def more_draws(x, **key):
    """x is real, and has the shape (n, 4)."""
    return [
        fastnoise.dropout(x, 0.3, **key),
        fastnoise.bernoulli_(x.clone(), 0.3, **key),
        fastnoise.bernoulli_(x > 0, x[0] / 4, **key),
        fastnoise.exponential_(x.clone(), 0.3, **key),
        fastnoise.rand_like(x, **key),
        fastnoise.randint_like(x, -5, 100, **key),
        fastnoise.randint(-(2**63), 3 * 2**61, x.shape, **key),
        fastnoise.randint(x.shape[0], x.shape, dtype=torch.int8, **key),
        fastnoise.multinomial(x, 1, **key),
        fastnoise.multinomial(x, 3, **key),
        fastnoise.multinomial(x, 9, True, **key),
    ]


@program
def more_dtypes_and_keys():
    for dtype in REAL:
        yield more_draws(ramp(4, 99, dtype=dtype).t(), seed=1, offset=2**34 - 3)
    g, each = Generator(7, stream=2**63 + 1), rows()
    yield more_draws(ramp(3, 4), generator=g), g.offset
    yield more_draws(ramp(3, 4), generator=each), [g.offset for g in each]
    yield more_draws(ramp(3, 4)), position_of_torch()


@program
def dropout_and_its_gradient():
    x, layer = ramp(50).requires_grad_(), fastnoise.nn.Dropout(0.1, generator=Generator(2))
    yield (y := layer(x)), torch.autograd.grad(y, x, ramp(50)), layer.eval()(x)
    for p in (0, 1):
        yield fastnoise.dropout(ramp(3), p, inplace=True), position_of_torch()


@program
def more_transforms():
    function = torch.compile(more_draws, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        yield function(ramp(3, 4))
    yield torch.vmap(more_draws, randomness="different")(ramp(2, 3, 4)), position_of_torch()


def _seedable(x, **key):
    return [
        torch.randn(5, dtype=torch.float64, **key),
        torch.rand(5, **key),
        torch.randint(-3, 1000, (5,), **key),
        torch.randperm(9, **key),
        torch.normal(x, x[0], **key),
        torch.bernoulli(x / 4, **key),
        torch.multinomial(x, 2, **key),
        torch.multinomial(x * (x < 1.2), 4, **key),
        torch.multinomial(x, 9, True, **key),
        x.clone().normal_(0.1, 0.3, **key),
        x.clone().uniform_(-0.3, 1.1, **key),
        x.clone().bernoulli_(0.3, **key),
        x.clone().exponential_(0.3, **key),
        x.clone().random_(**key),
        x.to(torch.int16).random_(**key),
        x.long().random_(**key),
    ]


@program
def installed():
    x = ramp(3, 4)
    fastnoise.install(strict=True)
    try:
        yield _seedable(x), position_of_torch()
        yield _seedable(x, generator=torch.Generator().manual_seed(2**40 + 3))
        yield [functional.dropout(x.to(dtype), 0.3) for dtype in REAL]
        yield torch.native_dropout(x, 0.3, True), functional.rrelu(-x, training=True)
        (
            torch.poisson(x),
            torch.randn(0),
        )  # The fallback's values are not frozen, but its one key is.
        yield position_of_torch()
    finally:
        fastnoise.uninstall()


@program
def second_digest():
    status, text = command_line("verify")
    yield status, text.splitlines()[-2]


class MoreDraws(torch.nn.Module):
    def __init__(self, **key):
        super().__init__()
        self.key = key

    def forward(self, x):
        return more_draws(x, **self.key)


def dropout_layer():
    return fastnoise.nn.Dropout(0.3, generator=generator())


callable_("Dropout", dropout_layer, ramp(9))
callable_("partial dropout", partial(fastnoise.dropout, p=0.3), ramp(9))
callable_("partial multinomial", partial(fastnoise.multinomial, num_samples=2), ramp(9))
saved("more draws with the default key", lambda: export(MoreDraws()), run_twice, ["pt2"])
saved(
    "functional graph of more draws",
    lambda: export(MoreDraws(**KEY)).run_decompositions({}),
    run_twice,
    ["pt2"],
)
saved(
    "more draws of any batch size",
    functools.partial(export, MoreDraws(), dynamic_shapes=[{0: torch.export.Dim("batch", max=99)}]),
    run_on_two_sizes,
    ["pt2"],
)
