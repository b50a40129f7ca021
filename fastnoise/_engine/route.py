"""The one place where a draw goes the eager, the sharded or the traced way."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._C import is_eager_memory
from .._torch import tracing
from .._torch.tensors import in_memory, is_dtensor

T = TypeVar("T")
_UNRECORDED = (
    "make_fx and export cannot record fastnoise's draw on a DTensor; draw it outside the graph, or"
    " use torch.compile"
)


def route(
    tensors: list[Tensor],
    eager: Callable[..., T],
    sharded: Callable[..., T],
    traced: Callable[..., T],
    *arguments: Any,
) -> T:
    """Calls one of the three with `arguments`. `tensors` are all that the draw reads and writes.

    `eager` gets plain memory that nothing watches, and `sharded` gets DTensors that nothing traces.
    `traced` must use torch's operators, so that compilers, transforms, modes and wrapper tensors
    see the draw.
    """
    is_usual = not is_dynamo_compiling() and len(tensors) == 1 and is_eager_memory(tensors[0])
    if is_usual or (tracing.eager() and all(map(in_memory, tensors))):
        return eager(*arguments)
    if any(is_dtensor(tensor) for tensor in tensors):
        if tracing.transformed():
            raise RuntimeError(
                "fastnoise cannot draw on a DTensor inside torch.func; draw outside the function"
            )
        if not is_dynamo_compiling() and tracing.records_wrappers():
            raise RuntimeError(_UNRECORDED)
        if not tracing.traced():
            return sharded(*arguments)
    if is_dynamo_compiling():
        return traced(*arguments)
    with tracing.fake_mode(tensors):  # A fake tensor takes no real key, even outside its mode.
        return traced(*arguments)
