"""Tells the trace of a draw: at once if it is eager, and otherwise through an operator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._keys.source import Key, Kind, Source
from .._torch import tracing
from .._torch.tensors import is_dtensor
from .._trace import record
from .draw import Part, targets
from .operation import BY_CODE, TERMS, Operation, Request, Scalars
from .operators import library, terms
from .operators.encoding import encode, scalars_of

# It stands for each tensor argument in the cache of `_scalars`, which must not keep those alive.
_ANY_TENSOR = torch.empty(0, device="cpu")


def _has_parameters(operation: Operation) -> bool:
    """Whether its operands shape the noise. Those of dropout or of rounding are only data."""
    is_marked = any(each.highest is not None or each.is_parameter for each in operation.operands)
    return not operation.has_inputs or is_marked or operation.picks


@functools.cache
def _recorded(operation: Operation) -> tuple[tuple[str, ...], bool]:
    """The names of the operands that its line holds, and whether the line holds its dtype."""
    if not _has_parameters(operation):
        return (), False
    is_real = all(each.is_floating_point or each.is_complex for each in operation.dtypes)
    return tuple(each.name for each in operation.operands), is_real


def after_shortcut(target: Any, operation: Operation, arguments: tuple[Any, ...], key: Key) -> None:
    if operation.title:
        plain = [each if type(each) in (float, int) else _ANY_TENSOR for each in arguments]
        tensors = [target] if isinstance(target, Tensor) else target
        operands = arguments[-len(operation.operands) :] if operation.has_inputs else arguments
        _draw(tensors, operation, _scalars(operation, *plain), operands, key)


@functools.lru_cache(maxsize=256, typed=True)
def _scalars(operation: Operation, *arguments: Any) -> Scalars:
    return operation.request(arguments).scalars


def filled(parts: list[Part], key: Key) -> None:
    """Call it after an eager draw."""
    operation, scalars, operands = parts[0].request
    if operation.title:
        _draw(targets(parts), operation, scalars, operands, key)


def _draw(
    tensors: Sequence[Tensor],
    operation: Operation,
    scalars: Scalars,
    operands: Sequence[Any],
    key: Key,
) -> None:
    first, (names, has_dtype) = tensors[0], _recorded(operation)
    record.draw(
        operation.title,
        shape_of(tensors),
        scalars,
        key,
        None if first.is_cpu else first.device,
        first if operation.picks and len(tensors) == 1 else None,
        _by_name(names, operands) if names else None,
        first.dtype if has_dtype else None,
        is_shared=_is_shared(first),
    )


def _is_shared(target: Tensor) -> bool:
    return isinstance(target, torch.nn.Parameter) or is_dtensor(target)


def _by_name(names: Sequence[str], operands: Sequence[Any]) -> dict[str, Tensor]:
    found = {n: each for n, each in zip(names, operands) if isinstance(each, Tensor)}  # noqa: B905
    if TERMS.name in found and found[TERMS.name].numel():
        found |= terms.columns(found.pop(TERMS.name))
    return found


def shape_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """A list counts as its tensors flattened and joined."""
    return tensors[0].shape if len(tensors) == 1 else (sum([each.numel() for each in tensors]),)


def traced_fill(parts: list[Part], source: Source, key: Tensor, is_plain: bool) -> None:
    """`is_plain` says whether the targets and the operands are ordinary tensors."""
    tensors, request = targets(parts), parts[0].request
    operation = request.operation
    outcomes = tensors[0].detach() if operation.picks and is_plain and len(tensors) == 1 else None
    operands: Sequence[Any] = request.operands if _has_parameters(operation) else ()
    if not is_plain:  # An empty tensor then tells the operator that there was an operand.
        operands = [each if each is None else key.new_empty(0) for each in operands]
    first, second = (*operands, None, None)[:2]
    fill = operation.code, operation.graph_flag, first, second, tensors[0].dtype
    is_shared = _is_shared(tensors[0])
    traced(operation.title, shape_of(tensors), is_shared, request, source, key, outcomes, fill)


def traced(
    title: str,
    shape: Sequence[int],
    is_shared: bool,
    request: Request,
    source: Source,
    key: Tensor,
    outcomes: Tensor | None = None,
    fill: tuple[Any, ...] = (),
) -> None:
    """The operator runs once, in its turn, so a graph's lines come in the order of eager code's."""
    if title and source.kind != Kind.TAKEN and not (tracing.exporting() or tracing.jit_tracing()):
        encoded = encode(request)
        numbers = encoded.scalars, encoded.variables, encoded.halves
        _note(key, title, list(shape), *numbers, outcomes, *fill, is_shared=is_shared)


def _run(
    key: Tensor,
    title: str,
    shape: list[int],
    scalars: list[float],
    variables: Tensor | None,
    halves: list[int] | None,
    outcomes: Tensor | None,
    op: int | None = None,
    trusted: bool = False,
    first: Tensor | None = None,
    second: Tensor | None = None,
    dtype: torch.dtype | None = None,
    is_shared: bool = False,
) -> Tensor:
    if record.tracers and 0 not in shape:
        names, has_dtype = ((), False) if op is None else _recorded(BY_CODE[op, trusted])
        parameters = _by_name(names, (first, second))
        is_unread = any(not each.numel() for each in parameters.values())
        if is_unread or (title == "multinomial" and outcomes is None):
            record.uncovered(record.UNREAD)
        record.draw(
            title,
            tuple(shape),
            scalars_of(scalars, variables, halves),
            key,
            key.device,
            outcomes,
            None if is_unread else parameters,
            dtype if has_dtype else None,
            is_shared=is_shared,
        )
    return key.new_empty(0)


_note = library.define_ordered(
    "note(Tensor key, str title, SymInt[] shape, float[] scalars, Tensor? variables,"
    " SymInt[]? halves, Tensor? outcomes, int? op=None, bool trusted=False, Tensor? first=None,"
    " Tensor? second=None, ScalarType? dtype=None, bool is_shared=False) -> Tensor",
    _run,
    lambda key, *_: key.new_empty(0),
)
library.register_vmap(
    _note,
    lambda info, dims, key, *others: (
        _note(library.batch_first(info, key, dims[0]), *others),
        None,
    ),
)
