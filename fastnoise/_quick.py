"""The commonest draw, with as little Python as possible: one plain, contiguous, real tensor.

It raises nothing of its own. Whatever is unusual or wrong it declines, having changed nothing,
and leaves to _fill.py.
"""

from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch._C import (
    _are_functorch_transforms_active,
    _increment_version,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ._backends import checked_cuda, forced
from ._backends.job import ADD, DTYPE_CODES, SMALL
from ._C import cpu_fill
from ._checks import REAL
from ._generator import Generator
from ._keys import default_key, per_thread

_CODES = {dtype: DTYPE_CODES[dtype] for dtype in REAL}
_STRIDED = torch.strided
_forced = forced.get


def eager() -> bool:
    """Whether nothing is tracing, transforming or watching torch's operations."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
    )


def fill(tensor: Any, op: int, sigma: Any, b: Any, generator: Any, seed: Any, offset: Any) -> bool:
    """`b` is the mean for NORMAL, and alpha for ADD. Returns whether it did the draw."""
    if (
        eager()
        and (type(tensor) is Tensor or type(tensor) is Parameter)
        and tensor.layout is _STRIDED
        and tensor.is_contiguous()
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not (tensor.is_inference() and not torch.is_inference_mode_enabled())
        and not (tensor.is_neg() or tensor.is_nested)
        and forward_ad._current_level < 0
        and fill_new(tensor, op, sigma, b, generator, seed, offset)
    ):
        _increment_version((tensor,))
        return True
    return False


def fill_new(
    tensor: Tensor, op: int, sigma: Any, b: Any, generator: Any, seed: Any, offset: Any
) -> bool:
    """As `fill`, for a caller that has seen `eager()` and has just made the contiguous tensor."""
    if type(sigma) is not float or type(b) is not float:
        if type(sigma) not in (int, float) or type(b) not in (int, float):
            return False
    # Far inside float32's range, so that neither overflow nor flush-to-zero can matter.
    if not (1e-18 < sigma < 1e18 and -1e18 < b < 1e18):
        return False
    if op == ADD:
        if -1e-18 < b < 1e-18:
            return False
        sigma = float(b) * sigma
    dtype, count, address = _CODES.get(tensor.dtype), tensor.numel(), tensor.data_ptr()
    if dtype is None or not count or not address or type(offset) is not int or _forced() != "auto":
        return False

    dims: tuple[tuple[int, ...], ...] = ()
    if tensor.is_cpu:
        kernel = None
    else:
        if not tensor.is_cuda or address % 8:
            return False
        index, small = tensor.get_device(), count < SMALL
        kernel = checked_cuda.get((index, op, dtype, small))
        if kernel is None or index != torch._C._cuda_getDevice():
            return False
        if seed is None and torch._C._cuda_isCurrentStreamCapturing():
            return False
        if small:
            dims = ((count, 1, 1, 0, 0, 0),)

    if seed is not None:
        if generator is not None or type(seed) is not int:
            return False
        if not (0 <= seed < 2**64 and 0 <= offset <= 2**63 - count):
            return False
        stream = 0
    elif offset:
        return False
    elif type(generator) is Generator:
        seed, stream, offset = generator._take(count)
    elif generator is None and per_thread.generator is None:
        seed, stream, offset = default_key()
    else:
        return False

    job: Any = (op, dtype, (sigma, b), (address, 0, count), dims, 0, 0, 0, 0)
    if kernel is None:
        cpu_fill(0, get_num_threads() if count > 4096 else 1, job, seed, stream, offset, 0)
    else:
        kernel(job, seed, stream, offset, 0)
    return True
