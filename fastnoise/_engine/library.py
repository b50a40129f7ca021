"""A draw as torch operators: one makes a table of keys, and another fills as the table says.

A table has shape (*leading, 3), and its leading dimensions are the first of the tensor's: each of
those slices is a draw of its own. That covers lists of generators, and vmap.
"""

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _C, _checks
from .._backends.job import working_type
from .._errors import Refusal, RefusedValueError
from .._keys.generator import by_number
from .._keys.source import Key, of_generators, rows_of, taken
from .._keys.tables import from_tensors, key_table
from .._keys.threads import check_block_is_recomputed, per_thread
from .._torch import caches, compilers
from .._torch.devices import capturing, upload
from .._torch.tensors import has_tangent, is_tracked
from .._torch.tracing import below_autograd, traced, transformed, uncompiled
from .operation import BY_CODE, Request, Scalars, is_known
from .plan import Plan, Window, positions
from .tensors import check_memory, unshared

LIBRARY: torch.library.Library = torch.library.Library("fastnoise", "DEF")


def _past_refusing(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that is given a key runs after a generator has moved, so it raises no Refusal."""

    def run(*arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except Refusal as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(*error.args) from None

    return run


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any, twin: bool = True
) -> Any:
    """Inductor's CUDA graphs must leave the operator out, since it may do some work on the host.

    Its `twin` is the same, but may go into them. See `compilers.add_twin`.
    """
    kernel = _past_refusing(kernel) if "Tensor key" in schema else kernel

    def traced_kernel(*arguments: Any) -> Any:
        caches.add_version()
        return fake(*arguments)

    def register(schema: str, *tags: Any) -> Any:
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        LIBRARY.impl(name, uncompiled(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastnoise::{name}", traced_kernel, lib=LIBRARY)
        return getattr(torch.ops.fastnoise, name).default

    operator = register(schema, torch.Tag.cudagraph_unsafe, *tags)
    if twin:
        compilers.add_twin(LIBRARY, operator, register(schema.replace("(", "_in_graph(", 1), *tags))
    return operator


def halved(*integers: Any) -> list[int]:
    """Each as two, the high half first, since a schema's int has only 64 bits and is signed."""
    return [half for each in integers for half in (each // 2**32, each % 2**32)]


def _joined(halves: list[int]) -> list[int]:
    return [halves[i] * 2**32 + halves[i + 1] for i in range(0, len(halves), 2)]


# The keys. `like` has shape (*batch, 0), and asks for that many draws in turn, on its device.


NO_GENERATOR = -1  # In place of a Generator's number, for a row that takes a default key.
NO_HANDLE = torch.frombuffer(bytearray(struct.pack("q", NO_GENERATOR)), dtype=torch.int64)


def generators_of(handles: list[Tensor]) -> list[Any]:
    numbers = [int(handle) for handle in handles]
    generators = [by_number.get(number) for number in numbers]
    if any(g is None and n != NO_GENERATOR for g, n in zip(generators, numbers, strict=True)):
        raise RuntimeError(
            "the fastnoise.Generator that this graph draws from no longer exists; keep a reference"
            " to it, in the process that traced the graph"
        )
    return generators


def _take(
    like: Tensor, count: int, handles: list[Tensor], by_row: bool, after: Tensor | None = None
) -> Tensor:
    """`after` only makes a graph compute that tensor first."""
    generators = generators_of(handles)
    if per_thread.generator is not None and per_thread.generator in generators:
        check_block_is_recomputed()
    source, devices = of_generators(generators, by_row), [like.device]
    table = _table(like, len(handles)) if by_row else _table(like)
    draws = math.prod(like.shape[:-1]) if count else 0
    return _gather([source.take(count, devices) for _ in range(draws)], table)


def _take_fake(like: Tensor, count: int, handles: list[Tensor], by_row: bool, *_: Any) -> Tensor:
    compilers.configure_compiler()
    return _table(like, len(handles)) if by_row else _table(like)


def _table(like: Tensor, *rows: int) -> Tensor:
    return like.new_empty((*like.shape[:-1], *rows, 3), dtype=torch.int64)


def _window(
    like: Tensor, count: int, halves: list[int], seeds: Any = None, offsets: Any = None
) -> Tensor:
    """The tensors, if they are given, replace the seed and the offset in `halves`."""
    seed, offset, stream = (*_joined(halves), 0)[:3]  # The stream may be left off.
    draws = math.prod(like.shape[:-1])
    if seeds is None and offsets is None:
        _checks.window(offset, count * draws)
        return _gather([(seed, stream, offset + count * i) for i in range(draws)], _table(like))
    seed, offset = seed if seeds is None else seeds, offset if offsets is None else offsets
    first = from_tensors(seed, offset, count * draws, [like.device])
    if like.dim() == 1:
        return first
    tables = first.expand(draws, *first.shape).clone()
    tables.movedim(0, -1)[..., 2, :] += torch.arange(draws, device=like.device) * count
    return tables.view(*like.shape[:-1], *first.shape)


def _window_fake(like: Tensor, count: int, halves: list[int], *tensors: Any) -> Tensor:
    rows = rows_of(None, *(*tensors, None, None)[:2])
    return _table(like) if rows is None else _table(like, rows)


def _gather(keys: Sequence[Key], table: Tensor) -> Tensor:
    if not keys:
        return table.zero_()
    if len(keys) == 1 and isinstance(keys[0], tuple) and table.is_cpu:  # The usual case, quickly.
        ctypes.memmove(table.data_ptr(), struct.pack("QQQ", *keys[0]), 24)
        return table
    parts = [key.view(-1, 3) if isinstance(key, Tensor) else key_table([key]) for key in keys]
    joined = (parts[0] if len(parts) == 1 else torch.cat(parts)).view(table.shape)
    if not joined.is_cpu or table.is_cpu:
        return table.copy_(joined)
    if not capturing(table.device):
        return upload(table, joined)
    # Only seed= comes here. A captured copy would read freed memory, so the words go by value.
    for word, value in zip(table.view(-1), joined.view(-1).tolist(), strict=True):
        word.fill_(value)
    return table


take = define(
    "take(Tensor like, SymInt count, Tensor[] generators, bool by_row, Tensor? after=None)"
    " -> Tensor",
    _take,
    _take_fake,
    torch.Tag.nondeterministic_seeded,
)
window = define(
    "window(Tensor like, SymInt count, SymInt[] halves, Tensor? seeds=None, Tensor? offsets=None)"
    " -> Tensor",
    _window,
    _window_fake,
    twin=False,  # Each new seed would need a new graph.
)
compilers.run_once(LIBRARY, take)


# The fills. `start` counts from each key's offset.

# A Request in a schema. Exported graphs hold these names, so they stay: `sigma` and `mean` are the
# first operand and the second. Scalars that vary between the calls of a graph come in `variables`,
# a float64 tensor on the CPU, in place of `scalars`. Exact ones come in `halves`.
REQUEST = (
    "int op, float[] scalars, Tensor? sigma, Tensor? mean, bool trusted, Tensor? variables=None,"
    " SymInt[]? halves=None"
)


def is_static(scalars: Sequence[Any]) -> bool:
    """While Dynamo traces: whether they are the same in every call of the graph."""
    return all(torch.fx.experimental.symbolic_shapes.has_static_value(each) for each in scalars)


def encoded(request: Request) -> tuple[Any, ...]:
    """The arguments that REQUEST names."""
    operation, scalars, operands = request
    variables = halves = None
    if operation.exact:
        scalars, halves = (), halved(*scalars)
    elif is_dynamo_compiling() and not is_static(scalars):
        # Dynamo compiles again for each value of a float that is used as anything but a factor.
        one = torch.ones((), dtype=torch.float64, device="cpu")
        variables = torch.stack([one * each for each in scalars])
        scalars = ()
    first, second = (*operands, None, None)[:2]
    return operation.code, scalars, first, second, operation.trusted, variables, halves


def request_of(
    op: int,
    scalars: list[float],
    first: Tensor | None,
    second: Tensor | None,
    trusted: bool,
    variables: Tensor | None = None,
    halves: list[int] | None = None,
) -> Request:
    """Undoes `encoded`."""
    operation = BY_CODE[op, trusted]
    if first is None and len(operation.operands) == 1:  # Graphs from 1.1.0 have an input second.
        first = second
    operands = (first, second)[: len(operation.operands)]
    return Request(operation, scalars_of(scalars, variables, halves), operands)


def scalars_of(scalars: list[float], variables: Tensor | None, halves: list[int] | None) -> Scalars:
    if variables is not None:
        return tuple(variables.tolist())
    return tuple(scalars if halves is None else _joined(halves))


def _check(dtypes: list[Any], *rest: Any) -> Tensor:
    """Raises now what a fill would raise after its key was taken."""
    request = request_of(*rest)
    for dtype in dtypes:
        if isinstance(dtype, int):  # torch 2.11 hands over a list of dtypes as their numbers.
            dtype = torch.ops.aten.empty([0], dtype=dtype, device="meta").dtype
        request.operation.constants(request.scalars, dtype)
    for operand in request.tensors():
        if operand.numel():
            check_memory(operand)
    request.check_values()
    return torch.empty(0, device="cpu")


def _fill_(tensors: list[Tensor], key: Tensor, start: int, *rest: Any) -> None:
    _write(tensors, key, start, request_of(*rest), False)


def _write(tensors: list[Tensor], key: Tensor, start: int, request: Request, new: bool) -> None:
    operation, scalars, operands = request
    target, arguments = tensors[0] if new else tensors, request.arguments()
    source = taken(key, start)
    if _C.shortcut(target, operation, arguments, source, None, 0, new, None, None) is not None:
        return
    if key.dtype != torch.int64 or key.shape[-1:] != (3,):
        raise RefusedValueError(f"key must be an int64 table, 3 wide; got {key.dtype}, {key.shape}")
    leading = key.shape[:-1]
    if any(tensor.shape[: len(leading)] != leading for tensor in tensors):
        raise RefusedValueError(f"each tensor's shape must start with the key's {tuple(leading)}")
    if capturing(tensors[0].device) and any(t.device != key.device for t in tensors):
        raise RuntimeError("a captured draw cannot span devices; draw on each separately")
    for tensor in tensors:
        unshared(tensor)
    for index in itertools.product(*map(range, leading[:-1])):  # A plan knows one such dimension.
        windows, position = [], start
        for tensor in tensors:
            if tensor.numel():
                given = (p if p is None else _slice(p, tensor, index) for p in operands)
                part = tensor[index] if index else tensor
                windows.append(Window(part, position, tuple(given)))
                position += positions(tensor) // math.prod(leading)
        plan = Plan(operation, scalars, windows, bool(leading))
        if windows and not any(index):
            request.check_values()
        plan.run(key[index].contiguous())
    if not new:
        torch.autograd.graph.increment_version([tensor for tensor in tensors if tensor.numel()])


def _slice(parameter: Tensor, tensor: Tensor, index: tuple[int, ...]) -> Tensor:
    return parameter.expand(tensor.shape)[index] if index else parameter


def _fill_fake(tensors: list[Tensor], key: Tensor, start: int, *rest: Any) -> None:
    known: Any = *rest[:5], None, *rest[6:]  # All but `variables`.
    operation, scalars, _ = request_of(*known)
    for tensor in tensors:
        unshared(tensor)
        if scalars and is_known(scalars):
            operation.constants(scalars, tensor.dtype)


def _filled(tensor: Tensor, key: Tensor, start: int, *rest: Any) -> Tensor:
    request, out = request_of(*rest), tensor.new_empty(tensor.shape)
    _write(
        [out.copy_(tensor) if request.operation.reads_output else out], key, start, request, True
    )
    return out


def _filled_fake(tensor: Tensor, *rest: Any) -> Tensor:
    out = tensor.new_empty(tensor.shape)
    _fill_fake([out], *rest)
    return out


_FILL = f"Tensor key, SymInt start, {REQUEST}"
check = define(
    f"check(ScalarType[] dtypes, {REQUEST}) -> Tensor",
    _check,
    lambda *_: torch.empty(0, device="cpu"),
    twin=False,
)
fill_ = define(f"fill_(Tensor(a!)[] tensors, {_FILL}) -> ()", _fill_, _fill_fake)
# For tensors that can be written only by torch's own copy_.
filled: Any = define(f"filled(Tensor tensor, {_FILL}) -> Tensor", _filled, _filled_fake)


# A draw that multiplies its input by noise, so that its derivative is the same draw.


def _multiplied(input: Tensor, key: Tensor, op: int, scalars: list[float], *rest: Any) -> Tensor:
    out = torch.empty_like(input)
    _write([out], key, 0, request_of(op, scalars, input.detach(), None, True, *rest), True)
    return out


class Multiplied(torch.autograd.Function):
    """`rest` returns the operator's `op` and `scalars`, which vmap must not look into."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, key: Tensor, variables: Any, rest: Callable[[], Any]) -> Any:
        return multiplied(input, key, *rest(), variables)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, key, variables, ctx.rest = inputs
        # A checkpoint must save the same tensors when it is recomputed, perhaps with no mode on.
        # An eager draw saves none (see multiply.py), so neither may one that a mode only watches.
        ctx.kept = None if traced() or transformed() else (key, variables)
        if ctx.kept is None:
            ctx.save_for_backward(key, variables)
            ctx.save_for_forward(key, variables)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        return Multiplied.apply(tangent, *(ctx.kept or ctx.saved_tensors), ctx.rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return Multiplied.jvp(ctx, grad), None, None, None


def _multiplied_autograd(
    input: Tensor, key: Tensor, op: int, scalars: list[float], variables: Tensor | None
) -> Any:
    """torch.library's own way to register a gradient drops forward derivatives in silence."""
    if transformed():  # torch.func allows no Function here, so the noise is a tensor of its own.
        ones = torch.ones_like(input, dtype=working_type(input.dtype))
        with below_autograd():
            noise = multiplied(ones, key, op, scalars, variables)
        return (input * noise).to(input.dtype)
    if is_tracked(input) or has_tangent(input, in_graph=True):
        return Multiplied.apply(input, key, variables, lambda: (op, scalars))
    with below_autograd():
        return multiplied(input, key, op, scalars, variables)


multiplied: Any = define(
    "multiplied(Tensor input, Tensor key, int op, float[] scalars, Tensor? variables) -> Tensor",
    _multiplied,
    lambda input, *_: torch.empty_like(input),
)
LIBRARY.impl("multiplied", uncompiled(_multiplied_autograd), "Autograd")


def batch_first(info: Any, value: Tensor, dim: int | None) -> Tensor:
    return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)


def _batch_multiplied(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    input, key = (batch_first(info, args[k], dims[k]) for k in (0, 1))
    return multiplied(input, key, *args[2:]), 0


def _batch_keys(operator: Any) -> Callable[..., tuple[Tensor, int]]:
    def rule(info: Any, dims: tuple[Any, ...], like: Tensor, *rest: Any) -> tuple[Tensor, int]:
        if any(isinstance(dim, int) for dim in dims[1:]):
            raise RuntimeError(
                "vmap cannot batch a seed or an offset; give one for each row instead"
            )
        return operator(like.movedim(dims[0], 0), *rest), 0

    return rule


def _batch_filled(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    tensor, key, start, op, scalars, first, second, *rest = args

    def aligned(value: Tensor | None, dim: int | None) -> Tensor | None:
        if value is None or dim is None:
            return value
        gap = (None,) * (tensor.dim() - value.dim())
        return value.movedim(dim, 0)[(slice(None), *gap)].to(tensor.device)

    tensor, key = batch_first(info, tensor, dims[0]), batch_first(info, key, dims[1])
    operands = aligned(first, dims[5]), aligned(second, dims[6])
    return filled(tensor, key, start, op, scalars, *operands, *rest), 0


torch.library.register_vmap(take, _batch_keys(take), lib=LIBRARY)
torch.library.register_vmap(window, _batch_keys(window), lib=LIBRARY)
torch.library.register_vmap(filled, _batch_filled, lib=LIBRARY)
torch.library.register_vmap(multiplied, _batch_multiplied, lib=LIBRARY)
