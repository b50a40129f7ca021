"""The programs and saved files for the variates, rounding, attention, keys in tensors and traces.

Importing it adds them to those of programs.py and saved.py, whose rules hold here too.
"""

import math
import random
import tempfile
from pathlib import Path

import numpy as np
import torch

import fastnoise
from fastnoise import Generator, distributions

from .installed_layers import installed
from .interface import command_line
from .programs import REAL, position_of_torch, program, ramp, rows
from .saved import KEY, export, generator, run_twice, saved


def variates(x, **key):
    return [
        fastnoise.gamma(x, **key),
        fastnoise.beta(x, 2.007, **key),
        fastnoise.dirichlet(x, **key),
        fastnoise.poisson(x * 16, **key),
        fastnoise.binomial(101, x / 4, **key),
        fastnoise.copy_stochastic_(x.half().clone(), x.float() * 4097, **key),
        fastnoise.add_stochastic_(x.bfloat16().clone(), x.float(), alpha=0.001, **key),
    ]


@program
def variates_and_rounding():
    for dtype in REAL:
        yield variates(ramp(99, 4, dtype=dtype).t(), seed=1, offset=2**32 - 3)
    yield variates(ramp(3, 4), generator=(each := rows())), [g.offset for g in each]
    yield variates(ramp(3, 4)), position_of_torch()
    halves = [ramp(5).half(), ramp(2, 3).bfloat16()]
    yield fastnoise.add_stochastic_(halves, [ramp(5), ramp(2, 3)], alpha=0.001, seed=1)


@program
def keys_for_each_row():
    yield fastnoise.randn(2, 5, seed=torch.tensor([-1, 7]), offset=torch.tensor([2**40, 3]))
    yield fastnoise.randn(3, 5, generator=[None, Generator(1), None]), position_of_torch()


@program
def own_attention():
    query, key, value = (
        torch.zeros(2, 3, 5, 8),
        torch.zeros(2, 3, 7, 8),
        torch.eye(7).repeat(2, 3, 1, 1),
    )
    for given in (KEY, {"generator": rows()[:2]}, {}):
        yield fastnoise.scaled_dot_product_attention(query, key, value, None, 0.3, **given) != 0


@program
def installed_variates():
    x = ramp(3, 4)
    with installed():
        yield torch._standard_gamma(x), torch._sample_dirichlet(x), torch.poisson(x * 16)
        yield torch.binomial(x * 16, x / 4), torch.distributions.Beta(x, 2.0).sample()
        for each in (x.to(dtype) for dtype in REAL):
            yield each.clone().cauchy_(1, 2), each.clone().log_normal_(), each.geometric_(0.1)
        yield x.long().geometric_(0.1)
        yield x.half().exponential_(1e-4), x.clone().normal_(0, math.inf)
        yield torch.normal(x.cfloat(), 2.0), x.bfloat16().uniform_(1.001, 1.002)
        yield position_of_torch()


@program
def third_digest():
    status, text = command_line("verify")
    yield status, text.splitlines()[-3]


class Variates(torch.nn.Module):
    def __init__(self, **key):
        super().__init__()
        self.key = key

    def forward(self, x):
        query, value = torch.zeros_like(x)[None, None], torch.eye(len(x))[None, None]
        kept = fastnoise.scaled_dot_product_attention(query, query, value, None, 0.3, **self.key)
        return *variates(x, **self.key), kept != 0


def thin_distributions():
    x, kinds = ramp(4), ("Gamma", "Beta", "Dirichlet", "Poisson")
    given = {name: (x, x)[: 1 + (name in kinds[:2])] for name in kinds}
    given |= {"Gamma": (x, 2.0), "Categorical": (torch.tensor([0.25, 0.25, 0.5]),)}
    return [
        getattr(distributions, name)(*args, generator=generator()) for name, args in given.items()
    ]


def trace_into(folder):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    fastnoise.install(trace=folder)
    try:
        x = ramp(3, 4)
        (
            torch.randn(3),
            torch.dropout(x, 0.3, True),
            torch.randperm(5),
            x.multinomial(2),
            x.bernoulli_(),
        )
        np.random.rand(), random.random(), variates(ramp(3, 4), generator=rows())
        fastnoise.trunc_normal_([x, ramp(2)], high=math.inf), fastnoise.randint(9, (2,), **KEY)
        fastnoise.add_normal_(x), x.exponential_(), x.uniform_(), x.long().random_()
    finally:
        fastnoise.uninstall()


def trace():
    with tempfile.TemporaryDirectory() as folder:
        trace_into(folder)
        return Path(folder, "main.jsonl").read_text().replace(str(Path(__file__).parent), "")


def compare_with_a_new_trace(text):
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        Path(old, "main.jsonl").write_text(text)
        trace_into(new)
        status, output = command_line("diff", old, new)
    yield status, output.split()[:2]


saved("variates with the default key", lambda: export(Variates()), run_twice, ["pt2"])
saved("variates with a seed", lambda: export(Variates(**KEY)), run_twice, ["pt2"])
saved(
    "thin distributions",
    thin_distributions,
    lambda laws: (law.sample((3,)) for law in laws),
    ["pickle"],
)
saved("trace", trace, compare_with_a_new_trace, ["json"])
