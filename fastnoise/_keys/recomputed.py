"""Gives a checkpoint's recomputation the default keys of its forward pass.

A checkpoint puts torch's generators back, but in two cases that is not enough. A GPU's draws may
take their keys from the CPU's generator, from which other threads draw meanwhile. And a backward
pass may be captured in a CUDA graph of its own, whose replays start at another offset.
"""

import collections
from typing import Any, TypeVar

from torch import Tensor

from .._backends.job import Words
from .._torch import checkpoints, compilers
from .._torch.tracing import in_compiler

K = TypeVar("K", Words, Tensor)
_TAKEN, _UNREAD = "keys taken", "keys unread"  # In the notes of a checkpoint.


def repeated(key: K, count: int) -> K:
    """The key for a draw of `count` positions, which has just taken `key` from the generator."""
    if not checkpoints.may_be_inside() or in_compiler():  # A compiler draws only the first time.
        return key
    # A checkpoint lies outside Inductor's graph, whose replays follow the restored generator.
    if isinstance(key, Tensor) and compilers.is_recording_cuda_graph(key.device):
        return key
    if found := checkpoints.recomputation(even_if_replayed=True):
        key = _next(_unread(found), key, count)
    for owner, is_checkpoint in checkpoints.unfinished():
        if is_checkpoint:
            checkpoints.notes(owner).setdefault(_TAKEN, []).append((count, key))
    return key


def skip(found: checkpoints.Recomputation) -> None:
    """Call it where a recomputation has kept a draw's result, and so does not draw again."""
    if unread := _unread(found):
        unread.popleft()


def _unread(found: checkpoints.Recomputation) -> collections.deque[tuple[int, Any]]:
    notes = checkpoints.notes(found.owner)
    if (_UNREAD, found.name) not in notes:
        notes[_UNREAD, found.name] = collections.deque(notes.get(_TAKEN, ()))
    return notes[_UNREAD, found.name]  # type: ignore[no-any-return]


def _next(unread: collections.deque[tuple[int, Any]], key: K, count: int) -> K:
    """The forward pass's next key for a draw of this size, or `key` if there is none.

    Others are skipped, since the forward pass may have made more draws, say to fill a cache.
    """
    if not any(size == count and type(other) is type(key) for size, other in unread):
        return key
    size, first = unread.popleft()
    while size != count or type(first) is not type(key):
        size, first = unread.popleft()
    if isinstance(key, tuple) and first != key and any(key == other for _, other in unread):
        raise RuntimeError(
            "a checkpoint's recomputation got the key of a later draw, so the gradients could be"
            " wrong. Either another thread draws from torch's CPU generator, or the function does"
            " not make the same draws each time. Give the other thread a generator of its own, or"
            " call fastnoise.install() without match_cpu, so that each GPU uses its own"
        )
    return first
