"""A draw that multiplies its input by noise. Its derivatives, of any order and in either direction,
are the same draw on another input, so autograd keeps only the key.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.job import working_type
from .._keys.source import Key, Kind, source, taken
from .._torch import tracing
from .._torch.tensors import in_memory, is_dtensor, is_tracked, is_virtual
from .._trace.record import tracers
from . import library, notes, traced
from . import tensors as checks
from .fill import fill
from .operation import Operation, Scalars
from .route import route

# The operation, its scalars, whether it is in place, and then generator, seed and offset.
Draw = tuple[Operation, Scalars, bool, Any, Any, Any]


def multiply(input: Tensor, draw: Draw) -> Tensor:
    """The operation is trusted, and has an input. A new result has the layout of `empty_like`."""
    return route([input], _eager, _sharded, _traced, input, draw)


def _eager(input: Tensor, draw: Draw) -> Tensor:
    if not is_tracked(input):
        return _write(input, draw, None)
    if draw[2]:
        checks.writable(input)  # Autograd would object only after the write.
    # It is drawn first, since inside an autograd.Function a draw has to look for checkpoints.
    kept: list[Key] = []
    result = _write(input.detach() if draw[2] else input, draw, kept)
    return _apply_eager(input, (draw, kept, result))


def _sharded(input: Tensor, draw: Draw) -> Tensor:
    from . import dtensor

    return _eager(input if draw[2] else dtensor.summed(input), draw)


def _write(input: Tensor, draw: Draw, kept: list[Key] | None) -> Tensor:
    operation, scalars, inplace, generator, seed, offset = draw
    out, arguments = input if inplace else torch.empty_like(input), (*scalars, input)
    return fill(out, operation, arguments, generator, seed, offset, not inplace, None, kept)


class _Eager(torch.autograd.Function):
    """Attaches a gradient to a draw that has been made.

    It has no `setup_context`, which would double the cost of a small draw.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, made: tuple[Draw, list[Key], Tensor]) -> Tensor:
        draw, ctx.kept, result = made
        ctx.draw = draw[:3]
        if not draw[2]:
            return result
        ctx.mark_dirty(input)
        return input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return again(grad, ctx.draw[0], ctx.draw[1], False, ctx.kept), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return again(tangent, ctx.draw[0], ctx.draw[1], ctx.draw[2], ctx.kept)


_apply_eager: Callable[..., Tensor] = tracing.untransformed_apply(_Eager)


def again(
    input: Tensor, operation: Operation, scalars: Scalars, inplace: bool, kept: list[Key]
) -> Tensor:
    """Multiplies a gradient or a tangent by the noise of the draw that kept this key."""
    if not kept:  # There were no elements.
        return input
    if input.is_sparse:  # As from an embedding. It stays sparse.
        ones = torch.ones(input.shape, dtype=working_type(input.dtype), device=input.device)
        return (input.to(ones.dtype) * again(ones, operation, scalars, False, kept)).to(input.dtype)
    how = _traced if is_virtual(input) else multiply
    return how(input, (operation, scalars, inplace, taken(kept[0]), None, 0))


def _traced(input: Tensor, draw: Draw) -> Tensor:
    operation, scalars, inplace, *key_arguments = draw
    if is_dtensor(input) and not inplace:
        from . import dtensor

        input = dtensor.summed(input)
    request, keys = operation.request((*scalars, input)), source(*key_arguments)
    checks.listed(input, operation.dtypes)
    if keys.by_row:
        checks.rows(keys.key_count, input.shape)
    if not is_dynamo_compiling() and keys.kind != Kind.TAKEN:
        traced.check_now([input], request, keys, inplace)
        if inplace and not in_memory(input):
            input.copy_(input)  # Moves nothing, but raises if torch forbids writing to it.
    if input.is_meta or not keys.key_count:
        return input if inplace else input.clone()
    key = traced.checked_key([input], request, keys, input.numel() // keys.key_count, False)
    if tracers:
        notes.traced(operation.title, input.shape, request, keys, key)
    op, scalars, _, _, _, variables, _ = library.encoded(request)
    if tracing.transformed() and tracing.allows_functions():
        out = library.Multiplied.apply(input, key, variables, lambda: (op, scalars))
    else:
        out = library.multiplied(input, key, op, scalars, variables)
    return input.copy_(out) if inplace else cast(Tensor, out)
