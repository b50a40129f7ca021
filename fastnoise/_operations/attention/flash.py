"""Attention by the Triton kernels of _backends/triton/attention.py, where those can serve."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _backends
from ..._backends import probes
from ..._backends.job import AttentionVariant
from ..._keys.source import Key, on_device
from ..._torch.tracing import unwatched
from ..dropout import DROPOUT
from . import chunks
from .plain import Inputs, Options, numbering_of

WIDEST = 128  # Of a head.
SUMS = 2  # How many numbers the kernels keep for each query.
_MOST_STRIDE = 2**23  # Between rows, so that a tile's elements are within 2^31 of each other.


def sums_width(inputs: Inputs, options: Options) -> int:
    """SUMS, or 0 if the kernels cannot serve these inputs."""
    query, key, value, _ = inputs
    fits = max(query.shape[3], value.shape[3]) <= WIDEST and key.shape[2] <= _MOST_STRIDE
    if not (query.is_cuda and query.dtype.itemsize == 2 and fits and options.scale_for(query) > 0):
        return 0
    return SUMS


def kernels_for(inputs: Inputs, options: Options, key: Key) -> Any:
    """None if the chunks must do the work."""
    query, _, value, mask = inputs
    if not sums_width(inputs, options):
        return None
    starts_block = key[2] % 4 == 0 if isinstance(key, tuple) else options.starts_block
    variant = AttentionVariant(
        query.dtype,
        _rounded_up(query.shape[3], 8),
        _rounded_up(value.shape[3], 8),
        options.causal,
        None if mask is None else mask.dtype,
        starts_block and numbering_of(inputs, key).positions[2] % 4 == 0,
    )
    return _backends.attention_for(query.device, variant, check)


def forward(
    kernels: Any, inputs: Inputs, options: Options, key: Key, out: Tensor, sums: Tensor
) -> None:
    written = _aligned(out, 8)
    kernels.forward(*_arguments(inputs, options, key), written, sums)
    if written is not out:
        out.copy_(written[..., : out.shape[3]])


def backward(
    kernels: Any,
    inputs: Inputs,
    options: Options,
    key: Key,
    saved: tuple[Tensor, Tensor],
    grad: Tensor,
    results: Sequence[Tensor],
) -> None:
    """`saved` is what `forward` filled. `results` get the gradients of query, key and value."""
    written = [_aligned(each, 8) for each in results]
    out, grad, sums = _aligned(saved[0], 8), _aligned(grad, 8), saved[1].contiguous()
    kernels.backward(*_arguments(inputs, options, key), out, sums, grad, written)
    for result, padded in zip(results, written, strict=True):
        if padded is not result:
            result.copy_(padded[..., : result.shape[3]])


def _arguments(inputs: Inputs, options: Options, key: Key) -> tuple[Any, Any, Any]:
    query, keys, value, mask = inputs
    if mask is not None:  # What is only repeated is not copied.
        mask = mask[tuple(slice(None if step else 1) for step in mask.stride()[:3])]
        mask = _aligned(mask.expand(-1, -1, -1, keys.shape[2]), 16).expand(*query.shape[:3], -1)
    threshold, kept = DROPOUT.constants((options.p,), query.dtype)
    numbers = options.scale_for(query), kept if threshold else 0.0, (threshold - 1) % 2**32
    given = _aligned(query, 8), _aligned(keys, 8), _aligned(value, 8), mask
    key = on_device(key, query.device)
    key = key if isinstance(key, tuple) else key.contiguous()
    return given, numbers, (key, numbering_of(inputs, key).positions[:3])


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _aligned(tensor: Tensor, multiple: int) -> Tensor:
    """Itself or a copy. Its rows are contiguous, aligned, and padded with zeros to a `multiple`."""
    (batch, head, row, column), width = tensor.stride(), tensor.shape[3]
    is_aligned = not (tensor.data_ptr() | (batch | head | row) * tensor.itemsize) % 16
    if (
        is_aligned
        and column == 1
        and row <= _MOST_STRIDE
        and not (width % multiple or tensor.is_neg())
    ):
        return tensor
    padded = tensor.new_zeros(*tensor.shape[:3], _rounded_up(width, multiple))
    padded[..., :width] = tensor
    return padded


def check(kernels: Any, device: torch.device, variant: AttentionVariant) -> None:
    """Raises unless the output and the gradients agree with those of the CPU's chunks."""
    with unwatched(), torch.no_grad():
        _compare(kernels, device, variant)


def _compare(kernels: Any, device: torch.device, variant: AttentionVariant) -> None:
    dtype, width, value_width, causal, mask_dtype, whole_blocks = variant
    length, key_length = 137, 140 if whole_blocks else 139  # Whole tiles, and a part of one.

    def values(heads: int, rows: int, columns: int, step: int) -> Tensor:
        def from_minus_2_to_2(index: probes.Integers, _: torch.dtype) -> probes.Array:
            return probes.scrambled(index**2, step) / 16380 - 2

        flat = probes.tensor(from_minus_2_to_2, dtype, heads * rows * columns)
        return flat.view(1, heads, rows, columns)

    bias = values(1, length, key_length, 7919)
    mask = bias > -1 if mask_dtype == torch.bool else bias.to(mask_dtype)
    inputs = Inputs(
        values(2, length, width, 40503),
        values(1, key_length, width, 25033),
        values(1, key_length, value_width, 15473),
        None if mask_dtype is None else mask,
    )
    grad, options = values(2, length, value_width, 9559), Options(0.5, causal, None)
    key = *probes.KEYS[0][:2], probes.CARRY - 4000 - (not whole_blocks)
    table = probes.key_table([key])[0]
    # No setting of torch's lowers the precision of a product in float64.
    exact = Inputs(inputs.query.double(), inputs.key.double(), inputs.value.double(), inputs.mask)
    want = [torch.empty_like(each) for each in (grad.double(), *exact.tensors()[:3])]
    chunks.forward(exact, options, key, want[0], grad[:0])
    chunks.backward(exact, options, key, grad.double(), [*want[1:], grad[:0]])

    there = Inputs._make(each if each is None else each.to(device) for each in inputs)
    got = [torch.full_like(each, math.nan, dtype=dtype, device=device) for each in want]
    sums = got[0].new_empty(1, 2, length, SUMS, dtype=torch.float32)
    forward(kernels, there, options, key, got[0], sums)
    backward(kernels, there, options, table.to(device), (got[0], sums), grad.to(device), got[1:])
    names = "output", "gradient of query", "gradient of key", "gradient of value"
    for name, a, b in zip(names, got, want, strict=True):
        # For each row, so that a fault in one tile shows. Rounding gives about a fifth of this.
        errors, sizes = (each.norm(dim=3) for each in (a.cpu() - b, b))
        if not (errors <= 4 * torch.finfo(dtype).eps * (sizes + sizes.mean())).all():
            raise RuntimeError(f"its {name} differs from that of the chunked way")
