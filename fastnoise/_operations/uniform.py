"""Uniform values."""

import functools
import math
from typing import SupportsIndex

import torch
from torch import Tensor

from .. import _checks
from .._backends.job import working_type
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._keys.source import Generators
from .arguments import Device, Seed, Size, Target, allocate, allocate_like
from .bounds import fits, not_empty, ordered, rounded


@functools.lru_cache(maxsize=256)
def _constants(dtype: torch.dtype, low: float, high: float) -> Scalars:
    dtype, real = dtype.to_real(), working_type(dtype)
    width = fits(real, "high - low", fits(dtype, "high", high) - fits(dtype, "low", low))
    # Below `high` as the dtype holds it, since that is what torch compares with.
    highest = rounded(dtype, rounded(dtype, rounded(real, high, round), round), round, below=True)
    lowest = rounded(dtype, low, math.ceil)
    not_empty(dtype, low, high, lowest, highest)
    return width, low + 0.0, lowest, highest


UNIFORM = Operation("uniform", _checks.FLOATING, ordered, _constants)
# For torch's rrelu: uniform values where the input is at most 0, and 1 elsewhere.
SLOPES = Operation(
    "slopes",
    _checks.REAL,
    ordered,
    _constants,
    (Operand("input"),),
    detaches_operands=True,
    title="uniform",
)


def uniform_(
    tensor: Target,
    low: float = 0.0,
    high: float = 1.0,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Fills `tensor` with uniform values, `low <= x < high` in every dtype.

    `generator`, `seed` and `offset` are as in `normal_`.

    >>> bool(fastnoise.uniform_(torch.empty(10000, dtype=torch.bfloat16)).max() < 1)
    True
    """
    return fill(tensor, UNIFORM, (low, high), (generator, seed, offset))


def rand(
    *sizes: Size,
    size: Size | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """A new tensor of uniform values, `0 <= x < 1`.

    The shape is `sizes` or `size`. `dtype`, `device` and `requires_grad` are as in torch.
    `generator`, `seed` and `offset` are as in `normal_`.
    """
    out = allocate(sizes, dtype, device, size)
    out = fill(out, UNIFORM, (0.0, 1.0), (generator, seed, offset), new=True)
    return out.requires_grad_() if requires_grad else out


def rand_like(
    input: Tensor,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """As `rand`, shaped like `input`. The values do not depend on its memory layout.

    `dtype`, `device`, `requires_grad` and `memory_format` are as in torch. `generator`, `seed` and
    `offset` are as in `normal_`.
    """
    out = allocate_like(input, dtype, device, memory_format)
    out = fill(out, UNIFORM, (0.0, 1.0), (generator, seed, offset), new=True)
    return out.requires_grad_() if requires_grad else out
