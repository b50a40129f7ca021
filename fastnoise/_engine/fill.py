"""One draw, start to end: check everything, plan, take the key, write."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from .. import _C
from .._C import shortcut  # In csrc/python/shortcut.cpp.
from .._keys.generator import Generator
from .._keys.source import Key, Kind, Source, source
from .._torch import compilers, tracing
from .._torch.tensors import in_memory, is_dtensor, is_tracked
from .._trace.record import tracers
from . import library, notes, traced
from . import shortcut as _configuration  # noqa: F401  Until then the shortcut declines all.
from . import tensors as checks
from .operation import Operation, Request
from .plan import Plan, Window, positions
from .route import route

T = TypeVar("T")
Formula = Callable[[Tensor], Tensor]


def fill(
    target: T,
    operation: Operation,
    arguments: tuple[Any, ...],
    generator: Any,
    seed: Any = None,
    offset: Any = 0,
    new: bool = False,
    formula: Formula | None = None,
    kept: list[Key] | None = None,
) -> T:
    """Fills a tensor or an iterable of them. Returns `target`, or a list of what it yielded.

    A `new` tensor was allocated for this draw, and under vmap another is returned in its place.
    With a `formula`, it receives the unscaled values, and the result is `formula(target)`, which
    must be contiguous and like `target`, with the draw's own values written over it. torch's
    arithmetic rounds differently from the kernels', and from one device to the next, so the formula
    is there only for autograd to record.

    An eager draw appends its key to `kept`, if it takes one. `source.taken` repeats a draw from
    that.
    """
    if not is_dynamo_compiling():
        done = shortcut(target, operation, arguments, generator, seed, offset, new, formula, kept)
        if done is not None:
            return done  # type: ignore[no-any-return]
    return _general(target, operation, arguments, (generator, seed, offset), new, formula, kept)


def _general(
    target: T,
    operation: Operation,
    arguments: tuple[Any, ...],
    key_arguments: tuple[Any, Any, Any],
    new: bool,
    formula: Formula | None,
    kept: list[Key] | None,
) -> T:
    """The slow path. It is a separate function so that `fill` stays cheap to call."""
    request = operation.request(arguments)
    if new and formula is None and _is_one_step(target, request, *key_arguments):
        return cast(T, _in_one_step(cast(Tensor, target), request, key_arguments[0]))
    if new:
        target = cast(T, fresh(cast(Tensor, target)))
    tensors = checks.listed(target, operation.dtypes)
    if not isinstance(target, (Tensor, list, tuple)):  # Now that it is a list, the shortcut may do.
        return cast(T, fill(tensors, operation, arguments, *key_arguments))
    keys = source(*key_arguments)
    if operation.trusted:
        request = request.with_operands(lambda operand: operand.detach())
    for index, targets in enumerate([[t] for t in tensors] if request.is_listed() else [tensors]):
        for operand, value in zip(
            operation.operands, request.of_target(index).operands, strict=True
        ):
            if value is not None:
                checks.operand(operand.name, value, targets)
    for tensor in tensors if keys.by_row else ():
        checks.rows(keys.key_count, tensor.shape)
    involved, draw = tensors + request.tensors(), (tensors, request, keys, formula, kept, new)
    result = route(involved, _fill_now, _fill_now, traced.fill, *draw)  # `_Draw` knows DTensors.
    if formula is None:
        return target
    return cast(T, formula(tensors[0]) if result is None else result)


def _is_one_step(out: Any, request: Request, generator: Any, seed: Any, offset: Any) -> bool:
    """Whether a compiled draw can be a single operator, which is quicker to call and to guard.

    Where there is a backward pass the key is a step of its own, so a checkpoint keeps only that.
    """
    if not is_dynamo_compiling() or torch.is_grad_enabled():
        return False
    for tensor in (out, *request.tensors()):
        if not (type(tensor) is Tensor or type(tensor) is torch.nn.Parameter):
            return False
    return (
        (generator is None or type(generator) is Generator)
        and seed is None
        and type(offset) is int
        and offset == 0
        and out.is_contiguous()
        and not (out.is_meta or tracing.transformed() or tracing.exporting())
    )


def _in_one_step(out: Tensor, request: Request, generator: Generator | None) -> Any:
    handles = [] if generator is None else [generator._handle]
    drawn = _draw(out.new_empty(0), out.shape, handles, *library.encoded(request))
    return out.copy_(drawn)  # Inductor drops the copy.


def _run_draw(like: Tensor, size: list[int], handles: list[Tensor], *described: Any) -> Tensor:
    request = library.request_of(*described)
    generator = library.generators_of(handles)[0] if handles else None
    out = like.new_empty(size=size)
    return fill(out, request.operation, request.arguments(), generator, None, 0, True)


def _fake_draw(like: Tensor, size: list[int], *_: Any) -> Tensor:
    compilers.configure_compiler()
    return like.new_empty(size)


_draw = library.define(
    f"draw(Tensor like, SymInt[] size, Tensor[] generators, {library.REQUEST}) -> Tensor",
    _run_draw,
    _fake_draw,
    torch.Tag.nondeterministic_seeded,
)
compilers.run_once(library.LIBRARY, _draw)


def fresh(tensor: Tensor) -> Tensor:
    """Prepares a tensor that was just allocated, and returns the one to fill."""
    if not tracing.eager():
        if tracing.transformed():  # Room for each member of a vmap.
            dtype = tensor.dtype  # torch cannot add every kind of integer.
            summed = dtype if dtype.is_floating_point or dtype.is_complex else torch.int8
            zero = traced.batched_empty(tensor.device).new_zeros((), dtype=summed)
            return (tensor.to(summed) + zero).to(dtype)
    elif tensor.is_cpu and checks.is_dense(tensor) and in_memory(tensor):
        _C.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _fill_now(
    tensors: list[Tensor],
    request: Request,
    keys: Source,
    formula: Formula | None,
    kept: list[Key] | None,
    new: bool,
) -> Tensor | None:
    """Returns the formula's result, if anything was drawn."""
    draw = _Draw(tensors, request, keys)
    if not draw.count:
        return None
    unscaled = None if formula is None else _Draw(tensors, request.unscaled(), keys)
    key = draw.take()
    if kept is not None:
        kept.append(key)
    if formula is None or unscaled is None:
        draw.write(key)
        if not new:
            increment_version(draw.written)
        out = None
    else:
        unscaled.write(key)
        out = formula(tensors[0])
        _Draw([out.detach()], request, keys).write(key)
    if tracers and keys.kind != Kind.TAKEN:
        notes.filled(tensors, request, key)
    return out


def _local(tensor: Any) -> Tensor:
    return cast(Tensor, tensor.to_local() if is_dtensor(tensor) else tensor)


class _Draw:
    """A draw into real memory. Whatever can fail does so while this is made."""

    def __init__(self, tensors: Sequence[Tensor], request: Request, keys: Source) -> None:
        operation, scalars, _ = request
        self._keys, self.count = keys, 0
        self._devices: list[torch.device] = []
        self._sharded: list[Tensor] = []
        self._cleared = [t for t in tensors if not operation.reads_output and is_tracked(t)]
        rows = keys.key_count
        windows: list[Window] = []
        for index, tensor in enumerate(tensors):
            checks.writable(tensor)
            if tensor.is_meta or not tensor.numel():
                operation.constants(scalars, tensor.dtype)  # Bad arguments are bad at any size.
                continue
            window = Window(tensor, self.count, request.of_target(index).operands)
            self.count += positions(tensor) // rows
            self._devices += [tensor.device] * (tensor.device not in self._devices)
            if is_dtensor(tensor):
                from . import dtensor

                windows += dtensor.shards(window, keys.by_row, operation.operands)
                self._sharded.append(tensor)
            else:
                windows.append(window)
        self.written = [window.tensor for window in windows] + self._sharded
        self._plan = Plan(operation, scalars, windows, keys.by_row)
        if self.count and any(each is not None for each in request.operands_to_validate()):
            request.with_operands(_local).check_values()

    def take(self) -> Key:
        if not self._sharded:
            return self._keys.take(self.count, self._devices)
        from . import dtensor

        return dtensor.take(self._keys, self.count, self._devices, self._sharded)

    def write(self, key: Key) -> None:
        for tensor in self._cleared:
            tensor.zero_()  # Tells autograd that the old values no longer matter.
        self._plan.run(key)
