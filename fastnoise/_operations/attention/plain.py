"""Attention as a formula in torch's operators. Whatever torch can do to those, it can do to this.

It holds all the scores at once.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._backends.job import Key, working_type
from ..._keys.numbering import Numbering, numbering

Drop = Callable[[Tensor], Tensor]


class Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None

    def tensors(self) -> list[Tensor]:
        return [each for each in self if each is not None]


class Options(NamedTuple):
    p: float
    causal: bool
    scale: float | None
    heads_last: bool = False  # Whether results lie in memory as (batch, rows, heads, columns).
    starts_block: bool = False  # Whether the key's offset is known to be a multiple of 4.

    def scale_for(self, query: Tensor) -> float:
        return 1 / math.sqrt(max(query.shape[-1], 1)) if self.scale is None else self.scale


def numbering_of(inputs: Inputs, key: Key) -> Numbering:
    """That of the scores, for inputs of four dimensions."""
    shape = (*inputs.query.shape[:3], inputs.key.shape[2])
    return numbering(shape, key.shape[:-1] if isinstance(key, Tensor) else ())


def attend(inputs: Inputs, options: Options, groups: int, drop: Drop) -> Tensor:
    """`groups` query heads share each head of keys, and `drop` is the dropout."""
    real, mask = working_type(inputs.query.dtype), inputs.mask
    query = inputs.query.to(real) * options.scale_for(inputs.query)
    key, value = (repeated(each.to(real), groups) for each in (inputs.key, inputs.value))
    with without_autocast(query):
        scores = query @ key.mT
        if options.causal:
            seen = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
            scores = scores.where(seen, -math.inf)
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        blind = blind_rows(scores)
        scores = scores.masked_fill(blind, 0)  # Their NaN would reach the gradients.
        return (drop(scores.softmax(-1)) @ value).masked_fill(blind, 0).to(inputs.query.dtype)


def blind_rows(scores: Tensor) -> Tensor:
    """Whether all of a row's scores are -inf, by a mask or by themselves. torch gives it zeros."""
    if scores.shape[-1] == 0:  # It has no maximum.
        return scores.new_ones((*scores.shape[:-1], 1), dtype=torch.bool)
    return scores.detach().amax(-1, keepdim=True) == -math.inf


def repeated(heads: Tensor, times: int) -> Tensor:
    return heads if times == 1 else heads.repeat_interleave(times, -3)


def without_autocast(tensor: Tensor) -> Any:
    if tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)
