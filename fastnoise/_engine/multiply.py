"""A draw that multiplies its input by noise. Its derivatives, of any order and in either direction,
are the same draw on another input, so autograd keeps only the key.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.job import working_type
from .._keys.source import TAKEN, Key, source
from .._torch import tracing
from .._torch.tensors import in_memory, is_dtensor, is_tracked, is_virtual
from . import library, traced
from . import tensors as checks
from .fill import fill
from .operation import Operation, Scalars


def multiply(
    input: Tensor,
    operation: Operation,
    scalars: Scalars,
    inplace: bool,
    generator: Any,
    seed: Any = None,
    offset: Any = 0,
) -> Tensor:
    """`operation` is trusted, and has an input. A new result has the layout of `empty_like`."""
    draw = operation, scalars, inplace, generator, seed, offset
    if is_dtensor(input):
        return _sharded(input, draw)
    if tracing.eager() and (type(input) is Tensor or in_memory(input)):
        return _now(input, draw)
    if is_dynamo_compiling():
        return _traced(input, *draw)
    with tracing.fake_mode([input]):
        return _traced(input, *draw)


def _now(input: Tensor, draw: tuple[Any, ...]) -> Tensor:
    if not is_tracked(input):
        return _write(input, *draw)
    if draw[2]:
        checks.writable(input)  # Autograd would object only after the write.
    return cast(Tensor, _Now.apply(input, draw))


@tracing.outside_graph("fastnoise cannot trace a draw on a DTensor")
def _sharded(input: Tensor, draw: tuple[Any, ...]) -> Tensor:
    from . import dtensor

    return _now(input if draw[2] else dtensor.summed(input), draw)


def _write(
    input: Tensor,
    operation: Operation,
    scalars: Scalars,
    inplace: bool,
    generator: Any,
    seed: Any,
    offset: Any,
    kept: list[Key] | None = None,
) -> Tensor:
    out, arguments = input if inplace else torch.empty_like(input), (*scalars, input)
    return fill(out, operation, arguments, generator, seed, offset, not inplace, None, kept)


class _Now(torch.autograd.Function):
    """Without `setup_context`, which would double the cost of a small draw."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, draw: tuple[Any, ...]) -> Tensor:
        ctx.draw, ctx.kept = draw[:3], []
        if not draw[2]:
            return _write(input, *draw, ctx.kept)  # type: ignore[call-arg]
        _write(input.detach(), *draw, ctx.kept)  # type: ignore[call-arg]
        ctx.mark_dirty(input)
        return input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _again(ctx, grad, False), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _again(ctx, tangent, ctx.draw[2])


def _again(ctx: Any, input: Tensor, inplace: bool) -> Tensor:
    if not ctx.kept:  # There were no elements.
        return input
    operation, scalars, _ = ctx.draw
    if input.is_sparse:  # As from an embedding. It stays sparse.
        ones = torch.ones(input.shape, dtype=working_type(input.dtype), device=input.device)
        return (input.to(ones.dtype) * _again(ctx, ones, False)).to(input.dtype)
    how = _traced if is_virtual(input) else multiply
    return how(input, operation, scalars, inplace, TAKEN, ctx.kept[0], 0)


def _traced(
    input: Tensor, operation: Operation, scalars: Scalars, inplace: bool, *key_arguments: Any
) -> Tensor:
    request, keys = operation.request((*scalars, input)), source(*key_arguments)
    checks.listed(input, operation.dtypes)
    if keys.by_row:
        checks.rows(keys.rows(), input)
    if not is_dynamo_compiling() and keys.taken is None:
        traced.check_now([input], request, keys, inplace)
        if inplace and not in_memory(input):
            input.copy_(input)  # Moves nothing, but raises if torch forbids writing to it.
    if input.is_meta or not keys.rows():
        return input if inplace else input.clone()
    count = input.numel() // keys.rows()
    key, scalars, variables, _ = traced.keyed([input], request, keys, count, False)
    op = operation.code
    if tracing.transformed() and tracing.allows_functions():
        out = library.Multiplied.apply(input, key, variables, lambda: (op, scalars))
    else:
        out = library.multiplied(input, key, op, scalars, variables)
    return input.copy_(out) if inplace else cast(Tensor, out)
