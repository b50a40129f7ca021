"""One draw, start to end: check everything, plan, take the key, write."""

import contextlib
import sys
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.compiler import is_dynamo_compiling

from . import _checks, _keys, _quick, _traced
from ._backends.job import ADD, NORMAL, SORT_KEY, TRUNCATED, UNIFORM
from ._constants import constants
from ._generator import outside_graph
from ._plan import Plan, Window, positions


class Operation(NamedTuple):
    """What to compute.

    `scalars` are (sigma, mean) for NORMAL, (sigma, alpha) for ADD, (low, high) for UNIFORM and
    (sigma, mean, low, high) for TRUNCATED. A sigma that is a tensor has the scalar 1, a mean 0.
    """

    op: int
    scalars: tuple[float, ...] = ()
    sigma: Tensor | None = None
    mean: Tensor | None = None
    trusted: bool = False  # The caller has its own rule for the values in `sigma`.


T = TypeVar("T")
_DTYPES = {SORT_KEY: (torch.int64,), TRUNCATED: _checks.REAL}


def fill(target: T, operation: Operation, generator: Any, seed: Any, offset: Any) -> T:
    """Returns `target`, or a list of what it yielded."""
    tensors = _checks.tensors(target, _DTYPES.get(operation.op, _checks.FLOATING))
    listed = not isinstance(target, (Tensor, list, tuple))
    result = cast(T, tensors) if listed else target
    op, scalars, sigma, mean, _ = operation
    # The shortcut cannot look inside an iterator, so it gets its turn now.
    numbers = listed and op in (NORMAL, ADD, UNIFORM) and sigma is None and mean is None
    if numbers and _quick.fill(tensors, op, scalars[0], scalars[1], generator, seed, offset):
        return result
    source = _keys.source(generator, seed, offset)
    for name, value in (("sigma", sigma), ("mean", mean)):
        if value is not None:
            _checks.parameter(name, value, tensors)
    if source.by_row:
        for tensor in tensors:
            _checks.rows(len(source.generators), tensor, "tensor")
    involved = tensors + [p for p in (sigma, mean) if p is not None]
    if _quick.eager() and all(map(_checks.in_memory, involved)):
        _fill_now(tensors, operation, source)
    elif any(is_dtensor(tensor) for tensor in involved):
        _fill_sharded(tensors, operation, source)
    elif is_dynamo_compiling():
        _traced.fill(tensors, operation, source)
    else:  # A fake tensor takes no real key, even outside its mode.
        modes = filter(None, map(maybe_get_fake_mode, involved))
        with next(modes, contextlib.nullcontext()):
            _traced.fill(tensors, operation, source)
    return result


_NOT_TRACED = (
    "fastnoise cannot trace or transform a draw into a DTensor; draw it outside that function"
)


@outside_graph(_NOT_TRACED)
def _fill_sharded(tensors: list[Tensor], operation: Operation, source: _keys.Source) -> None:
    """A mode that only watches is no obstacle."""
    modes = torch._C._TorchDispatchModeKey
    if (
        any(map(torch._C._get_dispatch_mode, (modes.FAKE, modes.FUNCTIONAL, modes.PROXY)))
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        raise RuntimeError(_NOT_TRACED)
    _fill_now(tensors, operation, source)


def _fill_now(tensors: list[Tensor], operation: Operation, source: _keys.Source) -> None:
    op, scalars, sigma, mean, trusted = operation
    rows = len(source.generators) if source.by_row else 1
    windows: list[Window] = []
    sharded: list[Tensor] = []
    count, devices = 0, set()
    for tensor in tensors:
        _checks.writable(tensor)
        if tensor.is_meta or not tensor.numel():
            constants(op, scalars, tensor.dtype)  # Bad arguments are bad at any size.
            continue
        window = Window(tensor, count, None, 0, sigma, mean)
        count += positions(tensor) // rows
        devices.add(tensor.device)
        if is_dtensor(tensor):
            from . import _dtensor

            windows += _dtensor.shards(window, source.by_row)
            sharded.append(tensor)
        else:
            windows.append(window)
    if not count:
        return
    for window in windows:
        _require_memory(window.tensor, window.sigma, window.mean)
    if sigma is not None and not trusted:
        _checks.sigma_values(sigma._local_tensor if is_dtensor(sigma) else sigma)  # type: ignore[attr-defined]
    plan = Plan(op, scalars, windows, source.by_row)

    key = source.take(count, devices)
    if sharded and source.seed is None and not source.generators:
        key = _dtensor.agree(key, sharded)
    for tensor in tensors:
        if op != ADD and _traced.is_tracked(tensor):
            tensor.zero_()  # Tells autograd that the old values no longer matter.
    plan.run(key)
    if sharded:
        torch._C._increment_version(sharded)


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing torch.distributed, which is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _require_memory(*tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and not _checks.in_memory(tensor):
            raise TypeError(f"a {type(tensor).__name__} is not plain memory; fill a plain tensor")
