"""Everything that a user can save: how to make it, and what to ask of it once it is loaded.

A name's suffix is its file's format. As with the programs, a recorded entry must not be edited.
"""

import functools
import io
import json
import pickle
import pkgutil

import torch

import fastnoise
from fastnoise import Generator, Normal, replay
from fastnoise.data import RandomSampler
from fastnoise.distributions import MultivariateNormal

from .programs import FILLS, Near, every_operation, ramp, rows

CLASSES = [Generator, replay.Generator, Normal, MultivariateNormal, RandomSampler, fastnoise.patch]
KEY = {"seed": 2**64 - 3, "offset": 2**33 + 1}
SAVED = {}


def load(name, data):
    if name.endswith(".pt"):  # This form of loading finds a class by its module's name.
        # On leaving, the context would also forget those that fastnoise has allowed itself.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([c for c in CLASSES if c not in allowed]):
            return torch.load(io.BytesIO(data), weights_only=True)
    if name.endswith(".pt2"):
        return torch.export.load(io.BytesIO(data)).module()
    if name.endswith(".jit"):
        return torch.jit.load(io.BytesIO(data))
    return json.loads(data) if name.endswith(".json") else pickle.loads(data)


def reopen(name, data):
    return SAVED[name][1](load(name, data))


def saved(name, make, use, formats=("pickle", "pt")):
    for suffix in formats:
        SAVED[f"{name}.{suffix}"] = make, use


def generator():
    return Generator(2**64 - 5, stream=3, offset=2**40 + 1)


def draw_from(g):
    yield type(g) is Generator, fastnoise.randn(5, generator=g), g.state_dict()


def replay_generator():
    g = replay.Generator(12345, gpu="T4")
    g.randn(5)
    return g


def replay_from(g):
    yield Near(g.randn(3))
    yield type(g) is replay.Generator, g.state_dict()


def sampler():
    order = RandomSampler(list(range(11)), seed=3, num_replicas=2, rank=1)
    order.set_epoch(4)
    order.note = "an attribute of the user's"
    return order


def read(order):
    yield len(order), list(order), list(order), order.note


def iterator(count):
    indices = iter(sampler())
    for _ in range(count):
        next(indices)
    return indices


def sampler_in_a_pass():
    order = sampler()
    next(iter(order))
    return order


def finish(indices):
    yield list(indices), indices.state_dict()


def state(name, make, blank, use):
    def resume(state):
        target = blank()
        target.load_state_dict(state)
        return use(target)

    saved(f"state of {name}", lambda: make().state_dict(), resume, ("json", "pt"))


saved("Generator", generator, draw_from)
saved("child", lambda: generator().child("a", 1), draw_from)
saved("replay Generator", replay_generator, replay_from)
saved("sampler", sampler, read)
saved("sampler in a pass", sampler_in_a_pass, read)
for count in (0, 2, 6):
    saved(f"iterator after {count}", functools.partial(iterator, count), finish, ["pickle"])
state("Generator", generator, lambda: Generator(0), draw_from)
state("replay Generator", replay_generator, lambda: replay.Generator(0, (1, 256)), replay_from)
state("sampler", sampler, sampler, read)
state("sampler in a pass", sampler_in_a_pass, sampler, read)
state("iterator", lambda: iterator(2), lambda: iterator(0), finish)


def patched(block):
    with block:
        yield torch.randn(3)
        try:
            yield torch.randint(1, (1,))
        except RuntimeError:
            yield "strict"


def patched_by_replay(block):
    yield Near(block(torch.randn)(3))


saved("patch", fastnoise.patch, patched)
saved("strict patch", lambda: fastnoise.patch(generator(), strict=True), patched)
saved("replay patch", lambda: fastnoise.patch(replay_generator()), patched_by_replay)


def sample(d):
    yield type(d) in (Normal, MultivariateNormal), d.batch_shape, d.event_shape
    x = d.rsample()
    yield x, d.sample(), d.mean
    yield Near(d.log_prob(x).double())


def sample_dense(d):
    yield Near(d.sample((2,)))
    yield Near(d.covariance_matrix)


def with_read(d, *attributes):
    """Some attributes are made when they are first read, and are saved from then on."""
    for attribute in attributes:
        getattr(d, attribute)
    return d


def multivariate(**matrix):
    return MultivariateNormal(ramp(3), **matrix, generator=generator())


def sample_16_bits(d):
    yield d.sample((99,)), d.loc, d.scale


NORMALS = {
    "numbers": lambda: Normal(0.1, 0.3),
    "numbers with options": lambda: Normal(1, 2, False, generator=generator(), dtype=torch.float64),
    "numbers that were read": lambda: with_read(Normal(0.1, 0.3, generator=generator()), "loc"),
    "a tensor and a number": lambda: Normal(ramp(3), 0.3, generator=rows()),
    "tensors": lambda: Normal(ramp(2, 1), ramp(3).requires_grad_(), generator=generator()),
    "expanded numbers": lambda: Normal(0.1, 0.3, generator=generator()).expand((2,)),
}
for form, make in NORMALS.items():
    saved(f"Normal of {form}", make, sample)
saved("Normal of 16 bits", lambda: Normal(0.1, 0.3, dtype=torch.bfloat16), sample_16_bits)
saved(
    "Normal of 16 bits that were read",
    lambda: with_read(Normal(0.1, 0.3, dtype=torch.bfloat16), "loc", "scale"),
    sample_16_bits,
)
DIAGONALS = {
    "scale_diag": lambda: multivariate(scale_diag=ramp(3)),
    "scale_diag, read": lambda: with_read(multivariate(scale_diag=ramp(3)), "covariance_matrix"),
    "scale_diag, expanded": lambda: multivariate(scale_diag=ramp(3)).expand((2,)),
    "a diagonal covariance": lambda: multivariate(covariance_matrix=ramp(3).diag()),
    "a diagonal precision": lambda: multivariate(precision_matrix=ramp(3).diag()),
    "a diagonal factor": lambda: multivariate(scale_tril=ramp(3).diag()),
    "a learnt factor": lambda: multivariate(scale_tril=ramp(3).diag().requires_grad_()),
}
for form, make in DIAGONALS.items():
    saved(f"MultivariateNormal of {form}", make, sample)
saved(
    "MultivariateNormal of a dense covariance",
    lambda: multivariate(covariance_matrix=torch.eye(3) + 0.25),
    sample_dense,
)


def callable_(name, make, *arguments, view=lambda result: result):
    def call(function):
        yield view(function(*(a.clone() if torch.is_tensor(a) else a for a in arguments)))

    saved(name, make, call, ["pickle"])


def partial(function, *arguments, **keywords):
    """Makes it anew each time, with a Generator of its own."""
    return lambda: functools.partial(function, *arguments, generator=generator(), **keywords)


def in_block(block):
    with block:
        return torch.randn(3)


def on_backend(block):
    with block:
        return fastnoise.randn(3)


for name, fill in FILLS.items():
    callable_(f"partial {name}", partial(fill.func, **fill.keywords), ramp(5))
for function in (fastnoise.randn, fastnoise.rand, fastnoise.randperm):
    callable_(f"partial {function.__name__}", partial(function, dtype=torch.float64), 5)
callable_("partial randn_like", partial(fastnoise.randn_like), ramp(5))
callable_("partial checkpoint", partial(fastnoise.checkpoint, fastnoise.randn_like), ramp(5))
callable_("partial Normal", partial(Normal, 0.1), 0.3, view=Normal.sample)
callable_("partial patch", partial(fastnoise.patch), view=in_block)
callable_(
    "partial use_backend", lambda: functools.partial(fastnoise.use_backend, "cpu"), view=on_backend
)
callable_("bound child", lambda: generator().child, "a", view=Generator.state_dict)
callable_("bound state_dict", lambda: generator().state_dict)
callable_("bound replay randn", lambda: replay_generator().randn, 3, view=Near)
callable_("bound sample", lambda: NORMALS["tensors"]().sample, (2,))
callable_("bound rsample", lambda: DIAGONALS["scale_diag"]().rsample, (2,))
callable_("bound __iter__", lambda: sampler().__iter__, view=list)
callable_("bound __next__", lambda: iterator(2).__next__)


def picklable_by_name(name):
    """Functions, classes and unbound methods. A jitted Triton function is not."""
    value = pkgutil.resolve_name(name)
    return callable(value) and not isinstance(value, property) and not hasattr(value, "fn")


class Draws(torch.nn.Module):
    def __init__(self, **key):
        super().__init__()
        self.key = key

    def forward(self, x):
        complex_ = fastnoise.randn(3, dtype=torch.complex64, **self.key)  # Uses `filled`.
        return *every_operation(x, **self.key), complex_


class Sample(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(ramp(4))

    def forward(self, x):
        return Normal(x, self.scale, validate_args=False).rsample(), fastnoise.randn_like(x, seed=1)


def export(module, **options):
    return torch.export.export(module, (ramp(3, 4),), **options)


def run_twice(graph):
    yield graph(ramp(3, 4))
    yield graph(ramp(3, 4))


def run_on_two_sizes(graph):
    with torch.no_grad():
        yield graph(ramp(3, 4)), graph(ramp(5, 4))


def seeded_fills(x):
    return tuple(fill(x.clone(), **KEY) for fill in FILLS.values())


saved("graph with the default key", lambda: export(Draws()), run_twice, ["pt2"])
saved("graph with a seed", lambda: export(Draws(**KEY)), run_twice, ["pt2"])
saved("functional graph", lambda: export(Draws(**KEY)).run_decompositions({}), run_twice, ["pt2"])
saved(
    "graph of any batch size",
    lambda: export(Sample(), dynamic_shapes=[{0: torch.export.Dim("batch")}]),
    run_on_two_sizes,
    ["pt2"],
)
saved("trace", lambda: torch.jit.trace(seeded_fills, ramp(3, 4)), run_twice, ["jit"])
