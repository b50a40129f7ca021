"""The key of a draw that is given none: from a patch block's Generator, or else from torch's."""

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._torch import dispatcher
from .._torch.tensors import over
from .generator import Generator

_unpack: Callable[[Any], Any] = struct.Struct("QQQ").unpack


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generator: Generator | None = None  # Inside fastnoise.patch(generator).
        self.blocks: list[Any] = []  # patch's open modes, innermost last.
        self.words = bytearray(24)  # The last key from torch.

    @functools.cached_property
    def tensor(self) -> Tensor:
        """Its seed and its stream, for `random_` to fill."""
        return over(memoryview(self.words)[:16])


per_thread = _PerThread()
# Each is called before a key is taken from torch's CPU generator. They make small draws slower.
observers: set[Callable[[], None]] = set()


def notify_observers() -> None:
    for observer in tuple(observers):
        observer()


class TorchKeys:
    """Gives each draw a stream of its own, named by the next two words of torch's CPU generator.

    A draw takes one of these as its `generator`, and with none it uses DEFAULT_KEYS.
    """

    generator: torch.Generator | None = None  # See GeneratorKeys.
    is_shared = True  # Whether the ranks that hold a DTensor all use the first rank's key.

    def take(self) -> tuple[int, int, int]:
        return _C.plain_key(self) or self.take_slowly()

    def take_slowly(self) -> tuple[int, int, int]:
        """By a call of torch's own operator."""
        if observers:
            notify_observers()
        self.random(per_thread.tensor, -(2**63), None)
        key: tuple[int, int, int] = _unpack(per_thread.words)
        return key

    random: Any = staticmethod(Tensor.random_)


class _HiddenKeys(TorchKeys):
    @functools.cached_property
    def random(self) -> Any:
        """torch's CPU kernel itself."""
        return dispatcher.on_cpu(getattr(torch.ops.aten.random_, "from"))


DEFAULT_KEYS = TorchKeys()
# The same keys for `install`'s kernels, which run beneath torch's modes. They ignore a patch
# block's Generator, and no mode sees them taken.
HIDDEN_KEYS = _HiddenKeys()


def check_block_is_recomputed() -> None:
    """Call it before a draw from a patch block's Generator.

    It raises inside a checkpoint that would be recomputed outside the block. There the same draw
    would silently take a key from torch, and the gradients would be wrong.
    """
    if per_thread.blocks:
        per_thread.blocks[-1].before_own_draw()
