"""The exact steps of a multinomial draw that need no noise.

The last dimension holds a row. Tensors are contiguous and not empty, and weights are float32 or
float64. The CPU runs csrc/cpu/categories.cpp. Where a GPU's Sampler cannot do a whole draw, it
runs those of torch's operations that neither round nor depend on an order. The host never waits.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .. import _C, _backends
from .._errors import RefusedValueError
from .._torch.devices import assert_later

# As a sum of shares it is 2^64 - 1, so the points below it keep all of their words.
WIDEST = torch.frombuffer(bytearray(b"\xff" * 8), dtype=torch.int64)
_SORTED_WHOLE = 4096  # A GPU sorts a row this short in one kernel.


def _native(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _run(step: Callable[..., int], input: Tensor, output: int, count: int) -> int:
    n, size = input.shape[-1], input.element_size()
    return step(
        input.data_ptr(), input.numel() // n, n, size, output, count, torch.get_num_threads()
    )


def check(weights: Tensor, needed: int) -> None:
    """No weight may be negative, infinite or NaN, and each row needs `needed` positive ones."""
    if weights.is_cuda and (sampler := _backends.sampler_for(weights.device, weights.dtype)):
        sampler.check(weights, needed)
    elif not _native(weights):
        least, greatest = weights.aminmax()
        assert_later(
            (least >= 0) & (greatest < math.inf) & (weights.count_nonzero(-1).min() >= needed),
            "fastnoise.multinomial: a weight is negative, infinite or NaN, or too few are positive",
        )
    elif (row := _run(_C.first_refused, weights, 0, needed)) * weights.shape[-1] < weights.numel():
        raise RefusedValueError(_C.exactly(_why_refused, (weights, row, needed)))


def _why_refused(weights: Tensor, row: int, needed: int) -> str:
    index = np.unravel_index(row, weights.shape[:-1])
    values = weights.numpy(force=True)[index]
    where = f"fastnoise.multinomial's input{[*map(int, index)] or ''}"
    if len(wrong := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        return (
            f"{where}[{wrong[0]}] is {values[wrong[0]]}, but weights must be finite and not"
            " negative; if these are logits, pass their softmax"
        )
    if positive := np.count_nonzero(values):
        return (
            f"{where} has {positive} positive weights, fewer than num_samples={needed}; ask for"
            " fewer, or pass replacement=True"
        )
    return f"{where} is all zero; give at least one category a positive weight"


def winners(scores: Tensor, count: int) -> Tensor:
    """The indices of the highest scores, in descending order, with ties in order of index."""
    if _native(scores):
        out = scores.new_empty((*scores.shape[:-1], count), dtype=torch.int64)
        _run(_C.winners, scores, out.data_ptr(), count)
        return out
    n = scores.shape[-1]
    if count == 1:
        return scores.argmax(-1, keepdim=True)
    if n <= _SORTED_WHOLE or 4 * count > n:
        return scores.argsort(dim=-1, descending=True, stable=True)[..., :count].contiguous()
    # topk breaks ties as it likes, so it finds only the last winning score. Ranks then put every
    # higher score first, and those equal to it in order of index.
    last = scores.topk(count, sorted=False).values.amin(-1, keepdim=True)
    ranks = torch.where(scores == last, torch.arange(n, device=scores.device), n)
    ranks.masked_fill_(scores > last, -1)
    chosen = ranks.topk(count, largest=False, sorted=False).indices.sort().values
    order = scores.gather(-1, chosen).argsort(dim=-1, descending=True, stable=True)
    return chosen.gather(-1, order)


def choose(weights: Tensor, points: Tensor, draw: Callable[[Tensor], object]) -> Tensor:
    """Samples with replacement. `draw(sums)` fills `points`, which the result may overwrite."""
    if _native(weights):
        draw(WIDEST)
        _run(_C.choose, weights, points.data_ptr(), points.shape[-1])
        return points
    n, weights = weights.shape[-1], weights.double()
    power = 62 - (n - 1).bit_length() - weights.amax(-1, keepdim=True).frexp().exponent.long()
    bound = _scaled(weights, power).sum(-1, keepdim=True) + n
    ends = _scaled(weights, power + 63 - bound.double().frexp().exponent).cumsum_(-1)
    draw(ends[..., -1:])
    return torch.searchsorted(ends, points, right=True)


def _scaled(weights: Tensor, power: Tensor) -> Tensor:
    """floor(weights * 2^power). The factors are made as bits, since torch's ldexp calls pow."""
    half = power >> 1
    first, second = (((each + 1023) << 52).view(torch.float64) for each in (half, power - half))
    return (weights * first).mul_(second).long()
