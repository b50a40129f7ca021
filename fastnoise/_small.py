"""A small sample with tensor parameters, where making a Plan would cost far more than the fill.

Whatever is unusual or wrong it declines, having changed nothing, and leaves to _fill.py.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _keys
from ._backends.job import DTYPE_CODES, NORMAL, SMALL, Job, Variant, working_type
from ._checks import REAL, in_memory
from ._generator import Generator
from ._plan import _address, _kernel, _views

_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # A parameter's shape and strides.


def sample(
    out: Tensor,
    loc: float | Tensor,
    scale: float | Tensor,
    generator: Any,
    formula: Callable[[Tensor], Tensor] | None = None,
) -> Tensor | None:
    """As `_sampling.draw`, or with a formula `_sampling.recorded`. Call it only if `eager()`."""
    if type(out) is not Tensor or out.is_meta:
        return None
    dtype, device, count = out.dtype, out.device, out.numel()
    if not (0 < count < SMALL and dtype in REAL and type(generator) in (Generator, type(None))):
        return None
    real = working_type(dtype)
    constants, addresses, alive = [1.0, 0.0], [0, 0], []
    layouts: list[_Layout] = [((), ()), ((), ())]
    for i, value in enumerate((scale, loc)):
        if not isinstance(value, Tensor):
            if not abs(value) < 1e18:
                return None
            constants[i] = value
            continue
        if not in_memory(value) or value.layout != torch.strided:
            return None
        if value.dtype in (torch.float16, torch.bfloat16):
            alive.append(value := value.detach().float())
        if value.dtype != real or value.device != device or value.is_neg() or not value.numel():
            return None
        addresses[i], layouts[i] = _address(value), (value.shape, value.stride())
    code = DTYPE_CODES[dtype]
    walks = _walks(out.shape, *layouts)
    kernel = None if walks is None else _kernel(device, Variant(NORMAL, code, True))
    if walks is None or kernel is None:
        return None

    key = _keys.source(generator, None, 0).take(count, {device})
    words = (0, 0, 0, key.data_ptr()) if isinstance(key, Tensor) else (*key, 0)
    if formula is not None:
        kernel(Job(NORMAL, code, (1.0, 0.0), (_address(out), 0, count), *walks[0]), *words)
        out = formula(out).to(dtype).contiguous()  # The kernel is about to assume both.
    spans = _address(out), 0, count
    kernel(Job(NORMAL, code, tuple(constants), spans, *walks[1], *addresses), *words)
    return out


@functools.lru_cache(maxsize=256)
def _walks(shape: tuple[int, ...], *layouts: _Layout) -> tuple[Any, Any] | None:
    """A job's `dims` and `run`, without and with the parameters, if they broadcast."""
    for sizes, _ in layouts:
        pairs = zip(reversed(sizes), reversed(shape), strict=False)
        if len(sizes) > len(shape) or any(have not in (1, want) for have, want in pairs):
            return None
    strides = tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
    plain, jobs = (_views(0, 1, False, shape, strides, None, *given) for given in ((), layouts))
    return ((plain[0].dims, plain[0].run), (jobs[0].dims, jobs[0].run)) if len(jobs) == 1 else None
