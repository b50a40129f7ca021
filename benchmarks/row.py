"""A row of the benchmarks is one job on one device, done by each contender in turn."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

OURS, TORCH, TRITON = "fastnoise", "torch", "fastnoise, Triton"
DEFAULT_KEY, LIMIT = "fastnoise, default key", "fill_"
BASELINE = "baseline"  # In place of torch, where fastnoise is compared with itself.


class Row(NamedTuple):
    case: str
    size: str
    dtype: torch.dtype
    make: Callable  # Returns the job's argument, given `dtype=` and `device=`.
    # By name: a function from an example argument to the function that is timed.
    contenders: dict[str, Callable]


def plain(**functions):
    return {name: lambda _, f=f: f for name, f in functions.items()}


def zeros(*shape):
    return functools.partial(torch.zeros, shape)
