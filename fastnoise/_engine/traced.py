"""A draw that torch has to see: under a compiler, a transform or a mode, or on a wrapper tensor.

torch.compile traces this file, so it keeps to what Dynamo can follow.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._keys.cursor import key_table
from .._keys.source import Source
from .._torch.checkpoints import recomputation
from .._torch.tensors import base, in_memory, is_stand_in, is_tracked
from .._torch.tracing import exporting, jit_tracing, recording, traced, transformed, unwatched
from . import library
from .operation import Request, is_known
from .plan import address_of, positions
from .tensors import unshared, writable


def fill(
    tensors: list[Tensor],
    request: Request,
    source: Source,
    formula: Callable[[Tensor], Tensor] | None,
) -> Tensor | None:
    """Returns the formula's result, if anything was drawn."""
    if not is_dynamo_compiling():
        check_now(tensors, request, source)
    tensors = [tensor for tensor in tensors if not tensor.is_meta]
    rows = source.rows()
    if not tensors or not rows:
        return None
    operation, _, sigma, mean = request
    op, adds, trusted = operation.code, operation.reads_output, operation.trusted
    direct = not (jit_tracing() or transformed()) and all(
        _ordinary(tensor) for tensor in (*tensors, sigma, mean) if tensor is not None
    )
    for tensor in tensors:
        if formula is None and (not direct or is_tracked(tensor)):
            tensor.copy_(tensor)  # Moves nothing, but raises if torch forbids writing to it.

    counts = [positions(tensor) // rows for tensor in tensors]
    cleared = [tensor for tensor in tensors if direct and not adds and is_tracked(tensor)]
    given = [p if p is None else p.detach() for p in (sigma, mean)]
    key, scalars, *varying = keyed(tensors, request, source, sum(counts), direct)
    if formula is not None:
        z = library.filled(tensors[0], key, 0, op, request.unscaled().scalars, None, None, trusted)
        # A copy, since a selective checkpoint may have kept the formula's own result.
        out = formula(z).clone()
        out.detach().copy_(
            library.filled(tensors[0], key, 0, op, scalars, *given, trusted, *varying)
        )
        return out
    if cleared or (len(tensors) > 1 and not direct):  # A parameter may be one of the tensors.
        given = [p if p is None else p.clone() for p in given]
    if direct:
        for tensor in cleared:
            tensor.zero_()  # Tells autograd that the old values no longer matter.
        targets = [tensor.detach() if is_tracked(tensor) else tensor for tensor in tensors]
        library.fill_(targets, key, 0, op, scalars, *given, trusted, *varying)
        return None
    start = 0
    for tensor, count in zip(tensors, counts, strict=True):
        values = library.filled(tensor.detach(), key, start, op, scalars, *given, trusted, *varying)
        (tensor.detach() if adds else tensor).copy_(values)
        start += count
    return None


def batched_empty(device: torch.device) -> Tensor:
    """No elements, but a batch dimension for each vmap whose randomness is "different"."""
    if not transformed():
        return torch.empty(0, dtype=torch.float32, device=device)
    return torch.randint(1, (0,), device="cpu").new_empty(0, dtype=torch.float32, device=device)


def keyed(
    tensors: list[Tensor], request: Request, source: Source, count: int, direct: bool
) -> tuple[Any, ...]:
    """The key, and then the operators' `scalars`, `variables` and `halves`."""
    scalars, variables, halves = encoded(request)
    operation, doubted, checked = request.operation, request.doubted(), None
    # What depends on values can be checked only when the graph runs.
    if is_dynamo_compiling() and source.seed is None:
        doubted = doubted.detach() if direct and doubted is not None and doubted.is_cpu else None
        if doubted is not None or not _is_static(request):
            dtypes, op, trusted = [t.dtype for t in tensors], operation.code, operation.trusted
            checked = library.check(dtypes, op, scalars, doubted, None, trusted, variables, halves)
    return take_key(source, count, tensors[0].device, checked), scalars, variables, halves


def _is_static(request: Request) -> bool:
    return all(torch.fx.experimental.symbolic_shapes.has_static_value(s) for s in request.scalars)


def encoded(request: Request) -> tuple[Any, ...]:
    if request.operation.exact:
        return (), None, library.halved(*request.scalars)
    if not is_dynamo_compiling() or _is_static(request):
        return request.scalars, None, None
    # Dynamo compiles again for each value of a float that is used as anything but a factor.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return (), torch.stack([one * each for each in request.scalars]), None


def take_key(source: Source, count: int, device: torch.device, after: Tensor | None) -> Tensor:
    if source.taken is not None:  # By an eager draw, whose derivative is now being traced.
        taken = source.taken if isinstance(source.taken, Tensor) else key_table([source.taken])
        return (taken if source.by_row else taken.view(3)).to(device)
    like, seed, offset = batched_empty(device), source.seed, source.offset
    if source.generators and exporting():
        raise RuntimeError(
            "a fastnoise.Generator cannot be part of an exported program; pass the noise in as an"
            " input, or draw with no generator"
        )
    if seed is not None:
        key = library.window(like, count, library.halved(seed, offset))
    elif is_dynamo_compiling():
        key = library.take(
            like, count, [g._handle for g in source.generators], source.by_row, after
        )
    else:  # Made here, so that they are fake where they have to be.
        handles = [torch.tensor([g._number], device="cpu") for g in source.generators]
        key = library.take(like, count, handles, source.by_row)
    return cast(Tensor, key)


def _ordinary(tensor: Tensor) -> bool:
    """Whether an operator of ours can write to it. Functionalization knows only strided views."""
    if is_dynamo_compiling():
        plain = type(tensor) in (Tensor, torch.nn.Parameter)
    else:
        plain = (in_memory(tensor) or is_stand_in(tensor)) and not tensor.is_neg()
    # Dynamo cannot ask whether a view is a lazy conjugate, or the imaginary part of one.
    return plain and not base(tensor).dtype.is_complex


def check_now(tensors: list[Tensor], request: Request, source: Source, write: bool = True) -> None:
    """What would otherwise fail after the key is taken, or not at all."""
    # Its optimiser turns a key into a constant, and it sees no arithmetic on sizes.
    if jit_tracing() and (source.seed is None or len(tensors) > 1):
        raise RuntimeError(
            "torch.jit.trace can record only a draw into one tensor with seed=; pass the noise in"
            " as an input, or use torch.export"
        )
    if source.seed is None and recording() and recomputation():
        raise RuntimeError(
            "this trace would record a checkpoint's recomputed draw as a new one, so the gradients"
            " would be wrong; use torch.compile, or draw outside the checkpoint"
        )
    for tensor in tensors:
        if is_known(request.scalars):
            request.operation.constants(request.scalars, tensor.dtype)
        if write:
            (writable if in_memory(tensor) else unshared)(tensor)
        if write and transformed():
            _check_batched(tensor)
    involved = [each for each in (*tensors, request.sigma, request.mean) if each is not None]
    with unwatched():
        for each in filter(in_memory, involved):
            if each.numel() and not each.is_meta:
                address_of(each)
    kinds = frozenset(map(type, involved))
    wrapped = not all(map(in_memory, involved))
    if wrapped and not (traced() or transformed() or kinds in _rehearsed):
        _rehearse(tensors, request)
        _rehearsed.add(kinds)
    doubted = request.doubted()
    if doubted is not None and in_memory(doubted):
        with unwatched():
            request.operation.check_values(doubted)


_rehearsed: set[frozenset[type]] = set()


def _rehearse(tensors: list[Tensor], request: Request) -> None:
    """Raises if a wrapper subclass refuses operators that it does not know."""
    operation, _, *given = request
    scalars, *varying = encoded(request)
    key = torch.zeros(3, dtype=torch.int64, device="cpu")
    given = [p if p is None else p.detach() for p in given]
    for tensor in tensors:
        rest = operation.code, scalars, *given, operation.trusted, *varying
        library.filled(tensor.detach(), key, 0, *rest)


def _check_batched(tensor: Tensor) -> None:
    members = batched_empty(tensor.device)
    try:
        tensor.detach().new_empty(0).copy_(members)
    except RuntimeError:
        raise RuntimeError(
            'vmap has randomness="different", but the tensor is unbatched, so it cannot hold each'
            " member's draw; use fastnoise.randn_like, or fill a batched tensor"
        ) from None
