"""The commonest draws, done in csrc/quick.cpp: plain, contiguous tensors of one dtype and device.

Whatever is unusual or wrong it declines, having changed nothing, and leaves to _fill.py.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _backends, _keys, _tape
from ._backends.job import DTYPE_CODES, SMALL
from ._C import quick, set_quick
from ._checks import REAL
from ._constants import constants
from ._generator import Generator, _lock
from ._torch.devices import capturing


def eager() -> bool:
    """Whether nothing is tracing, transforming or watching torch's operations."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or _are_functorch_transforms_active()
    )


def fill(tensor: Any, op: int, a: Any, b: Any, generator: Any, seed: Any, offset: Any) -> bool:
    """`a` and `b` are the operation's scalars. Returns whether it did the draw."""
    return not is_dynamo_compiling() and quick(tensor, op, a, b, generator, seed, offset, False)


def fill_new(
    tensor: Tensor, op: int, sigma: Any, b: Any, generator: Any, seed: Any, offset: Any
) -> bool:
    """As `fill`, for a caller that has seen `eager()` and has just made the contiguous tensor."""
    return quick(tensor, op, sigma, b, generator, seed, offset, True)


def _capturing(index: int) -> bool:
    """Nothing can capture the default stream, which is quicker to ask about."""
    return bool(torch._C._cuda_getCurrentRawStream(index)) and capturing(
        torch.device("cuda", index)
    )


_METHODS = "is_contiguous is_inference is_neg get_device numel data_ptr storage_offset"
_PROPERTIES = "requires_grad is_nested is_cpu is_cuda dtype"
_NAMES = "_current_level generator redraw words _worker_info _take _cursor _seed _stream _offset"
# In the order of `Known` in csrc/quick.cpp.
KNOWN = (
    Tensor,
    torch.nn.Parameter,
    Generator,
    {dtype: DTYPE_CODES[dtype] for dtype in REAL},
    forward_ad,
    _keys.per_thread,
    torch.utils.data._utils.worker,
    _tape.running,
    _backends.chosen,
    "auto",
    SMALL,
    torch.empty(0, device="cpu"),
    (),
    _len_torch_dispatch_stack,
    _is_tracing,
    _are_functorch_transforms_active,
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch._C._current_graph_task_id,
    _backends.forced.get,
    torch.get_num_threads,
    torch._C._increment_version,
    constants,
    _capturing,
    _lock.__enter__,
    _lock.release,
    *(getattr(torch._C.TensorBase, name) for name in f"{_METHODS} {_PROPERTIES}".split()),
    *map(sys.intern, _NAMES.split()),
)
set_quick(KNOWN)
