"""One process's file. Nothing is buffered, so a killed run loses only what a GPU still owed it."""

import array
import collections
import contextlib
import itertools
import json
import multiprocessing
import multiprocessing.util
import os
import random
import re
import sys
import threading
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from . import files

# Reading the global generators takes as long as ten draws. So they are read before each of this
# many first draws, and then once in this many.
_INTERVAL = 64
_MOST_WAITING = 256  # With more lines than this held up by a GPU, the host waits.
options: dict[str, Any] = {}  # Those of `install` that change values.


class Later(NamedTuple):
    """A line that can be made once a GPU has reached an event."""

    line: Callable[[], str]
    ready: Any


def _global_generators() -> dict[str, int]:
    state: Any = np.random.get_state(legacy=False)
    parts = (
        part.astype("<u8").tobytes() if isinstance(part, np.ndarray) else str(part).encode()
        for part in state["state"].values()
    )
    python = array.array("I", random.getstate()[1])
    return {"numpy": zlib.crc32(b"".join(parts)), "python": zlib.crc32(python)}


class Writer:
    """`name` is the process's, or with `is_child` the start of it. The file is made at first need.

    A DataLoader's worker does not know at once that it is one, and most children never draw.
    """

    def __init__(self, folder: str, name: str, is_child: bool = False) -> None:
        self.folder, self._name, self._is_child = folder, name, is_child
        self._draws, self._is_closed, self._lock = 0, False, threading.RLock()
        self._file: BinaryIO | None = None
        self._is_worker = False
        self._setting: dict[str, Any] = {}  # As the file last gave it.
        self._first_states = self._states = _global_generators()
        self._waiting: collections.deque[str | Later] = collections.deque()

    def name(self) -> str:
        if not self._is_child:
            return self._name
        if worker := get_worker_info():
            return f"{self._name}-worker{worker.id}of{worker.num_workers}"
        number = re.findall(r"\d+", multiprocessing.current_process().name)
        return f"{self._name}-process{''.join(number[-1:])}"

    def place(self) -> str:
        """The start of the name of a child that begins now."""
        return f"{self.name()}-at{self._draws}"

    def open(self, is_first: bool = False) -> BinaryIO:
        """The first process of a rank must get its own name. Others take the next that is free."""
        suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
        while self._file is None:
            path = os.path.join(self.folder, f"{self.name()}{next(suffixes)}.jsonl")
            with contextlib.suppress(*[FileExistsError] * (not is_first)):
                self._file = open(path, "xb", buffering=0)  # noqa: SIM115
        self._is_worker = get_worker_info() is not None
        self._setting = {"device": "cpu", **options}
        header = {
            files.MARK: files.VERSION,
            "run": os.environ.get(files.RUN),
            "ranks": files.ranks(),
        }
        self._write(json.dumps(header | self._first_states | {"setting": self._setting}))
        if self._is_child:
            self.close_at_exit()
        return self._file

    def close_at_exit(self) -> None:
        def close() -> None:
            self.close(is_whole=not hasattr(sys, "last_value"))  # An uncaught exception sets that.

        multiprocessing.util.Finalize(None, close, exitpriority=0)  # Children skip atexit.

    def add_draw(self, line: str | Later, device: str) -> None:
        # A spawned process imports its parent's script again, which a forked one does not.
        if self._file is None and hasattr(multiprocessing.current_process(), "_inheriting"):
            return
        with self._lock:
            if self._draws < _INTERVAL or self._draws % _INTERVAL == 0:
                self.check_generators()
            if self._file is None and not self._is_closed:
                self.open()
            if self._setting != (setting := {"device": device, **options}):
                self._setting = setting
                self.add({"setting": setting})
            self._draws += 1
            self._add(line)

    def add(self, record: dict[str, Any]) -> None:
        with self._lock:
            self._add(json.dumps(record))

    def check_generators(self) -> None:
        with self._lock:
            before, self._states = self._states, _global_generators()
            if moved := {name: now for name, now in self._states.items() if now != before[name]}:
                self.add({"generators": moved})

    def end_batch(self) -> None:
        """A dataset may draw only from NumPy or from Python's generator."""
        self.check_generators()
        if get_worker_info():  # Its file has no end, so this shows what a whole batch drew.
            self.add({"batch": True})

    def flush(self, most_left: int = 0) -> None:
        with self._lock:
            while self._waiting:
                first = self._waiting[0]
                if isinstance(first, Later) and not first.ready.query():
                    if len(self._waiting) <= most_left:
                        break
                    first.ready.synchronize()
                self._write(first.line() if isinstance(first, Later) else first)
                self._waiting.popleft()

    def close(self, is_whole: bool = True) -> None:
        with self._lock:
            if self._is_closed:
                return
            try:
                self.flush()
                if is_whole and not self._is_worker:  # How far a worker has read ahead is chance.
                    self.check_generators()
                    if self._file is not None:
                        self.add({"end": True})
            finally:
                self.abandon()

    def abandon(self) -> None:
        self._is_closed = True
        if self._file is not None:
            self._file.close()

    def _add(self, line: str | Later) -> None:
        if self._is_closed:
            return
        if isinstance(line, str) and not self._waiting:
            self._write(line)
        else:
            self._waiting.append(line)
            self.flush(_MOST_WAITING)

    def _write(self, line: str) -> None:
        (self._file or self.open()).write(f"{line}\n".encode())
