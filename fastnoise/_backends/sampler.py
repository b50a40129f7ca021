"""What a back end can do for multinomial beyond its noise, and a check against the CPU."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from .. import _C
from . import cpu
from .guard import KEYS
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
    values = weights.new_empty((rows, n if count == 1 else count), dtype=torch.int64)
    each, step = values.numel() // len(keys), int(count == 1)
    op, dtype = (
        race_variant(weights.dtype)[:2] if step else (CODES["choice"], DTYPE_CODES[torch.int64])
    )
    input = weights if step else keys.new_full((1,), -1)  # For `choose`, the greatest sum.
    job = Job(op, dtype, (), (values.data_ptr(), 0), shifts=input.data_ptr())
    dims = Dim(each, 1, 1, shift=step), Dim(len(keys), each, 0, 1, shift=each * step)
    cpu.load()(view(job, dims), 0, 0, 0, keys.data_ptr())
    if count > 1:
        _C.choose(weights.data_ptr(), rows, n, weights.itemsize, values.data_ptr(), count, 1)
        return values
    out = values.new_empty((rows, 1))
    _C.winners(values.data_ptr(), rows, n, 8, out.data_ptr(), 1, 1)
    return out


def check(sampler: Sampler, device: torch.device, dtype: torch.dtype) -> None:
    """Raises on a mismatch. The shapes give small teams, whole blocks, and several parts."""
    keys = torch.tensor(KEYS, device="cpu")
    for rows, n, key_count in ((70, 13, 2), (6, 300, 2), (1, 9001, 1)):
        scrambled = torch.arange(rows * n, device="cpu").view(rows, n) * 40503 % 65521
        weights = (scrambled.sub(9000).clamp(min=0).double() / 50000).to(dtype)
        by_value = KEYS[0][0] % 2**64, *KEYS[0][1:]
        sampler.check(on_device := weights.to(device), 2)
        for count in (1, 37):
            out = torch.empty((rows, count), dtype=torch.int64, device=device)
            sampler.prepare(on_device, out)(keys.to(device) if key_count > 1 else by_value)
            if not torch.equal(out.cpu(), sample_on_cpu(weights, count, keys[:key_count])):
                raise RuntimeError(f"its {count} samples from {n} weights differ from the CPU's")
