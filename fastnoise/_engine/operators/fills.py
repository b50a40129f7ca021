"""The operators that fill tensors from a table of keys. `start` counts from each key's offset."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._errors import RefusedValueError
from ..._keys import numbering
from ..._keys.source import taken
from ..._torch import compilers
from ..._torch.devices import capturing
from .. import shortcut
from ..operation import Request, is_known
from ..plan import Plan, Window, positions
from ..tensors import check_memory, unshared
from .encoding import REQUEST, Encoded
from .library import batch_first, define, register_vmap


def write(tensors: list[Tensor], key: Tensor, start: int, request: Request, *, new: bool) -> None:
    """What these operators do when they run. `new` is as in `fill.fill`."""
    operation, scalars, operands = request
    target, arguments = tensors[0] if new else tensors, request.arguments()
    if shortcut.attempt(target, operation, arguments, taken(key, start), new=new) is not None:
        return
    if key.dtype != torch.int64 or key.shape[-1:] != (3,):
        raise RefusedValueError(f"key must be an int64 table, 3 wide; got {key.dtype}, {key.shape}")
    leading = key.shape[:-1]
    if not all(numbering.fits(tensor.shape, leading) for tensor in tensors):
        raise RefusedValueError(f"each tensor's shape must start with the key's {tuple(leading)}")
    if capturing(tensors[0].device) and any(t.device != key.device for t in tensors):
        raise RuntimeError("a captured draw cannot span devices; draw on each separately")
    windows = []
    for tensor in tensors:
        unshared(tensor)
        if tensor.numel():
            windows.append(Window(tensor, start, operands).in_table(leading))
            start += positions(tensor) // math.prod(leading)
    plan = Plan(operation, scalars, windows, bool(leading))
    if windows:
        request.check_values()
    plan.run(key.contiguous())
    if not new:
        torch.autograd.graph.increment_version([tensor for tensor in tensors if tensor.numel()])


def _check(dtypes: list[Any], *encoded: Any) -> Tensor:
    """Raises now what a fill would raise after its key was taken."""
    request = Encoded(*encoded).request()
    for dtype in dtypes:
        if isinstance(dtype, int):  # torch 2.11 hands over a list of dtypes as their numbers.
            dtype = torch.ops.aten.empty([0], dtype=dtype, device="meta").dtype
        request.operation.constants(request.scalars, dtype)
    for operand in request.tensors():
        if operand.numel():
            check_memory(operand)
    request.check_values()
    return torch.empty(0, device="cpu")


def _fill_(tensors: list[Tensor], key: Tensor, start: int, *encoded: Any) -> None:
    write(tensors, key, start, Encoded(*encoded).request(), new=False)


def _fill_fake(tensors: list[Tensor], key: Tensor, start: int, *encoded: Any) -> None:
    operation, scalars, _ = Encoded(*encoded).static_request()
    for tensor in tensors:
        unshared(tensor)
        if scalars and is_known(scalars):
            operation.constants(scalars, tensor.dtype)


def _fill_by_copies(tensors: list[Tensor], key: Tensor, start: int, *encoded: Any) -> None:
    values = []  # All are made before any is written, since an operand may be one of the tensors.
    for tensor in tensors:
        unshared(tensor)
        values.append(filled(tensor, key, start, *encoded))
        start += positions(tensor) // math.prod(key.shape[:-1])
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _filled(tensor: Tensor, key: Tensor, start: int, *encoded: Any) -> Tensor:
    request, out = Encoded(*encoded).request(), tensor.new_empty(tensor.shape)
    if request.operation.reads_output:
        out.copy_(tensor)
    write([out], key, start, request, new=True)
    return out


def _filled_fake(tensor: Tensor, key: Tensor, start: int, *encoded: Any) -> Tensor:
    out = tensor.new_empty(tensor.shape)
    _fill_fake([out], key, start, *encoded)
    return out


def _batch_filled(
    info: Any, dims: tuple[Any, ...], tensor: Tensor, key: Tensor, start: int, *encoded: Any
) -> tuple[Tensor, int]:
    def aligned(operand: Tensor | None, dim: int | None) -> Tensor | None:
        if operand is None or dim is None:
            return operand
        gap = (None,) * (tensor.dim() - operand.dim())
        return operand.movedim(dim, 0)[(slice(None), *gap)].to(tensor.device)

    tensor_dim, key_dim, _, *encoded_dims = dims
    tensor, key = batch_first(info, tensor, tensor_dim), batch_first(info, key, key_dim)
    given, at = Encoded(*encoded), dict(zip(Encoded._fields, encoded_dims, strict=False))
    first, second = aligned(given.first, at["first"]), aligned(given.second, at["second"])
    return filled(tensor, key, start, *given._replace(first=first, second=second)), 0


_FILL = f"Tensor key, SymInt start, {REQUEST}"
check = define(
    f"check(ScalarType[] dtypes, {REQUEST}) -> Tensor",
    _check,
    lambda *_: torch.empty(0, device="cpu"),
    twin=False,
)
fill_ = define(f"fill_(Tensor(a!)[] tensors, {_FILL}) -> ()", _fill_, _fill_fake)
# torch cannot compile an operator that writes to a list inside a cond, a loop or a nested region.
fill_one_ = define(
    f"fill_one_(Tensor(a!) tensor, {_FILL}) -> ()",
    lambda tensor, *rest: _fill_([tensor], *rest),
    lambda tensor, *rest: _fill_fake([tensor], *rest),
)
# For tensors that can be written only by torch's own copy_.
filled: Any = define(f"filled(Tensor tensor, {_FILL}) -> Tensor", _filled, _filled_fake)
register_vmap(filled, _batch_filled)
compilers.write_by_copies(fill_, _fill_by_copies)
compilers.write_by_copies(fill_one_, _fill_by_copies)
compilers.allow_in_place(filled, fill_one_)
