"""Has torch's CPU generator been seeded since some moment?

Its state cannot say, if the seed is the same and nothing drew from it in between.
"""

import torch

from .names import needs

_CALLBACKS = [f"torch.{name}:_lazy_seed_tracker.manual_seed_all_cb" for name in ("cuda", "xpu")]


@needs("patch with a generator", *_CALLBACKS)
def last_seeding() -> tuple[object, ...]:
    """Something that changes with each torch.manual_seed, even if the seed is the same.

    torch queues a new callback for each kind of GPU that is not in use, and at most one kind is.
    """
    cuda, xpu = torch.cuda._lazy_seed_tracker, torch.xpu._lazy_seed_tracker
    return torch.initial_seed(), cuda.manual_seed_all_cb, xpu.manual_seed_all_cb
