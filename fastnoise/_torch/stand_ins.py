"""Tensors that have another's dtype, shape and strides, and no values that could pass for its."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .names import missing, needs

_FEATURE = "perturbed"
# Only torch's builds for CUDA have this, although it serves any device.
CAN_REFUSE_READS = not missing(_FEATURE, "torch._C:_set_storage_data_ptr_access_error_msg")

_nans: "weakref.WeakValueDictionary[torch.device, UntypedStorage]" = weakref.WeakValueDictionary()


def stand_in(like: Tensor, why: str) -> Tensor:
    """Any code that asks for its values raises `why`, also in C++, or else reads NaN.

    In that case the stand-ins on a device share their memory, so ask for the largest first.
    """
    layout = like.shape, like.stride(), like.dtype, like.device
    return _unreadable(*layout, why) if CAN_REFUSE_READS else _not_a_number(*layout)


def span(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> int:
    """How many bytes of memory lie from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize


@needs(_FEATURE, "torch._C:_construct_storage_from_data_pointer")
@functools.lru_cache(4096)
def _unreadable(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, why: str
) -> Tensor:
    size = span(shape, strides, dtype)
    storage: Any = torch._C._construct_storage_from_data_pointer(0, device, size)
    tensor = _over(storage, shape, strides, dtype)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, why)
    return tensor


@needs(_FEATURE, "torch._C:_set_throw_on_mutable_data_ptr")
def _not_a_number(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A write raises. A value with every bit set is NaN in each floating-point dtype."""
    size, storage = span(shape, strides, dtype), _nans.get(device)
    if storage is None or storage.nbytes() < size:
        memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
        torch._C._set_throw_on_mutable_data_ptr(memory)
        storage = _nans[device] = memory.untyped_storage()
    return _over(storage, shape, strides, dtype)


def _over(storage: Any, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, strides)
