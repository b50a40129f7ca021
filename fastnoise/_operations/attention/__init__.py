"""Attention whose dropout has the same mask on every device.

plain.py defines it. chunks.py and flash.py compute it in memory that is linear in the length, and
operator.py joins those two to autograd and to torch's compilers.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.nn import functional

from ... import _checks
from ..._engine import tensors
from ..._engine.multiply import multiply
from ..._engine.route import route
from ..._errors import RefusedTypeError, RefusedValueError
from ..._keys.source import Generators, Kind, Source, source
from ..._torch import tracing
from ..._torch.tensors import has_tangent, is_dtensor, is_tracked, under_context_parallel
from ..arguments import Seed
from ..dropout import DROPOUT, dropout
from . import operator, plain
from .plain import Drop, Inputs, Options

SMALL = 2**23  # On the CPU, it is quicker to keep fewer scores than to compute them again.


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """torch's function of the same name, with `fastnoise.dropout` on the probabilities.

    `query` has the shape (..., heads, L, E), `key` (..., heads, S, E) and `value`
    (..., heads, S, Ev). `attn_mask` broadcasts to (..., heads, L, S), and is added to the scores,
    or if it is bool says which of them count. With `is_causal`, query `i` sees keys 0 to `i`.
    `scale` multiplies the scores, and is `1 / sqrt(E)` by default. With `enable_gqa`, several query
    heads may share a head of keys and values.

    Each probability takes a position, and `generator`, `seed` and `offset` are as in `normal_`.
    With `dropout_p=0` this is torch's own kernel, and no key is taken.

    >>> x = torch.ones(1, 2, 1)
    >>> fastnoise.scaled_dot_product_attention(x, x, x, dropout_p=0.5, seed=12345).flatten()
    tensor([2., 0.])
    """
    p = _checks.bounded("dropout_p", dropout_p, 1)
    keys = source((generator, seed, offset))
    if p == 0:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if not all(isinstance(each, Tensor) for each in (query, key, value)) or not (
        attn_mask is None or isinstance(attn_mask, Tensor)
    ):
        raise RefusedTypeError("query, key, value and attn_mask must be tensors")
    if under_context_parallel() and (is_dtensor(query) or _is_attention_wrapped()):
        raise RuntimeError(
            "under context_parallel, fastnoise's attention would not see the other ranks' keys;"
            " call torch.nn.functional.scaled_dot_product_attention"
        )
    inputs = Inputs(*(_autocast(each) for each in (query, key, value, attn_mask)))
    scale = None if scale is None else _checks.number("scale", scale)

    def drop(weights: Tensor) -> Tensor:
        return dropout(weights, p, generator=generator, seed=seed, offset=offset)

    return attend(inputs, Options(p, bool(is_causal), scale), enable_gqa, keys, drop)


def _is_attention_wrapped() -> bool:
    """context_parallel replaces torch's function with one that makes DTensors of its arguments."""
    return not inspect.isbuiltin(functional.scaled_dot_product_attention)


def _autocast(tensor: Tensor | None) -> Any:
    """What autocast does to the arguments of torch's function."""
    if tensor is None or tensor.is_meta or tensor.dtype not in _checks.REAL[:3]:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


def attend(
    inputs: Inputs,
    options: Options,
    grouped: bool,
    keys: Source,
    drop: Drop,
    torch_would_fuse: Callable[[], bool] = lambda: True,
) -> Tensor:
    """The mask comes from `keys`, or if the plain formula has to be used, from `drop`.

    A program may depend on how torch's attention lays its result out, and on which tensors it keeps
    for backward. On a GPU both depend on whether `torch_would_fuse` the call.
    """
    _check_types(inputs)
    if grouped:
        inputs = _with_equal_groups(inputs)
    batch, groups = _batch_of(inputs, grouped)
    query, _, value, _ = inputs
    scores = (*batch, query.shape[-2], inputs.key.shape[-2])
    if keys.batch is not None and not batch:
        raise RuntimeError("inside fastnoise.per_sample, attention needs a batch dimension")
    keys = keys.with_batch_first().fitted(scores)

    def drop_by_sample(weights: Tensor) -> Tensor:
        return multiply(weights, DROPOUT, (options.p,), keys)

    def plainly(*_: object) -> Tensor:
        return plain.attend(inputs, options, groups, drop if keys.batch is None else drop_by_sample)

    key_batch = (*batch[:-1], batch[-1] // groups) if batch else ()
    is_sharded = is_dtensor(query) and _suits_shards(inputs, key_batch)
    if (
        _needs_plain(inputs, math.prod(batch), is_sharded)
        or not tensors.broadcasts(
            value.shape[:-2], key_batch
        )  # Several values share each probability.
        or (keys.by_row and not batch)
        or (keys.batch is not None and len(batch) > 2)  # The kernels would join its heads.
    ):
        return plainly()
    is_fused = query.is_cuda and query.dtype != torch.float64 and (is_sharded or torch_would_fuse())
    like_query = query.dtype.itemsize == 2 and inputs.mask is None and query.is_contiguous()
    options = options._replace(heads_last=is_fused and len(batch) == 2 and not like_query)
    if is_sharded:
        return operator.on_shards(inputs, options, keys, scores)
    four = _in_four_dimensions(_safe_to_keep(inputs, keys, is_fused), batch, key_batch)
    out = route(
        four.tensors(), operator.eager, plainly, operator.traced, four, options, keys, scores
    )
    if query.is_cuda and not is_fused and out.requires_grad:
        out = out.clone()  # The flash kernels keep theirs, but the program may write to this one.
    if is_fused and len(batch) == 1 and not like_query:  # torch takes that dimension for heads.
        return out[:, 0].transpose(0, 1).contiguous().transpose(0, 1)
    return out if len(batch) == 2 else out.reshape(*batch, query.shape[-2], value.shape[-1])


def _suits_shards(inputs: Inputs, key_batch: tuple[int, ...]) -> bool:
    from . import sharded  # torch.distributed is slow to import.

    if not torch.compiler.is_dynamo_compiling() and tracing.records_wrappers():
        return False
    return sharded.suits(inputs) and inputs.key.shape[:2] == key_batch


def _safe_to_keep(inputs: Inputs, keys: Source, is_fused: bool) -> Inputs:
    """Copies those that backward needs, where torch's attention would keep only copies of them.

    There a program may change them before backward, or have made them in inference mode.
    """
    query, key, value, mask = inputs
    if tracing.traced() or not any(map(is_tracked, inputs.tensors())):
        return inputs
    if mask is not None and not (
        is_fused and mask.is_floating_point() and mask.shape[-1:].numel() % 8 == 0
    ):
        mask = _compact_copy(mask)
    if not is_fused and keys.kind in (Kind.TORCH_DEFAULT, Kind.SAMPLES):
        query, key, value = _compact_copy(query), _compact_copy(key), _compact_copy(value)
    return Inputs(query, key, value, mask)


def _compact_copy(tensor: Tensor) -> Tensor:
    """What is only repeated is not copied."""
    if is_tracked(tensor):  # Each repeat has a gradient of its own.
        return tensor.clone()
    distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    return distinct.clone().expand(tensor.shape)


def _needs_plain(inputs: Inputs, heads: int, is_sharded: bool) -> bool:
    query, key, _, _ = inputs
    if tracing.transformed() or query.is_meta:
        return True
    for each in inputs.tensors():
        if (
            tracing.is_surely(each.numel() == 0)
            or has_tangent(each)
            or not (is_sharded or operator.takes(each))
        ):
            return True
    return query.is_cpu and is_small(heads * query.shape[-2] * key.shape[-2])


def is_small(scores: Any) -> bool:
    """A symbolic count is not, since asking would tie the graph to the answer."""
    return type(scores) is int and scores < SMALL


def _check_types(inputs: Inputs) -> None:
    query, key, value, mask = inputs
    if not (query.dtype == key.dtype == value.dtype and query.dtype in _checks.REAL):
        raise RefusedTypeError(
            "query, key and value must all be float16, bfloat16, float32 or float64; got"
            f" {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RefusedTypeError(
            f"attn_mask must be bool, float32 or {query.dtype}, as query is; got {mask.dtype}"
        )
    for each in inputs.tensors():
        if not tensors.is_dense(each):
            raise RefusedTypeError("attention takes dense tensors; pad a nested one, with a mask")
        if each.device != query.device:
            raise RefusedValueError(
                f"query is on {query.device}, but got a tensor on {each.device}"
            )


def _with_equal_groups(inputs: Inputs) -> Inputs:
    """The kernels need keys and values to have the same heads, in a dimension after the first."""
    query, key, value, mask = inputs
    for each in (key, value):
        if (
            min(query.dim(), each.dim()) < 3
            or not each.shape[-3]
            or query.shape[-3] % each.shape[-3]
        ):
            raise RefusedValueError(
                "with enable_gqa, the heads of key and of value must divide those of query; got the"
                f" shapes {tuple(each.shape)} and {tuple(query.shape)}"
            )
    if key.shape[-3] == value.shape[-3] and query.dim() > 3:
        return inputs
    key, value = (plain.repeated(each, query.shape[-3] // each.shape[-3]) for each in (key, value))
    return Inputs(query, key, value, mask)


def _batch_of(inputs: Inputs, grouped: bool) -> tuple[tuple[int, ...], int]:
    """The shape of the scores before L and S, and how many query heads share a head of keys."""
    query, key, value = inputs.query.shape, inputs.key.shape, inputs.value.shape
    if min(len(query), len(key), len(value)) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
        raise _mismatch(inputs)
    batch, groups = tuple(query[:-2]), query[-3] // key[-3] if grouped else 1
    of_key, of_value = ((*s[:-3], query[-3]) if grouped else tuple(s[:-2]) for s in (key, value))
    if not batch == of_key == of_value:
        try:
            torch.broadcast_shapes(batch, of_key, of_value)
        except RuntimeError:
            raise _mismatch(inputs) from None
        batch = tuple(torch.broadcast_shapes(batch, of_key))
    scores = (*batch, query[-2], key[-2])
    if inputs.mask is not None and not tensors.broadcasts(inputs.mask.shape, scores):
        raise RefusedValueError(
            f"attn_mask has shape {tuple(inputs.mask.shape)}, which does not broadcast to the"
            f" scores' {scores}"
        )
    return batch, groups or 1


def _mismatch(inputs: Inputs) -> ValueError:
    return RefusedValueError(
        "query, key and value must have shapes (..., L, E), (..., S, E) and (..., S, Ev) that"
        f" broadcast; got {[tuple(each.shape) for each in inputs[:3] if each is not None]}"
    )


def _in_four_dimensions(
    inputs: Inputs, batch: tuple[int, ...], key_batch: tuple[int, ...]
) -> Inputs:
    """As (batch, heads, rows, columns). The batch is dimension 0, so that it may choose the key."""

    def reshaped(tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
        if len(leading) == 2 and tensor.shape[:-2] == leading:
            return tensor
        last = tensor.shape[-2:]
        return tensor.expand(*leading, *last).reshape(leading[0] if leading else 1, -1, *last)

    query, key, value, mask = inputs
    if mask is not None:  # It stays as small as it can.
        if mask.dim() < len(batch) + 2:
            mask = mask[(None,) * (len(batch) + 2 - mask.dim())]
        own = tuple(mask.shape[:-2])
        mask = reshaped(
            mask, own if len(own) < 3 or math.prod(own[1:]) == 1 else own[:1] + batch[1:]
        )
    return Inputs(
        reshaped(query, batch), reshaped(key, key_batch), reshaped(value, key_batch), mask
    )
