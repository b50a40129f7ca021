"""A draw that fastnoise has no kernel for: torch's CPU kernel, seeded from one key."""

from typing import Any

import torch
from torch import Tensor

from .._engine.fill import fill
from .._keys.default import TorchKeys
from .._keys.source import TAKEN, Key
from .._keys.torch_generator import peek
from .._operations.as_torch import resized
from .._operations.integers import INTEGERS
from .._torch import dispatcher
from .._torch.devices import upload
from .table import row_of

# As int64s, a CPU generator's state has three words before the Mersenne Twister's own.
_TWISTER = slice(3, 3 + 624)
_ANY_STATE = torch.Generator("cpu").get_state()


def draw(keys: TorchKeys, operator: Any, given: dict[str, Any]) -> Any:
    """`given` holds the arguments by name. Neither their device nor their strides matter."""
    written = dispatcher.written(operator)
    first = next(each for each in given.values() if isinstance(each, Tensor))
    widen = not first.is_cpu and first.dtype.itemsize == 2 and row_of(operator.name()).widened
    # torch's kernel may refuse the call, which must then move no generator. Rewinding one would
    # make other threads repeat their noise, so the key is taken only once the kernel has run.
    expected = peek(keys)
    result, copies = _on_cpu(operator, given, widen, expected)
    targets = {name: resized(given[name], copies[name].shape) for name in written}
    if (key := keys.take()) != expected:
        result, copies = _on_cpu(operator, given, widen, key)
    for name, target in targets.items():
        upload(target, copies[name])
    for name, target in targets.items():
        if copies[name] is result:
            return target
    if widen and operator.name() != "aten::binomial":  # Their logarithms are finite.
        result = result.clamp_min(torch.finfo(first.dtype).tiny)
    return result.to(first.device, first.dtype if widen else result.dtype)


def _on_cpu(operator: Any, given: dict[str, Any], widen: bool, key: Key) -> tuple[Any, Any]:
    """Runs torch's kernel on copies of the arguments. Returns its result, and the copies."""
    written = dispatcher.written(operator)
    is_fill = written == ["self"] and "noise" not in given
    copies: dict[str, Any] = given | {"generator": _seeded(key)}
    for name, value in given.items():
        if is_fill and name == "self":  # Reading its old values would make the host wait.
            copies[name] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        elif isinstance(value, Tensor):
            dtype = torch.float32 if widen and value.is_floating_point() else value.dtype
            copies[name] = value.detach().to("cpu", dtype, copy=name in written).contiguous()
    return dispatcher.call(dispatcher.on_cpu(operator), operator, copies), copies


def _seeded(key: Key) -> torch.Generator:
    """The key sets its whole state. `manual_seed` keeps 32 bits, so a long run would repeat one."""
    state = _ANY_STATE.clone()
    fill(state.view(torch.int64)[_TWISTER], INTEGERS, (0, 2**32), TAKEN, key)
    return torch.Generator("cpu").set_state(state)
