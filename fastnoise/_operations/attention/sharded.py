"""Attention on DTensors. Each rank computes whole heads, with the mask that they have in the whole.

It is written in DTensor's own operations, so it also serves while a graph is being traced.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from .plain import Inputs, numbering_of


def suits(inputs: Inputs) -> bool:
    """Otherwise the plain formula has to do."""
    query, key, value, mask = inputs
    if not all(isinstance(each, DTensor) and each.dim() == 4 for each in (query, key, value)):
        return False
    if mask is not None and not (isinstance(mask, DTensor) and not mask.requires_grad):
        return False
    return query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2]


def attend(inputs: Inputs, keys: Tensor, attend_locally: Callable[[Inputs, Tensor], Tensor]) -> Any:
    """`keys` is the draw's one key, or a table with one for each of the batch."""
    query: Any = inputs.query
    mesh, placements = query.device_mesh, _placements(inputs)
    (batch, heads), strides = query.shape[:2], numbering_of(inputs, keys).positions

    def local(tensor: Any) -> Any:
        if tensor is None:
            return None
        tensor = tensor[(None,) * (4 - tensor.dim())] if tensor.dim() < 4 else tensor
        own = [p if p.is_shard() and tensor.shape[p.dim] > 1 else Replicate() for p in placements]
        return tensor.redistribute(mesh, own).to_local()

    # Each head's key. A rank's heads are neighbours, so it needs only the first one's.
    of_batch, of_head = (torch.arange(n, device=keys.device) for n in (batch, heads))
    offsets = of_batch[:, None] * strides[0] + of_head * strides[1]
    steps = torch.nn.functional.pad(offsets[..., None], (2, 0))
    table = DTensor.from_local(keys.view(-1, 1, 3) + steps, mesh, [Replicate()] * mesh.ndim)
    first = table.redistribute(mesh, placements).to_local()[:, 0]
    first = first.view(-1, *keys.shape[1:-1], 3)
    out = attend_locally(Inputs(*[local(tensor) for tensor in inputs]), first)
    return DTensor.from_local(out, mesh, placements)


def _placements(inputs: Inputs) -> list[Any]:
    """The query's, as far as they split the batch or the heads of keys evenly."""
    query: Any = inputs.query
    left, placements = list(inputs.key.shape[:2]), []
    for mesh_dim, placement in enumerate(query.placements):
        ranks = query.device_mesh.size(mesh_dim)
        splits = type(placement) is Shard and placement.dim < 2 and left[placement.dim] % ranks == 0
        if splits and ranks > 1:
            left[placement.dim] //= ranks
        placements.append(placement if splits and ranks > 1 else Replicate())
    return placements
