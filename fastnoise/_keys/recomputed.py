"""Gives a checkpoint's recomputation the keys that its forward pass took from the CPU generator.

A checkpoint puts that generator back, which is enough only if no other thread draws from it
meanwhile. A GPU's draws in plain torch have a generator to themselves, so programs count on that.
"""

import collections

from .._backends.job import Words
from .._torch import checkpoints
from .._torch.tracing import in_compiler

_TAKEN, _UNREAD = "keys taken", "keys unread"  # In the notes of a checkpoint.


def repeated(key: Words, count: int) -> Words:
    """The key for a draw of `count` positions, which has just taken `key` from the generator."""
    if not checkpoints.may_be_inside() or in_compiler():  # A compiler draws only the first time.
        return key
    if found := checkpoints.recomputation():
        key = _next(_unread(found), key, count)
    for owner, is_checkpoint in checkpoints.unfinished():
        if is_checkpoint:
            checkpoints.notes(owner).setdefault(_TAKEN, []).append((count, key))
    return key


def skip(found: checkpoints.Recomputation) -> None:
    """Call it where a recomputation has kept a draw's result, and so does not draw again."""
    if unread := _unread(found):
        unread.popleft()


def _unread(found: checkpoints.Recomputation) -> collections.deque[tuple[int, Words]]:
    notes = checkpoints.notes(found.owner)
    if (_UNREAD, found.name) not in notes:
        notes[_UNREAD, found.name] = collections.deque(notes.get(_TAKEN, ()))
    return notes[_UNREAD, found.name]  # type: ignore[no-any-return]


def _next(unread: collections.deque[tuple[int, Words]], key: Words, count: int) -> Words:
    """The forward pass may have made more draws, for instance to fill a cache."""
    if not any(size == count for size, _ in unread):
        return key
    while (first := unread.popleft())[0] != count:
        pass
    if first[1] != key and (count, key) in unread:
        raise RuntimeError(
            "a checkpoint's recomputation got the key of a later draw, so the gradients could be"
            " wrong. Either another thread draws from torch's CPU generator, or the function does"
            " not make the same draws each time. Give the other thread a generator of its own, or"
            " call fastnoise.install() without match_cpu, so that each GPU uses its own"
        )
    return first[1]
