"""Refuses a default key in the backward pass of a per_sample block.

A checkpoint's recomputation enters the block again (see block.py). Any other draw there may be
meant to repeat one of the block's, as in a reversible layer, and would get other noise.

Autograd numbers its nodes as it makes them. So a backward pass belongs to a block if it began
inside one, or if its graph has a node whose number was given out inside one.
"""

import collections
import contextlib
import functools
from typing import Any

from ..._keys.threads import per_thread
from ..._torch import backward, checkpoints
from ..._torch.tracing import in_compiler, traced
from ..._torch.wrappers import replace
from .block import Block, switch_to

_starts: dict[Block, int] = {}
_recent: collections.deque[range] = collections.deque(maxlen=1024)  # The numbers of their nodes.


def note_start(block: Block) -> None:
    _starts[block] = backward.next_node_number()


def note_end(block: Block) -> None:
    if numbers := range(_starts.pop(block), backward.next_node_number()):
        _recent.append(numbers)


class _Pass:
    def __init__(self, roots: Any) -> None:
        self._roots, self._began_inside = roots, per_thread.samples is not None

    @functools.cached_property
    def is_of_a_block(self) -> bool:
        if self._began_inside:
            return True
        numbers = backward.node_numbers(self._roots) if _recent else []
        least = min(numbers, default=0)
        ranges = [each for each in list(_recent) if each.stop > least]
        return any(number in each for each in ranges for number in numbers)


def _run(original: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The block is left meanwhile, so that the CPU's nodes see what a GPU's thread sees."""
    with backward.carrying(_Pass(roots)):
        outer = switch_to(None, None)
        try:
            return original(roots, *args, **kwargs)
        finally:
            switch_to(*outer)


def watch(undo: contextlib.ExitStack) -> None:
    undo.callback(_recent.clear)
    replace(undo, *backward.entry_point(), _run)


def check_default_key() -> None:
    """Call it before a key is taken from one of torch's default generators."""
    if in_compiler() and not traced():  # Its own draws are not the program's.
        return
    if per_thread.samples is not None:
        raise RuntimeError(
            "inside fastnoise.per_sample, this draw cannot follow each sample. That is so for"
            " None in a list of generators, for a graph that was traced or exported outside the"
            " block, and for draws that stay torch's; pass a generator, or draw outside the block"
        )
    if checkpoints.backward_pass() == -1 or not (running := backward.carried()):
        return
    found = checkpoints.recomputation()
    if found and Block not in checkpoints.notes(found.owner):
        return  # This checkpoint's forward pass ran outside the block.
    if running.is_of_a_block:
        raise RuntimeError(
            "this draw has no key, and is in the backward pass of a fastnoise.per_sample block, so"
            " it could not repeat the forward pass's noise; recompute with torch.utils.checkpoint,"
            " or give the draw a generator"
        )
