"""A compiled draw as one short operator, which makes the eager call when the graph runs.

The usual two operators cost a small draw several times as much, and so do Dynamo's guards on all
the Python that leads to them. So Dynamo sees as little as possible here, and checks are left for
later.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._keys.generator import Generator
from .._torch.tracing import exporting, transformed
from .operation import BY_CODE, Operation
from .operators.encoding import REQUEST, Encoded, is_static
from .operators.keys import generators_of
from .operators.library import define_ordered

# A checkpoint has to keep this operator's result, where otherwise it keeps only a key.
_MOST_WITH_GRAD = 2**9


def attempt(out: Tensor, operation: Operation, arguments: tuple[Any, ...], keys: Any) -> Any:
    """Call it while Dynamo traces a draw into a new tensor. None if that needs the general way."""
    is_public_call = len(keys) == 3  # Otherwise they are a Source.
    if not is_public_call or type(out) is not Tensor or not out.is_contiguous():
        return None
    generator, seed, offset = keys
    if seed is not None or type(offset) is not int or offset or transformed() or exporting():
        return None
    if not (generator is None or type(generator) is Generator):
        return None
    sizes = out.shape if torch.is_grad_enabled() else ()
    if len(arguments) not in (0, 2):
        return None
    if not is_static(sizes) or (sizes and out.numel() > _MOST_WITH_GRAD):
        return None
    number, numbers = int if operation.exact else float, [0.0, 0.0]
    operands: list[Tensor | None] = [None, None]
    for index, each in enumerate(arguments):
        if type(each) in (Tensor, torch.nn.Parameter) and operation.detaches_operands:
            operands[index] = each.detach()
        elif type(each) is number and is_static([each]) and float(each) == each:
            numbers[index] = float(each)
        else:
            return None
    handle = None if generator is None else generator._handle
    # Each further argument costs every call, so one integer names the operation and says whether
    # it has arguments.
    op = 4 * operation.code + 2 * operation.graph_flag + len(arguments) // 2
    return _draw(out, op, *numbers, *operands, handle)


def define(fill: Callable[..., Tensor]) -> None:
    """fill.py imports this file, and so hands over its function."""
    global _draw

    def run(like: Tensor, op: int, a: Any, b: Any, first: Any, second: Any, handle: Any) -> Tensor:
        operation = BY_CODE[op >> 2, op & 2 == 2]
        if operation.exact:
            a, b = int(a), int(b)
        arguments = a if first is None else first, b if second is None else second
        keys = None if handle is None else generators_of([handle])[0], None, 0
        return fill(torch.empty_like(like), operation, arguments if op & 1 else (), keys, True)

    _draw = define_ordered(
        "draw_like(Tensor like, int op, float a, float b, Tensor? first, Tensor? second,"
        " Tensor? generator) -> Tensor",
        run,
        lambda like, *_: torch.empty_like(like),
        torch.Tag.nondeterministic_seeded,
    )

    def run_saved(like: Tensor, size: list[int], handles: list[Tensor], *encoded: Any) -> Tensor:
        request = Encoded(*encoded).request()
        keys = generators_of(handles)[0] if handles else None, None, 0
        return fill(like.new_empty(size), request.operation, request.arguments(), keys, True)

    define_ordered(  # The same step in a graph that was saved from release 1.
        f"draw(Tensor like, SymInt[] size, Tensor[] generators, {REQUEST}) -> Tensor",
        run_saved,
        lambda like, size, *_: like.new_empty(size),
        torch.Tag.nondeterministic_seeded,
    )


_draw: Any
