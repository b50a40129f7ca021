"""The key of a draw that is given none: from a block's generator, or else from torch's."""

import functools
import struct
import threading
from collections.abc import Callable

from .._torch import checkpoints
from .._torch.tensors import over
from .generator import Generator


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generator: Generator | None = None  # Inside fastnoise.patch(generator).
        # For each open block, the checkpoints round it, which will enter it again.
        self.checkpoints: list[int] = []
        self.words = bytearray(16)  # The last key from torch.
        self.redraw: Callable[[], object] = self._first_draw

    def _first_draw(self) -> None:
        self.redraw = functools.partial(over(self.words).random_, -(2**63), None)
        self.redraw()


per_thread = _PerThread()


def from_torch() -> tuple[int, int, int]:
    per_thread.redraw()
    seed, stream = struct.unpack("QQ", per_thread.words)
    return seed, stream, 0


def check_block_is_recomputed() -> None:
    """A recomputation could not tell: to it, this would be a draw with torch's key."""
    if per_thread.checkpoints and checkpoints.unfinished() > per_thread.checkpoints[-1]:
        raise RuntimeError(
            "activation checkpointing would recompute this draw without the generator of"
            " fastnoise.patch, so the gradients would be wrong; use fastnoise.checkpoint"
        )
