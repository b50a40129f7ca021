"""On a GPU, a draw's host side does as torch's does: the same refusals, and no more waiting."""

import contextlib
import functools
import itertools
import re
import subprocess
import sys
import warnings

import pytest
import torch
from torch import distributions
from torch.nn import functional

import fastnoise
import simulated_gpu
from fastnoise._install.table import Kind, row_of

from .calls import OPERATORS, arguments, call
from .test_drop_in import assert_like_torch

pytestmark = pytest.mark.gpu


def waits(function):
    """How often the host waits for the GPU, once the kernels have been loaded."""
    function()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in said)


def calls_that_need_not_wait():
    found = {}
    for name, generator in itertools.product(OPERATORS, (None, torch.Generator("cuda"))):
        given = arguments(name, "cuda")
        if generator and "generator" in str(OPERATORS[name]._schema):
            given["generator"] = generator
        found[name, bool(generator)] = lambda name=name, given=given: call(name, given)
    x, on_host = torch.full((4, 6), 0.5, device="cuda"), torch.tensor(0.5)
    made = [
        *(kind(x, x + 1) for kind in (distributions.Normal, distributions.Uniform)),
        *(kind(x, x) for kind in (distributions.Laplace, distributions.Gumbel)),
        *(kind(x) for kind in (distributions.Bernoulli, distributions.Categorical)),
        distributions.Exponential(x),
        distributions.MultivariateNormal(x, torch.eye(6, device="cuda")),
    ]
    found |= {type(each).__name__: each.sample for each in made}
    return found | {
        "a float64 std": lambda: torch.normal(x, x.double()),
        "a p on the host": lambda: x.clone().bernoulli_(on_host),
        "samples with replacement": lambda: torch.multinomial(x, 9, True),
        "a long permutation": lambda: torch.randperm(5000, device="cuda"),
        "equal bounds": lambda: x.clone().uniform_(1, 1),
        "unbounded integers": lambda: x.long().random_(),
    }


def test_the_count_of_waits_sees_one():
    assert waits(torch.ones((), device="cuda").item) == 1


@pytest.mark.parametrize("how", ["install", "patch"])
def test_no_draw_waits_where_torchs_does_not(how):
    calls = calls_that_need_not_wait()
    allowed = {name: waits(function) for name, function in calls.items()}
    with fastnoise.patch() if how == "patch" else contextlib.nullcontext(fastnoise.install()):
        assert [name for name, each in calls.items() if waits(each) > allowed[name]] == []


def test_none_of_fastnoises_own_draws_waits():
    x, p = torch.ones(4, 6, device="cuda"), torch.full((6,), 0.5, device="cuda")
    normal = fastnoise.Normal(x, p)

    def draws(**key):
        fastnoise.normal_(x.clone(), p, mean=torch.tensor(1.0), **key)
        fastnoise.add_normal_(x.clone(), p.double(), **key)
        fastnoise.bernoulli_(x.clone(), p.half(), **key)
        fastnoise.bernoulli_(x.clone(), torch.tensor(0.5), **key)
        for draw in (fastnoise.uniform_, fastnoise.trunc_normal_, fastnoise.exponential_):
            draw(x.clone(), **key)
        fastnoise.dropout(x.clone().requires_grad_(), **key).backward(x)
        fastnoise.randint_like(x, 9, **key), fastnoise.randperm(9, device="cuda"), normal.sample()
        fastnoise.dirichlet(x, **key), fastnoise.beta(x, 2.0, **key), fastnoise.poisson(x, **key)
        fastnoise.binomial(9, x * p, **key), fastnoise.add_stochastic_(x.half(), x, **key)
        for way in ((1,), (3,), (9, True)):
            fastnoise.multinomial(x, *way, **key)

    rows = [fastnoise.Generator(row) for row in range(4)]
    for key in ({}, {"seed": 1}, {"generator": rows[0]}, {"generator": rows}):
        assert waits(lambda key=key: draws(**key)) == 0, key


def test_arguments_on_other_devices_are_taken_or_refused_as_by_torch():
    """Each tensor in turn is moved, whole and as a single number, away from all the others."""
    devices = ["cpu", *(f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2)))]
    # The other operators call these, and then copy, which may fail after a draw in torch too.
    names = [name for name in OPERATORS if row_of(name).kind is not Kind.COMPOSITE]
    calls = []
    for name, (home, away) in itertools.product(names, itertools.permutations(devices, 2)):
        tensors = [key for key, value in arguments(name).items() if torch.is_tensor(value)]
        for key, single in itertools.product(tensors * (len(tensors) > 1), (False, True)):

            def moved(name=name, home=home, away=away, key=key, single=single):
                given = arguments(name, home)
                given[key] = (given[key].flatten()[-1] if single else given[key]).to(away)
                return call(name, given)[0]

            calls.append(((name, home, key, away, single), moved))
    assert len(calls) > 200
    assert_like_torch(calls)


def launches(function):
    function()
    with simulated_gpu.counting() as counts:
        function()
    return counts.launches


@pytest.mark.kernels
@pytest.mark.skipif(not simulated_gpu.MODE, reason="only the simulated GPU counts launches")
def test_no_draw_launches_more_than_torchs_call_and_one_kernel():
    calls = calls_that_need_not_wait()
    for dtype, shape in itertools.product((torch.float32, torch.bfloat16), ((4, 90), (1, 9000))):
        x = torch.full(shape, 0.5, dtype=dtype, device="cuda")
        for name, draw in {
            **{
                way: lambda x, way=way: x.multinomial(*way)
                for way in ((1,), (4, True), (4,), (80,))
            },
            "bernoulli": torch.bernoulli,
            "normal": lambda x: torch.normal(x, x),
            "randint": lambda x: torch.randint_like(x, 9),
            "rrelu": lambda x: functional.rrelu(x, training=True),
            "backward": lambda x: functional.dropout(x.detach().requires_grad_()).backward(x),
        }.items():
            calls[name, dtype, shape] = functools.partial(draw, x)
    allowed = {name: launches(function) + 1 for name, function in calls.items()}
    if torch.__version__ < "2.14":
        # There torch reads a tensor std back, and the simulation counts no launch after that.
        for name in calls:
            if re.search(r"normal\.\w+_Tensor|'normal'|Normal$|float64 std", str(name)):
                allowed[name] += 3  # Its normal_, mul_ and add_.
    fastnoise.install()
    made = {name: launches(function) for name, function in calls.items()}
    over = {name for name, count in made.items() if count > allowed[name]}
    # docs/results/timings.md names these exceptions. These sort 64-bit keys with torch.
    long_rankings = itertools.product([(4,), (80,)], (torch.float32, torch.bfloat16), [(1, 9000)])
    # A Dirichlet draw has three kernels of its own, between which torch reduces the rows.
    dirichlets = {name for name in calls if "dirichlet" in name[0]}
    assert over <= {"a long permutation", *long_rankings, *dirichlets}


STOPS = """
import sys, torch, fastnoise
fastnoise.install()
bad, draw = torch.tensor([0.5, float(sys.argv[2])], device="cuda"), sys.argv[3]
with fastnoise.use_backend(sys.argv[1]):
    eval(draw, globals(), {"x": bad[:1].repeat(2)}).cpu()
    print("the valid draw has run")
    eval(draw, globals(), {"x": bad}).cpu()
"""


@pytest.mark.kernels
@pytest.mark.parametrize(
    "case",
    [
        ("cuda", "1.1", "torch.bernoulli(x)"),
        ("triton", "nan", "torch.bernoulli(x.double())"),
        ("cuda", "-1", "torch.multinomial(x, 3, True)"),
        ("cuda", "inf", "fastnoise.gamma(x)"),
        ("triton", "nan", "fastnoise.dirichlet(x)"),
        ("triton", "-1", "torch.poisson(x)"),
    ],
    ids=" ".join,
)
def test_a_bad_value_stops_the_gpu(case):
    done = subprocess.run([sys.executable, "-c", STOPS, *case], capture_output=True, text=True)
    assert (done.stdout.splitlines()[:1], bool(done.returncode)) == (
        ["the valid draw has run"],
        True,
    )
    assert re.search("(Assertion|assert triggered).*fastnoise", done.stderr + done.stdout), (
        done.stderr
    )


def test_a_bad_probability_is_refused_on_the_way_through_the_cpu(installed):
    with fastnoise.use_backend("cpu"), pytest.raises(RuntimeError, match="p_in"):
        torch.bernoulli(torch.tensor([0.5, 1.5], device="cuda"))
