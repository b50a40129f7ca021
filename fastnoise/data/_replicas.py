"""How a sampler's replicas relate to the processes of the job."""

import torch.distributed

from .._torch.loaders import Callers
from ._refusals import DIVIDED_TWICE, UNEVEN_RANKS, refusal


def are_in_this_job(num_replicas: int, processes: int | None = None) -> bool:
    """Whether the replicas can be this job's processes, or equal groups of them.

    If not, each replica is a separate job, which has to divide its share among its own processes.
    `processes` stands in for the size of the process group, where there is none.
    """
    return num_replicas > 1 and (_world_size() or processes or num_replicas) % num_replicas == 0


def check_shares(num_replicas: int, rank: int, callers: Callers) -> None:
    """Raises if the job's processes would not see each of their items once."""
    if callers.divides_among > 1 and are_in_this_job(num_replicas, callers.divides_among):
        raise refusal(DIVIDED_TWICE, num_replicas=num_replicas)
    if num_replicas == 1 or not callers.lightning_divides or not (processes := _world_size()):
        return
    # Lightning calls set_epoch on every process at the start of an epoch, so all take part in this.
    ranks = [0] * processes
    torch.distributed.all_gather_object(ranks, rank)
    if callers.wrapper is not None and len(set(ranks)) > 1:
        raise refusal(DIVIDED_TWICE, num_replicas=num_replicas)
    balanced = [process % num_replicas for process in range(processes)]
    if are_in_this_job(num_replicas) and sorted(ranks) != sorted(balanced):
        raise refusal(UNEVEN_RANKS, num_replicas=num_replicas, ranks=ranks)


def _world_size() -> int | None:
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if in_group else None
