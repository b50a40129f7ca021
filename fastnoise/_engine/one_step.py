"""A compiled draw as a single operator, which is quicker to call and to guard than two."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._keys.generator import Generator
from .._keys.source import Keys, Source, source
from .._keys.threads import per_thread
from .._torch import tracing
from . import eager, shortcut
from .draw import Draw, Part
from .operation import Request
from .operators.encoding import REQUEST, Encoded, encode
from .operators.keys import generators_of
from .operators.library import define_ordered
from .tensors import listed


def suits(out: Any, request: Request, keys: Keys) -> bool:
    """Not with a backward pass. There the key is a step of its own, for a checkpoint to keep."""
    if not is_dynamo_compiling() or torch.is_grad_enabled() or isinstance(keys, Source):
        return False
    for tensor in (out, *request.tensors()):
        if not (type(tensor) is Tensor or type(tensor) is torch.nn.Parameter):
            return False
    generator, seed, offset = keys
    return (
        (generator is None or type(generator) is Generator)
        and per_thread.batch is None
        and seed is None
        and type(offset) is int
        and offset == 0
        and out.is_contiguous()
        and not (out.is_meta or tracing.transformed() or tracing.exporting())
    )


def draw(out: Tensor, request: Request, keys: Any) -> Tensor:
    generator, _, _ = keys
    handles = [] if generator is None else [generator._handle]
    drawn = _draw(out.new_empty(0), out.shape, handles, *encode(request))
    return out.copy_(drawn)  # Inductor drops the copy.


def _run(like: Tensor, size: list[int], handles: list[Tensor], *encoded: Any) -> Tensor:
    request = Encoded(*encoded).request()
    keys = generators_of(handles)[0] if handles else None, None, 0
    out = like.new_empty(size=size)
    if shortcut.attempt(out, request.operation, request.arguments(), keys, new=True) is None:
        part = Part(listed(out, request.operation.dtypes), request).checked()
        eager.fill(Draw([part], source(keys).fitted(size), new=True))
    return out


_draw = define_ordered(
    f"draw(Tensor like, SymInt[] size, Tensor[] generators, {REQUEST}) -> Tensor",
    _run,
    lambda like, size, *_: like.new_empty(size),
    torch.Tag.nondeterministic_seeded,
)
