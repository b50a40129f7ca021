"""Checks of the tensors that a draw writes and reads."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .. import _C
from .._errors import RefusedTypeError, RefusedValueError
from .._torch.tensors import base, has_version, is_read_only
from .._torch.tracing import is_surely


def operand(name: str, value: Tensor, targets: list[Tensor]) -> None:
    """An argument that is a tensor, with a value for each element."""
    if value.is_complex() or value.dtype == torch.bool or not is_dense(value):
        raise RefusedTypeError(
            f"{name} must be a dense, real tensor; got {value.dtype}, {value.layout}"
        )
    if value.requires_grad and torch.is_grad_enabled():
        raise RefusedValueError(
            f"{name} requires grad, but no gradient would reach it; pass {name}.detach(), or use"
            " fastnoise.Normal(...).rsample()"
        )
    for target in targets:
        if value.device != target.device and not (value.is_cpu and value.dim() == 0):
            raise RefusedValueError(f"{name} is on {value.device}; move it to {target.device}")
        if not broadcasts(value.shape, target.shape):
            raise RefusedValueError(
                f"{name} has shape {tuple(value.shape)}, which does not broadcast to the tensor's"
                f" {tuple(target.shape)}"
            )


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(
        is_surely(have == 1) or have == want for have, want in pairs
    )


def items(target: Any) -> list[Any]:
    """What was given as a tensor or an iterable of them, as a list. `listed` also checks each."""
    single = isinstance(target, Tensor) or not isinstance(target, Iterable)
    if not isinstance(target, Tensor) and hasattr(target, "__array__"):
        raise RefusedTypeError(
            f"expected a tensor; got a {type(target).__name__}. To fill a NumPy array in place,"
            " pass torch.from_numpy(array)"
        )
    if isinstance(target, (set, frozenset)):
        raise RefusedTypeError(
            "a set has no fixed order, so its noise could not be repeated; pass a list"
        )
    may_be_used = not isinstance(target, (Tensor, list, tuple)) and _may_be_used_up(target)
    found = [target] if single else list(target)
    if not found and may_be_used:
        raise RefusedValueError(
            "the iterator gave no tensors, as if it had been used before; pass a list of them"
        )
    return found


def listed(target: Any, dtypes: tuple[torch.dtype, ...] | None) -> list[Tensor]:
    """A tensor, or an iterable of them, as a list. With no `dtypes`, any will do."""
    found = items(target)
    for tensor in found:
        if not isinstance(tensor, Tensor):
            hint = ". Pass its parameters()" if isinstance(target, torch.nn.Module) else ""
            raise RefusedTypeError(
                f"expected a tensor or an iterable of them; got {type(tensor).__name__}{hint}"
            )
        if dtypes is not None and tensor.dtype not in dtypes:
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
            raise RefusedTypeError(f"the dtype must be one of {names}; got {tensor.dtype}")
        if not is_dense(tensor):
            kind = "nested" if tensor.is_nested else tensor.layout
            raise RefusedTypeError(
                f"the tensor must be dense; got a {kind} one. Fill its values instead"
            )
    return found


def returned(target: Any, tensors: list[Tensor]) -> Any:
    """What a draw returns: its target, or the `listed` tensors if that may have been used up."""
    return target if isinstance(target, (Tensor, list, tuple)) else tensors


def _may_be_used_up(iterable: Any) -> bool:
    """A fresh generator may be empty, as the parameters of a ReLU are."""
    if torch.compiler.is_dynamo_compiling() or not isinstance(iterable, Iterator):
        return False
    return not inspect.isgenerator(iterable) or iterable.gi_frame is None


def is_dense(tensor: Tensor) -> bool:
    # Dynamo admits no sparse tensor, and may not ask for a layout while it traces a backward.
    strided = torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided
    return strided and not tensor.is_nested and not tensor.is_quantized


def writable(tensor: Tensor) -> None:
    """What torch's own in-place operations demand."""
    if hasattr(tensor, "fastnoise_noise"):  # Its address is that of a noisy copy.
        raise RuntimeError("inside fastnoise.perturbed a weight cannot be written; do so after it")
    if tensor.requires_grad and torch.is_grad_enabled():
        if tensor.is_leaf or base(tensor).is_leaf:
            raise RefusedValueError(
                "the tensor is a leaf that requires grad, or a view of one; write to it under"
                " torch.no_grad()"
            )
        if base(tensor) is not tensor and is_read_only(tensor):
            raise RefusedValueError(
                "autograd forbids writing to this view (it came from split, unbind, a custom"
                " Function or no_grad); clone it first"
            )
    if not (torch.is_inference_mode_enabled() or has_version(tensor)):
        raise RefusedValueError(
            "the tensor is an inference tensor; use torch.inference_mode(), or clone it"
        )
    unshared(tensor)


def unshared(tensor: Tensor) -> None:
    if tensor.is_contiguous():
        return
    sizes, strides = tensor.shape, tensor.stride()
    is_symbolic = any(isinstance(each, torch.SymInt) for each in (*sizes, *strides))
    if is_expanded(tensor) if is_symbolic else _C.shares_memory(sizes, strides):
        raise RefusedValueError(
            f"the tensor's elements share memory, as in an expanded view (shape {tuple(sizes)},"
            f" strides {strides}); clone it first"
        )


def is_expanded(tensor: Tensor) -> bool:
    return any(not step and n > 1 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def check_memory(tensor: Tensor) -> None:
    """Raises unless a kernel can safely reach all of its elements."""
    address, size, nbytes = tensor.data_ptr(), tensor.itemsize, tensor.untyped_storage().nbytes()
    offset = cast(int, tensor.storage_offset())
    if not _C.is_backed(address, tensor.shape, tensor.stride(), size, offset, nbytes):
        raise RefusedValueError(
            f"a tensor of shape {tuple(tensor.shape)} has no memory behind some of its elements"
            f" (was its storage freed or resized? It holds {nbytes} bytes); allocate it"
        )
    if address % size and not tensor.is_cpu:
        raise RefusedValueError("on a GPU a tensor must be aligned to its elements; clone it first")
