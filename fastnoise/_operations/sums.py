"""Adds of normal values whose numbers the kernel reads from a table of terms.

Those are a sum over many seeds, and an `add_normal_` with a tensor alpha or a rounding seed.
"""

import math
from collections.abc import Iterable, Sequence, Sized
from typing import Any, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor, nn

from .. import _checks
from .._engine import tensors as checks
from .._engine.fill import fill
from .._engine.operation import NO_TERMS, TERMS, Operand, Operation, Scalars
from .._engine.operators import terms
from .._errors import RefusedTypeError, RefusedValueError
from .._keys.source import Keys
from .._torch.tensors import is_dtensor
from .arguments import Seed
from .modules import trainable

MOST_SEEDS = 2**20
Summed = TypeVar("Summed", bound=Tensor | Iterable[Tensor] | nn.Module)


def _constants(dtype: torch.dtype, _sigma: float, _terms: float, rounds: float) -> Scalars:
    scale = shift = 0.0  # The table has the scale, and an add has no shift.
    return *NO_TERMS, scale, shift, float(dtype.is_complex), rounds


_ADD, _SUM = (
    Operation(
        "sum",
        _checks.FLOATING,
        lambda *given: given,
        _constants,
        (Operand("sigma", math.inf), TERMS),
        graph_flag=flag,
        title=title,
    )
    for flag, title in ((False, "add_normal"), (True, "add_normal_sum"))
)


def add_normal_sum_(
    target: Summed,
    seeds: Sequence[SupportsIndex] | Tensor,
    alphas: Sequence[float | Tensor] | Tensor,
    *,
    offset: SupportsIndex = 0,
    rounding_seed: Seed = None,
) -> Summed:
    """Adds `alphas[k] * z` from each `seeds[k]` to `target`, rounds once, and returns `target`.

    `target` is a tensor, a list of them, or a module, which stands for the parameters that
    `perturbed` changes. Each seed is read from `offset` on. The host does not read `seeds` or
    `alphas` if they are tensors on a GPU.

    A bfloat16 or float16 target needs a `rounding_seed`, as in `add_normal_`, since rounding to
    nearest would lose much of a small update.

    >>> fastnoise.add_normal_sum_(torch.ones(2), [12345, 1], [0.1, -0.01])
    tensor([1.0793, 0.8980])
    """
    if isinstance(target, nn.Module):
        with torch.no_grad():
            parameters = list(trainable(target).values())
            add_normal_sum_(parameters, seeds, alphas, offset=offset, rounding_seed=rounding_seed)
        return cast(Summed, target)
    tensors = checks.listed(target, _checks.FLOATING)
    for each in tensors if rounding_seed is None else ():
        if each.dtype in (torch.bfloat16, torch.float16):
            raise RefusedValueError(
                f"a {each.dtype} target needs rounding_seed=, or much of the update would be"
                " rounded away; pass one that is new at each call, such as the step's number"
            )
    count = _length("seeds", seeds)
    if count != _length("alphas", alphas):
        raise RefusedValueError(f"got {count} seeds and {len(alphas)} alphas; give one for each")
    all_seeds = _column("seeds", seeds if count else [0], tensors, is_seed=True)
    all_alphas = _column("alphas", alphas if count else [0.0], tensors, is_seed=False)
    # One term is an add, which rounds only its result. So its alpha goes in as the scale.
    scale, all_alphas = (1.0, all_alphas) if count > 1 else (all_alphas[0], [1.0])
    rounding = _rounding(rounding_seed, tensors)
    table = terms.table(tensors, 1.0, scale, rounding, all_seeds, all_alphas)
    fill(tensors, _SUM, (1.0, table, float(rounding_seed is not None)), (None, 0, offset))
    return cast(Summed, checks.returned(target, tensors))


def add_from_table(target: Any, sigma: Any, alpha: Any, rounding_seed: Seed, keys: Keys) -> Any:
    """`add_normal_`, for the arguments that its own kernels cannot take."""
    tensors = checks.listed(target, _checks.FLOATING)
    number = 1.0 if isinstance(sigma, Tensor) else _checks.bounded("sigma", sigma)
    alpha = _one("alpha", alpha, tensors, is_seed=False)
    table = terms.table(tensors, number, alpha, _rounding(rounding_seed, tensors))
    factors = sigma if isinstance(sigma, Tensor) else 1.0
    fill(tensors, _ADD, (factors, table, float(rounding_seed is not None)), keys)
    return checks.returned(target, tensors)


def _rounding(seed: Seed, targets: list[Tensor]) -> Any:
    return 0 if seed is None else _one("rounding_seed", seed, targets, is_seed=True)


def _length(name: str, values: Any) -> int:
    is_ordered = isinstance(values, Sized) and not isinstance(values, set | frozenset | dict)
    if not is_ordered or getattr(values, "ndim", 1) != 1:
        got = f"the shape {tuple(values.shape)}" if hasattr(values, "ndim") else type(values)
        raise RefusedTypeError(f"{name} must be a sequence or a 1-d tensor; got {got}")
    if len(values) > MOST_SEEDS:
        raise RefusedValueError(
            f"got {len(values)} {name}, and a sum takes up to {MOST_SEEDS}; split it into several"
        )
    return len(values)


def _column(name: str, values: Any, targets: list[Tensor], *, is_seed: bool) -> Any:
    """A 1-d tensor, or a list of numbers."""
    if isinstance(values, Tensor):
        return _checked(name, values, targets, is_seed=is_seed)
    found = [_one(f"each of {name}", each, targets, is_seed=is_seed) for each in values]
    kinds = {each.device if isinstance(each, Tensor) else None for each in found}
    if len(kinds) > 1:
        raise RefusedTypeError(f"{name} must hold only numbers, or only tensors on one device")
    return found if None in kinds else torch.stack(found)


def _one(name: str, value: Any, targets: list[Tensor], *, is_seed: bool) -> Any:
    """A number, or a tensor with no dimensions."""
    if not isinstance(value, Tensor):
        return _checks.word(name, value) if is_seed else _checks.number(name, value)
    if value.dim():
        raise RefusedValueError(
            f"{name} must be a number, or a tensor with no dimensions; got the shape"
            f" {tuple(value.shape)}"
        )
    return _checked(name, value, targets, is_seed=is_seed)


def _checked(name: str, value: Tensor, targets: list[Tensor], *, is_seed: bool) -> Tensor:
    if is_seed and value.dtype != torch.int64:
        raise RefusedTypeError(f"{name} must be int64; got {value.dtype}. Call long() on it")
    if is_dtensor(value):
        raise RefusedTypeError(f"{name} must not be a DTensor; pass its full_tensor()")
    checks.operand(name, value, [])
    if targets and not value.is_cpu and all(value.device != each.device for each in targets):
        raise RefusedValueError(f"{name} is on {value.device}; move it to {targets[0].device}")
    return value
