"""A DTensor's local shard as windows of the whole tensor's positions. Imported at first use."""

import bisect
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._errors import RefusedValueError
from .._keys.numbering import Numbering, numbering
from .._keys.source import Key, Kind, Source, keyed_device
from .._keys.tables import key_table
from .._torch.dtensor import broadcast_in_graph, is_strided, shard_order, share_gpu_state
from .._torch.dtensor import shard as shard
from .._torch.tracing import unwatched
from .operation import TERMS, Operand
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


class Layout(NamedTuple):
    """How a DTensor and a draw's operands are sharded, in plain data that all ranks share."""

    mesh: Any  # The ranks, as nested lists.
    cuts: Sequence[tuple[_Cut, ...]]  # For each dimension.
    operands_are_cut: Sequence[Sequence[bool] | None]  # None for a table of terms.

    @classmethod
    def of(cls, tensor: Any, values: Sequence[Any], operands: Sequence[Operand]) -> "Layout":
        """What the placements alone rule out is refused on every rank, so none is left waiting."""
        cuts, pairs = _cuts("the tensor", tensor), zip(operands, values, strict=True)
        are_cut = [
            None if operand is TERMS else _cut_alike(operand.name, value, tensor, cuts)
            for operand, value in pairs
        ]
        return cls(tensor.device_mesh.mesh.tolist(), cuts, are_cut)

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def parse(cls, text: str) -> "Layout":
        """From its JSON."""
        mesh, cuts, are_cut = json.loads(text)
        return cls(mesh, [tuple(map(_Cut._make, along)) for along in cuts], are_cut)

    def coordinate(self) -> tuple[int, ...]:
        """This rank's, which must be in the mesh."""
        return tuple(np.argwhere(np.asarray(self.mesh) == dist.get_rank())[0].tolist())


def shards(
    window: Window, leading: Sequence[int], operands: Sequence[Operand] = ()
) -> list[Window]:
    """Windows over the plain memory that this rank holds of `window.tensor`, a DTensor.

    The table of keys has the shape (*leading, 3).
    """
    tensor: Any = window.tensor
    layout = Layout.of(tensor, window.operands, operands)
    if tensor.device_mesh.get_coordinate() is None:
        return []
    local = _local("the tensor", tensor)
    if not local.numel():
        return []
    writable(local)
    pairs = zip(operands, window.operands, strict=True)
    given = tuple(_local(operand.name, value) for operand, value in pairs)
    return windows(Window(local, window.start, given), tensor.shape, layout, leading)


def windows(
    window: Window, shape: Sequence[int], layout: Layout, leading: Sequence[int]
) -> list[Window]:
    """The same, where `window` holds this rank's shards and `shape` is the whole tensor's."""
    if not (local := window.tensor).numel():
        return []
    given = list(zip(window.operands, layout.operands_are_cut, strict=True))
    blocks = _held(shape, layout.cuts, layout.coordinate())
    whole, parts, found = numbering(shape, leading), 2 if local.dtype.is_complex else 1, []
    for box in itertools.product(*blocks):
        view = _view(local, box, [True] * len(box))
        start, row = (sum(b.start * s for b, s in zip(box, each, strict=True)) for each in whole)
        steps = Numbering(*(_steps(box, strides) for strides in whole))
        last = sum((n - 1) * step for n, step in zip(view.shape, steps.positions, strict=True))
        has_gaps = bool(leading) or last + 1 != view.numel()  # Without gaps it is quicker.
        operands = tuple(p if p is None or cut is None else _view(p, box, cut) for p, cut in given)
        start = window.start + start * parts
        found.append(Window(view, start, operands, steps if has_gaps else None, row))
    return found


def _steps(box: Sequence[_Block], strides: Sequence[int]) -> tuple[int, ...]:
    """In a `_view`, each dimension becomes two: the index within a run, and then the run."""
    return tuple(n * s for block, s in zip(box, strides, strict=True) for n in (1, block.step))


def summed(tensor: Any) -> Tensor:
    """A DTensor with its partial values reduced, as torch does before its own dropout."""
    whole = tuple(Replicate() if each.is_partial() else each for each in tensor.placements)
    return cast(Tensor, tensor if whole == tensor.placements else tensor.redistribute(None, whole))


def take(
    source: Source, count: int, devices: Sequence[torch.device], dtensors: Sequence[Any]
) -> Key:
    """The key of an eager draw into these DTensors, on which their ranks agree."""
    if source.is_broadcast(keyed_device(devices)):
        return _agree(source.take(count, devices), dtensors)
    if source.is_default() and source.kind != Kind.TORCH_DEFAULT:
        share_gpu_state(dtensors[0])  # For torch's operators, `install` does so when torch would.
    return source.take(count, devices)


def agree_in_graph(key: Tensor, dtensors: Sequence[Any]) -> Tensor:
    """As `_agree`, by collectives that a compiler can trace."""
    for mesh in _meshes(dtensors):
        with unwatched():
            senders = _senders(mesh)
        for group, sender in senders:
            key = broadcast_in_graph(key.to(mesh.device_type), sender, group).to(key.device)
    return key


def _meshes(dtensors: Sequence[Any]) -> list[Any]:
    """The largest first, since the meshes inside a larger one then agree already."""
    meshes = dict.fromkeys(tensor.device_mesh for tensor in dtensors)
    return sorted(meshes, key=lambda mesh: -mesh.size())


def _senders(mesh: Any) -> list[tuple[Any, int]]:
    """For each dimension of the mesh, this rank's group and the rank that is first along it."""
    if (at := mesh.get_coordinate()) is None:
        return []
    firsts = (mesh.mesh[(*at[:d], 0, *at[d + 1 :])] for d in range(mesh.ndim))
    return [(mesh.get_group(d), int(first)) for d, first in enumerate(firsts)]


def _agree(key: Key, dtensors: Sequence[Any]) -> Key:
    """The key of the mesh's first rank. A rank outside every mesh keeps its own."""
    meshes = _meshes(dtensors)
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
    sent = table.to(mesh.device_type, copy=True)  # Not the shard's device: it may be offloaded.
    for group, sender in _senders(mesh):
        dist.broadcast(sent, src=sender, group=group)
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
    coordinate = tuple(tensor.device_mesh.get_coordinate() or ())
    held = _held(tensor.shape, _cuts(name, tensor), coordinate)
    shape = tuple(sum(block.runs * block.length for block in blocks) for blocks in held)
    if local.shape != shape and (local.numel() or math.prod(shape)):
        raise RefusedValueError(
            f"{name} has a local shard of shape {tuple(local.shape)}, but {tensor.placements} of"
            f" {tuple(tensor.shape)} gives this rank {shape}; split it as torch.chunk does"
        )
    return local.detach()


def _held(
    shape: Sequence[int], cuts: Sequence[tuple[_Cut, ...]], coordinate: tuple[int, ...]
) -> list[Sequence[_Block]]:
    return [_blocks(n, along, coordinate) for n, along in zip(shape, cuts, strict=True)]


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
