"""Gamma, Beta and Dirichlet values. Their gradients are in gamma_gradients.py."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _C, _backends, _checks
from .._backends.job import working_type
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._errors import RefusedValueError
from .._keys.source import NO_NOISE, Generators, Keys, on_behalf_of, rows_of
from .._torch.tensors import has_tangent
from . import gamma_gradients as gradients
from .arguments import Seed
from .bounds import fits
from .parameters import (
    Parameter,
    are_real_tensors,
    as_tensors,
    empty_for,
    lacks_float64,
    no_scalars,
    reduced,
    result_type,
)


def least_value(dtype: torch.dtype) -> float:
    """The floor of these draws. float16's least normal value would make a long row sum past 1."""
    return 2.0**-24 if dtype == torch.float16 else torch.finfo(dtype).tiny


def _positive(dtype: torch.dtype) -> Scalars:
    """The lowest and the highest Gamma value."""
    return least_value(dtype), torch.finfo(dtype).max


def _fraction(dtype: torch.dtype) -> Scalars:
    """The lowest and the highest Beta or Dirichlet value."""
    return least_value(dtype), 1 - torch.finfo(dtype).eps / 2


_operation = functools.partial(Operation, detaches_operands=True)


def _of_concentration(
    name: str,
    dtypes: tuple[torch.dtype, ...],
    bounds: Callable[[torch.dtype], Scalars],
    is_lenient: bool,
    title: str | None = None,
) -> Operation:
    """A lenient one is for `install`. It gives NaN for a bad concentration, and does not raise."""
    highest = None if is_lenient else math.inf
    alpha = Operand("concentration", highest, asserts=not is_lenient, is_parameter=True)

    def constants(dtype: torch.dtype) -> Scalars:
        return *bounds(dtype), float(is_lenient)

    return _operation(
        name, dtypes, no_scalars, constants, (alpha,), graph_flag=is_lenient, title=title
    )


_ALPHAS = tuple(Operand(f"concentration{k}", math.inf, asserts=True) for k in (1, 0))
GAMMA = _of_concentration("gamma", _checks.REAL, _positive, is_lenient=False)
TORCH_GAMMA = _of_concentration("gamma", _checks.REAL, _positive, is_lenient=True)
BETA = _operation(
    "beta", _checks.REAL, no_scalars, lambda d: (*_fraction(d), 1.0), _ALPHAS, graph_flag=True
)
# BETA's draw, with a value x above 1/2 given as x - 1, which keeps its digits for the gradient.
_SIGNED_BETA = _operation(
    "beta", _checks.REAL, no_scalars, lambda _: (-1.0, 1.0, -0.0), _ALPHAS, graph_flag=False
)
# The steps of a Dirichlet draw. csrc/ops/gamma.h explains them.
_LOG_GAMMA = {
    (real, is_lenient): _of_concentration(
        name, (torch.float64,), lambda _: (0.0, 0.0), is_lenient, "dirichlet"
    )
    for real, name in ((torch.float32, "log_gamma32"), (torch.float64, "log_gamma64"))
    for is_lenient in (False, True)
}
_LOGS, _SHARES = (Operand("logs"), Operand("top")), (Operand("weights"), Operand("sums"))
_WEIGHTS = _operation(
    "weights", (torch.float64,), lambda x: (x,), lambda _, x: (x,), _LOGS, title=""
)
_NORMALISE = _operation("normalise", _checks.REAL, no_scalars, _fraction, _SHARES, title="")
_FEW = 2048  # Up to this many values on the CPU, one call in place of the last two is quicker.


def gamma(
    concentration: Parameter,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """A Gamma value with rate 1 for each element of `concentration`, which gradients reach.

    No value is 0 or infinite. A concentration that is negative, infinite or NaN raises ValueError,
    or on a GPU fails an assertion. `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.gamma(torch.tensor([0.5, 20.0]), seed=12345)
    tensor([ 0.4920, 22.3790])
    """
    given = _parameters(GAMMA, concentration)
    if not gradients.are_needed(given):
        return fill(empty_for(given), GAMMA, given, (generator, seed, offset), new=True)
    wide = _widened(given)
    x = fill(empty_for(wide), GAMMA, given, (generator, seed, offset), new=True)
    sample = x if x.dtype == given[0].dtype else _rounded(x, _positive, given[0].dtype)
    return gradients.attach("gamma", sample, x, wide)


def beta(
    concentration1: Parameter,
    concentration0: Parameter,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """Beta values, with `0 < x < 1`. Otherwise as `gamma`.

    `concentration1` draws them towards 1 and `concentration0` towards 0, and the two broadcast.
    `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.beta(torch.tensor([1.0, 90.0]), 10.0, seed=12345)
    tensor([0.2375, 0.8131])
    """
    given = _parameters(BETA, concentration1, concentration0)
    dtype = result_type(BETA, (concentration1, concentration0))
    if not gradients.are_needed(given):
        x = fill(empty_for(given), BETA, given, (generator, seed, offset), new=True)
        return x if x.dtype == dtype else _rounded(x, _fraction, dtype)
    wide = _widened(given)
    signed = fill(empty_for(wide), _SIGNED_BETA, given, (generator, seed, offset), new=True)
    sample = _rounded(gradients.from_signed(signed), _fraction, dtype)
    return gradients.attach("beta", sample, signed, wide)


def dirichlet(
    concentration: Tensor,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """Dirichlet values, which sum to 1 along `concentration`'s last dimension. Otherwise as `beta`.

    `generator`, `seed` and `offset` are as in `normal_`.

    >>> fastnoise.dirichlet(torch.ones(3), seed=12345)
    tensor([0.1016, 0.4512, 0.4472])
    """
    given = _parameters(GAMMA, concentration)
    if not given[0].dim():
        raise RefusedValueError("concentration needs a last dimension, along which values sum to 1")
    keys = generator, seed, offset
    if given[0].dim() == 1 and rows_of(keys) is not None:
        raise RefusedValueError("concentration is one row, so it takes one generator or seed")
    if not gradients.are_needed(given):
        return on_simplex(given[0], given[0].dtype, keys)
    wide = _widened(given)
    x = on_simplex(given[0], wide[0].dtype, keys)
    sample = x if x.dtype == given[0].dtype else _rounded(x, _fraction, given[0].dtype)
    return gradients.attach("dirichlet", sample, x, wide)


def on_simplex(alpha: Tensor, real: torch.dtype, keys: Keys, is_lenient: bool = False) -> Tensor:
    """A Dirichlet draw with the dtype `real`, and no gradient.

    If it `is_lenient`, a row with a bad concentration is NaN.
    """
    if lacks_float64(alpha.device):
        keys = on_behalf_of(alpha.device, keys)
        return on_simplex(alpha.cpu(), real, keys, is_lenient).to(alpha.device)

    def step(operation: Operation, dtype: torch.dtype, arguments: Any, keys: Keys) -> Tensor:
        out = torch.empty_like(alpha, dtype=dtype, memory_format=torch.contiguous_format)
        return fill(out, operation, arguments, keys, new=True)

    logs = step(_LOG_GAMMA[working_type(alpha.dtype), is_lenient], torch.float64, (alpha,), keys)
    if _can_finish_in_one_call(logs, real):
        out = torch.empty_like(logs, dtype=real)
        _C.to_simplex(logs.data_ptr(), logs.numel(), logs.shape[-1], out.data_ptr(), real.itemsize)
        return out
    if logs.numel() == 0:
        return logs.to(real)
    room = 62  # The bits of a weight, such that a row's sum fits in an int64.
    while alpha.shape[-1] > 2 ** (62 - room):
        room -= 1
    top = reduced(logs.amax(-1, keepdim=True))
    weights = step(_WEIGHTS, torch.float64, (2.0**room, logs, top), NO_NOISE)
    total = _row_sums(weights)
    if alpha.shape[-1] > 32:  # The fractions that were dropped add up.
        total = total + _row_sums(weights.frac().mul_(2.0**room)) // 2**room
    return step(_NORMALISE, real, (weights, total), NO_NOISE)


def _can_finish_in_one_call(logs: Tensor, real: torch.dtype) -> bool:
    """A small draw is mostly Python. But a back end that was forced gets to run every step."""
    if is_dynamo_compiling() or not (_C.is_eager_memory(logs) and logs.is_cpu):
        return False
    return logs.numel() <= _FEW and real.itemsize > 2 and _backends.forced.get() == "auto"


def _row_sums(values: Tensor) -> Tensor:
    return reduced(values.sum(-1, keepdim=True, dtype=torch.int64))


def _parameters(operation: Operation, *given: Any) -> tuple[Tensor, ...]:
    dtype = result_type(operation, given)
    if len(given) > 1 and not are_real_tensors(given):  # A number is not rounded to 16 bits.
        dtype = working_type(dtype)
    for operand, value in zip(operation.operands, given, strict=True):
        if not isinstance(value, Tensor):
            fits(dtype, operand.name, value)
    tensors = as_tensors(given, dtype)
    if any(has_tangent(each) for each in tensors):
        raise NotImplementedError("as in torch, this draw has no forward derivative; use backward")
    return tensors


def _widened(given: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """No kernel may read these: Inductor would skip a computed parameter's rounding to 16 bits."""
    return tuple(each.to(working_type(each.dtype)) for each in given)


def _rounded(x: Tensor, bounds: Callable[[torch.dtype], Scalars], dtype: torch.dtype) -> Tensor:
    """What a kernel with those bounds makes of its values in the working type."""
    return x.clamp(*bounds(dtype)).to(dtype)
