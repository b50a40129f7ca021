"""Tells a draw that backward makes again, which must be patched, from a new one, which is not.

Whoever draws again first puts torch's generator back as it was. So a block remembers the states
that it drew from, and knows them when it sees them again.
"""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from .._torch import checkpoints
from .._torch.tracing import eager, unwatched

_RECENT = 2**16


class Drawn:
    """What a block has drawn, or what one checkpoint or autograd.Function has."""

    def __init__(self) -> None:
        self.states: OrderedDict[int, None] = OrderedDict()
        self.from_block = False  # From the block's generator, which torch's state does not show.
        self.any = False

    def add(self, state: int | None) -> None:
        self.any = True
        if state is None:
            self.from_block = True
        else:
            self.states[state] = None
            self.states.move_to_end(state)


def remember(block: Drawn, owners: Iterable[Any], generator: torch.Generator | None) -> None:
    """Call it before a draw. None stands for the block's generator."""
    state = None if generator is None else _state(generator)
    block.add(state)
    if (
        len(block.states) > _RECENT
    ):  # A block may last for ever, whereas an owner goes with its graph.
        block.states.popitem(last=False)
    for owner in owners:
        checkpoints.notes(owner).setdefault(Drawn, Drawn()).add(state)


def is_redraw(block: Drawn, passed: torch.Generator | None) -> bool:
    """In a backward pass. It warns of a draw that seems to be one, but cannot be repeated."""
    generator, notes = passed or torch.default_generator, _notes()
    own, state = notes.get(Drawn), _state(generator)
    if state in block.states or (own and state in own.states) or id(generator) in notes:
        return True
    if passed is None:
        check_default(block)
        if own and own.states and checkpoints.seems_recomputed():
            _warn(
                "torch's CPU generator, from which it takes its keys, has not been put back",
                "save and restore that generator (preserve_rng_state=True)",
            )
        return False
    # Noise that is named by a seed, as a Brownian path's is, may have been cached in forward.
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return own is not None and state == _state(seeded)


def check_default(block: Drawn) -> None:
    """In a backward pass, before a draw that is given no generator."""
    own = _notes().get(Drawn)
    if (own and own.from_block) or (
        block.from_block and not checkpoints.recomputation() and checkpoints.seems_recomputed()
    ):
        _warn("the block's generator has moved on", "use fastnoise.patch() with no generator")


def _notes() -> dict[Any, Any]:
    found = checkpoints.recomputation()
    return checkpoints.notes(found.owner if found else checkpoints.current_node())


def _state(generator: torch.Generator) -> int:
    with contextlib.nullcontext() if eager() else unwatched():
        # A state begins with its seed, its position and words that change at every refill.
        return hash(generator.get_state().numpy().tobytes()[:64])


def _warn(cause: str, way_out: str) -> None:
    warnings.warn(
        "this backward pass seems to draw again what forward drew under fastnoise.patch, but"
        f" {cause}, so the gradients may be wrong; {way_out}",
        RuntimeWarning,
        stacklevel=2,
    )
