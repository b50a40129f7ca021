"""A call that fastnoise refuses goes to torch's CPU kernel, seeded from one key.

That raises torch's own error. It draws only for what torch has deprecated, such as a range of
integers that the tensor's floating-point dtype cannot hold.
"""

from typing import Any

import torch
from torch import Tensor

from .._keys.source import Source, keyed_device
from .._keys.torch_cpu import twister_state
from .._operations.as_torch import resized
from .._torch import dispatcher
from .._torch.devices import capturing, upload
from .._trace import record

_ANY_STATE = torch.Generator("cpu").get_state()
_PICKING = "bernoulli", "binomial", "multinomial", "poisson"  # A trace records their outcomes.


def draw(keys: Source, operator: Any, given: dict[str, Any]) -> Any:
    """`given` holds the arguments by name. Neither their device nor their strides matter."""
    written = dispatcher.written(operator)
    tensors = [each for each in given.values() if isinstance(each, Tensor)]
    refuse_capture(operator, *tensors)
    device = keyed_device([each.device for each in tensors])
    # torch's kernel may refuse the call, which must then move no generator. Rewinding one would
    # make other threads repeat their noise, so the key is taken only once the kernel has run.
    expected = keys.peek(device)
    result, copies = _on_cpu(operator, given, expected)
    targets = {name: resized(given[name], copies[name].shape) for name in written}
    if (key := keys.take(1, [device])) != expected:
        result, copies = _on_cpu(operator, given, key)
    if record.tracers:
        trace(operator, given, key, result)
    for name, target in targets.items():
        upload(target, copies[name])
    for name, target in targets.items():
        if copies[name] is result:
            return target
    return result.to(device)


def refuse_capture(operator: Any, *tensors: Tensor) -> None:
    if any(capturing(each.device) for each in tensors):
        raise RuntimeError(
            f"under fastnoise.install, this call of {operator} draws on the CPU, so each replay of"
            " this CUDA graph would repeat the noise; draw outside the graph, or call"
            " fastnoise.uninstall()"
        )


def trace(operator: Any, given: dict[str, Any], key: Any, result: Any) -> None:
    """Records a call of torch's own kernel, whose values depend on the dtype and strides too."""
    first = next(each for each in given.values() if isinstance(each, Tensor))
    numbers = [each + 0 for each in given.values() if isinstance(each, int | float)]
    name = f"{operator.name().partition('.')[0]} of {first.dtype}"
    result = result[0] if isinstance(result, tuple) else result
    if not result.is_contiguous():
        name += f" with strides {result.stride()}"
    written = dispatcher.written(operator)
    read: dict[str, Any] = {
        n: each for n, each in given.items() if isinstance(each, Tensor) and n not in written
    }
    outcomes = result if read and any(each in name for each in _PICKING) else None
    if "to" in given:  # `numbers` does not tell a lone upper bound from a lone lower one.
        read["to"] = torch.inf if given["to"] is None else given["to"]
    record.draw(name, first.shape, numbers, key, first.device, outcomes, read)


def _on_cpu(operator: Any, given: dict[str, Any], key: Any) -> tuple[Any, Any]:
    """Runs torch's kernel on copies of the arguments. Returns its result, and the copies."""
    written = dispatcher.written(operator)
    is_fill = written == ["self"] and "noise" not in given
    # The key sets the whole state. `manual_seed` keeps 32 bits, so a long run would repeat one.
    seeded = torch.Generator("cpu").set_state(twister_state(key, _ANY_STATE))
    copies: dict[str, Any] = given | {"generator": seeded}
    for name, value in given.items():
        if is_fill and name == "self":  # Reading its old values would make the host wait.
            copies[name] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        elif isinstance(value, Tensor):
            copies[name] = value.detach().to("cpu", copy=name in written).contiguous()
    return dispatcher.call(dispatcher.on_device(operator, "cpu"), operator, copies), copies
