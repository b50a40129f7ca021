"""torch's own rules for a call's arguments, which `patch` and `install` keep."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .. import _checks
from .._engine.tensors import is_expanded
from .._errors import Refusal
from .._torch.devices import assert_later, capturing
from .._torch.stack import warn
from .._torch.tensors import in_memory
from .._torch.tracing import traced
from .._trace import record
from .uniform import UNIFORM

# Tagged as random, but they draw nothing from torch.
_NOT_DRAWS = ("aten::_fused_sdp_choice", "aten::_nested_tensor_softmax_with_shape", "fastnoise::")


def check_std(std: Tensor) -> Tensor:
    if std.is_complex():
        raise RuntimeError(f"normal expects a real std; got {std.dtype}")
    if in_memory(std) and not std.is_meta and not traced() and std.numel():
        message, least = "normal expects all elements of std >= 0.0", std.min()
        if std.is_cuda:
            assert_later(least >= 0, message)
        elif not (capturing(std.device) or least >= 0):
            raise RuntimeError(f"{message}; got {least.item()}")
    return std


def result_of_normal(mean: Any, std: Any, out: Tensor | None) -> Tensor:
    """The tensor that `torch.normal` fills when `mean` or `std` is a tensor."""
    first = mean if isinstance(mean, Tensor) else std
    shape = first.shape
    if isinstance(std, Tensor):
        if std.shape != shape:
            shape = torch.broadcast_shapes(shape, std.shape)
    elif out is not None:  # With a number for std, torch broadcasts to `out`.
        shape = torch.broadcast_shapes(shape, out.shape)
    if out is not None:
        return resized(out, shape, warns=True)
    if first.shape == shape:  # This keeps a DTensor's sharding.
        return torch.empty_like(first, memory_format=torch.contiguous_format)
    return cast(Tensor, first.new_empty(shape))


def uniform_with(fill: Callable[..., Tensor], tensor: Tensor, low: float, high: float) -> Tensor:
    """torch's `uniform_`, by calls of `fill(tensor, operation, *arguments)`.

    torch accepts bounds with no value of the dtype between them, and then writes `low`.
    """
    try:
        return fill(tensor, UNIFORM, low, high)
    except Refusal:
        if tensor.dtype not in _checks.FLOATING or not low <= high:
            raise
        if max(-low, high, high - low) > torch.finfo(tensor.dtype).max:
            raise
    fill(tensor, UNIFORM, 0.0, 1.0)  # So the later noise does not depend on these bounds.
    record.uncovered("a draw's arguments did not suit its dtype, and were applied afterwards")
    return tensor.fill_(complex(low, low) if tensor.is_complex() else low)


def resized(out: Tensor, shape: Sequence[int], warns: bool = False) -> Tensor:
    """Makes a tensor ready to be written, or raises. Call it before the key is taken."""
    if out.shape == shape:
        if is_expanded(out):
            raise RuntimeError(
                "more than one element of the written-to tensor refers to a single memory location;"
                " clone it first"
            )
        return out
    if warns and out.numel():
        warn(
            f"An output with one or more elements was resized, from {list(out.shape)} to"
            f" {list(shape)}. torch deprecates that; resize it to 0 elements first",
            UserWarning,
        )
    return out.resize_(shape)


def draws(name: str, given: dict[str, Any], args: Any) -> bool:
    """Whether this call of a random operator takes any noise that depends on the device."""
    if name.startswith(_NOT_DRAWS):
        return False
    if args and isinstance(first := args[0], Tensor):
        if first.is_meta or not first.numel():
            return False
        # fastnoise's default key and a DataLoader's seeds: the same on every machine.
        unbounded = name == "aten::random_" and given.get("to") is None
        if unbounded and first.is_cpu and first.dtype == torch.int64 and first.numel() <= 2:
            return False
    if 0 in given.get("size", ()) or given.get("device") == torch.device("meta"):
        return False
    if given.get("train", given.get("training")) is False or given.get("num_layers") == 1:
        return False
    if "dropout" in name and given.get("p") in (0, 1):
        return False
    return given.get("dropout_p", given.get("dropout")) != 0
