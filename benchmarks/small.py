"""The sizes that real programs draw, alone and in whole steps."""

import functools
import itertools

import torch

import fastnoise
from benchmarks import programs
from benchmarks.row import OURS, TORCH, Row, plain, zeros

NORMALS = {OURS: fastnoise.Normal, TORCH: torch.distributions.Normal}
SINGLE = torch.float32


def draws(device, g):
    where = {} if device == "cpu" else {"device": device}
    sigma, sigmas = torch.tensor(0.1, device=device), (0.5 + k / 2**30 for k in itertools.count())
    numbers, spread = torch.zeros(64, dtype=torch.complex64, **where), torch.ones(16, **where)
    our_rows = [g.child("row", row) for row in range(4)]
    torch_rows = [torch.Generator(device) for _ in range(4)]
    cases = {
        ("randn", "2^6"): (
            lambda x: fastnoise.randn(64, generator=g, **where),
            lambda x: torch.randn(64, **where),
        ),
        ("transposed", "8x8"): (lambda x: fastnoise.normal_(x, generator=g), lambda x: x.normal_()),
        ("add, 0-d tensor sigma", "64x64"): (
            lambda x: fastnoise.add_normal_(x, sigma, generator=g),
            lambda x: x.addcmul_(torch.randn_like(x), sigma),
        ),
        ("normal_, new sigma each call", "2^6"): (
            lambda x: fastnoise.normal_(x, next(sigmas), generator=g),
            lambda x: x.normal_(0, next(sigmas)),
        ),
        ("trunc_normal_, new sigma each call", "2^6"): (
            lambda x: fastnoise.trunc_normal_(x, next(sigmas), generator=g),
            lambda x: torch.nn.init.trunc_normal_(x, 0, next(sigmas)),
        ),
        ("normal_, complex", "2^6"): (
            lambda x: fastnoise.normal_(numbers, generator=g),
            lambda x: numbers.normal_(),
        ),
        ("normal_, a generator for each row", "4x16"): (
            lambda x: fastnoise.normal_(x, generator=our_rows),
            lambda x: [
                row.normal_(generator=each) for row, each in zip(x, torch_rows, strict=True)
            ],
        ),
        ("normal_, list, tensor sigma", "4 x 16"): (
            lambda xs: fastnoise.normal_(xs, spread, generator=g),
            lambda xs: [x.normal_().mul_(spread) for x in xs],
        ),
        ("randperm", "1000"): (
            lambda x: fastnoise.randperm(1000, generator=g, **where),
            lambda x: torch.randperm(1000, **where),
        ),
    }
    arguments = {"8x8": lambda **options: torch.zeros(8, 8, **options).T, "64x64": zeros(64, 64)}
    arguments |= {
        "4x16": zeros(4, 16),
        "4 x 16": lambda **options: [*torch.zeros(4, 16, **options)],
    }
    for (case, size), (ours, theirs) in cases.items():
        make = arguments.get(size, zeros(64))
        yield Row(case, size, SINGLE, make, plain(fastnoise=ours, torch=theirs))


def lists(device, g):
    """Each against ten draws of a tenth of the length, so a cost that is not linear shows."""
    sigma = torch.tensor(0.1, device=device)
    rows = [g.child(row) for row in range(10_000)]
    cases = {
        "list": lambda xs: fastnoise.normal_(xs, generator=g),
        "list, 0-d tensor sigma": lambda xs: fastnoise.normal_(xs, sigma, generator=g),
        "list, tensor mean": lambda xs: fastnoise.normal_(xs, mean=sigma.expand(4), generator=g),
        "list that overlaps": lambda xs: fastnoise.add_normal_([*xs, xs[0]], sigma, generator=g),
        "generator for each row": lambda xs: fastnoise.randn(
            len(xs), 4, generator=rows[: len(xs)], device=device
        ),
    }
    for case, draw in cases.items():
        contenders = plain(
            fastnoise=draw, baseline=lambda xs, draw=draw: [draw(xs[:1000]) for _ in range(10)]
        )
        case = f"{case}, against 10 of 1000"
        yield Row(case, "10000 x 4", SINGLE, lambda **o: [*torch.zeros(10_000, 4, **o)], contenders)


def samples():
    """The distribution is built from tensors at each call, with the default key and no checks."""

    def contender(kind, method, backward, loc):
        loc = loc.detach().requires_grad_(method == "rsample")
        scale, ones = torch.ones_like(loc, requires_grad=loc.requires_grad), torch.ones_like(loc)
        sample = getattr(kind, method)
        if backward:
            (loc * 1).backward(ones)  # torch's first such call imports a module, slowly.
            return lambda _: sample(kind(loc, scale, False)).backward(ones)
        return lambda _: sample(kind(loc, scale, False))

    for method, backward in (("sample", False), ("rsample", False), ("rsample", True)):
        for shape in ((1, 6), (256, 6), (128, 64)):
            contenders = {
                name: functools.partial(contender, kind, method, backward)
                for name, kind in NORMALS.items()
            }
            case = f"Normal of tensors, {method}{' and backward' * backward}"
            yield Row(case, "x".join(map(str, shape)), SINGLE, zeros(*shape), contenders)


def steps():
    def contender(program, kind, compiled, _):
        prepare = functools.partial(torch.compile, dynamic=False) if compiled else lambda f: f
        step = program(functools.partial(kind, validate_args=False), prepare)
        return lambda _: step()

    for program in (programs.vae, programs.ppo, programs.sac):
        for compiled in (False, True):
            contenders = {
                name: functools.partial(contender, program, kind, compiled)
                for name, kind in NORMALS.items()
            }
            size = "compiled" if compiled else "eager"
            yield Row(f"{program.__name__.upper()} step", size, SINGLE, zeros(0), contenders)


def compiled_draw():
    def contender(function, x):
        compiled = torch.compile(function, dynamic=False)
        compiled(x)  # Or the time to compile would decide how many calls make a turn.
        return compiled

    contenders = {
        OURS: functools.partial(contender, lambda x: x + fastnoise.randn_like(x)),
        TORCH: functools.partial(contender, lambda x: x + torch.randn_like(x)),
    }
    yield Row("x + randn_like(x), compiled", "2^6", SINGLE, zeros(64), contenders)


def rows(device, g):
    yield from draws(device, g)
    yield from samples()
    if device == "cpu":
        yield from lists(device, g)
        yield from compiled_draw()
        yield from steps()
