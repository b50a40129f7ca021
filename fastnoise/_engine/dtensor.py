"""A DTensor's local shard as windows of the whole tensor's positions. Imported at first use."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._errors import RefusedValueError
from .._keys.source import Key
from .._keys.tables import key_table
from .._torch.dtensor import is_strided, shard, shard_order
from .._torch.dtensor import share_gpu_state as share_gpu_state
from .operation import Operand
from .plan import Window
from .tensors import writable


class _Cut(NamedTuple):
    """Splits a dimension into `pieces`, and each piece among the `ranks` of a mesh dimension."""

    mesh_dim: int
    ranks: int
    pieces: int


class _Block(NamedTuple):
    """Along one dimension: `runs` runs of `length` indices, which the shard holds end to end."""

    local: int  # The first index in the shard,
    start: int  # and in the whole tensor,
    length: int
    runs: int = 1
    step: int = 0  # where the runs start this far apart.


def shards(window: Window, by_row: bool, operands: Sequence[Operand] = ()) -> list[Window]:
    """Windows over the plain memory that this rank holds of `window.tensor`, a DTensor."""
    tensor: Any = window.tensor
    shape, cuts = tensor.shape, _cuts("the tensor", tensor)
    named = [(each.name, value) for each, value in zip(operands, window.operands, strict=True)]
    # Whatever the placements alone rule out is refused on every rank, so that none is left waiting.
    are_cut = [_cut_alike(name, value, tensor, cuts) for name, value in named]
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local = _local("the tensor", tensor)
    if not local.numel():
        return []
    writable(local)
    given = [(_local(*each), is_cut) for each, is_cut in zip(named, are_cut, strict=True)]

    blocks = _held(tensor, cuts)
    if by_row:  # Consecutive rows of a window take consecutive keys.
        blocks[0] = [
            _Block(b.local + run * b.length, b.start + run * b.step, b.length)
            for b in blocks[0]
            for run in range(b.runs)
        ]
    strides = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    parts = 2 if tensor.dtype.is_complex else 1
    windows = []
    for box in itertools.product(*blocks):
        first = sum(block.start * strides[d] for d, block in enumerate(box) if d or not by_row)
        # Each dimension becomes two: the index within a run, and then the run.
        steps = [n * stride for b, stride in zip(box, strides, strict=True) for n in (1, b.step)]
        view = _view(local, box, [True] * len(box))
        last = sum((n - 1) * step for n, step in zip(view.shape, steps, strict=True))
        windows.append(
            Window(
                view,
                window.start + first * parts,
                tuple(p if p is None else _view(p, box, is_cut) for p, is_cut in given),
                None if last + 1 == view.numel() else tuple(steps),  # Without gaps it is quicker.
                box[0].start if by_row else 0,
            )
        )
    return windows


def summed(tensor: Any) -> Tensor:
    """A DTensor with its partial values reduced, as torch does before its own dropout."""
    whole = tuple(Replicate() if each.is_partial() else each for each in tensor.placements)
    return cast(Tensor, tensor if whole == tensor.placements else tensor.redistribute(None, whole))


def agree(key: Key, dtensors: Sequence[Any]) -> Key:
    """The key of the mesh's first rank. A rank outside every mesh keeps its own."""
    meshes = list(dict.fromkeys(tensor.device_mesh for tensor in dtensors))
    meshes.sort(key=lambda mesh: -mesh.size())  # Then the meshes inside a larger one agree already.
    table = key if isinstance(key, Tensor) else key_table([key])
    for mesh in meshes:
        table = _broadcast(table, mesh)
    if len(meshes) > 1:  # A later mesh may have changed the key in only part of an earlier one.
        again = [_broadcast(table, mesh) for mesh in meshes]
        if not all(torch.equal(table, other) for other in again):
            raise RuntimeError(
                "these DTensors lie on meshes that partly overlap, so their ranks cannot agree on"
                " one key; fill each mesh's tensors separately, or pass seed= or generator="
            )
    if isinstance(key, Tensor):
        return table
    seed, stream, offset = table[0].tolist()
    return seed % 2**64, stream % 2**64, offset


def _broadcast(table: Tensor, mesh: Any) -> Tensor:
    if (coordinate := mesh.get_coordinate()) is None:
        return table
    sent = table.to(mesh.device_type, copy=True)  # Not the shard's device: it may be offloaded.
    for d in range(mesh.ndim):
        first = mesh.mesh[(*coordinate[:d], 0, *coordinate[d + 1 :])]
        dist.broadcast(sent, src=int(first), group=mesh.get_group(d))
    return sent.to(table.device)


def _cuts(name: str, tensor: Any) -> list[tuple[_Cut, ...]]:
    """For each of a DTensor's dimensions, its cuts in the order in which they are made."""
    mesh, placements = tensor.device_mesh, tensor.placements
    # Strided shards describe themselves from left to right. Plain ones can have another order.
    order = [] if any(map(is_strided, placements)) else shard_order(tensor)
    cuts: list[tuple[_Cut, ...]] = [()] * tensor.dim()
    for mesh_dim in dict.fromkeys([*order, *range(mesh.ndim)]):
        placement = placements[mesh_dim]
        if type(placement) not in (Replicate, Shard) and not is_strided(placement):
            raise RefusedValueError(
                f"{name} has the placement {placement!r}, so a rank does not hold a part of its"
                " values; redistribute it to Shard or Replicate first"
            )
        if type(placement) is not Replicate and mesh.size(mesh_dim) > 1:
            # Otherwise full_tensor goes by the order of the ranks, and checkpoints by the mesh's.
            if (mesh.mesh.diff(dim=mesh_dim) < 0).any():
                raise RefusedValueError(
                    f"{name} is sharded along dimension {mesh_dim} of the mesh"
                    f" {mesh.mesh.tolist()}, whose layout torch leaves unsettled; list the ranks"
                    " in ascending order"
                )
            pieces = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim] += (_Cut(mesh_dim, mesh.size(mesh_dim), pieces),)
    for size, along in zip(tensor.shape, cuts, strict=True):
        # Here distribute_tensor and full_tensor can disagree about what a rank holds.
        ambiguous = len(along) > 2 and any(cut.pieces > 1 for cut in along)
        if ambiguous and size % (ranks := math.prod(cut.ranks for cut in along)):
            raise RefusedValueError(
                f"{name} has the placements {placements}, whose layout torch leaves unsettled for"
                f" a dimension of size {size}; pad that to a multiple of {ranks}"
            )
    return cuts


def _cut_alike(name: str, value: Any, tensor: Any, cuts: list[tuple[_Cut, ...]]) -> list[bool]:
    """For each of the tensor's dimensions, whether an operand is cut like it rather than whole."""
    if not isinstance(value, DTensor):
        return [False] * len(cuts)
    own = [()] * (len(cuts) - value.dim()) + _cuts(name, value)
    sizes = (1,) * (len(cuts) - value.dim()) + value.shape
    if value.device_mesh != tensor.device_mesh or any(
        own[d] and (own[d] != cuts[d] or sizes[d] != tensor.shape[d]) for d in range(len(cuts))
    ):
        raise RefusedValueError(
            f"{name} is placed {value.placements} on {value.device_mesh}, but the tensor"
            f" {tensor.placements} on {tensor.device_mesh}; shard {name} like the tensor on the"
            f" same mesh, replicate it there, or pass {name}.full_tensor()"
        )
    return [bool(along) for along in own]


def _local(name: str, tensor: Any) -> Any:
    """A DTensor's shard, checked against its placements. Anything else passes through."""
    if not isinstance(tensor, DTensor):
        return tensor
    local = shard(tensor)
    held = _held(tensor, _cuts(name, tensor))
    shape = tuple(sum(block.runs * block.length for block in blocks) for blocks in held)
    if local.shape != shape and (local.numel() or math.prod(shape)):
        raise RefusedValueError(
            f"{name} has a local shard of shape {tuple(local.shape)}, but {tensor.placements} of"
            f" {tuple(tensor.shape)} gives this rank {shape}; split it as torch.chunk does"
        )
    return local.detach()


def _held(tensor: Any, cuts: list[tuple[_Cut, ...]]) -> list[Sequence[_Block]]:
    coordinate = tuple(tensor.device_mesh.get_coordinate())
    return [_blocks(n, along, coordinate) for n, along in zip(tensor.shape, cuts, strict=True)]


@functools.lru_cache(maxsize=1024)
def _blocks(size: int, cuts: tuple[_Cut, ...], coordinate: tuple[int, ...]) -> tuple[_Block, ...]:
    """The indices that a rank holds along one dimension. torch's helpers list them one by one."""
    runs = [range(size)]
    for cut in cuts:
        runs = list(_kept(runs, cut, coordinate[cut.mesh_dim]))
    blocks: list[_Block] = []
    local = 0
    for run in runs:
        last = blocks[-1] if blocks else _Block(0, 0, 0)
        step = last.step or run.start - last.start
        if len(run) == last.length and run.start == last.start + last.runs * step:
            blocks[-1] = last._replace(runs=last.runs + 1, step=step)
        else:
            blocks.append(_Block(local, run.start, len(run)))
        local += len(run)
    return tuple(blocks)


def _kept(runs: list[range], cut: _Cut, rank: int) -> Iterator[range]:
    """The non-empty parts of `runs` that `rank` keeps, when they are laid end to end and cut."""
    edges = [0, *itertools.accumulate(map(len, runs))]
    for piece in range(cut.pieces):
        wanted = _chunk(_chunk(range(edges[-1]), cut.pieces, piece), cut.ranks, rank)
        while wanted:
            r = bisect.bisect_right(edges, wanted.start) - 1
            part = runs[r][wanted.start - edges[r] : wanted.stop - edges[r]]
            yield part
            wanted = wanted[len(part) :]


def _chunk(indices: range, count: int, which: int) -> range:
    """As torch.chunk: the last chunks are short or empty."""
    size = -(-len(indices) // count)
    return indices[which * size : (which + 1) * size]


def _view(tensor: Tensor, box: Sequence[_Block], is_cut: Sequence[bool]) -> Tensor:
    """The part of `tensor` that broadcasts to `box`, with two dimensions for each of the box's."""
    if not tensor.dim():
        return tensor
    tensor = tensor[(None,) * (len(box) - tensor.dim())]
    sizes: list[int] = []
    strides: list[int] = []
    offset = tensor.storage_offset()
    for block, cut, size, stride in zip(box, is_cut, tensor.shape, tensor.stride(), strict=True):
        first, step = (block.local, block.length) if cut else (block.start, block.step)
        sizes += (1, 1) if size == 1 else (block.length, block.runs)
        strides += stride, stride * step
        offset += 0 if size == 1 else first * stride
    return tensor.as_strided(sizes, strides, offset)
