"""Tells the trace of a draw: at once if it is eager, and otherwise through an operator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._keys.source import Key, Kind, Source
from .._torch import compilers, tracing
from .._trace import record
from . import library
from .operation import Operation, Request, Scalars

# It stands for each tensor argument in the cache of `_scalars`, which must not keep those alive.
_ANY_TENSOR = torch.empty(0, device="cpu")


def after_shortcut(target: Any, operation: Operation, arguments: tuple[Any, ...], key: Key) -> None:
    if operation.title:
        plain = [each if type(each) in (float, int) else _ANY_TENSOR for each in arguments]
        tensors = [target] if isinstance(target, Tensor) else target
        filled(tensors, operation, _scalars(operation, *plain), key)


@functools.lru_cache(maxsize=256, typed=True)
def _scalars(operation: Operation, *arguments: Any) -> Scalars:
    return operation.request(arguments).scalars


def filled(tensors: Sequence[Tensor], operation: Operation, scalars: Scalars, key: Key) -> None:
    """Call it after an eager draw."""
    if operation.title:
        first = tensors[0]
        device = None if first.is_cpu else first.device
        outcomes = first if operation.picks and len(tensors) == 1 else None
        record.draw(operation.title, shape_of(tensors), scalars, key, device, outcomes)


def shape_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """A list counts as its tensors flattened and joined."""
    return tensors[0].shape if len(tensors) == 1 else (sum([each.numel() for each in tensors]),)


def traced(
    title: str,
    shape: Sequence[int],
    request: Request,
    source: Source,
    key: Tensor,
    outcomes: Tensor | None = None,
) -> None:
    """The operator runs once, in its turn, so a graph's lines come in the order of eager code's."""
    if title and source.kind != Kind.TAKEN and not (tracing.exporting() or tracing.jit_tracing()):
        _, scalars, _, _, _, variables, halves = library.encoded(request)
        _note(key, title, list(shape), scalars, variables, halves, outcomes)


def _run(key: Tensor, title: str, shape: list[int], *rest: Any) -> Tensor:
    if record.tracers and 0 not in shape:
        record.draw(title, tuple(shape), library.scalars_of(*rest[:3]), key, key.device, rest[3])
    return key.new_empty(0)


def _fake(key: Tensor, *_: Any) -> Tensor:
    compilers.configure_compiler()
    return key.new_empty(0)


_note = library.define(
    "note(Tensor key, str title, SymInt[] shape, float[] scalars, Tensor? variables,"
    " SymInt[]? halves, Tensor? outcomes) -> Tensor",
    _run,
    _fake,
)
compilers.run_once(library.LIBRARY, _note)
torch.library.register_vmap(
    _note,
    lambda info, dims, key, *rest: (_note(library.batch_first(info, key, dims[0]), *rest), None),
    lib=library.LIBRARY,
)
