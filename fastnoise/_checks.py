"""Argument checks. Each error names the argument, the value it got and the way out."""

import functools
import math
import numbers
import operator
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ._stream import END

REAL = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOATING = (*REAL, torch.complex64, torch.complex128)


def integer(name: str, value: Any, lowest: int, highest: int) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer; got {value!r}")
        value = operator.index(value)
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}; got {value}")
    return cast(int, value)


def word(name: str, value: Any) -> int:
    """A seed or stream in torch's range. A negative one means its two's complement, as in torch."""
    return integer(name, value, -(2**63), 2**64 - 1) % 2**64


def state(value: Any, version: int, names: Collection[str] | None = None) -> None:
    """What a state_dict() of this `version` returned, with these keys if they are given."""
    if not isinstance(value, Mapping):
        raise TypeError(f"state must come from state_dict(); got {type(value).__name__}")
    if value.get("version") != version:
        raise ValueError(
            f"the state has version {value.get('version')!r}, but this fastnoise knows only version"
            f" {version}; if a later release saved it, upgrade"
        )
    if names is not None and set(value) != set(names):
        raise ValueError(f"state must hold {', '.join(names)}; got {list(value)}")


def window(offset: int, count: int) -> None:
    if offset + count > END:
        raise ValueError(
            f"{count} positions from offset {offset} would end past 2**63, where the stream ends;"
            " use a lower offset or another stream"
        )


def number(name: str, value: Any, *, finite: bool = True) -> float:
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a real number; got {type(value).__name__}")
        try:
            value = float(value)
        except OverflowError:
            raise ValueError(f"{name} is too large for a float; got {value}") from None
    if not (-math.inf < value < math.inf if finite else value == value):
        raise ValueError(f"{name} must be {'finite' if finite else 'a number'}; got {value}")
    return float(value)


def sigma(value: Any) -> float:
    checked = number("sigma", value)
    if checked < 0:
        raise ValueError(f"sigma must not be negative; got {checked}")
    return checked


def parameter(name: str, value: Tensor, targets: list[Tensor]) -> None:
    """A sigma or mean that is a tensor."""
    if value.is_complex() or value.dtype == torch.bool or not _is_dense(value):
        raise TypeError(f"{name} must be a dense, real tensor; got {value.dtype}, {value.layout}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but no gradient would reach it; pass {name}.detach(), or use"
            " fastnoise.Normal(...).rsample()"
        )
    for target in targets:
        if value.device != target.device and not (value.is_cpu and value.dim() == 0):
            raise ValueError(f"{name} is on {value.device}; move it to {target.device}")
        pairs = zip(reversed(value.shape), reversed(target.shape), strict=False)
        if value.dim() > target.dim() or any(have != 1 and have != want for have, want in pairs):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, which does not broadcast to the tensor's"
                f" {tuple(target.shape)}"
            )


def rows(generators: int, tensor: Tensor, what: str) -> None:
    if tensor.shape[:1] != (generators,):
        raise ValueError(
            f"got {generators} generators for a {what} of shape {tuple(tensor.shape)}; give one"
            " for each row of dimension 0"
        )


def sigma_values(value: Tensor) -> None:
    """Only on the CPU: looking at a GPU's tensor would make the host wait for it."""
    if value.is_cpu and value.numel():
        for extreme in value.detach().aminmax():
            sigma(extreme.item())


def tensors(target: Any, dtypes: tuple[torch.dtype, ...]) -> list[Tensor]:
    """A tensor, or an iterable of them, as a list."""
    single = isinstance(target, Tensor) or not isinstance(target, Iterable)
    if isinstance(target, (set, frozenset)):
        raise TypeError("a set has no fixed order, so its noise could not be repeated; pass a list")
    found = [target] if single else list(target)
    if not found and isinstance(target, Iterator):
        message = "the iterator gave no tensors; if it was used before, keep a list of them instead"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    for tensor in found:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"expected a tensor or an iterable of them; got {type(tensor).__name__}"
            )
        if tensor.dtype not in dtypes:
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise TypeError(f"the dtype must be one of {names}; got {tensor.dtype}")
        if not _is_dense(tensor):
            kind = "nested" if tensor.is_nested else tensor.layout
            raise TypeError(f"the tensor must be dense; got a {kind} one. Fill its values instead")
    return found


def _is_dense(tensor: Tensor) -> bool:
    # Dynamo admits no sparse tensor, and may not ask for a layout while it traces a backward.
    strided = torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided
    return strided and not tensor.is_nested and not tensor.is_quantized


def in_memory(tensor: Tensor) -> bool:
    """Whether its values are the bytes at its address, which no fake or wrapper tensor's are."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def writable(tensor: Tensor) -> None:
    """What torch's own in-place operations demand."""
    if tensor.requires_grad and torch.is_grad_enabled():
        base = tensor if tensor._base is None else tensor._base
        if tensor.is_leaf or base.is_leaf:
            raise ValueError(
                "the tensor is a leaf that requires grad, or a view of one; write to it under"
                " torch.no_grad()"
            )
        autograd = torch._C._autograd
        if base is not tensor and autograd._get_creation_meta(tensor).name != "DEFAULT":
            raise ValueError(
                "autograd forbids writing to this view (it came from split, unbind, a custom"
                " Function or no_grad); clone it first"
            )
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(
            "the tensor is an inference tensor; use torch.inference_mode(), or clone it"
        )
    unshared(tensor)


def unshared(tensor: Tensor) -> None:
    if not tensor.is_contiguous() and _overlaps(tensor.shape, tensor.stride()):
        raise ValueError(
            f"the tensor's elements share memory, as in an expanded view (shape"
            f" {tuple(tensor.shape)}, strides {tensor.stride()}); clone it first"
        )


def _overlaps(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    dims = sorted((stride, size) for stride, size in zip(strides, sizes, strict=True) if size > 1)
    reach, tangled = 0, 0
    for d, (stride, size) in enumerate(dims):
        if stride <= reach:
            tangled, room = d + 1, reach + stride * (size - 1) + 1
        reach += stride * (size - 1)
    if not tangled:
        return False
    if dims[0][0] == 0 or math.prod(size for _, size in dims[:tangled]) > room:
        return True
    # Interleaved strides, which only as_strided makes: count the addresses.
    steps = (torch.arange(size, device="cpu") * stride for stride, size in dims[:tangled])
    offsets = functools.reduce(lambda a, b: (a[:, None] + b).flatten(), steps)
    return len(offsets.unique()) < len(offsets)
