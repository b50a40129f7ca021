"""Generator: a cursor into one stream."""

import array
import functools
import hashlib
import itertools
import os
import struct
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, SupportsIndex, TypeVar

import torch
from torch import Tensor
from torch._C import _current_graph_task_id
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from . import _checks, _tape
from ._cursor import Cursor
from ._stream import END, VERSION

# One lock for all, so that a list of generators moves as one. A fork must not copy it held.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

# A graph knows a Generator by its number. The random start keeps another process's from matching.
by_number: "weakref.WeakValueDictionary[int, Generator]" = weakref.WeakValueDictionary()
_numbers = itertools.count(int.from_bytes(os.urandom(7), "little"))

P = ParamSpec("P")
T = TypeVar("T")


def outside_graph(reason: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes torch.compile end its graph, and run the function as it stands."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        untraced = _disable_dynamo(function)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            if is_dynamo_compiling():
                torch._dynamo.graph_break(msg=reason)
                return untraced(*args, **kwargs)
            return function(*args, **kwargs)

        return wrapper

    return decorate


# Traced, these would see the state from before the graph's own draws.
_on_host = outside_graph(
    "a graph can only draw from a fastnoise.Generator; make it, take its child, or read or set its"
    " state outside the compiled function"
)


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

    _made_in: tuple[int, int] | None = None  # A recomputation, which may draw from it.

    @_on_host
    def __init__(
        self, seed: SupportsIndex, *, stream: SupportsIndex = 0, offset: SupportsIndex = 0
    ) -> None:
        self._start(_checked(seed, stream, offset))
        if _tape.in_backward():
            self._made_in = _tape.recomputation()

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def stream(self) -> int:
        return self._stream

    @property
    @_on_host
    def offset(self) -> int:
        """The next position to be read."""
        return _tape.taped("an offset", self._position) if _tape.running else self._position()

    @offset.setter
    @_on_host
    def offset(self, offset: SupportsIndex) -> None:
        self._move(_checked(self._seed, self._stream, offset))

    @_on_host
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
            elif hasattr(label, "__index__") and not isinstance(label, bool):
                tag, text = b"i", b"%d" % label.__index__()
            else:
                raise TypeError(f"a label must be an integer or a string; got {label!r}")
            message += tag + struct.pack("<Q", len(text)) + text
        seed, stream = struct.unpack_from("<QQ", hashlib.sha256(message).digest())
        return Generator(seed, stream=stream)

    @_on_host
    def state_dict(self) -> dict[str, int]:
        """Plain integers, which every later release reads."""
        with _lock:
            key = {"seed": self._seed, "stream": self._stream, "offset": self.offset}
            return {"version": VERSION, **key}

    @_on_host
    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._move(_stored(state))

    def __getstate__(self) -> dict[str, int]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, int]) -> None:
        self._start(_stored(state))

    def __repr__(self) -> str:
        return f"fastnoise.Generator({self._seed}, stream={self._stream}, offset={self.offset})"

    def _start(self, key: tuple[int, int, int]) -> None:
        self._cursor: Cursor | None = None  # Holds the offset once a CUDA graph has a draw.
        self._set(key)
        self._number = next(_numbers)
        by_number[self._number] = self
        # torch.compile makes a tensor an input of the graph, where it would build a number in.
        with torch._C._InferenceMode(False), torch._C.DisableTorchFunction():
            self._handle = torch.frombuffer(array.array("q", [self._number]), dtype=torch.int64)

    def _position(self) -> int:
        return self._offset if self._cursor is None else self._cursor.read()

    def _move(self, key: tuple[int, int, int]) -> None:
        _tape.taped("a new state", lambda: self._set(key))

    def _set(self, key: tuple[int, int, int]) -> None:
        with _lock:
            if self._cursor is not None:
                self._cursor.write(key)
            self._seed, self._stream, self._offset = key
            # Workers are handed the parent's objects before they know that they are workers.
            self._from_parent = get_worker_info() is None

    def _take(self, count: int, taped: bool = False) -> tuple[int, int, int]:
        """Reserves `count` positions, and returns their (seed, stream, offset).

        `advance` in csrc/quick.cpp does the plain case too, and must know of every special one.
        """
        if (_tape.running or _current_graph_task_id() != -1) and not taped:
            return take_each((self,), count)[0]
        if self._from_parent and get_worker_info() is not None:
            warn_inherited("generator.child(epoch, index)")
            self._from_parent = False
        with _lock:
            offset = self._offset if self._cursor is None else self._cursor.read()
            if offset + count > END:
                _checks.window(offset, count)
            if self._cursor is not None:
                self._cursor.write((self._seed, self._stream, offset + count))
            self._offset = offset + count
            return self._seed, self._stream, offset


def warn_inherited(instead: str) -> None:
    warnings.warn(
        "a DataLoader worker drew from its copy of the parent's Generator, so workers and epochs"
        f" will repeat each other's noise; draw from {instead} instead",
        RuntimeWarning,
        stacklevel=3,
    )


def _checked(seed: Any, stream: Any, offset: Any) -> tuple[int, int, int]:
    words = _checks.word("seed", seed), _checks.word("stream", stream)
    return *words, _checks.integer("offset", offset, 0, END)


def _stored(state: Mapping[str, int]) -> tuple[int, int, int]:
    _checks.state(state, VERSION, ("version", "seed", "stream", "offset"))
    return _checked(state["seed"], state["stream"], state["offset"])


def take_each(generators: Sequence[Generator], count: int) -> list[tuple[int, int, int]]:
    """Moves all of them or none. One that is listed twice gives consecutive windows."""

    def take() -> list[tuple[int, int, int]]:
        with _lock:
            keys = [(g._seed, g._stream, g._position()) for g in generators]
            try:
                return [generator._take(count, taped=True) for generator in generators]
            except Exception:
                for generator, key in zip(generators, keys, strict=True):
                    generator._set(key)
                raise

    return _tape.taped(f"{len(generators)} x {count} positions", take, generators)


def take_at_replay(generators: Sequence[Generator], count: int, device: torch.device) -> Tensor:
    """During capture: a table on `device` that each replay fills with the next keys."""

    def take() -> Tensor:
        with _lock:
            cursors = []
            for g in generators:
                g._cursor = g._cursor or Cursor(device, (g._seed, g._stream, g._offset))
                g._cursor.check_capture(device)
                cursors.append(g._cursor)
            keys = [cursor.take(count) for cursor in cursors]
            return keys[0] if len(keys) == 1 else torch.cat(keys)

    return _tape.taped(f"{len(generators)} x {count} captured positions", take, generators)
