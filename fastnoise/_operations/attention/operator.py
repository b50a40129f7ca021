"""Attention in linear memory, for autograd and for torch's compilers.

Tensors have four dimensions. In a graph each direction is one operator, which is handed a key.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import _backends
from ..._backends.job import DTYPE_CODES, Variant, working_type
from ..._engine import notes, tensors
from ..._engine import traced as traced_draws
from ..._engine.multiply import again
from ..._engine.operation import Request
from ..._engine.operators import library
from ..._errors import RefusedValueError
from ..._keys.source import Key, Kind, Source, on_device
from ..._keys.tables import key_table
from ..._torch import tracing
from ..._torch.tensors import (
    has_tangent,
    in_memory,
    is_dtensor,
    is_stand_in,
    is_tracked,
    is_virtual,
)
from ..._trace import record
from ..dropout import DROPOUT
from . import chunks, flash, flops, plain
from .plain import Inputs, Options


def takes(tensor: Tensor) -> bool:
    """A subclass that wraps other tensors would not know our operators."""
    if is_dynamo_compiling():
        return type(tensor) in (Tensor, torch.nn.Parameter)
    return in_memory(tensor) or is_stand_in(tensor)


def eager(inputs: Inputs, options: Options, keys: Source, scores: tuple[int, ...]) -> Tensor:
    """`scores` is the shape that the caller's probabilities have, which a trace records."""
    query = inputs.query
    for each in inputs.tensors():
        tensors.check_memory(each)
    # A back end that was forced, and cannot run, must raise before the key is taken.
    real = DTYPE_CODES[working_type(query.dtype)]
    _backends.choose(query.device, Variant(DROPOUT.code, real, True))
    key = _for_four_dimensions(keys.take(_positions(inputs, keys), [query.device]), keys)
    if record.tracers:
        record.draw(DROPOUT.title, scores, (options.p,), key, query.device)
    options = options._replace(starts_block=_starts_block(keys))
    if any(map(is_tracked, inputs.tensors())):
        return _Attention.apply(*inputs, lambda: key, options)[0]  # type: ignore[no-any-return]
    return _forward(inputs, options, key)[0]


def on_shards(inputs: Inputs, options: Options, keys: Source, scores: tuple[int, ...]) -> Tensor:
    """The same for DTensors that `sharded.suits`, eager or traced."""
    from ..._engine import dtensor
    from . import sharded

    if tracing.traced():
        table = _traced_key(inputs, options, keys, scores)
    else:
        device = inputs.query.device
        key = dtensor.take(keys, _positions(inputs, keys), [device], [inputs.query])
        if record.tracers:
            record.draw(DROPOUT.title, scores, (options.p,), key, device, is_shared=True)
        table = cast(
            Tensor, on_device(key if isinstance(key, Tensor) else key_table([key]), device)
        )
        table = table if keys.by_row else table.view(3)
    options = options._replace(starts_block=_starts_block(keys))
    return sharded.attend(  # type: ignore[no-any-return]
        inputs, table, lambda local, rows: _operator(*local, rows, *options)[0]
    )


def traced(inputs: Inputs, options: Options, keys: Source, scores: tuple[int, ...]) -> Tensor:
    key = _traced_key(inputs, options, keys, scores)
    options = options._replace(starts_block=_starts_block(keys))
    return _operator(*inputs, key, *options)[0]  # type: ignore[no-any-return]


def _traced_key(inputs: Inputs, options: Options, keys: Source, scores: tuple[int, ...]) -> Tensor:
    if not is_dynamo_compiling():
        traced_draws.check_now([], keys)
    key = traced_draws.take_key(keys, _positions(inputs, keys), [inputs.query])
    if record.tracers:
        request = Request(DROPOUT, (options.p,), (None,))
        notes.traced(DROPOUT.title, scores, is_dtensor(inputs.query), request, keys, key)
    return cast(Tensor, _for_four_dimensions(key, keys))


def _for_four_dimensions(key: Any, keys: Source) -> Key:
    """Inside per_sample a table has the dimensions of the caller's scores, which may lack heads."""
    return cast(Key, key if keys.batch is None else key.view(-1, 1, 1, 1, 3))


def _positions(inputs: Inputs, keys: Source) -> int:
    return math.prod(inputs.query.shape[int(keys.by_row) : 3]) * inputs.key.shape[2]


def _starts_block(keys: Source) -> bool:
    """A default key's offset is 0. That of a Generator is not known until the draw is run."""
    return keys.kind != Kind.GENERATOR and isinstance(keys.offset, int) and keys.offset == 0


def _new(like: Tensor, width: int, options: Options) -> Tensor:
    batch, heads, rows, _ = like.shape
    if not options.heads_last:
        return like.new_empty(batch, heads, rows, width)
    strides = rows * heads * width, width, heads * width, 1
    return like.new_empty_strided((batch, heads, rows, width), strides)


def _outputs(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor]:
    """Room for the output, and for the numbers that the flash kernels keep for each query."""
    query = inputs.query
    sums = query.new_empty(*query.shape[:3], flash.sums_width(inputs, options), dtype=torch.float32)
    return _new(query, inputs.value.shape[3], options), sums


def _gradients(inputs: Inputs, options: Options, for_mask: bool) -> tuple[Tensor, ...]:
    query, key, value, mask = inputs
    of_mask = mask.new_empty(mask.shape) if for_mask and mask is not None else query.new_empty(0)
    return *(_new(each, each.shape[3], options) for each in (query, key, value)), of_mask


def _forward(inputs: Inputs, options: Options, key: Key) -> tuple[Tensor, Tensor]:
    out, sums = _outputs(inputs, options)
    if kernels := flash.kernels_for(inputs, options, key):
        flash.forward(kernels, inputs, options, key, out, sums)
    else:
        chunks.forward(inputs, options, key, out, sums)
    return out, sums


def _backward(
    inputs: Inputs, options: Options, key: Key, saved: Any, grad: Tensor, for_mask: bool
) -> tuple[Tensor, ...]:
    results = _gradients(inputs, options, for_mask)
    if not for_mask and (kernels := flash.kernels_for(inputs, options, key)):
        flash.backward(kernels, inputs, options, key, saved, grad, results[:3])
    else:
        chunks.backward(inputs, options, key, grad, results)
    return results


def _plainly(inputs: Inputs, options: Options, key: Key) -> Tensor:
    def drop(weights: Tensor) -> Tensor:
        return again(weights, DROPOUT, (options.p,), [key])

    return plain.attend(inputs, options, inputs.query.shape[1] // inputs.key.shape[1], drop)


class _Attention(torch.autograd.Function):
    """It is handed the four Inputs, a function that returns the key, and the Options.

    torch's profiler would try to convert a key's own unsigned integers to int64.
    """

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, Tensor]:
        inputs, key, options = Inputs(*given[:4]), given[4](), given[5]
        if is_eager := tracing.eager() and in_memory(inputs.query):
            out, sums = _forward(inputs, options, key)
        else:
            with tracing.below_autograd():
                out, sums = _operator(*inputs, key, *options)
        # A checkpoint must save the same tensors whether or not a mode watches its second pass.
        ctx.options, ctx.key = options, key if is_eager or not tracing.traced() else None
        saved = (out, sums) if sums.shape[3] else (None, None)  # Only the flash kernels need them.
        ctx.save_for_backward(*inputs, *saved, key if ctx.key is None else None)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        return out, sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        *given, out, sums, saved_key = ctx.saved_tensors
        inputs, options, wanted = Inputs(*given), ctx.options, ctx.needs_input_grad[:4]
        key = ctx.key if saved_key is None else saved_key
        results: Sequence[Tensor | None]
        if torch.is_grad_enabled() or is_virtual(grad) or has_tangent(grad) or not takes(grad):
            results = _differentiable_backward(inputs, options, key, grad, wanted)
        elif tracing.eager() and in_memory(grad):
            results = _backward(inputs, options, key, (out, sums), grad, wanted[3])
        else:
            table = key_table([key]).view(3).to(grad.device) if isinstance(key, tuple) else key
            results = _backward_operator(*inputs, table, *options, out, sums, grad, wanted[3])
        return (
            *(each if want else None for each, want in zip(results, wanted, strict=True)),
            None,
            None,
        )


def _differentiable_backward(
    inputs: Inputs, options: Options, key: Key, grad: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """For second derivatives and batched gradients. It holds all the scores."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, since one tensor may be the query, the key and the value.
        views: list[Any] = [each if each is None else each.view_as(each) for each in inputs]
        out = _plainly(Inputs(*views), options, key)
    leaves = [view for view, want in zip(views, wanted, strict=True) if want]
    found = iter(torch.autograd.grad(out, leaves, grad, create_graph=is_recorded))
    return [next(found) if want else None for want in wanted]


def _unpacked(given: Sequence[Any]) -> tuple[Inputs, Options, Tensor]:
    return Inputs(*given[:4]), Options(*given[5:10]), given[4].contiguous()


def _run(*given: Any) -> tuple[Tensor, Tensor]:
    inputs, options, key = _unpacked(given)
    batch = len(inputs.query)
    if key.dtype != torch.int64 or key.shape not in ((3,), (batch, 3), (batch, 1, 1, 1, 3)):
        raise RefusedValueError(f"key must be an int64 table, 3 wide; got {key.dtype}, {key.shape}")
    if _is_empty(inputs):
        out, sums = _outputs(inputs, options)
        return out.zero_(), sums
    for each in inputs.tensors():
        tensors.check_memory(each)
    with torch.no_grad():
        return _forward(inputs, options, key)


@torch.no_grad()
def _run_backward(*given: Any) -> tuple[Tensor, ...]:
    inputs, options, key = _unpacked(given)
    if _is_empty(inputs):
        return tuple(each.zero_() for each in _gradients(inputs, options, given[13]))
    return _backward(inputs, options, key, given[10:12], *given[12:])


def _is_empty(inputs: Inputs) -> bool:
    """Only a size that depends on a tensor's values can turn out to be 0 when a graph runs."""
    return not (inputs.query.numel() and inputs.key.numel())


def _with_autograd(*given: Any) -> Any:
    inputs, options, key = _unpacked(given)
    if tracing.transformed() or any(has_tangent(each, in_graph=True) for each in inputs.tensors()):
        return _plainly(inputs, options, key), _outputs(inputs, options)[1]
    if any(map(is_tracked, inputs.tensors())):
        return _Attention.apply(*inputs, lambda: key, options)
    with tracing.below_autograd():
        return _operator(*given)


_ARGUMENTS = (
    "Tensor query, Tensor keys, Tensor values, Tensor? mask, Tensor key, float p, bool causal,"
    " float? scale, bool heads_last, bool starts_block"
)
_operator = library.define(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    _run,
    lambda *given: _outputs(*_unpacked(given)[:2]),
)
library.LIBRARY.impl("attention", tracing.uncompiled(_with_autograd), "Autograd")
_backward_operator = library.define(
    f"attention_backward({_ARGUMENTS}, Tensor? out, Tensor? sums, Tensor grad, bool for_mask)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    lambda *given: _gradients(*_unpacked(given)[:2], given[13]),
)
flops.register()
