"""Keys from torch's CPU generators. A key is the next two 64-bit words of the Mersenne Twister."""

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._backends import cpu
from .._backends.job import CODES, DTYPE_CODES, Job, Words
from .._torch import dispatcher, twister
from .._torch.tensors import over

_unpack: Callable[[Any], Any] = struct.Struct("QQQ").unpack


class _Buffer(threading.local):
    """Where `random_` writes a key's seed and stream. The offset after them stays 0."""

    def __init__(self) -> None:
        self.words = bytearray(24)

    @functools.cached_property
    def tensor(self) -> Tensor:
        return over(memoryview(self.words)[:16])


buffer = _Buffer()
# Each is called before a key is taken from the default generator. They make small draws slower.
observers: set[Callable[[], None]] = set()


def notify_observers() -> None:
    for observer in tuple(observers):
        observer()


def take(visible: bool) -> Words:
    """The default generator's next key. If it is `visible`, torch's modes see `random_` called."""
    if key := _C.twister_key(visible):
        return key
    notify_observers()
    if visible:
        buffer.tensor.random_(-(2**63), None)
    else:
        fill_with_words(buffer.tensor)
    return _unpack(buffer.words)  # type: ignore[no-any-return]


def peek() -> Words:
    """What `take` would return now."""
    first, second = next_words(torch.default_generator.clone_state(), 2).tolist()
    return first % 2**64, second % 2**64, 0


def fill_with_words(words: Tensor, generator: torch.Generator | None = None) -> None:
    """Calls torch's CPU kernel itself, so no mode and no kernel of `install`'s sees it."""
    kernel = dispatcher.on_device(dispatcher.RANDOM_FROM, "cpu")
    kernel(words, -(2**63), None, generator=generator)


def next_words(generator: torch.Generator, count: int) -> Tensor:
    fill_with_words(words := torch.empty(count, dtype=torch.int64, device="cpu"), generator)
    return words


def twister_state(key: Words, like: Tensor) -> Tensor:
    """A copy of a CPU generator's state, in which the key has set all of the Mersenne Twister."""
    state = like.clone()
    words = twister.words_of(state)
    integers = CODES["integers"], DTYPE_CODES[torch.int64], (0, 2**32 - 1)
    cpu.load()(Job(*integers, (words.data_ptr(), 0, len(words))), *key, 0)
    return state
