"""Generator: a cursor into one stream."""

import hashlib
import itertools
import multiprocessing
import os
import struct
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import torch
from torch import Tensor

from .. import _C, _checks
from .._stream import END, VERSION
from .._torch.checkpoints import place, unfinished
from .._torch.tensors import over
from .._torch.tracing import outside_graph
from . import copies, tape
from .cursor import Cursor, check_offset

# A Generator's state as the C++ shares it: the seed, the stream, the offset, and whether the C++
# may move the offset by itself. It may not in a forked child, or once a CUDA graph holds the
# offset.
_WORDS = struct.Struct("QQQ?")
# The attributes that are not pickled as a subclass's.
_OWN = {"_seed", "_stream", "_words", "_cursor", "_number", "_handle", "_home", "_set_to"}
_OWN |= {"_trusted_in", "_reloaded", "_read_in"}
_INSTEAD = "generator.child(epoch, index)"  # What a worker should draw from.

# All Generators share this lock, for changes that take several steps. A forked child resets it.
lock = threading.RLock()

# A graph knows a Generator by its number. The random start keeps another process's from matching.
by_number: "weakref.WeakValueDictionary[int, Generator]" = weakref.WeakValueDictionary()
_numbers = itertools.count(int.from_bytes(os.urandom(7), "little"))

# Marks the methods that end a compiled graph. Traced, they would see the state from before the
# graph's own draws.
_on_host = outside_graph(
    "a graph can only draw from a fastnoise.Generator; make it, take its child, or read or set its"
    " state outside the compiled function"
)


class _NotTorchsError(TypeError, AttributeError):
    """`hasattr` still works on a Generator."""


class Generator:
    """A position in the stream named by `seed` and `stream`. Each draw moves it past what it read.

    It starts at `offset`. It belongs to no device, and threads may share it.

    >>> g = fastnoise.Generator(12345)
    >>> fastnoise.randn(2, generator=g)
    tensor([ 0.9162, -0.8944])
    >>> g
    fastnoise.Generator(12345, stream=0, offset=2)
    """

    __module__ = "fastnoise"  # Pickles name the public path.

    # The place in a backward pass where it was made, set or last checked. See tape.py.
    _trusted_in: tuple[int, int] | None = None
    # Whether a checkpointed function has loaded a state into it. A recomputation must then be told
    # the seed and the stream that the forward pass saw.
    _reloaded = False
    _read_in: int | None = None  # The process that last read `offset`, as `copies.home` names it.

    @_on_host
    def __init__(
        self, seed: SupportsIndex, *, stream: SupportsIndex = 0, offset: SupportsIndex = 0
    ) -> None:
        self._start(_checked(seed, stream, offset))
        self._trusted_in = place()

    @property
    def seed(self) -> int:
        return self._name()[0] if self._reloaded else self._seed

    @property
    def stream(self) -> int:
        return self._name()[1] if self._reloaded else self._stream

    @property
    @_on_host
    def offset(self) -> int:
        """The next position to be read."""
        self._read_in = copies.home()
        return tape.noted(self, "an offset", self._position)

    @offset.setter
    @_on_host
    def offset(self, offset: SupportsIndex) -> None:
        key = _checked(self._seed, self._stream, offset)
        # Reading an inherited offset and then moving it, as `offset += n` does, amounts to a draw.
        if self._home != copies.home() == self._read_in:
            copies.refuse_inherited(_INSTEAD)
        self._move(key)

    @_on_host
    def child(self, *labels: SupportsIndex | str) -> "Generator":
        """An unrelated Generator that depends on this one's seed and stream and on `labels` alone.

        >>> fastnoise.Generator(0).child("dropout", 3).offset
        0
        """
        if not labels:
            raise TypeError('child needs at least one label, such as child("init") or child(epoch)')
        seed, stream = self._name() if self._reloaded else (self._seed, self._stream)
        message = b"fastnoise child 1" + struct.pack("<QQ", seed, stream)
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
        with lock:
            seed, stream, offset = tape.noted(self, "a state", self._key)
            return {"version": VERSION, "seed": seed, "stream": stream, "offset": offset}

    @_on_host
    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Goes to the position in `state`, which `state_dict` gave."""
        self._move(_stored(state))
        if tape.running or any(each.is_checkpoint for each in unfinished()):
            self._reloaded = True

    def __getstate__(self) -> dict[str, Any]:
        return copies.with_attributes(self, Generator, _OWN)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._start(_stored(copies.restore_attributes(self, state)))

    def __repr__(self) -> str:
        return "fastnoise.Generator({}, stream={}, offset={})".format(*self._key())

    if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or not hasattr(torch.Generator, name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            raise _NotTorchsError(
                f"a fastnoise.Generator has no {name!r}, since it is not a torch.Generator. Give"
                " the library a torch.Generator, and call it inside fastnoise.patch() for"
                " fastnoise's noise; or give it none, and call it inside"
                " fastnoise.patch(generator)"
            )

    def _start(self, key: tuple[int, int, int]) -> None:
        self._cursor: Cursor | None = None  # Holds the offset once a CUDA graph has a draw.
        self._words = bytearray(_WORDS.size)
        self._set(key)
        self._number = next(_numbers)
        by_number[self._number] = self
        # torch.compile makes a tensor an input of the graph, where it would build a number in.
        self._handle = over(bytearray(struct.pack("q", self._number)))

    def _position(self) -> int:
        return _WORDS.unpack(self._words)[2] if self._cursor is None else self._cursor.read()

    def _key(self) -> tuple[int, int, int]:
        return self._seed, self._stream, self._position()

    def _name(self) -> tuple[int, int]:
        return tape.noted(self, "a seed", lambda: (self._seed, self._stream))

    def _has_drawn(self) -> bool:
        """Whether it has drawn since it was made or set. A captured one is assumed to have."""
        return self._cursor is not None or self._position() != self._set_to

    def _move(self, key: tuple[int, int, int]) -> None:
        def move() -> None:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "a fastnoise.Generator cannot be set during the capture of a CUDA graph, whose"
                    " replays would not do the same; set it before graph.replay(), or keep the"
                    " offset in a tensor"
                )
            now = _WORDS.unpack(self._words)
            tape.moved(self, forwards=key[:2] == now[:2] and key[2] > now[2])
            self._set(key)

        tape.noted(self, "a new state", move)

    def _set(self, key: tuple[int, int, int]) -> None:
        with lock:
            if self._cursor is not None:
                self._cursor.write(key)
            self._home, self._set_to = copies.home(), key[2]
            direct = self._cursor is None and not _starting()
            self._words[:], self._seed, self._stream = _WORDS.pack(*key, direct), *key[:2]

    def _take(self, count: int) -> tuple[int, int, int]:
        """Reserves `count` positions, and returns their (seed, stream, offset)."""
        return take_each((self,), count)[0]


torch.serialization.add_safe_globals([Generator])


def _starting() -> bool:
    """Whether this is a spawned process that is still receiving its parent's objects."""
    return hasattr(multiprocessing.current_process(), "_inheriting")


def _after_fork() -> None:
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    for generator in by_number.values():
        generator._words[-1] = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _checked(seed: Any, stream: Any, offset: Any) -> tuple[int, int, int]:
    words = _checks.word("seed", seed), _checks.word("stream", stream)
    return *words, _checks.integer("offset", offset, 0, END)


def _stored(state: Mapping[str, int]) -> tuple[int, int, int]:
    _checks.state(state, VERSION, ("version", "seed", "stream", "offset"))
    return _checked(state["seed"], state["stream"], state["offset"])


def take_each(generators: Sequence[Generator], count: int) -> Sequence[tuple[int, int, int]]:
    """Reserves `count` positions in each, or if one cannot, in none.

    A Generator that is listed twice gives consecutive windows.
    """

    def take() -> Sequence[tuple[int, int, int]]:
        with lock:
            captured = []
            for g in generators:
                if g._words[-1]:
                    continue
                if g._home != copies.home():
                    copies.refuse_inherited(_INSTEAD)
                if g._cursor is None:
                    g._words[-1] = not _starting()
                else:
                    offset = g._cursor.read()
                    check_offset(offset + count * generators.count(g))
                    g._words[:] = _WORDS.pack(g._seed, g._stream, offset, False)
                    captured.append(g)
            keys = _C.take([g._words for g in generators], count)
            if isinstance(keys, int):
                raise _checks.past_the_end(keys, count)
            for g in captured:
                g._set(_WORDS.unpack(g._words)[:3])
            return keys

    return tape.taped(f"{len(generators)} x {count} positions", take, generators)


def take_at_replay(generators: Sequence[Generator], count: int, device: torch.device) -> Tensor:
    """During capture: a table on `device` that each replay fills with the next keys."""

    def take() -> Tensor:
        with lock:
            cursors = []
            for g in generators:
                g._words[-1] = False
                g._cursor = g._cursor or Cursor(device, _WORDS.unpack(g._words)[:3])
                g._cursor.check_capture(device)
                cursors.append(g._cursor)
            keys = [cursor.take(count) for cursor in cursors]
            return keys[0] if len(keys) == 1 else torch.cat(keys)

    return tape.taped(f"{len(generators)} x {count} captured positions", take, generators)
