"""The public draws. Each checks its own scalars and names an operation."""

from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _C, _checks, _quick
from ._backends.job import ADD, NORMAL, SORT_KEY, TRUNCATED, UNIFORM
from ._C import quick
from ._fill import Operation, fill
from ._generator import Generator
from ._keys import Generators
from ._traced import batched_empty

Target = TypeVar("Target", bound=Tensor | Iterable[Tensor])
Device = torch.device | str | int | None
Seed = SupportsIndex | None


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
    or from `seed` and `offset`, which hold no state; or else from torch's CPU generator.

    >>> fastnoise.normal_(torch.empty(2), 0.1, seed=12345)
    tensor([ 0.0916, -0.0894])
    """
    # _quick.fill, written out: for a small tensor one more call shows.
    if not is_dynamo_compiling() and quick(
        tensor, NORMAL, sigma, mean, generator, seed, offset, False
    ):
        return tensor
    sigma, sigmas = (1.0, sigma) if isinstance(sigma, Tensor) else (_checks.sigma(sigma), None)
    mean, means = (0.0, mean) if isinstance(mean, Tensor) else (_checks.number("mean", mean), None)
    return fill(tensor, Operation(NORMAL, (sigma, mean), sigmas, means), generator, seed, offset)


def add_normal_(
    tensor: Target,
    sigma: float | Tensor = 1.0,
    *,
    alpha: float = 1.0,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Adds `alpha * sigma * z` to `tensor` in one pass, and returns it. Otherwise as `normal_`.

    Each add rounds, so subtracting the same noise does not restore the old bits, and noise below
    half a step of the dtype vanishes (in bfloat16, below about 1/512 of the value).

    >>> fastnoise.add_normal_(torch.ones(2), 0.1, alpha=-1, seed=12345)
    tensor([0.9084, 1.0894])
    """
    if _quick.fill(tensor, ADD, sigma, alpha, generator, seed, offset):
        return tensor
    sigma, sigmas = (1.0, sigma) if isinstance(sigma, Tensor) else (_checks.sigma(sigma), None)
    operation = Operation(ADD, (sigma, _checks.number("alpha", alpha)), sigmas)
    return fill(tensor, operation, generator, seed, offset)


def trunc_normal_(
    tensor: Target,
    sigma: float = 1.0,
    *,
    mean: float = 0.0,
    low: float = -2.0,
    high: float = 2.0,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Fills `tensor` with normal values cut to `low <= x <= high`. Otherwise as `normal_`.

    The bounds are absolute, not multiples of sigma, and may be infinite.

    >>> bool(fastnoise.trunc_normal_(torch.empty(100), low=5, high=6).min() >= 5)
    True
    """
    scalars = _checks.sigma(sigma), _checks.number("mean", mean), *_bounds(low, high, finite=False)
    return fill(tensor, Operation(TRUNCATED, scalars), generator, seed, offset)


def uniform_(
    tensor: Target,
    low: float = 0.0,
    high: float = 1.0,
    *,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Target:
    """Fills `tensor` with uniform values, `low <= x < high` in every dtype. Otherwise as `normal_`.

    >>> bool(fastnoise.uniform_(torch.empty(10000, dtype=torch.bfloat16)).max() < 1)
    True
    """
    if _quick.fill(tensor, UNIFORM, low, high, generator, seed, offset):
        return tensor
    operation = Operation(UNIFORM, _bounds(low, high, finite=True))
    return fill(tensor, operation, generator, seed, offset)


def randn(
    *size: SupportsIndex | Sequence[SupportsIndex],
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """A new tensor of standard normal values. The key comes as in `normal_`.

    >>> fastnoise.randn(2, seed=12345, offset=10239)
    tensor([-2.1069, -1.4075])
    """
    out = allocate(size, dtype, device)
    normal_(out, generator=generator, seed=seed, offset=offset)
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
    """As `randn`, shaped like `input`. The values do not depend on its memory layout."""
    out = torch.empty_like(input, dtype=dtype, device=device, memory_format=memory_format)
    out = normal_(fresh(out), generator=generator, seed=seed, offset=offset)
    return out.requires_grad_() if requires_grad else out


def rand(
    *size: SupportsIndex | Sequence[SupportsIndex],
    dtype: torch.dtype | None = None,
    device: Device = None,
    requires_grad: bool = False,
    generator: Generators = None,
    seed: Seed = None,
    offset: SupportsIndex = 0,
) -> Tensor:
    """A new tensor of uniform values, `0 <= x < 1`. The key comes as in `normal_`."""
    out = allocate(size, dtype, device)
    uniform_(out, generator=generator, seed=seed, offset=offset)
    return out.requires_grad_() if requires_grad else out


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
    """The integers 0 to n - 1 in random order, as int64 by default. It uses n positions.

    >>> sorted(fastnoise.randperm(5).tolist())
    [0, 1, 2, 3, 4]
    """
    n = n if isinstance(n, torch.SymInt) else _checks.integer("n", n, 0, 2**63 - 1)
    dtype = torch.int64 if dtype is None else dtype
    if isinstance(generator, list | tuple):
        raise TypeError("randperm takes one generator, not a list; call it once for each")
    if dtype not in (*_checks.REAL, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        raise TypeError(f"dtype must be an integer or real floating-point type; got {dtype}")
    if n - 1 > (2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max):
        raise ValueError(f"{dtype} cannot hold every integer below n={n}; use torch.int64")
    if requires_grad and not dtype.is_floating_point:
        raise TypeError(f"requires_grad needs a floating-point dtype; got {dtype}")
    keys = fresh(torch.empty(n, dtype=torch.int64, device=device))
    out: Tensor = fill(keys, Operation(SORT_KEY), generator, seed, offset).argsort(stable=True)
    return out.to(dtype).requires_grad_() if requires_grad else out.to(dtype)


def _bounds(low: Any, high: Any, finite: bool) -> tuple[float, float]:
    low, high = (
        _checks.number("low", low, finite=finite),
        _checks.number("high", high, finite=finite),
    )
    if not low < high:
        raise ValueError(f"low must be less than high; got low={low} and high={high}")
    return low, high


def allocate(size: tuple[Any, ...], dtype: torch.dtype | None, device: Device) -> Tensor:
    """`size` is a function's `*size`."""
    if not size:
        raise TypeError("a size is needed; for a 0-d tensor pass ()")
    shape = size[0] if len(size) == 1 and isinstance(size[0], (tuple, list)) else size
    for length in shape:
        if type(length) not in (int, torch.SymInt) or length < 0:
            _checks.integer("each size", length, 0, 2**63 - 1)
    # torch parses the size more quickly as a keyword.
    return fresh(torch.empty(size=shape, dtype=dtype, device=device))


def fresh(tensor: Tensor) -> Tensor:
    """Prepares a tensor that was just allocated, and returns the one to fill."""
    if not _quick.eager():
        if torch._C._are_functorch_transforms_active():  # Room for each member of a vmap.
            return tensor + batched_empty(tensor.device).new_zeros((), dtype=tensor.dtype)
    elif (
        tensor.layout == torch.strided
        and tensor.is_cpu
        and type(tensor) is Tensor
        and tensor.nbytes >= 2**22
        and _checks.in_memory(tensor)
    ):  # Its first fill is otherwise mostly page faults.
        _C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor
