"""What a thread has entered that changes where its draws take their keys."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from .._torch.tracing import in_compiler, traced
from .generator import Generator


class Batch(NamedTuple):
    """Where the samples lie in a draw inside `per_sample`."""

    dim: int
    flattened: bool
    heads: int = 1  # The entries that each sample has along `dim`, even if it is not `flattened`.
    parts: int = 1  # The positions that an element takes: 2 if it is complex.

    def first_in(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape with this dimension moved to the front."""
        dim = self.dim % len(shape)
        return shape[dim], *shape[:dim], *shape[dim + 1 :]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generator: Generator | None = None  # Inside fastnoise.patch(generator).
        self.blocks: list[Any] = []  # patch's open modes, innermost last.
        self.samples: Any = None  # The Block of fastnoise.per_sample.
        # With that, all that a compiled graph may depend on, as a plain tuple for Dynamo's guards.
        self.batch: tuple[Any, ...] | None = None


per_thread = _PerThread()
# Has an entry for each patch block that any thread is in. While it is empty, a draw need not look
# above. The same goes for the next list, which is empty until the first per_sample block.
open_blocks: list[object] = []
block_checks: list[Callable[[], None]] = []  # Each may refuse a key from torch's generators.


def current_batch() -> Batch | None:
    """None unless a draw with no key now follows each sample. A compiler's own draws do not."""
    batch = per_thread.batch
    if batch is None or (not is_dynamo_compiling() and in_compiler() and not traced()):
        return None
    return Batch(*batch)


@contextlib.contextmanager
def batch_along(dim: int, heads: int = 1) -> Iterator[None]:
    """For a layer that knows where its batch lies. Outside per_sample it does nothing."""
    before = per_thread.batch
    per_thread.batch = before and (dim, before[1], heads)
    try:
        yield
    finally:
        per_thread.batch = before


def check_block_is_recomputed() -> None:
    """Call it before a draw from a patch block's Generator.

    It raises inside a checkpoint that would be recomputed outside the block. There the same draw
    would silently take a key from torch, and the gradients would be wrong.
    """
    if per_thread.blocks:
        per_thread.blocks[-1].before_own_draw()
