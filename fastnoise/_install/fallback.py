"""A draw that fastnoise has no kernel for: torch's CPU kernel, seeded from one key."""

from typing import Any

import torch
from torch import Tensor

from .._operations.integers import randint
from .._torch import dispatcher
from .._torch.devices import upload

# As int64s, a CPU generator's state has three words before the Mersenne Twister's own.
_TWISTER = slice(3, 3 + 624)
# On a GPU torch draws these in half precision too, and on the CPU it does not.
_WIDENED = "aten::_standard_gamma", "aten::_sample_dirichlet", "aten::binomial"


def draw(operator: Any, given: dict[str, Any]) -> Any:
    """`given` holds the arguments by name. Neither their device nor their strides matter."""
    written = dispatcher.written(operator)
    first = next(each for each in given.values() if isinstance(each, Tensor))
    widen = not first.is_cpu and first.dtype.itemsize == 2 and operator.name() in _WIDENED
    is_fill = written == ["self"] and "noise" not in given
    copies: dict[str, Any] = given | {"generator": _seeded()}
    for name, value in given.items():
        if is_fill and name == "self":  # Reading its old values would make the host wait.
            copies[name] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        elif isinstance(value, Tensor):
            dtype = torch.float32 if widen and value.is_floating_point() else value.dtype
            copies[name] = value.detach().to("cpu", dtype).contiguous()
    result = dispatcher.call(dispatcher.on_cpu(operator), operator, copies)
    returned = None
    for name in written:
        target, values = given[name], copies[name]
        upload(target if target.shape == values.shape else target.resize_(values.shape), values)
        returned = target if values is result else returned
    if returned is not None:
        return returned
    if widen and operator.name() != "aten::binomial":  # Their logarithms are finite.
        result = result.clamp_min(torch.finfo(first.dtype).tiny)
    return result.to(first.device, first.dtype if widen else result.dtype)


def _seeded() -> torch.Generator:
    """The key sets its whole state. `manual_seed` keeps 32 bits, so a long run would repeat one."""
    seeded = torch.Generator("cpu")
    state = seeded.get_state()
    state.view(torch.int64)[_TWISTER] = randint(2**32, (624,), device="cpu")
    return seeded.set_state(state)
