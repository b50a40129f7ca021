"""Stochastic rounding to bfloat16 and float16."""

from collections.abc import Iterable
from typing import Any, SupportsIndex, cast

import torch
from torch import Tensor

from .. import _checks
from .._engine import tensors
from .._engine.fill import fill
from .._engine.operation import Operand, Operation, Scalars
from .._errors import RefusedTypeError, RefusedValueError
from .._keys.source import Generators
from .arguments import Seed, Target
from .bounds import fits

_DTYPES = torch.bfloat16, torch.float16, torch.float32


def _constants(dtype: torch.dtype, alpha: float) -> Scalars:
    return (fits(torch.float32, "alpha", alpha),)


def _check(alpha: Any) -> Scalars:
    return (_checks.number("alpha", alpha),)


ROUND = Operation(
    "round", _DTYPES, lambda: (), lambda _: (), (Operand("source"),), title="copy_stochastic"
)
# For an input in float32, and for one in the target's own dtype.
ADD_ROUND32, ADD_ROUND16 = (
    Operation(name, _DTYPES, _check, _constants, (Operand("other"),), title="add_stochastic")
    for name in ("add_round32", "add_round16")
)


def copy_stochastic_(
    target: Target,
    source: Tensor | Iterable[Tensor | None] | None,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Copies a float32 `source` into a bfloat16 or float16 `target`, and returns that.

    Each value becomes one of its two neighbours, with the chances that make its mean exact. Both
    may be lists of equal length, which take consecutive positions. A float32 target gets a plain
    copy. One whose source is None is left alone, but still takes its positions. `generator`, `seed`
    and `offset` are as in `normal_`.

    >>> half = torch.empty(4, dtype=torch.bfloat16)
    >>> fastnoise.copy_stochastic_(half, torch.full((4,), 257.0), seed=12345)
    tensor([258., 256., 258., 256.], dtype=torch.bfloat16)
    """
    targets, sources = _paired("source", target, source)
    fill(targets, ROUND, (sources,), (generator, seed, offset))
    return cast(Target, tensors.returned(target, targets))


def add_stochastic_(
    target: Target,
    other: Tensor | Iterable[Tensor | None] | None,
    *,
    alpha: float = 1.0,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Adds `alpha * other` to `target` in float32, and rounds the sum as `copy_stochastic_` does.

    So an update that is far smaller than a step of the dtype still counts, on average, unless it is
    too small even for float32. Lists, float32 targets and None are as there, so `other` may be a
    model's gradients. `generator`, `seed` and `offset` are as in `normal_`.

    >>> weights = torch.ones(10000, dtype=torch.bfloat16)
    >>> fastnoise.add_stochastic_(weights, weights, alpha=0.001, seed=12345).float().mean()
    tensor(1.0010)
    """
    targets, given = _paired("other", target, other)
    pairs = zip(targets, given, strict=True) if isinstance(given, list) else [(targets, given)]
    operation = (
        ADD_ROUND16 if all(b is None or a.dtype == b.dtype for a, b in pairs) else ADD_ROUND32
    )
    fill(targets, operation, (alpha, given), (generator, seed, offset))
    return cast(Target, tensors.returned(target, targets))


def _paired(name: str, target: Any, given: Any) -> tuple[Any, Any]:
    """Two tensors, or two lists of one length."""
    if isinstance(target, Tensor) and given is None:
        return [target], [None]
    if given is None or isinstance(target, Tensor) != isinstance(given, Tensor):
        raise RefusedTypeError(
            f"target and {name} must both be tensors, or both lists of them; got"
            f" {type(target).__name__} and {type(given).__name__}"
        )
    if isinstance(given, Tensor):
        return target, _checked(name, given)
    targets, inputs = tensors.listed(target, None), tensors.items(given)
    if len(targets) != len(inputs):
        raise RefusedValueError(f"target has {len(targets)} tensors, but {name} has {len(inputs)}")
    if any(isinstance(each, Tensor) and each.is_sparse for each in inputs):
        raise RefusedTypeError(f"{name} holds a sparse tensor; pass its to_dense()")
    for each in tensors.listed([each for each in inputs if each is not None], _checks.REAL):
        _checked(name, each)
    return targets, inputs


def _checked(name: str, value: Tensor) -> Tensor:
    if value.dtype not in _DTYPES:
        raise RefusedTypeError(
            f"{name} must be float32, bfloat16 or float16; got {value.dtype}. Pass {name}.float()"
        )
    return value
