"""Tells torch's FLOP counter what our operators do, as it would count torch's own attention."""

import math
import sys
from typing import Any

import torch

from ..._startup.sitecustomize import after_import

_COUNTER = "torch.utils.flop_counter"  # It imports Triton, which is slow.


def _products(query: Any, key: Any, value: Any) -> tuple[int, int]:
    """The work of the scores, and of the sum of values."""
    scores = 2 * math.prod(query.shape[:3]) * key.shape[2]
    return scores * query.shape[3], scores * value.shape[3]


def _forward(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return sum(_products(query, key, value))


def _backward(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    """torch's fused kernels compute the scores again, and its plain formula keeps them."""
    scores, values = _products(query, key, value)
    is_fused = query.is_cuda and query.dtype != torch.float64
    return 2 * (scores + values) + (scores if is_fused else 0)


def _register() -> None:
    register = sys.modules[_COUNTER].register_flop_formula
    for name, formula in ("attention", _forward), ("attention_backward", _backward):
        twins = [getattr(torch.ops.fastnoise, each) for each in (name, f"{name}_in_graph")]
        register(twins, get_raw=True)(formula)


def register() -> None:
    _register() if _COUNTER in sys.modules else after_import([_COUNTER], _register)
