"""Gamma, Beta and Dirichlet values, with the gradients of torch's `rsample`."""

import math
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _checks
from .._backends.job import working_type
from .._engine import library
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._errors import RefusedValueError
from .._keys.source import Generators, rows_of
from .._torch import tracing
from .._torch.distributions import dirichlet_slope, gamma_slope
from .._torch.tensors import has_tangent, is_dtensor, is_tracked
from .arguments import Seed
from .bounds import fits
from .parameters import (
    Parameter,
    are_real_tensors,
    as_tensors,
    empty_for,
    no_scalars,
    result_type,
    whole,
    with_float64,
)


def least_value(dtype: torch.dtype) -> float:
    """The floor of these draws. float16's least normal value would make a long row sum past 1."""
    return 2.0**-24 if dtype == torch.float16 else torch.finfo(dtype).tiny


def _positive(dtype: torch.dtype) -> Scalars:
    return 1.0, 0.0, least_value(dtype), torch.finfo(dtype).max


def _fraction(dtype: torch.dtype) -> Scalars:
    return 1.0, 0.0, least_value(dtype), 1 - torch.finfo(dtype).eps / 2


def _operation(
    name: str, constants: Any, *names: str, dtypes: Any = _checks.REAL, title: str | None = None
) -> Operation:
    operands = tuple(Operand(each, math.inf, True) for each in names)
    return Operation(name, dtypes, no_scalars, constants, operands, trusted=True, title=title)


GAMMA = _operation("gamma", _positive, "concentration")
BETA = _operation("beta", _fraction, "concentration1", "concentration0")
# The steps of a Dirichlet draw. csrc/ops/gamma.h explains them.
_LOG_GAMMA = {
    real: _operation(
        name, lambda _: (), "concentration", dtypes=(torch.float64,), title="dirichlet"
    )
    for real, name in ((torch.float32, "log_gamma32"), (torch.float64, "log_gamma64"))
}
_ROW = Operand("values"), Operand("those of the row")
_WEIGHTS = Operation(
    "weights", (torch.float64,), lambda x: (x,), lambda _, x: (x,), _ROW, True, title=""
)
_NORMALISE = Operation("normalise", _checks.REAL, no_scalars, _fraction, _ROW, True, title="")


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
    sample = fill(empty_for(given), GAMMA, given, generator, seed, offset, True)
    return _with_gradients("gamma", sample, given)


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
    sample = fill(empty_for(given), BETA, given, generator, seed, offset, True)
    if (dtype := result_type(BETA, (concentration1, concentration0))) != sample.dtype:
        sample = sample.clamp(*_fraction(dtype)[2:]).to(dtype)
    return _with_gradients("beta", sample, given)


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
    if given[0].dim() == 1 and rows_of(generator, seed, offset) is not None:
        raise RefusedValueError("concentration is one row, so it takes one generator or seed")
    return _with_gradients("dirichlet", on_simplex(given[0], generator, seed, offset), given)


def on_simplex(alpha: Tensor, generator: Any, seed: Any = None, offset: Any = 0) -> Tensor:
    if (moved := with_float64(alpha)) is not alpha:
        return on_simplex(moved, generator, seed, offset).to(alpha.device)

    def step(operation: Operation, dtype: torch.dtype, arguments: Any, *key: Any) -> Tensor:
        out = torch.empty_like(alpha, dtype=dtype, memory_format=torch.contiguous_format)
        return fill(out, operation, arguments, key[0], key[1], key[2], True)

    first = _LOG_GAMMA[working_type(alpha.dtype)]
    logs = step(first, torch.float64, (alpha,), generator, seed, offset)
    if logs.numel() == 0:
        return logs.to(alpha.dtype)
    room = 62  # The bits of a weight, such that a row's sum fits in an int64.
    while alpha.shape[-1] > 2 ** (62 - room):
        room -= 1
    # The other steps draw nothing, so any key will do.
    top = whole(logs.amax(-1, keepdim=True))
    weights = step(_WEIGHTS, torch.float64, (2.0**room, logs, top), None, 0, 0)
    total = _row_sums(weights)
    if alpha.shape[-1] > 32:  # The fractions that were dropped add up.
        total = total + _row_sums(weights.frac().mul_(2.0**room)) // 2**room
    return step(_NORMALISE, alpha.dtype, (weights, total), None, 0, 0)


def _row_sums(values: Tensor) -> Tensor:
    return whole(values.sum(-1, keepdim=True, dtype=torch.int64))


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


def _with_gradients(kind: str, sample: Tensor, given: Sequence[Tensor]) -> Tensor:
    if not (tracing.transformed() or any(is_tracked(each) for each in given)):
        return sample
    first, second = (each.to(sample.device).expand(sample.shape) for each in (given[0], given[-1]))
    if tracing.transformed():  # torch.func.functionalize refuses an autograd.Function.
        needs_operator = not (is_dynamo_compiling() or tracing.allows_functions())
    else:  # Only an operator keeps its gradient in an exported graph.
        needs_operator = is_dynamo_compiling() or tracing.exporting()
    apply = _reparameterised if needs_operator else _Reparameterised.apply
    return apply(sample, first, second if kind == "beta" else None, kind)  # type: ignore[no-any-return]


class _Reparameterised(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(sample: Tensor, first: Tensor, second: Tensor | None, kind: str) -> Tensor:
        return sample.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.kind = inputs[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        real = working_type(grad.dtype)  # Autograd narrows the results again.
        saved: list[Any] = [each if each is None else each.to(real) for each in ctx.saved_tensors]
        (x, a, b), grad = saved, grad.to(real)
        if ctx.kind == "gamma":
            return None, grad * _by_shard(gamma_slope, a, x), None, None
        if ctx.kind == "dirichlet":
            slope = _by_shard(dirichlet_slope, x, a, a.sum(-1, True).expand(a.shape))
            return None, slope * (grad - (x * grad).sum(-1, True)), None, None
        rest = (1 - x).clamp_max(1 - torch.finfo(real).eps / 2)
        of_a = _by_shard(dirichlet_slope, x, a, a + b) * rest * grad
        return None, of_a, _by_shard(dirichlet_slope, rest, b, a + b) * -x * grad, None


def _by_shard(function: Any, *tensors: Any) -> Any:
    """torch has no rule for these functions of each element on DTensors."""
    if not is_dtensor(first := tensors[0]):
        return function(*tensors)
    layout = first.device_mesh, first.placements
    local = function(*(each.redistribute(*layout).to_local() for each in tensors))
    return first.from_local(local, *layout, shape=first.shape, stride=first.stride())


_reparameterised = library.define(
    "reparameterised(Tensor sample, Tensor first, Tensor? second, str kind) -> Tensor",
    lambda sample, *_: sample.clone(),
    lambda sample, *_: torch.empty_like(sample),
)
torch.library.register_autograd(
    _reparameterised,
    _Reparameterised.backward,
    setup_context=_Reparameterised.setup_context,
    lib=library.LIBRARY,
)
