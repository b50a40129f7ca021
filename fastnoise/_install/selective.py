"""torch's draws inside a selective checkpoint that runs eagerly."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._keys import default, recomputed
from .._keys.threads import per_thread
from .._keys.torch_generator import fingerprint
from .._torch import checkpoints, devices, dispatcher
from .._torch.tracing import unwatched


def keep_generator_in_step(
    operator: Any, mode: Any, draw: Callable[[], Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls `draw`, which the checkpoint's `mode` may answer with a result that it has kept.

    The recomputation then takes no key for it, so each later draw would get the key of the one
    before, and the gradients would be wrong. Here the generator moves as it did at first.
    """
    given = dispatcher.by_name(operator, args, kwargs)
    places = (each.device for each in given.values() if isinstance(each, Tensor))
    device = devices.indexed(given.get("device") or next(places, "cpu"))
    generator = given.get("generator") or default.own_generator(device) or torch.default_generator
    number = next(checkpoints.notes(mode).setdefault(__name__, itertools.count()))
    if given.get("generator") is None and (block := per_thread.samples) is not None:
        return _keep_block_in_step(block, number, draw)
    before = fingerprint(generator)
    result = draw()
    with unwatched():
        if fingerprint(generator) != before:
            for checkpoint in checkpoints.unfinished():
                checkpoints.notes(checkpoint.owner)[number, before] = generator.get_state()
        elif (found := checkpoints.recomputation(even_if_replayed=True)) and (number, before) in (
            notes := checkpoints.notes(found.owner)
        ):
            generator.set_state(notes[number, before])
            if given.get("generator") is None and default.is_noted(device):
                recomputed.skip(found)
    return result


def _keep_block_in_step(block: Any, number: int, draw: Callable[[], Any]) -> Any:
    """Inside per_sample, the count of draws takes the generator's part."""
    name = __name__, number, (before := block.draws)
    result = draw()
    if block.draws != before:
        for checkpoint in checkpoints.unfinished():
            checkpoints.notes(checkpoint.owner)[name] = block.draws
    elif found := checkpoints.recomputation(even_if_replayed=True):
        block.draws = checkpoints.notes(found.owner).get(name, before)
    return result
