"""The kernels that `install` registers. Each is made from an operator and torch's own kernel."""

import contextlib
import functools
from typing import Any, cast

import torch
from torch import Tensor

from .._engine.shortcut import low_rank_calls
from .._errors import Refusal
from .._keys import torch_generator
from .._keys.source import TORCH_DEFAULT, keyed_device, of_torch
from .._torch import dispatcher, tracing
from .._torch.dispatcher import Kernel
from .._trace import record
from . import fallback, words
from .stored import keeps_original_values
from .table import row_of


def drawing(operator: Any, original_kernel: Kernel) -> Kernel:
    """For fastnoise's own draws and the fallback's, on every device."""
    name, reaches_device = operator.name(), dispatcher.reaches_device
    may_be_unbounded = name in ("aten::random_", "aten::random_.from")
    draw, place = row_of(name).draw, dispatcher.place_of_generator(operator)
    # torch lets only Bernoulli's probabilities lie on another device than the result.
    one_device = dispatcher.tensor_count(operator) > 1 and "bernoulli" not in name

    def kernel(dispatch_keys: Any, *args: Any, **kwargs: Any) -> Any:
        # For a sparse or a nested tensor, torch calls again with its values.
        if not reaches_device[dispatch_keys.raw_repr()]:
            return original_kernel(dispatch_keys, *args, **kwargs)
        if one_device:
            _require_one_device(operator, *args, *kwargs.values())
        is_default = len(args) <= place and kwargs.get("generator") is None
        if may_be_unbounded and args[0].dtype is torch.int64 and (len(args) < 3 or args[2] is None):
            original = functools.partial(original_kernel, dispatch_keys, *args, **kwargs)
            given = dispatcher.by_name(operator, args, kwargs)
            if (result := words.draw(operator, original, given)) is not NotImplemented:
                return result
        if draw and is_default and not low_rank_calls:
            out = {"out": kwargs["out"]} if "out" in kwargs else {}
            try:
                if (result := draw(TORCH_DEFAULT, *args, **out)) is not NotImplemented:
                    return result
            except Refusal:
                pass
        return _general(operator, functools.partial(original_kernel, dispatch_keys), args, kwargs)

    return kernel


def native(operator: Any, original_kernel: Kernel) -> Kernel:
    """As `drawing`, but quicker: it is handed no dispatch keys, and tries the shortcut first."""
    general, make = drawing(operator, original_kernel), row_of(operator.name()).native

    @tracing.uncompiled
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return general(dispatcher.keys_of(kwargs.get("out", args[0])), *args, **kwargs)

    assert make is not None
    return cast(Kernel, make(kernel))


def _require_one_device(operator: Any, *arguments: Any) -> None:
    for each in arguments:
        if isinstance(each, Tensor) and not each.is_cpu:
            break
    else:  # All are on the CPU. Reading `device` would slow a small draw.
        return
    if len(devices := {each.device for each in arguments if isinstance(each, Tensor)}) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} got"
            f" {' and '.join(sorted(map(str, devices)))}"
        )


def _general(operator: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dispatcher.by_name(operator, args, kwargs)
    generator = given.pop("generator", None)
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    if _is_idle(given, tensors):
        return original(*args, **kwargs)
    device, keys = keyed_device([each.device for each in tensors.values()]), of_torch(generator)
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(
            f"Expected a '{device.type}' device type for generator but found"
            f" '{generator.device.type}'"
        )
    if keeps_original_values(generator, device):
        # In a trace, the key stands for the generator's state.
        key = keys.peek(device) if record.tracers and device.type == "cpu" else None
        given["generator"] = generator and torch_generator.as_at_first(generator)
        result = dispatcher.call(original, operator, given)
        if key is not None:
            fallback.trace(operator, given, key, result)
        return result
    if draw := row_of(operator.name()).draw:
        with contextlib.suppress(Refusal):
            result = dispatcher.call(functools.partial(draw, keys), operator, given)
            return original(*args, **kwargs) if result is NotImplemented else result
    return fallback.draw(keys, operator, given)


def _is_idle(given: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """Whether the call draws nothing, and so takes no key."""
    if "noise" in given and not given.get("training"):
        return True
    return given.get("n") == 0 or any(not t.numel() for name, t in tensors.items() if name != "out")
