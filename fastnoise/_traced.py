"""A draw that torch has to see: under a compiler, a transform or a mode, or on a wrapper tensor.

torch.compile traces this file, so it keeps to what Dynamo can follow.
"""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _checks, _ops, _tape
from ._backends.job import ADD
from ._constants import constants
from ._keys import Source
from ._plan import positions

if TYPE_CHECKING:
    from ._fill import Operation


def fill(tensors: list[Tensor], operation: "Operation", source: Source) -> None:
    if not is_dynamo_compiling():
        _check_now(tensors, operation, source)
    tensors = [tensor for tensor in tensors if not tensor.is_meta]
    rows = len(source.generators) if source.by_row else 1
    if not tensors or not rows:
        return
    op, scalars, sigma, mean, trusted = operation
    jit = not is_dynamo_compiling() and _is_tracing()
    direct = not (jit or _are_functorch_transforms_active()) and all(
        _ordinary(tensor) for tensor in (*tensors, sigma, mean) if tensor is not None
    )
    for tensor in tensors:
        if not direct or is_tracked(tensor):
            tensor.copy_(tensor)  # Moves nothing, but raises if torch forbids writing to it.

    counts = [positions(tensor) // rows for tensor in tensors]
    key = _key(source, sum(counts), tensors[0].device)
    cleared = [tensor for tensor in tensors if direct and op != ADD and is_tracked(tensor)]
    given = [p if p is None else p.detach() for p in (sigma, mean)]
    if cleared or (len(tensors) > 1 and not direct):  # A parameter may be one of the tensors.
        given = [p if p is None else p.clone() for p in given]
    if direct:
        for tensor in cleared:
            tensor.zero_()  # Tells autograd that the old values no longer matter.
        targets = [tensor.detach() if is_tracked(tensor) else tensor for tensor in tensors]
        _ops.fill_(targets, key, 0, op, scalars, *given, trusted)
        return
    start = 0
    for tensor, count in zip(tensors, counts, strict=True):
        values = _ops.filled(tensor.detach(), key, start, op, scalars, *given, trusted)
        (tensor.detach() if op == ADD else tensor).copy_(values)
        start += count


def is_tracked(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def batched_empty(device: torch.device) -> Tensor:
    """No elements, but a batch dimension for each vmap whose randomness is "different"."""
    if not _are_functorch_transforms_active():
        return torch.empty(0, dtype=torch.float32, device=device)
    return torch.randint(1, (0,), device="cpu").new_empty(0, dtype=torch.float32, device=device)


def _key(source: Source, count: int, device: torch.device) -> Tensor:
    like, seed, offset = batched_empty(device), source.seed, source.offset
    if source.generators and torch.compiler._is_exporting_flag:
        raise RuntimeError(
            "a fastnoise.Generator cannot be part of an exported program; pass the noise in as an"
            " input, or draw with no generator"
        )
    if seed is not None:
        key = _ops.window(
            like, count, [seed // 2**32, seed % 2**32, offset // 2**32, offset % 2**32]
        )
    elif is_dynamo_compiling():
        key = _ops.take(like, count, [g._handle for g in source.generators], source.by_row)
    else:  # Made here, so that they are fake where they have to be.
        handles = [torch.tensor([g._number], device="cpu") for g in source.generators]
        key = _ops.take(like, count, handles, source.by_row)
    return cast(Tensor, key)


def _ordinary(tensor: Tensor) -> bool:
    """Whether an operator of ours can write to it. Functionalization knows only strided views."""
    if is_dynamo_compiling():
        plain = type(tensor) in (Tensor, torch.nn.Parameter)
    else:
        plain = _checks.in_memory(tensor) or type(tensor) in (FakeTensor, FunctionalTensor)
        plain = plain and not tensor.is_neg()
    # Dynamo cannot ask whether a view is a lazy conjugate, or the imaginary part of one.
    return plain and not (tensor if tensor._base is None else tensor._base).dtype.is_complex


def _check_now(tensors: list[Tensor], operation: "Operation", source: Source) -> None:
    """What would otherwise fail after the key is taken, or not at all."""
    # Its optimiser turns a key into a constant, and it sees no arithmetic on sizes.
    if _is_tracing() and (source.seed is None or len(tensors) > 1):
        raise RuntimeError(
            "torch.jit.trace can record only a draw into one tensor with seed=; pass the noise in"
            " as an input, or use torch.export"
        )
    if source.seed is None and _ops.recording() and _tape.recomputation():
        raise RuntimeError(
            "this trace would record a checkpoint's recomputed draw as a new one, so the gradients"
            " would be wrong; use torch.compile, or draw outside the checkpoint"
        )
    for tensor in tensors:
        constants(operation.op, operation.scalars, tensor.dtype)
        (_checks.writable if _checks.in_memory(tensor) else _checks.unshared)(tensor)
        if _are_functorch_transforms_active():
            _check_batched(tensor)
    sigma = operation.sigma
    if sigma is not None and not operation.trusted and _checks.in_memory(sigma):
        with torch._C._DisableTorchDispatch():
            _checks.sigma_values(sigma)


def _check_batched(tensor: Tensor) -> None:
    members = batched_empty(tensor.device)
    try:
        tensor.detach().new_empty(0).copy_(members)
    except RuntimeError:
        raise RuntimeError(
            'vmap has randomness="different", but the tensor is unbatched, so it cannot hold each'
            " member's draw; use fastnoise.randn_like, or fill a batched tensor"
        ) from None
