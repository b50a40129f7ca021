"""Our operators on DTensors, for a graph that is being traced.

Each call is caught before torch takes the DTensor apart, and becomes a call on this rank's shard.
Nothing that differs between ranks goes into the graph, since they may share a cache on disk.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._keys import default
from ..._torch import dispatcher
from ..._torch.names import Missing
from ..._torch.tensors import is_dtensor
from ..._torch.tracing import unwatched
from ..plan import Plan, Window
from . import library
from .encoding import REQUEST, Encoded
from .fills import filled
from .multiplied import as_fill, multiplied


def on_dtensors(operator: Any) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the operator's place in calls that have a DTensor."""

    def register(rule: Callable[..., Any]) -> None:
        def make(original: dispatcher.Kernel) -> dispatcher.Kernel:
            def kernel(dispatch_keys: Any, *args: Any) -> Any:
                flat = (each for arg in args for each in (arg if type(arg) is list else [arg]))
                return rule(*args) if any(map(is_dtensor, flat)) else original(dispatch_keys, *args)

            return kernel

        if not isinstance(dispatcher.intercept, Missing):
            dispatcher.intercept(library.LIBRARY, operator, dispatcher.WRAPPERS, make, True)

    return register


def _fill_shard(
    shard: Tensor, shape: list[int], layout: str, key: Tensor, start: int, *encoded: Any
) -> Tensor:
    from .. import dtensor

    request, out = Encoded(*encoded).request(), shard.new_empty(shard.shape)
    if request.operation.reads_output:
        out.copy_(shard)
    window, leading = Window(out, start, request.operands), key.shape[:-1]
    windows = dtensor.windows(window, shape, dtensor.Layout.parse(layout), leading)
    plan = Plan(request.operation, request.scalars, windows, bool(leading))
    request.check_values()
    plan.run(key.contiguous())
    return out


_filled_shard = library.define(
    "filled_shard(Tensor shard, SymInt[] shape, str layout, Tensor key, SymInt start,"
    f" {REQUEST}) -> Tensor",
    _fill_shard,
    lambda shard, *_: shard.new_empty(shard.shape),
)


def _write(out: Any, old: Any, key: Tensor, start: int, encoded: Encoded) -> Any:
    """Gives `out` the values of a draw into `old`."""
    from .. import dtensor

    operation, _, operands = encoded.static_request()
    with unwatched():
        layout = json.dumps(dtensor.Layout.of(old, operands, operation.operands))
    pair = encoded.first, encoded.second
    first, second = (dtensor.shard(x) if x is not None and is_dtensor(x) else x for x in pair)
    local = encoded._replace(first=first, second=second)
    values = _filled_shard(dtensor.shard(old), list(old.shape), layout, key, start, *local)
    dtensor.shard(out).copy_(values)
    return out


@on_dtensors(filled)
def _filled(tensor: Tensor, key: Tensor, start: int, *encoded: Any) -> Any:
    if not is_dtensor(tensor):
        raise TypeError("an operand is a DTensor, but the tensor is not; pass its full_tensor()")
    out = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    return _write(out, tensor, key, start, Encoded(*encoded))


@on_dtensors(multiplied)
def _multiplied(input: Tensor, key: Tensor, op: int, scalars: Any, variables: Any) -> Any:
    from .. import dtensor

    input = dtensor.summed(input)
    return _write(torch.empty_like(input), input, key, 0, as_fill(input, op, scalars, variables))


# A default key, as the ranks that hold these DTensors are to use it.
agreed = library.define(
    "agreed(Tensor key, Tensor[] dtensors) -> Tensor",
    lambda key, _: key.clone(),
    lambda key, _: torch.empty_like(key),
    twin=False,
)


@on_dtensors(agreed)
def _agreed(key: Tensor, dtensors: list[Tensor]) -> Tensor:
    from .. import dtensor

    if default.own_generator(key.device) is not None:
        return key.clone()
    return dtensor.agree_in_graph(key.clone(), dtensors)
