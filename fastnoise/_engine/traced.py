"""A draw that torch has to see: under a compiler, a transform or a mode, or on a wrapper tensor.

torch.compile traces this file, so it keeps to what Dynamo can follow.
"""

from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.job import working_type
from .._keys.source import Kind, Source, keyed_device
from .._keys.tables import key_table
from .._torch import checkpoints, tracing
from .._torch.tensors import base, in_memory, is_dtensor, is_stand_in, is_tracked
from .._torch.tracing import exporting, jit_tracing, recording, traced, transformed, unwatched
from .._trace.record import tracers
from . import notes
from .draw import Draw, Part, operands, targets, written
from .operation import Request, is_known
from .operators import fills, keys
from .operators.encoding import encode, halved, is_static
from .operators.shards import agreed
from .plan import narrowed, positions
from .tensors import check_memory, unshared, writable


def fill(draw: Draw) -> Tensor | None:
    """Returns the formula's result, if anything was drawn. It adds no key to `draw.kept`."""
    source, formula = draw.source, draw.formula
    if not is_dynamo_compiling():
        check_now(draw.parts, source)
    parts = [Part([t for t in part.tensors if not t.is_meta], part.request) for part in draw.parts]
    parts = [part.with_operands(lambda each: each.detach()) for part in parts if part.tensors]
    if not parts or not source.key_count:
        return None
    tensors = targets(parts)
    # Whether our operator can write in place. Otherwise its result is copied by torch's copy_.
    is_direct = not (jit_tracing() or transformed()) and all(
        is_ordinary(tensor) for tensor in tensors + operands(draw.parts)
    )
    for tensor in targets(written(parts)):
        if formula is None and (not is_direct or is_tracked(tensor)):
            tensor.copy_(tensor)  # Moves nothing, but raises if torch forbids writing to it.

    count = sum([positions(tensor) // source.key_count for tensor in tensors])
    key, out = checked_key(parts, source, count, is_direct), None
    if formula is None:
        _write(parts, key, source.key_count, is_direct)
    else:
        request = parts[0].request
        z = fills.filled(tensors[0], key, 0, *encode(request.unscaled()))
        # A copy, since a selective checkpoint may have kept the formula's own result.
        out = formula(z).clone()
        out.detach().copy_(fills.filled(tensors[0], key, 0, *encode(request)))
    if tracers:
        notes.traced_fill(parts, source, key, is_direct)
    return out


def _write(parts: list[Part], key: Tensor, key_count: int, is_direct: bool) -> None:
    tensors, adds = targets(written(parts)), parts[0].request.operation.reads_output
    cleared = [tensor for tensor in tensors if is_direct and not adds and is_tracked(tensor)]
    if cleared or (len(tensors) > 1 and not is_direct):  # An operand may be one of the targets.
        parts = [part.with_operands(lambda operand: operand.clone()) for part in parts]
    for tensor in cleared:
        tensor.zero_()  # Tells autograd that the old values no longer matter.
    start = 0
    for part in parts:
        encoded, is_written = encode(part.request), not part.is_skipped()
        if is_written and is_direct:
            untracked = [_untracked(tensor) for tensor in part.tensors]
            if len(untracked) == 1 and is_dynamo_compiling() and not exporting():
                fills.fill_one_(untracked[0], key, start, *encoded)
            else:
                fills.fill_(untracked, key, start, *encoded)
        for tensor in part.tensors:
            if is_written and not is_direct:
                values = fills.filled(tensor.detach(), key, start, *encoded)
                (tensor.detach() if adds else tensor).copy_(values)
            start += positions(tensor) // key_count


def _untracked(tensor: Tensor) -> Tensor:
    return tensor.detach() if is_tracked(tensor) else tensor


def batched_empty(device: torch.device) -> Tensor:
    """No elements, but a batch dimension for each vmap whose randomness is "different"."""
    if not transformed():
        return torch.empty(0, dtype=torch.float32, device=device)
    return torch.randint(1, (0,), device="cpu").new_empty(0, dtype=torch.float32, device=device)


def checked_key(parts: list[Part], source: Source, count: int, is_direct: bool) -> Tensor:
    """Takes the key. A compiled graph first checks whatever it learns only when it runs."""
    tensors, checked = targets(parts), None
    if is_dynamo_compiling() and source.seed is None:
        given = parts[0].request  # The parts differ only in inputs, whose values have no rule.
        checked = given.terms()  # Making it checks its numbers.
        request = Request(given.operation, given.scalars, given.operands_to_validate())
        request = request.with_operands(lambda each: each if is_direct and each.is_cpu else None)
        if request.tensors() or not is_static(request.scalars):
            checked = fills.check([tensor.dtype for tensor in tensors], *encode(request))
    return take_key(source, count, tensors, after=checked)


def take_key(
    source: Source, count: int, tensors: list[Tensor], after: Tensor | None = None
) -> Tensor:
    """The key of a draw into `tensors`. A graph computes `after` first."""
    key = _own_key(source, count, keyed_device([each.device for each in tensors]), after)
    sharded = [each.detach() for each in tensors if is_dtensor(each)]
    return cast(Tensor, agreed(key, sharded)) if sharded and source.is_default() else key


def _own_key(source: Source, count: int, device: torch.device, after: Tensor | None) -> Tensor:
    if source.kind == Kind.TAKEN:  # By an eager draw, whose derivative is now being traced.
        taken = source.key if isinstance(source.key, Tensor) else key_table([source.key])
        return (taken if source.by_row else taken.view(3)).to(device)
    like, seed, offset = batched_empty(device), source.seed, source.offset
    if (source.generators() or source.batch is not None) and exporting():
        raise RuntimeError(
            "a fastnoise.Generator or a per_sample block cannot be part of an exported program;"
            " pass the noise in as an input, or draw with neither"
        )
    if source.batch is not None:
        key = keys.for_samples(
            like, list(source.shape), [int(each) for each in source.batch], after
        )
    elif source.has_tensors():
        tensors = [each if isinstance(each, Tensor) else None for each in (seed, offset)]
        numbers = [0 if isinstance(each, Tensor) else each for each in (seed, offset)]
        key = keys.window(like, count, halved(*numbers), *tensors)
    elif seed is not None:
        key = keys.window(like, count, halved(seed, offset))
    elif source.kind in (Kind.TORCH_GENERATOR, Kind.PATCHED_GENERATOR):
        with unwatched():  # Its callers have ruled out a recording.
            words = source.take(count, [device])
        if isinstance(words, Tensor):
            return words
        key = keys.window(like, count, halved(words[0], 0, words[1]))
    elif is_dynamo_compiling():
        handles = [keys.NO_HANDLE if g is None else g._handle for g in source.generators()]
        key = keys.take(like, count, handles, source.by_row, after)
    else:  # Made here, so that they are fake where they have to be.
        numbers = [keys.NO_GENERATOR if g is None else g._number for g in source.generators()]
        handles = [torch.tensor([number], device="cpu") for number in numbers]
        key = keys.take(like, count, handles, source.by_row)
    return cast(Tensor, key)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether an operator of ours can write to it. Functionalization knows only strided views."""
    if is_dynamo_compiling():
        plain = type(tensor) in (Tensor, torch.nn.Parameter)
    else:
        plain = (in_memory(tensor) or is_stand_in(tensor)) and not tensor.is_neg()
    # Dynamo cannot ask whether a view is a lazy conjugate, or the imaginary part of one.
    return plain and not base(tensor).dtype.is_complex


def check_now(parts: list[Part], source: Source, will_write: bool = True) -> None:
    """Outside Dynamo: raises what would otherwise fail after the key is taken, or not at all."""
    # TorchScript's optimiser turns a key into a constant, and it sees no arithmetic on sizes.
    if jit_tracing() and (source.seed is None or source.has_tensors() or len(targets(parts)) > 1):
        raise RuntimeError(
            "torch.jit.trace can record only a draw into one tensor with seed=; pass the noise in"
            " as an input, or use torch.export"
        )
    if source.seed is None and _records_recomputation():
        raise RuntimeError(
            "this trace would record a checkpoint's recomputed draw as a new one, so the gradients"
            " would be wrong; use torch.compile, or draw outside the checkpoint"
        )
    for tensors, request in written(parts):
        _check_part(tensors, request, will_write)


def _check_part(tensors: list[Tensor], request: Request, will_write: bool) -> None:
    for tensor in tensors:
        if is_known(request.scalars):
            request.operation.constants(request.scalars, tensor.dtype)
        if will_write:
            (writable if in_memory(tensor) else unshared)(tensor)
        if will_write and transformed():
            _check_batched(tensor)
    involved = tensors + request.tensors()
    with unwatched():
        for each in filter(in_memory, involved):
            if each.numel() and not each.is_meta:
                check_memory(each)
    kinds = frozenset(map(type, involved))
    wrapped = not all(map(in_memory, involved))
    if wrapped and not (traced() or transformed() or kinds in _rehearsed):
        _rehearse(tensors, request)
        _rehearsed.add(kinds)
    with unwatched():
        request = request.with_operands(lambda each: each if in_memory(each) else None)
        request.check_values()
        if any(working_type(each.dtype) == torch.float32 for each in tensors):
            for each in request.tensors() * (not request.operation.has_inputs):
                if each.dtype == torch.float64 and each.is_cpu:
                    narrowed(each)


def _records_recomputation() -> bool:
    """Whether the graph that is being made holds a checkpoint's backward pass."""
    if not (recorder := recording()):
        return False
    # torch.compile may itself be called in a recomputation, and then records only a forward pass.
    now = checkpoints.backward_pass()
    first = checkpoints.notes(recorder).setdefault(_records_recomputation, now)
    return checkpoints.recomputation() is not None and not (now == first and tracing.in_compiler())


_rehearsed: set[frozenset[type]] = set()


def _rehearse(tensors: list[Tensor], request: Request) -> None:
    """Raises if a wrapper subclass refuses operators that it does not know."""
    request = request.with_operands(lambda operand: operand.detach())
    key = torch.zeros(3, dtype=torch.int64, device="cpu")
    for tensor in tensors:
        fills.filled(tensor.detach(), key, 0, *encode(request))


def _check_batched(tensor: Tensor) -> None:
    members = batched_empty(tensor.device)
    try:
        tensor.detach().new_empty(0).copy_(members)
    except RuntimeError:
        raise RuntimeError(
            'vmap has randomness="different", but the tensor is unbatched, so it cannot hold each'
            " member's draw; use fastnoise.randn_like, or fill a batched tensor"
        ) from None
