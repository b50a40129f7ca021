"""Normal values, written over a tensor or added to it."""

import math
from typing import Any, SupportsIndex, cast

import torch
from torch import Tensor

from .. import _C, _checks
from .._backends.job import DTYPE_CODES, working_type
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._keys.source import Generators
from .arguments import Device, Seed, Size, Target, allocate, allocate_like
from .bounds import too_large
from .sums import add_from_table


def _check(sigma: Any, mean: Any) -> Scalars:
    return _checks.bounded("sigma", sigma), _checks.number("mean", mean)


def _constants(dtype: torch.dtype, sigma: float, mean: float) -> Scalars:
    scale, shift = _C.normal_constants(NORMAL.code, DTYPE_CODES[dtype], sigma, mean)
    if math.isinf(scale) or math.isinf(shift):
        name, value = ("sigma", sigma) if math.isinf(scale) else ("mean", mean)
        raise too_large(working_type(dtype), name, value)
    return scale, shift


def _check_add(sigma: Any, alpha: Any) -> Scalars:
    return _checks.bounded("sigma", sigma), _checks.number("alpha", alpha)


def _add_constants(dtype: torch.dtype, sigma: float, alpha: float) -> Scalars:
    scale, shift = _C.normal_constants(ADD.code, DTYPE_CODES[dtype], sigma, alpha)
    if math.isinf(scale):
        raise too_large(working_type(dtype), "alpha * sigma", alpha * sigma)
    return scale, shift


_SIGMA, _MEAN = Operand("sigma", math.inf), Operand("mean")
NORMAL = Operation(
    "normal", _checks.FLOATING, _check, _constants, (_SIGMA, _MEAN), graph_flag=False
)
ADD = Operation("add", _checks.FLOATING, _check_add, _add_constants, (_SIGMA,), title="add_normal")
# For distributions, where validate_args decides which values are accepted.
SAMPLE = Operation(
    "normal",
    _checks.FLOATING,
    lambda *given: given,
    _constants,
    (Operand("sigma"), _MEAN),
    detaches_operands=True,
    graph_flag=True,
)


def normal_(
    tensor: Target,
    sigma: float | Tensor = 1.0,
    *,
    mean: float | Tensor = 0.0,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Fills `tensor` with `mean + sigma * z`, and returns it.

    The second argument is sigma, unlike in `torch.nn.init.normal_`. `sigma` and `mean` may be
    tensors that broadcast. `tensor` may be an iterable of tensors, taking consecutive positions.

    The key comes from `generator`, which moves on (a list gives one to each row of dimension 0);
    or from `seed` and `offset`, which hold no state; or else from torch's generator.

    >>> fastnoise.normal_(torch.empty(2), 0.1, seed=12345)
    tensor([ 0.0916, -0.0894])
    """
    return fill(tensor, NORMAL, (sigma, mean), (generator, seed, offset))


def add_normal_(
    tensor: Target,
    sigma: float | Tensor = 1.0,
    *,
    alpha: float | Tensor = 1.0,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
    rounding_seed: Seed = None,
) -> Target:
    """Adds `alpha * sigma * z` to `tensor` in one pass, and returns it.

    Each add rounds, so subtracting the same noise does not restore the old bits; use `perturbed`
    for that. Noise below half a step of the dtype vanishes (in bfloat16, below about 1/512 of the
    value), unless `rounding_seed` is given. A 16-bit result is then rounded as by
    `copy_stochastic_`. That seed must be new at each call, and equal on replicas.

    `alpha` may be a tensor with no dimensions, which on a GPU the host does not read. `generator`,
    `seed` and `offset` are as in `normal_`.

    >>> fastnoise.add_normal_(torch.ones(2), 0.1, alpha=-1, seed=12345)
    tensor([0.9084, 1.0894])
    """
    keys = generator, seed, offset
    if rounding_seed is None and (type(alpha) is float or not isinstance(alpha, Tensor)):
        return fill(tensor, ADD, (sigma, alpha), keys)
    return cast(Target, add_from_table(tensor, sigma, alpha, rounding_seed, keys))


def randn(
    *sizes: Size,
    size: Size | None = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """A new tensor of standard normal values.

    The shape is `sizes` or `size`. `dtype`, `device` and `requires_grad` are as in torch.
    `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.randn(2, seed=12345, offset=10239)
    tensor([-2.1069, -1.4075])
    """
    out = allocate(sizes, dtype, device, size)
    out = fill(out, NORMAL, (1.0, 0.0), (generator, seed, offset), new=True)
    return out.requires_grad_() if requires_grad else out


def randn_like(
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
    """As `randn`, shaped like `input`. The values do not depend on its memory layout.

    `dtype`, `device`, `requires_grad` and `memory_format` are as in torch. `generator`, `seed` and
    `offset` are as in `normal_`.
    """
    out = allocate_like(input, dtype, device, memory_format)
    out = fill(out, NORMAL, (1.0, 0.0), (generator, seed, offset), new=True)
    return out.requires_grad_() if requires_grad else out
