"""Permutations: the order of one sort key for each element."""

from typing import SupportsIndex

import torch
from torch import Tensor

from .. import _C, _checks
from .._engine.fill import fill
from .._engine.operation import Operation
from .._errors import RefusedTypeError, RefusedValueError
from .._keys.generator import Generator
from .._keys.source import rows_of
from .._torch import tracing
from .._torch.tensors import in_memory
from .arguments import Device, Seed

SORT_KEYS = Operation("permutation", (torch.int64,), lambda: (), lambda dtype: (), title="randperm")


def randperm(
    n: SupportsIndex,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    generator: Generator | None = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """The integers 0 to `n - 1` in random order, as int64 by default. It uses `n` positions.

    `dtype`, `device` and `requires_grad` are as in torch. `generator`, `seed` and `offset` are as
    in `normal_`.

    >>> sorted(fastnoise.randperm(5).tolist())
    [0, 1, 2, 3, 4]
    """
    if not ((type(n) is int and 0 <= n < 2**63) or isinstance(n, torch.SymInt)):
        n = _checks.integer("n", n, 0, 2**63 - 1)
    if (generator is not None or seed is not None) and rows_of(generator, seed, offset) is not None:
        raise RefusedTypeError(
            "randperm takes one generator or seed, not a list; call it once for each"
        )
    if dtype is not None or requires_grad:
        _check_dtype(n, torch.int64 if dtype is None else dtype, requires_grad)
    if device is None and type(n) is int:
        keys = torch.empty(n, dtype=torch.int64)  # torch parses this form most quickly.
    else:
        keys = torch.empty(size=(n,), dtype=torch.int64, device=device)
    out = fill(keys, SORT_KEYS, (), generator, seed, offset, True)
    if tracing.eager() and out.is_cpu and in_memory(out) and n < 2**32:
        _C.argsort(out.data_ptr(), out.numel(), torch.get_num_threads())
    else:
        out = out.argsort(stable=True)
    if dtype is not None:
        out = out.to(dtype)
    return out.requires_grad_() if requires_grad else out


def _check_dtype(n: int | torch.SymInt, dtype: torch.dtype, requires_grad: bool) -> None:
    if dtype not in (*_checks.REAL, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        raise RefusedTypeError(f"dtype must be an integer or real floating-point type; got {dtype}")
    if n - 1 > (2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max):
        raise RefusedValueError(f"{dtype} cannot hold every integer below n={n}; use torch.int64")
    if requires_grad and not dtype.is_floating_point:
        raise RefusedTypeError(f"requires_grad needs a floating-point dtype; got {dtype}")
