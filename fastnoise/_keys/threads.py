"""What a thread has entered that changes where its draws take their keys."""

import threading
from typing import Any

from .generator import Generator


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generator: Generator | None = None  # Inside fastnoise.patch(generator).
        self.blocks: list[Any] = []  # patch's open modes, innermost last.


per_thread = _PerThread()
# Has an entry for each block that any thread is in. While it is empty, a draw need not look above.
open_blocks: list[object] = []


def check_block_is_recomputed() -> None:
    """Call it before a draw from a patch block's Generator.

    It raises inside a checkpoint that would be recomputed outside the block. There the same draw
    would silently take a key from torch, and the gradients would be wrong.
    """
    if per_thread.blocks:
        per_thread.blocks[-1].before_own_draw()
