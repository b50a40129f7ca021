"""The inside of a DTensor. Imported at first use, since torch.distributed is slow to import."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .names import needs, private
from .tracing import traced

_FEATURE = "draws into a DTensor"
_STRIDED = "torch.distributed.tensor.placement_types:_StridedShard"
_PENDING = "torch.distributed._functional_collectives:AsyncCollectiveTensor"
_ORDER = "torch.distributed.tensor._dtensor_spec:DTensorSpec.shard_order"


@needs(_FEATURE, _STRIDED)
def is_strided(placement: object) -> bool:
    return type(placement) is private(_STRIDED, _FEATURE)


@needs(_FEATURE, "torch.distributed.tensor:DTensor._spec", _ORDER)
def shard_order(tensor: Any) -> list[int]:
    """Dimensions of the mesh, in the order in which they cut the tensor."""
    return [mesh_dim for entry in tensor._spec.shard_order or () for mesh_dim in entry.mesh_dims]


@needs(_FEATURE, "torch.distributed.tensor:DTensor._local_tensor", _PENDING)
def shard(tensor: Any) -> Tensor:
    """This rank's part itself, once any collective on it has ended."""
    local = tensor._local_tensor
    found: Tensor = local.trigger_wait() if isinstance(local, private(_PENDING, "")) else local
    return found


_BROADCAST = "torch.distributed._functional_collectives:broadcast"


@needs(_FEATURE, _BROADCAST, _PENDING)
def broadcast_in_graph(tensor: Tensor, sender: int, group: Any) -> Tensor:
    sent = private(_BROADCAST, _FEATURE)(tensor, dist.get_group_rank(group, sender), group)
    found: Tensor = sent.trigger_wait() if isinstance(sent, private(_PENDING, "")) else sent
    return found


_RANDOM = "torch.distributed.tensor._random"


@needs(_FEATURE, f"{_RANDOM}:_rng_tracker", f"{_RANDOM}:OffsetBasedRNGTracker")
def share_gpu_state(tensor: Any) -> None:
    """As torch does at its first draw on a DTensor: gives every GPU the state of the first rank's.

    A program turns that off by calling torch.distributed.tensor._random.manual_seed first, or by
    compiling that draw.
    """
    module: Any = sys.modules[_RANDOM]
    mesh = tensor.device_mesh
    if not module._rng_tracker and mesh.device_type != "cpu" and mesh.get_coordinate() is not None:
        module._rng_tracker = module.OffsetBasedRNGTracker(mesh, not traced())


@needs(_FEATURE, "torch.distributed.tensor:DTensor._op_dispatcher._random_ops")
def shares_gpu_state(operator: Any, tensor: Any) -> bool:
    """Whether torch does that for this operator."""
    return operator in type(tensor)._op_dispatcher._random_ops
