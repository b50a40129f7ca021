"""Imports fastnoise once for each of torch's names that it looks up, with that one hidden.

Prints what each feature then gave, as JSON: its values, or the text of its error.
"""

import gc
import json
import multiprocessing
import os
import pkgutil
import sys
import warnings
from functools import partial

import torch
import torch._dynamo
import torch._inductor.config
import torch.distributed.tensor as dtensor
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, os.getcwd())


def features(fastnoise):
    def patched(function, **options):
        with fastnoise.patch(fastnoise.Generator(1), **options):
            return function()

    def gradient():
        x, g = torch.ones(2, requires_grad=True), fastnoise.Generator(1)
        fastnoise.checkpoint(lambda x: x * fastnoise.randn(2, generator=g), x).sum().backward()
        return x.grad

    def installed(function):
        fastnoise.install()
        try:
            return function()
        finally:
            fastnoise.uninstall()

    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(4))

    def sharded(function):
        if not torch.distributed.is_initialized():
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        mesh = dtensor.init_device_mesh("cpu", (1,))
        return function(device_mesh=mesh, placements=[dtensor.Shard(0)]).to_local()

    def watched():
        x = torch.ones(4, requires_grad=True)
        with FlopCounterMode(display=False):
            return torch.autograd.grad(fastnoise.dropout(x).sum(), x)[0]

    return {
        "watched": watched,
        "install": lambda: installed(lambda: torch.poisson(functional.dropout(torch.rand(4) * 9))),
        "compile": lambda: compiled(fastnoise.randn_like),
        "install, compile": lambda: installed(lambda: compiled(torch.rand_like)),
        "dtensor": lambda: sharded(lambda **where: fastnoise.normal_(dtensor.empty(4, **where))),
        "install, dtensor": lambda: installed(lambda: sharded(partial(dtensor.randn, 4))),
        "seed": lambda: fastnoise.randn(2, seed=1),
        "default": lambda: fastnoise.randn(2),
        "generator": lambda: fastnoise.rand(2, generator=fastnoise.Generator(1)),
        "view": lambda: fastnoise.normal_((torch.ones(3, requires_grad=True) * 2)[1:], seed=1),
        "vmap": lambda: torch.vmap(fastnoise.randn_like, randomness="different")(torch.ones(2)),
        "normal": lambda: fastnoise.Normal(torch.ones(2), 1.0).expand((2,)).sample(),
        "checkpoint": gradient,
        "patch": lambda: patched(lambda: torch.normal(0.0, 1.0, (2,))),
        "strict": lambda: patched(lambda: torch.randn(2), strict=True),
        "init": lambda: patched(lambda: torch.nn.Linear(2, 1).weight),
        "replay": lambda: fastnoise.replay.Generator(1, "T4").randn(2),
    }


def without(hidden):
    torch.set_num_threads(1)  # After a fork, autograd's threads would race to renew torch's pool.
    asked, resolve = set(), pkgutil.resolve_name

    def resolve_name(name):
        if sys._getframe(1).f_globals["__name__"] == "fastnoise._torch.names":
            asked.add(name)
            if name == hidden:
                raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = resolve_name
    import fastnoise

    results = {}
    warnings.filterwarnings("error", ".*fastnoise")
    for name, feature in features(fastnoise).items():
        torch.manual_seed(0)
        try:
            results[name] = feature().tolist()
        except (RuntimeError, RuntimeWarning) as error:
            results[name] = str(error)
    return results, sorted(asked)


if __name__ == "__main__":
    # Each child would otherwise import and set up the compiler again.
    torch.set_num_threads(1)
    torch.compile(lambda x: torch.rand_like(x), backend="aot_eager")(torch.ones(4))
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        whole, names = pool.apply(without, [""])
        results = dict(zip(names, (each for each, _ in pool.map(without, names, 1)), strict=True))
    print(json.dumps({"": whole, **results}))
