"""The kernels that `install` registers. Each is made from an operator and torch's own kernel."""

import contextlib
import functools
from typing import Any, cast

import torch
from torch import Tensor

from .._errors import Refusal
from .._keys.default import HIDDEN_KEYS, TorchKeys, notify_observers, observers, per_thread
from .._keys.torch_generator import GeneratorKeys, peek
from .._operations.as_torch import resized
from .._patch.strict import draws
from .._torch import dispatcher, modes, tracing
from .._torch.devices import capturing, upload
from .._torch.dispatcher import Kernel
from .._trace import record
from . import fallback, notices
from .settings import settings
from .table import row_of

_GPU_SEED = (
    "an unbounded random_ from a GPU's torch.Generator depends on the device; give it bounds"
)


def keys_from(generator: torch.Generator | None) -> TorchKeys:
    return HIDDEN_KEYS if generator is None else GeneratorKeys(generator, patched=False)


def stays_torchs(generator: torch.Generator | None) -> bool:
    return settings.keep_cpu_generators and generator is not None and generator.device.type == "cpu"


def _trace_torchs(operator: Any, given: dict[str, Any], generator: torch.Generator | None) -> None:
    """For a draw of torch's own CPU kernel, whose key is the one that the generator would give."""
    fallback.trace(operator, given, peek(keys_from(generator)))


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
            if observers and is_default:
                notify_observers()
            if record.tracers and args[0] is not per_thread.tensor:
                _trace_torchs(
                    operator, dispatcher.by_name(operator, args, kwargs), kwargs.get("generator")
                )
            if is_default and not args[0].is_cpu:
                return _as_on_cpu(operator, *args)
            if not args[0].is_cpu:
                notices.not_reproduced(_GPU_SEED)
            # Keys and the seeds of workers are taken in this way, so it stays torch's.
            return original_kernel(dispatch_keys, *args, **kwargs)
        if draw and is_default:
            out = {"out": kwargs["out"]} if "out" in kwargs else {}
            try:
                if (result := draw(HIDDEN_KEYS, *args, **out)) is not NotImplemented:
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


def _refuse_capture(operator: Any, *tensors: Tensor) -> None:
    if any(capturing(each.device) for each in tensors):
        raise RuntimeError(
            f"under fastnoise.install, this call of {operator} draws on the CPU, so each replay of"
            " this CUDA graph would repeat the noise; draw outside the graph, or call"
            " fastnoise.uninstall()"
        )


def _as_on_cpu(operator: Any, tensor: Tensor, *args: Any) -> Tensor:
    _refuse_capture(operator, resized(tensor, tensor.shape))
    values = dispatcher.on_cpu(operator)(torch.empty_like(tensor, device="cpu"), *args)
    return upload(tensor, values)


def _general(operator: Any, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dispatcher.by_name(operator, args, kwargs)
    generator = given.pop("generator", None)
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    kind = next((each.device.type for each in tensors.values() if not each.is_cpu), "cpu")
    if _is_idle(given, tensors):
        return original(*args, **kwargs)
    if generator is not None and generator.device.type != kind:
        raise RuntimeError(
            f"Expected a '{kind}' device type for generator but found '{generator.device.type}'"
        )
    if stays_torchs(generator):
        if record.tracers:
            _trace_torchs(operator, given, generator)
        return original(*args, **kwargs)
    keys = keys_from(generator)
    if draw := row_of(operator.name()).draw:
        with contextlib.suppress(Refusal):
            result = dispatcher.call(functools.partial(draw, keys), operator, given)
            return original(*args, **kwargs) if result is NotImplemented else result
    _refuse_capture(operator, *tensors.values())
    return fallback.draw(keys, operator, given)


def _is_idle(given: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """Whether the call draws nothing, and so takes no key."""
    if "noise" in given and not given.get("training"):
        return True
    return given.get("n") == 0 or any(not t.numel() for name, t in tensors.items() if name != "out")


def warning(operator: Any, original_kernel: Kernel) -> Kernel:
    """For a draw that stays torch's."""

    def kernel(dispatch_keys: Any, *args: Any, **kwargs: Any) -> Any:
        return warned(operator, functools.partial(original_kernel, dispatch_keys), *args, **kwargs)

    return kernel


def warned(operator: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    rate = _place_of_rate(operator)
    has_no_dropout = rate is not None and not (
        any(args[rate : rate + 1]) or kwargs.get("dropout_p")
    )
    if not has_no_dropout and draws(*modes.describe(operator, args, kwargs), args):
        notices.not_reproduced(row_of(operator.name()).warning)
    return original(*args, **kwargs)


@functools.cache
def _place_of_rate(operator: Any) -> int | None:
    names = dispatcher.parameters(operator)
    return next((names.index(each) for each in ("dropout_p", "dropout") if each in names), None)
