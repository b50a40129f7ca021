"""What a back end can do for multinomial beyond its noise, and a check against the CPU."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .. import _C
from . import cpu, probes
from .job import CODES, DTYPE_CODES, Dim, Job, Key, Variant, view, working_type


class Sampler(Protocol):
    """The weights are contiguous and not empty. Bad ones fail a device-side assertion."""

    def check(self, weights: Tensor, needed: int) -> None:
        """Each row must have this many positive weights."""

    def prepare(self, weights: Tensor, out: Tensor) -> Callable[[Key], None]:
        """A function that fills `out` with samples, with replacement if a row has several.

        A table of keys lies on the same device, and each of its keys serves an equal run of rows.
        """


def race_variant(weights: torch.dtype) -> Variant:
    scores = torch.int64 if weights == torch.float64 else torch.float64
    return Variant(CODES["race"], DTYPE_CODES[scores], True)


def sample_on_cpu(weights: Tensor, count: int, keys: Tensor) -> Tensor:
    """What a Sampler must give for a matrix of valid weights and a table of shape (keys, 3)."""
    weights, (rows, n) = weights.to(working_type(weights.dtype)), weights.shape

    def draw(op: int, dtype: int, width: int, input: Tensor, step: int) -> Tensor:
        """`width` values for each row. `step` is 1 for an input of that shape, 0 for one number."""
        out = weights.new_empty((rows, width), dtype=torch.int64)
        each = out.numel() // len(keys)
        job = Job(op, dtype, (), (out.data_ptr(), 0), operands=(input.data_ptr(), 0))
        dims = Dim(each, 1, 1, 0, step), Dim(len(keys), each, 0, 1, each * step)
        cpu.load()(view(job, dims), 0, 0, 0, keys.data_ptr())
        return out

    if count > 1:
        greatest_sum = keys.new_full((1,), -1)  # 2^64 - 1, as `choose` wants.
        points = draw(CODES["choice"], DTYPE_CODES[torch.int64], count, greatest_sum, 0)
        _C.choose(weights.data_ptr(), rows, n, weights.itemsize, points.data_ptr(), count, 1)
        return points
    race = race_variant(weights.dtype)
    scores = draw(race.op, race.dtype, n, weights, 1)
    winners = scores.new_empty((rows, 1))
    _C.winners(scores.data_ptr(), rows, n, 8, winners.data_ptr(), 1, 1)
    return winners


def _weights(index: probes.Integers, _: torch.dtype) -> probes.Array:
    """About one in seven is 0."""
    excess = probes.scrambled(index) - 9000
    return excess * (excess > 0) / 50000


def check(sampler: Sampler, device: torch.device, dtype: torch.dtype) -> None:
    """Raises on a mismatch. The shapes give small teams, whole blocks, and several parts."""
    keys = probes.key_table(probes.KEYS)
    for rows, n, key_count in ((70, 13, 2), (6, 300, 2), (1, 9001, 1)):
        weights = probes.tensor(_weights, dtype, rows * n).view(rows, n)
        sampler.check(on_device := weights.to(device), 2)
        for count in (1, 3, 37):
            out = torch.empty((rows, count), dtype=torch.int64, device=device)
            sampler.prepare(on_device, out)(keys.to(device) if key_count > 1 else probes.KEYS[0])
            if not torch.equal(out.cpu(), sample_on_cpu(weights, count, keys[:key_count])):
                raise RuntimeError(f"its {count} samples from {n} weights differ from the CPU's")
