"""What the draws share whose parameters are tensors, and that return a new tensor like those."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._engine.operation import Operation, Scalars
from .._engine.tensors import is_dense
from .._errors import RefusedTypeError, RefusedValueError
from .._torch.tensors import is_dtensor
from .._torch.tracing import transformed

Parameter = Tensor | float


def no_scalars() -> Scalars:
    return ()


def result_type(operation: Operation, given: Sequence[Any]) -> torch.dtype:
    """That of the real tensors among an operation's parameters, or else the default dtype."""
    dtypes = []
    for operand, value in zip(operation.operands, given, strict=True):
        if not isinstance(value, Tensor):
            operand.check_number(value)
        elif not is_dense(value) or value.dtype not in (*_checks.REAL, *_checks.INTEGRAL[:5]):
            kind = f"{value.dtype}, {'nested' if value.is_nested else value.layout}"
            raise RefusedTypeError(f"{operand.name} must be a dense, real tensor; got {kind}")
        elif value.is_floating_point():
            dtypes.append(value.dtype)
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.get_default_dtype()


def are_real_tensors(given: Sequence[Any]) -> bool:
    return all(isinstance(each, Tensor) and each.is_floating_point() for each in given)


def as_tensors(given: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """A number goes to the device of the tensors."""
    device = next((each.device for each in given if isinstance(each, Tensor)), None)
    return tuple(
        reduced(each if each.dtype == dtype else each.to(dtype))
        if isinstance(each, Tensor)
        else torch.full((), each, dtype=dtype, device=device)
        for each in given
    )


def reduced(tensor: Tensor) -> Tensor:
    """A DTensor's partial values are reduced."""
    if type(tensor) is Tensor or not is_dtensor(tensor):
        return tensor
    from .._engine import dtensor

    return dtensor.summed(tensor)


def lacks_float64(device: torch.device) -> bool:
    """Apple's GPUs and some of Intel's have none, so a draw that needs it uses the CPU."""
    return device.type in ("mps", "xpu")


def empty_for(tensors: Sequence[Tensor]) -> Tensor:
    """Contiguous room for a result, with the shape that they broadcast to."""
    like, other = tensors[0], tensors[-1]
    if like.shape != other.shape:
        try:
            shape = torch.broadcast_shapes(like.shape, other.shape)
        except RuntimeError:
            shapes = f"{tuple(like.shape)} and {tuple(other.shape)}"
            raise RefusedValueError(f"the parameters' shapes, {shapes}, do not broadcast") from None
        like = other if other.shape == shape else like.expand(shape)
    if transformed():  # Either may be batched.
        like = like + other
    elif like is not other and (is_dtensor(other) or (like.is_cpu and not like.dim())):
        like = like if is_dtensor(like) else other.expand(like.shape)
    return torch.empty_like(like, memory_format=torch.contiguous_format)
