"""The commonest draws, done in csrc/quick.cpp: plain, contiguous tensors of one dtype and device.

Whatever is unusual or wrong it declines, having changed nothing, and leaves to _fill.py.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _backends, _keys
from ._backends.job import DTYPE_CODES, SMALL
from ._C import quick, set_quick
from ._checks import REAL
from ._generator import Generator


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
    return not is_dynamo_compiling() and quick(tensor, op, sigma, b, generator, seed, offset, False)


def fill_new(
    tensor: Tensor, op: int, sigma: Any, b: Any, generator: Any, seed: Any, offset: Any
) -> bool:
    """As `fill`, for a caller that has seen `eager()` and has just made the contiguous tensor."""
    return quick(tensor, op, sigma, b, generator, seed, offset, True)


def _gpu_launcher(
    index: int,
    op: int,
    dtype: int,
    constants: tuple[float, float],
    spans: tuple[int, ...],
    stateful: int,
) -> Callable[..., None] | None:
    """A function of the key alone, if the cuda back end's kernel is loaded and checked."""
    small = len(spans) == 3 and spans[2] < SMALL
    kernel = _backends.checked_cuda.get((index, op, dtype, small))
    if kernel is None or index != torch._C._cuda_getDevice():
        return None
    if stateful and torch._C._cuda_isCurrentStreamCapturing():
        return None
    dims = ((spans[2], 1, 1, 0, 0, 0),) if small else ()
    job: Any = op, dtype, constants, spans, dims, 0, 0, 0, 0
    return functools.partial(kernel, job)


_NAMES = (
    "is_contiguous requires_grad is_inference is_neg is_nested is_cpu is_cuda get_device"
    " dtype numel data_ptr _current_level generator _take"
)
# In the order of `Known` in csrc/quick.cpp.
set_quick(
    (
        Tensor,
        torch.nn.Parameter,
        Generator,
        {dtype: DTYPE_CODES[dtype] for dtype in REAL},
        forward_ad,
        _keys.per_thread,
        "auto",
        _len_torch_dispatch_stack,
        _is_tracing,
        _are_functorch_transforms_active,
        torch.is_grad_enabled,
        torch.is_inference_mode_enabled,
        _backends.forced.get,
        torch.get_num_threads,
        torch._C._increment_version,
        _keys.default_key,
        _gpu_launcher,
        *map(sys.intern, _NAMES.split()),
    )
)
