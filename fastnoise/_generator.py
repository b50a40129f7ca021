"""Generator: a cursor into one stream."""

import hashlib
import os
import struct
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from . import _checks
from ._cursor import Cursor
from ._stream import END, VERSION

# One lock for all, so that a list of generators moves as one. A fork must not copy it held.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Generator:
    """A position in the stream named by `seed` and `stream`. Each draw moves it past what it read.

    It belongs to no device, and threads may share it.

    >>> g = fastnoise.Generator(12345)
    >>> fastnoise.randn(2, generator=g)
    tensor([ 0.9162, -0.8944])
    >>> g
    fastnoise.Generator(12345, stream=0, offset=2)
    """

    __module__ = "fastnoise"  # Pickles name the public path.

    def __init__(
        self, seed: SupportsIndex, *, stream: SupportsIndex = 0, offset: SupportsIndex = 0
    ) -> None:
        self._cursor: Cursor | None = (
            None  # Holds the offset once a CUDA graph has captured a draw.
        )
        self._set(seed, stream, offset)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def stream(self) -> int:
        return self._stream

    @property
    def offset(self) -> int:
        """The next position to be read."""
        return self._offset if self._cursor is None else self._cursor.read()

    @offset.setter
    def offset(self, offset: SupportsIndex) -> None:
        self._set(self._seed, self._stream, offset)

    def child(self, *labels: SupportsIndex | str) -> "Generator":
        """An unrelated Generator that depends on this one's seed and stream and on `labels` alone.

        >>> fastnoise.Generator(0).child("dropout", 3).offset
        0
        """
        if not labels:
            raise TypeError('child needs at least one label, such as child("init") or child(epoch)')
        message = b"fastnoise child 1" + struct.pack("<QQ", self._seed, self._stream)
        for label in labels:
            if isinstance(label, str):
                tag, text = b"s", label.encode("utf-8", "surrogatepass")
            elif isinstance(label, SupportsIndex) and not isinstance(label, bool):
                tag, text = b"i", b"%d" % label.__index__()
            else:
                raise TypeError(f"a label must be an integer or a string; got {label!r}")
            message += tag + struct.pack("<Q", len(text)) + text
        seed, stream = struct.unpack_from("<QQ", hashlib.sha256(message).digest())
        return Generator(seed, stream=stream)

    def state_dict(self) -> dict[str, int]:
        """Plain integers, which every later release reads."""
        with _lock:
            return dict(version=VERSION, seed=self._seed, stream=self._stream, offset=self.offset)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must come from state_dict(); got {type(state).__name__}")
        if state.get("version") != VERSION:
            raise ValueError(
                f"the state has stream version {state.get('version')!r}, but this fastnoise knows"
                f" only version {VERSION}; if a later release saved it, upgrade"
            )
        if set(state) != {"version", "seed", "stream", "offset"}:
            raise ValueError(f"state must hold version, seed, stream and offset; got {list(state)}")
        self._set(state["seed"], state["stream"], state["offset"])

    def __getstate__(self) -> dict[str, int]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, int]) -> None:
        self._cursor = None
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"fastnoise.Generator({self._seed}, stream={self._stream}, offset={self.offset})"

    def _set(self, seed: Any, stream: Any, offset: Any) -> None:
        key = (
            _checks.word("seed", seed),
            _checks.word("stream", stream),
            _checks.integer("offset", offset, 0, END),
        )
        with _lock:
            if self._cursor is not None:
                self._cursor.write(key)
            self._seed, self._stream, self._offset = key
            # Workers are handed the parent's objects before they know that they are workers.
            self._from_parent = get_worker_info() is None

    def _take(self, count: int) -> tuple[int, int, int]:
        """Reserves `count` positions, and returns their (seed, stream, offset)."""
        if self._from_parent and get_worker_info() is not None:
            warnings.warn(
                "a DataLoader worker drew from its copy of the parent's fastnoise.Generator, so"
                " workers and epochs will repeat each other's noise; draw from"
                " generator.child(epoch, index) instead",
                RuntimeWarning,
                stacklevel=2,
            )
            self._from_parent = False
        with _lock:
            offset = self._offset if self._cursor is None else self._cursor.read()
            if offset + count > END:
                _checks.window(offset, count)
            if self._cursor is not None:
                self._cursor.write((self._seed, self._stream, offset + count))
            self._offset = offset + count
            return self._seed, self._stream, offset


def take_each(generators: Sequence[Generator], count: int) -> list[tuple[int, int, int]]:
    """Moves all of them or none. One that is listed twice gives consecutive windows."""
    with _lock:
        offsets = [generator.offset for generator in generators]
        try:
            return [generator._take(count) for generator in generators]
        except Exception:
            for generator, offset in zip(generators, offsets, strict=True):
                generator.offset = offset
            raise


def take_at_replay(generators: Sequence[Generator], count: int, device: torch.device) -> Tensor:
    """During capture: a table on `device` that each replay fills with the next keys."""
    with _lock:
        cursors = []
        for g in generators:
            g._cursor = g._cursor or Cursor(device, (g._seed, g._stream, g._offset))
            g._cursor.check_capture(device)
            cursors.append(g._cursor)
        keys = [cursor.take(count) for cursor in cursors]
        return keys[0] if len(keys) == 1 else torch.cat(keys)
