"""Imports fastnoise once for each of torch's names that it looks up, with that one hidden.

Prints what each feature then gave, as JSON: its values, or the text of its error.
"""

import json
import multiprocessing
import os
import pkgutil
import sys

import torch
import torch._dynamo

sys.path.insert(0, os.getcwd())


def features(fastnoise):
    def patched(function, **options):
        with fastnoise.patch(fastnoise.Generator(1), **options):
            return function()

    def gradient():
        x, g = torch.ones(2, requires_grad=True), fastnoise.Generator(1)
        fastnoise.checkpoint(lambda x: x * fastnoise.randn(2, generator=g), x).sum().backward()
        return x.grad

    return {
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
    asked, resolve = set(), pkgutil.resolve_name

    def resolve_name(name):
        asked.add(name)
        if name == hidden:
            raise AttributeError(name)
        return resolve(name)

    pkgutil.resolve_name = resolve_name
    import fastnoise

    results = {}
    for name, feature in features(fastnoise).items():
        torch.manual_seed(0)
        try:
            results[name] = feature().tolist()
        except RuntimeError as error:
            results[name] = str(error)
    return results, sorted(asked)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        whole, names = pool.apply(without, [""])
        results = dict(zip(names, (each for each, _ in pool.map(without, names, 1)), strict=True))
    print(json.dumps({"": whole, **results}))
