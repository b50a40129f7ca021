"""A draw that multiplies its input by noise. Its derivatives, of any order and in either direction,
are the same draw on another input, so autograd keeps only the key.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.job import working_type
from .._keys.source import Key, Keys, Kind, source, taken
from .._keys.threads import Batch, per_thread
from .._torch import tracing
from .._torch.tensors import in_memory, is_dtensor, is_tracked, is_virtual
from .._trace.record import tracers
from . import notes, traced
from . import tensors as checks
from .draw import Part
from .fill import fill
from .operation import Operation, Scalars
from .operators.encoding import encode
from .operators.multiplied import Multiplied, multiplied
from .route import route


def multiply(
    input: Tensor, operation: Operation, scalars: Scalars, keys: Keys, inplace: bool = False
) -> Tensor:
    """`scalars` have been checked. A new result has the layout of `empty_like`."""
    if per_thread.batch is not None and (origin := source(keys)).needs_moving(input.shape):
        # Autograd then keeps a key that suits the tensor whose gradient it is handed.
        dim = cast(Batch, origin.batch).dim
        out = multiply(
            input.movedim(dim, 0), operation, scalars, origin.fitted(input.shape), inplace
        )
        return input if inplace else out.movedim(0, dim)
    return route([input], _eager, _sharded, _traced, input, operation, scalars, keys, inplace)


def again(
    input: Tensor, operation: Operation, scalars: Scalars, kept: list[Key], inplace: bool = False
) -> Tensor:
    """Multiplies a gradient or a tangent by the noise of the draw that kept this key."""
    if not kept:  # There were no elements.
        return input
    if input.is_sparse:  # As from an embedding. It stays sparse.
        ones = torch.ones(input.shape, dtype=working_type(input.dtype), device=input.device)
        return (input.to(ones.dtype) * again(ones, operation, scalars, kept)).to(input.dtype)
    how = _traced if is_virtual(input) else multiply
    return how(input, operation, scalars, taken(kept[0]), inplace)


def _eager(
    input: Tensor, operation: Operation, scalars: Scalars, keys: Keys, inplace: bool
) -> Tensor:
    kept: list[Key] | None = [] if is_tracked(input) else None
    if not inplace:
        out, given = torch.empty_like(input), input
    elif kept is None:
        out = given = input
    else:
        checks.writable(input)  # Autograd would object only after the write.
        out = given = input.detach()
    # It is drawn first, since inside an autograd.Function a draw has to look for checkpoints.
    out = fill(out, operation, (*scalars, given), keys, new=not inplace, kept=kept)
    if kept is None:
        return out
    return _attach(input, (None if inplace else out, operation, scalars, kept))


class _Attached(torch.autograd.Function):
    """Attaches a gradient to a draw that has been made. Its result is None if it was in place.

    The result comes inside a tuple, or autograd would take it for an input and return a view. There
    is no `setup_context`, which would double the cost of a small draw.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, made: tuple[Tensor | None, Any, Any, Any]) -> Tensor:
        result, ctx.operation, ctx.scalars, ctx.kept = made
        ctx.inplace = result is None
        if result is not None:
            return result
        ctx.mark_dirty(input)
        return input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return again(grad, ctx.operation, ctx.scalars, ctx.kept), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return again(tangent, ctx.operation, ctx.scalars, ctx.kept, ctx.inplace)


_attach: Callable[..., Tensor] = tracing.untransformed_apply(_Attached)


def _sharded(
    input: Tensor, operation: Operation, scalars: Scalars, keys: Keys, inplace: bool
) -> Tensor:
    from . import dtensor

    return _eager(input if inplace else dtensor.summed(input), operation, scalars, keys, inplace)


def _traced(
    input: Tensor, operation: Operation, scalars: Scalars, keys: Keys, inplace: bool
) -> Tensor:
    if is_dtensor(input) and not inplace:
        from . import dtensor

        input = dtensor.summed(input)
    request, origin = operation.request((*scalars, input)), source(keys).fitted(input.shape)
    parts = [Part(checks.listed(input, operation.dtypes), request)]
    if not is_dynamo_compiling() and origin.kind != Kind.TAKEN:
        traced.check_now(parts, origin, will_write=inplace)
        if inplace and not in_memory(input):
            input.copy_(input)  # Moves nothing, but raises if torch forbids writing to it.
    if input.is_meta or not origin.key_count:
        return input if inplace else input.clone()
    key = traced.checked_key(parts, origin, input.numel() // origin.key_count, is_direct=False)
    if tracers:
        notes.traced(operation.title, input.shape, is_dtensor(input), request, origin, key)
    encoded = encode(request)
    if tracing.transformed() and tracing.allows_functions():
        out = Multiplied.apply(input, key, encoded.variables, lambda: (encoded.op, encoded.scalars))
    else:
        out = multiplied(input, key, encoded.op, encoded.scalars, encoded.variables)
    return input.copy_(out) if inplace else cast(Tensor, out)
