"""The way into every draw that fills tensors. It checks the arguments, and chooses how to go on."""

from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _C
from .._C import shortcut  # In csrc/python/shortcut.cpp.
from .._keys.source import Key, Keys, source
from .._torch import tracing
from .._torch.tensors import in_memory
from . import eager, one_step, traced
from . import tensors as checks
from .draw import Draw, Formula, Part, operands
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
    return _general(target, operation, arguments, keys, new, formula, kept)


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
    if new and formula is None and one_step.suits(target, request, keys):
        return cast(T, one_step.draw(cast(Tensor, target), request, keys))
    if new:
        target = cast(T, fresh(cast(Tensor, target)))
    tensors = checks.listed(target, operation.dtypes)
    if not isinstance(target, (Tensor, list, tuple)):  # Now that it is a list, the shortcut may do.
        return cast(T, fill(tensors, operation, arguments, keys))
    origin = source(keys)
    parts = [part.checked() for part in _parts(tensors, request)]
    for tensor in tensors if origin.by_row else ():
        checks.rows(origin.key_count, tensor.shape)
    draw = Draw(parts, origin, new, formula, kept)
    result = route(tensors + operands(parts), eager.fill, eager.fill, traced.fill, draw)
    if formula is None:
        return target
    return cast(T, formula(tensors[0]) if result is None else result)


def _parts(tensors: list[Tensor], request: Request) -> list[Part]:
    """An operation's only operand may be a list, which has an input for each target."""
    operation, scalars, given = request
    if not (given and isinstance(given[0], list)):
        return [Part(tensors, request)]
    pairs = zip(tensors, given[0], strict=True)
    return [Part([tensor], Request(operation, scalars, (input,))) for tensor, input in pairs]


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
