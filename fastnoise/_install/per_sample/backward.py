"""Refuses a default key in the backward pass of a per_sample block.

A checkpoint's recomputation enters the block again (see block.py). Any other draw there may be
meant to repeat one of the block's, as in a reversible layer, and would get other noise.

Autograd numbers its nodes as it makes them. So a backward pass belongs to a block if it began
inside one, or if its graph has a node whose number was given out inside one.
"""

import collections
import contextlib
import functools
import threading
from typing import Any

from ..._keys.threads import per_thread
from ..._torch import backward, checkpoints
from ..._torch.tracing import in_compiler, traced
from ..._torch.wrappers import replace
from .block import Block, switch_to

_starts: dict[Block, int] = {}
# For each block that has ended: its thread, and the numbers of its nodes.
_recent: collections.deque[tuple[int, range]] = collections.deque(maxlen=1024)


def note_start(block: Block) -> None:
    _starts[block] = backward.next_node_number()


def note_end(block: Block) -> None:
    if numbers := range(_starts.pop(block), backward.next_node_number()):
        _recent.append((threading.get_ident(), numbers))


class _Pass:
    def __init__(self, roots: Any) -> None:
        self.roots, self._began_inside = roots, per_thread.samples is not None
        self._outer = _current()  # A reentrant checkpoint starts a pass inside another.
        self._thread, self._next_number = threading.get_ident(), backward.next_node_number()

    @functools.cached_property
    def is_of_a_block(self) -> bool:
        if self._began_inside or (self._outer and self._outer.is_of_a_block):
            return True
        numbers = backward.node_numbers(self.roots) if _recent else []
        # Each thread counts for itself, so a number that this one has given out is taken for its
        # own.
        others = [number for number in numbers if number >= self._next_number]
        least = min(numbers, default=0)
        return any(
            number in span
            for thread, span in list(_recent)
            if span.stop > least
            for number in (numbers if thread == self._thread else others)
        )


_running: list[_Pass] = []  # On any thread.


def _current() -> _Pass | None:
    if checkpoints.backward_pass() == -1:
        return None
    return next((each for each in _running[::-1] if backward.is_running(each.roots)), None)


def _run(original: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The block is left meanwhile, so that the CPU's nodes see what a GPU's thread sees."""
    _running.append(this := _Pass(roots))
    outer = switch_to(None, None)
    try:
        return original(roots, *args, **kwargs)
    finally:
        switch_to(*outer)
        _running.remove(this)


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
    if (running := _current()) is None:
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
