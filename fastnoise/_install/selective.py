"""torch's draws inside a selective checkpoint that runs eagerly."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from .._keys.default import HIDDEN_KEYS
from .._keys.torch_generator import fingerprint
from .._torch import checkpoints


def keep_keys_in_step(mode: Any, draw: Callable[[], Any]) -> Any:
    """Calls `draw`, which the checkpoint's `mode` may answer with a result that it has kept.

    The recomputation then takes no key for it, so each later draw would get the key of the one
    before, and the gradients would be wrong. Here it takes the key that the forward pass took.
    """
    number = next(checkpoints.notes(mode).setdefault(__name__, itertools.count()))
    state = fingerprint(torch.default_generator)
    result = draw()
    if fingerprint(torch.default_generator) != state:
        for checkpoint in checkpoints.unfinished():
            checkpoints.notes(checkpoint.owner)[number, state] = "took a key"
    elif (found := checkpoints.recomputation()) and (number, state) in checkpoints.notes(
        found.owner
    ):
        HIDDEN_KEYS.take()
    return result
