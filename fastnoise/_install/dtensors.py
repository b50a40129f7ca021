"""What torch does to the GPUs' generators before it draws on a DTensor."""

from typing import Any

from torch import Tensor

from .._keys import default
from .._keys.threads import per_thread


def before_draw(operator: Any, tensor: Tensor) -> None:
    """The first such draw gives every rank the first rank's state. Replicas count on that."""
    from .._torch import dtensor  # torch.distributed is slow to import.

    is_keyed = default.own_generator(tensor.device) and per_thread.batch is None
    if is_keyed and dtensor.shares_gpu_state(operator, tensor):
        dtensor.share_gpu_state(tensor)
