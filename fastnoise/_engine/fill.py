"""The way into every draw that fills tensors. It checks the arguments, and chooses how to go on."""

from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _C
from .._C import shortcut  # In csrc/python/shortcut.cpp.
from .._keys.source import Key, Keys, source
from .._keys.threads import Batch
from .._torch import tracing
from .._torch.tensors import in_memory
from . import eager, one_step, traced
from . import tensors as checks
from .draw import Draw, Formula, Part, operands, targets, written
from .operation import Operation, Request
from .route import route

T = TypeVar("T")


def fill(
    target: T,
    operation: Operation,
    arguments: tuple[Any, ...],
    keys: Keys,
    new: bool = False,
    formula: Formula | None = None,
    kept: list[Key] | None = None,
) -> T:
    """Fills a tensor or an iterable of them. Returns `target`, or a list of what it yielded.

    A `new` tensor was allocated for this draw, and under vmap another is returned in its place.
    With a `formula`, it receives the unscaled values, and the result is `formula(target)`, which
    must be contiguous and like `target`, with the draw's own values written over it. torch's
    arithmetic rounds differently from the kernels', and from one device to the next, so the formula
    is there only for autograd to record.

    An eager draw appends its key to `kept`, if it takes one. `source.taken` repeats a draw from
    that.
    """
    if not is_dynamo_compiling():
        done = shortcut(target, operation, arguments, keys, new, formula, kept)
        if done is not None:
            return done  # type: ignore[no-any-return]
    elif new and formula is None:
        done = one_step.attempt(target, operation, arguments, keys)  # type: ignore[arg-type]
        if done is not None:
            return done  # type: ignore[no-any-return]
    return _general(target, operation, arguments, keys, new, formula, kept)


one_step.define(fill)


def _general(
    target: T,
    operation: Operation,
    arguments: tuple[Any, ...],
    keys: Keys,
    new: bool,
    formula: Formula | None,
    kept: list[Key] | None,
) -> T:
    """The slow path. It is a separate function so that `fill` stays cheap to call."""
    request = operation.request(arguments)
    if new:
        target = cast(T, fresh(cast(Tensor, target)))
    tensors = checks.listed(target, None if _has_list(request) else operation.dtypes)
    if not isinstance(target, (Tensor, list, tuple)):  # Now that it is a list, the shortcut may do.
        return cast(T, fill(tensors, operation, arguments, keys))
    origin = source(keys)
    parts = [part.checked() for part in _parts(tensors, request)]
    if origin.batch is not None and len(tensors) > 1:
        raise RuntimeError(
            "inside fastnoise.per_sample, a draw with no key fills one tensor, and not a list; pass"
            " seed= or generator=, or draw for each tensor"
        )
    needs_moving = len(tensors) > 0 and origin.needs_moving(tensors[0].shape)
    for tensor in tensors:
        origin = origin.fitted(tensor.shape, tensor.is_complex())
    if origin.batch is not None and not needs_moving and not is_dynamo_compiling():
        done = shortcut(target, operation, arguments, origin, new, formula, kept)
        if done is not None:  # It can take per_sample's keys, now that they are fitted.
            return cast(T, done)
    draw = Draw(parts, origin, new, formula, kept)
    result = _with_batch_first(draw) if needs_moving else _routed(draw)
    if formula is None:
        return target
    return cast(T, formula(tensors[0]) if result is None else result)


def _routed(draw: Draw) -> Tensor | None:
    """Returns the formula's result, if anything was drawn. eager.py knows DTensors too."""
    involved = targets(draw.parts) + operands(draw.parts)
    return route(involved, eager.fill, eager.fill, traced.fill, draw)


def _with_batch_first(draw: Draw) -> Tensor | None:
    """Makes the draw into a view whose batch is dimension 0. Its key would suit only that view."""
    tensor, request = draw.parts[0].tensors[0], draw.parts[0].request
    dim, formula, terms = cast(Batch, draw.source.batch).dim, draw.formula, request.terms()

    def moved(each: Tensor) -> Tensor:
        is_whole = not each.dim() or each is terms
        return each if is_whole else each.expand(tensor.shape).movedim(dim, 0)

    def moved_formula(z: Tensor) -> Tensor:
        return cast(Formula, formula)(z.movedim(0, dim)).movedim(dim, 0).contiguous()

    view, request = tensor.movedim(dim, 0), request.with_operands(moved)
    if formula is None:
        return _routed(Draw([Part([view], request)], draw.source, draw.new))
    out = _routed(Draw([Part([view.contiguous()], request)], draw.source, True, moved_formula))
    return None if out is None else out.movedim(0, dim).contiguous()


def _has_list(request: Request) -> bool:
    """An operation's only operand may be a list, which has an input or None for each target."""
    return len(request.operands) > 0 and isinstance(request.operands[0], list)


def _parts(tensors: list[Tensor], request: Request) -> list[Part]:
    if not _has_list(request):
        return [Part(tensors, request)]
    operation, scalars, (inputs,) = request
    pairs = zip(tensors, inputs, strict=True)
    parts = [Part([tensor], Request(operation, scalars, (input,))) for tensor, input in pairs]
    checks.listed(targets(written(parts)), operation.dtypes)
    return parts


def fresh(tensor: Tensor) -> Tensor:
    """Prepares a tensor that was just allocated, and returns the one to fill."""
    if not tracing.eager():
        if tracing.transformed():  # Room for each member of a vmap.
            dtype = tensor.dtype  # torch cannot add every kind of integer.
            summed = dtype if dtype.is_floating_point or dtype.is_complex else torch.int8
            zero = traced.batched_empty(tensor.device).new_zeros((), dtype=summed)
            return (tensor.to(summed) + zero).to(dtype)
    elif tensor.is_cpu and checks.is_dense(tensor) and in_memory(tensor):
        _C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
