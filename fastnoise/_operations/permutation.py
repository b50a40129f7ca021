"""Permutations: the order of one sort key for each element."""

from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .. import _C, _checks
from .._engine.fill import fill
from .._engine.operation import Operation
from .._errors import RefusedTypeError, RefusedValueError
from .._keys.generator import Generator
from .._keys.source import Keys, rows_of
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
    keys = generator, seed, offset
    if (generator is not None or seed is not None) and rows_of(keys) is not None:
        raise RefusedTypeError(
            "randperm takes one generator or seed, not a list; call it once for each"
        )
    if requires_grad and not (dtype and dtype.is_floating_point):
        raise RefusedTypeError(
            f"requires_grad needs a floating-point dtype; got {dtype or torch.int64}"
        )
    out = permutation(n, dtype, device, keys)
    return out.requires_grad_() if requires_grad else out


def permutation(n: Any, dtype: torch.dtype | None, device: Device, keys: Keys) -> Tensor:
    if dtype is not None:
        _check_dtype(n, dtype)
    if device is None and type(n) is int:
        out = torch.empty(n, dtype=torch.int64)  # torch parses this form most quickly.
    else:
        out = torch.empty(size=(n,), dtype=torch.int64, device=device)
    out = fill(out, SORT_KEYS, (), keys, new=True)
    if tracing.eager() and out.is_cpu and in_memory(out) and n < 2**32:
        _C.argsort(out.data_ptr(), out.numel(), torch.get_num_threads())
    else:
        out = out.argsort(stable=True)
    return out if dtype is None else out.to(dtype)


def _check_dtype(n: int | torch.SymInt, dtype: torch.dtype) -> None:
    if dtype not in (*_checks.REAL, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        raise RefusedTypeError(f"dtype must be an integer or real floating-point type; got {dtype}")
    if n - 1 > (2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max):
        raise RefusedValueError(f"{dtype} cannot hold every integer below n={n}; use torch.int64")
