"""Checks of the tensors that a draw writes and reads."""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import base, has_version, is_read_only


def parameter(name: str, value: Tensor, targets: list[Tensor]) -> None:
    """An argument that is a tensor, with a value for each element."""
    if value.is_complex() or value.dtype == torch.bool or not is_dense(value):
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


def rows(generators: int, tensor: Tensor) -> None:
    if tensor.shape[:1] != (generators,):
        raise ValueError(
            f"got {generators} generators for a tensor of shape {tuple(tensor.shape)}; give one"
            " for each row of dimension 0"
        )


def listed(target: Any, dtypes: tuple[torch.dtype, ...]) -> list[Tensor]:
    """A tensor, or an iterable of them, as a list."""
    single = isinstance(target, Tensor) or not isinstance(target, Iterable)
    if not isinstance(target, Tensor) and hasattr(target, "__array__"):
        raise TypeError(
            f"expected a tensor; got a {type(target).__name__}. To fill a NumPy array in place,"
            " pass torch.from_numpy(array)"
        )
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
        if not is_dense(tensor):
            kind = "nested" if tensor.is_nested else tensor.layout
            raise TypeError(f"the tensor must be dense; got a {kind} one. Fill its values instead")
    return found


def is_dense(tensor: Tensor) -> bool:
    # Dynamo admits no sparse tensor, and may not ask for a layout while it traces a backward.
    strided = torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided
    return strided and not tensor.is_nested and not tensor.is_quantized


def writable(tensor: Tensor) -> None:
    """What torch's own in-place operations demand."""
    if tensor.requires_grad and torch.is_grad_enabled():
        if tensor.is_leaf or base(tensor).is_leaf:
            raise ValueError(
                "the tensor is a leaf that requires grad, or a view of one; write to it under"
                " torch.no_grad()"
            )
        if base(tensor) is not tensor and is_read_only(tensor):
            raise ValueError(
                "autograd forbids writing to this view (it came from split, unbind, a custom"
                " Function or no_grad); clone it first"
            )
    if not (torch.is_inference_mode_enabled() or has_version(tensor)):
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
