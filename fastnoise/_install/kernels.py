"""The kernels that `install` registers. Each is made from an operator and torch's own kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._backends.job import working_type
from .._C import fill_kernel, randperm_kernel, shortcut
from .._engine.tensors import is_dense
from .._operations import dropout as dropouts
from .._operations.permutation import SORT_KEYS
from .._patch.strict import draws
from .._torch import dispatcher, modes, tracing
from .._torch.devices import capturing, upload
from .._torch.dispatcher import Kernel
from .._torch.tensors import in_memory, is_dtensor, is_stand_in
from . import fallback, notices, seeding
from .draws import FILLS, draw_of
from .keys import keyed

_WAYS_OUT = {
    "attention": (
        "dropout inside a fused attention kernel depends on the device; run it under"
        " torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or set the attention's dropout to 0"
    ),
    "rnn": (
        "dropout inside a fused recurrent kernel depends on the device; run it under"
        " torch.backends.cudnn.flags(enabled=False), or put nn.Dropout between single layers"
    ),
}
_GPU_SEED = (
    "an unbounded random_ from a GPU's torch.Generator depends on the device; give it bounds. If it"
    " is cuDNN that seeds the dropout of a recurrent layer in this way, run the layer under"
    " torch.backends.cudnn.flags(enabled=False)"
)


def drawing(operator: Any, torchs: Kernel) -> Kernel:
    """For fastnoise's own draws and the fallback's, on every device."""
    draw, dense, events = draw_of(operator), dispatcher.is_dense, seeding.events
    unbounded = operator.name() in ("aten::random_", "aten::random_.from")
    plain = draw is not None and "rrelu" not in operator.name()  # No generator among its `args`.
    # torch lets only Bernoulli's probabilities lie on another device than the result.
    one_device = dispatcher.tensor_count(operator) > 1 and "bernoulli" not in operator.name()

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if not dense[keys.raw_repr()]:  # Sparse and nested tensors come back with their values.
            return torchs(keys, *args, **kwargs)
        if one_device:
            _require_one_device(operator, *args, *kwargs.values())
        if unbounded and args[0].dtype is torch.int64 and (len(args) < 3 or args[2] is None):
            if events and kwargs.get("generator") is None:
                seeding.check()
            if args[0].is_cpu:  # Keys and the seeds of workers are taken in this way.
                return torchs(keys, *args, **kwargs)
            if kwargs.get("generator") is None:
                return _as_on_cpu(operator, *args)
            notices.not_reproduced(_GPU_SEED)
            return torchs(keys, *args, **kwargs)
        if plain and kwargs.get("generator") is None:
            out = {"out": kwargs["out"]} if "out" in kwargs else {}
            try:
                if (result := keyed(draw, args, out)) is not NotImplemented:  # type: ignore[arg-type]
                    return result
            except (TypeError, ValueError):
                pass  # No key was taken.
            except RuntimeError:
                _refuse_capture(operator, *args, *kwargs.values())
                raise
        return _general(operator, functools.partial(torchs, keys), args, kwargs)

    return kernel


def filling(operator: Any, torchs: Kernel) -> Kernel:
    """As `drawing`, but quicker: it is handed no dispatch keys, and tries the shortcut first."""
    (operation, defaults, reverse), general = FILLS[operator.name()], drawing(operator, torchs)

    @tracing.uncompiled
    def kernel(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *defaults[len(args) :])
        call = tensor, operation, given[::-1] if reverse else given, None, None, 0, True, None, None
        if kwargs or None in given or keyed(shortcut, call, kwargs) is None:
            return general(dispatcher.keys_of(tensor), tensor, *args, **kwargs)
        return tensor

    return fill_kernel(kernel, operation, defaults, reverse)


def permuting(operator: Any, torchs: Kernel) -> Kernel:
    """As `filling`, for randperm, which an augmentation calls for three or four numbers."""
    general = drawing(operator, torchs)

    @tracing.uncompiled
    def kernel(n: int, **kwargs: Any) -> Any:
        return general(dispatcher.keys_of(kwargs["out"]), n, **kwargs)

    return randperm_kernel(kernel, SORT_KEYS)


def _require_one_device(operator: Any, *arguments: Any) -> None:
    if len(devices := {each.device for each in arguments if isinstance(each, Tensor)}) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {operator} got"
            f" {' and '.join(sorted(map(str, devices)))}"
        )


def _refuse_capture(operator: Any, *arguments: Any) -> None:
    if any(isinstance(each, Tensor) and capturing(each.device) for each in arguments):
        raise RuntimeError(
            f"under fastnoise.install, {operator} takes its key on the host, so each replay of this"
            " CUDA graph would repeat the noise; draw outside the graph, call fastnoise's own"
            " function with generator=fastnoise.Generator(seed), or call fastnoise.uninstall()"
        ) from None


def _as_on_cpu(operator: Any, tensor: Tensor, *args: Any) -> Tensor:
    _refuse_capture(operator, tensor)
    values = dispatcher.on_cpu(operator)(torch.empty_like(tensor, device="cpu"), *args)
    return upload(tensor, values)


def _general(operator: Any, torchs: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dispatcher.by_name(operator, args, kwargs)
    generator = given.pop("generator", None)
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    device = next(
        (each.device for each in tensors.values() if not each.is_cpu), torch.device("cpu")
    )
    if _is_idle(given, tensors):
        return torchs(*args, **kwargs)
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(
            f"Expected a '{device.type}' device type for generator but found"
            f" '{generator.device.type}'"
        )
    _refuse_capture(operator, *tensors.values())
    if draw := draw_of(operator):
        try:
            result = keyed(dispatcher.call, (draw, operator, given), {}, generator)
            return torchs(*args, **kwargs) if result is NotImplemented else result
        except (TypeError, ValueError):
            pass
    before = (source := generator or torch.default_generator).get_state()
    try:
        return keyed(fallback.draw, (operator, given), {}, generator)
    except Exception:
        source.set_state(before)
        raise


def _is_idle(given: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """Whether the call draws nothing, and so takes no key."""
    if "noise" in given and not given.get("training"):
        return True
    return given.get("n") == 0 or any(not t.numel() for name, t in tensors.items() if name != "out")


def dropout(operator: Any, torchs: Kernel) -> Kernel:
    """It runs above autograd, and so need not store a mask."""
    inplace = bool(dispatcher.written(operator))

    def kernel(keys: Any, input: Tensor, p: float, train: bool) -> Any:
        if not (train and 0 < p <= 1 and input.dtype in _checks.REAL and is_dense(input)):
            return torchs(keys, input, p, train)
        plain = in_memory(input) and not input.is_meta
        if (plain or is_dtensor(input)) and tracing.eager():
            try:
                return keyed(dropouts.dropout, (input, p, True, inplace), {})
            except (TypeError, ValueError):
                pass
            except RuntimeError:
                _refuse_capture(operator, input)
                raise
        elif tracing.transformed():  # vmap may scale the input itself, in the input's dtype.
            wide = input.to(working_type(input.dtype))
            result = torch.native_dropout(wide, p, True)[0].to(input.dtype)
            return input.copy_(result) if inplace else result
        elif plain or is_stand_in(input):  # A mode or a trace expects one of torch's operators.
            result = torch.native_dropout(input, p, True)[0]
            return input.copy_(result) if inplace else result
        return torchs(keys, input, p, train)

    return kernel


def warning(operator: Any, torchs: Kernel) -> Kernel:
    """For a draw that stays torch's."""
    names, name = dispatcher.parameters(operator), operator.name()
    rate = next((names.index(each) for each in ("dropout_p", "dropout") if each in names), None)
    message = next(
        (text for word, text in _WAYS_OUT.items() if word in name),
        f"{operator} is not covered, so its values depend on the device; avoid it, or draw its"
        " noise with another operator",
    )

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        off = rate is not None and not any(args[rate : rate + 1])  # Quickly, as it is usual.
        if not off and draws(*modes.describe(operator, args, kwargs), args):
            notices.not_reproduced(message)
        return torchs(keys, *args, **kwargs)

    return kernel
