"""The key of a draw that is given none: from a block's generator, or else from torch's."""

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _C
from .._torch.tensors import over
from .generator import Generator


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generator: Generator | None = None  # Inside fastnoise.patch(generator).
        self.blocks: list[Any] = []  # patch's open modes, innermost last.
        self.words = bytearray(16)  # The last key from torch.
        self.redraw: Callable[[], object] = self._first_draw
        self.override: Callable[[], object] | None = None  # Sets `words` in place of `redraw`.

    def _first_draw(self) -> None:
        self.redraw = functools.partial(over(self.words).random_, -(2**63), None)
        self.redraw()


per_thread = _PerThread()
# While it holds anything, `install` has to see the next key taken, so as to warn about seeding.
unchecked: dict[str, Any] = {}


def from_torch() -> tuple[int, int, int]:
    if key := _C.plain_key():
        return key
    (per_thread.override or per_thread.redraw)()
    seed, stream = struct.unpack("QQ", per_thread.words)
    return seed, stream, 0


def is_key(tensor: Tensor) -> bool:
    """Whether this is the tensor through which the thread draws its default keys."""
    return tensor is getattr(getattr(per_thread.redraw, "func", None), "__self__", None)


def check_block_is_recomputed() -> None:
    """A recomputation could not tell: to it, this would be a draw with torch's key."""
    if per_thread.blocks:
        per_thread.blocks[-1].before_own_draw()
