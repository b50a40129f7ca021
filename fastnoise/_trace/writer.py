"""One process's file. Nothing is buffered, so a killed run loses only what a GPU still owed it."""

import collections
import contextlib
import errno
import itertools
import json
import multiprocessing
import os
import re
import threading
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from torch.utils.data import get_worker_info

from .._torch.stack import warn
from . import files, generators

# Reading the global generators takes as long as ten draws. So they are read before each of this
# many first draws, and then once in this many.
_INTERVAL = 64
_MOST_WAITING = 256  # If a GPU owes the values of more lines than this, the host waits.
_MOST_UNCHECKED = 1024  # A checksum follows this many lines, and comes before each of these:
_CHECKED = '{"batch"', '{"end"'
_NO_SPACE = "ENOSPC", "EDQUOT", "EFBIG"
options: dict[str, Any] = {}  # Those of `install` that change values.


class Later(NamedTuple):
    """A line that can be made once a GPU has reached an event."""

    line: Callable[[], str]
    ready: Any


class Writer:
    """`name` is the process's. With `is_child`, it is what the parent's `place` returned.

    The file is made at first need, since most children never draw, and since a child learns only
    after its start that it is a DataLoader's worker, or what the program has called it.
    """

    def __init__(self, folder: str, name: str, is_child: bool = False) -> None:
        self.folder, self._name, self.is_child, self.draws = folder, name, is_child, 0
        self.has_failed = False  # Whether the program has asked to exit with an error.
        self.block: Any = None  # The per_sample block that the file has last named.
        self._is_closed, self._lock = False, threading.RLock()
        self._file: BinaryIO | None = None
        self._first_process = multiprocessing.current_process()
        self._children, self._programs = itertools.count(1), itertools.count(1)
        self._is_worker = False
        self._setting: dict[str, Any] = {}  # As the file last gave it. So are the next three.
        self._first_states = self._states = generators.checksums()
        self._pending: dict[str, int] = {}
        self._uncovered: set[str] = set()
        self._used = [] if is_child else generators.used()  # A parent answers for its children.
        self._waiting: collections.deque[str | Later] = collections.deque()
        self._checksum = self._lines = self._on_gpu = 0  # The last counts the Laters that wait.

    def _process(self) -> Any:
        """This process's object in `multiprocessing`, if that module started it."""
        process = multiprocessing.current_process()
        return process if self.is_child and process is not self._first_process else None

    def name(self) -> str:
        if self._file is not None or (process := self._process()) is None:
            return self._name
        if worker := get_worker_info():
            return f"{self._name.rpartition('-')[0]}-worker{worker.id}of{worker.num_workers}"
        if process.name.startswith(f"{type(process).__name__}-") or "PoolWorker-" in process.name:
            return self._name  # The program has not named it.
        return f"{self._name}_{re.sub('[^0-9A-Za-z]', '_', process.name)[-32:]}"

    def place(self) -> str:
        """The name of a child that begins now. Call it once for each."""
        return f"{self.name()}-at{self.draws}-process{next(self._children)}"

    def name_next_program(self) -> None:
        files.pass_on(self.folder, self.name(), next(self._programs))

    def open(self, is_first: bool = False) -> None:
        """The first process of a rank must get its own name. Others take the next that is free."""
        suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
        while self._file is None:
            name = self.name() + next(suffixes)
            try:
                self._file = open(os.path.join(self.folder, f"{name}.jsonl"), "xb", 0)  # noqa: SIM115
            except OSError as error:
                if is_first and errno.errorcode.get(error.errno or 0) not in _NO_SPACE:
                    raise
                if not isinstance(error, FileExistsError):
                    return self._give_up(error)
        self._name, process = name, self._process()
        self._is_worker = process is not None and get_worker_info() is not None
        self._setting = {"device": "cpu", **options}
        header = {
            files.MARK: files.VERSION,
            "run": os.environ.get(files.RUN),
            "ranks": files.ranks(),
            **self._first_states,
            "used": self._used,
            "daemon": self.is_child if process is None else bool(process.daemon),
            "setting": self._setting,
        }
        self._put(json.dumps(header))

    def add_draw(self, line: str | Later, device: str, block: Any) -> None:
        """`block` is None, or a `blocks.Block`."""
        # A spawned process imports its parent's script again, which a forked one does not.
        if self._file is None and hasattr(multiprocessing.current_process(), "_inheriting"):
            return
        with self._lock:
            if self.draws < _INTERVAL or self.draws % _INTERVAL == 0:
                self.check_generators()
            if self._file is None and not self._is_closed:
                self.open()
            if self._setting != (setting := {"device": device, **options}):
                self._setting = setting
                self.add({"setting": setting})
            if block is not None and block is not self.block:
                self.block = block
                self._add(block.line())
            self.draws += 1
            self._add(line)

    def add(self, record: dict[str, Any]) -> None:
        with self._lock:
            self._add(json.dumps(record))

    def add_uncovered(self, message: str) -> None:
        """Tells `diff`, once, of noise that the trace cannot vouch for."""
        if message not in self._uncovered:
            self._uncovered.add(message)
            self.add({"uncovered": message})

    def check_generators(self) -> None:
        with self._lock:
            if moved := self._moved():
                self._states, self._pending = self._states | moved, {}
                self.add({"generators": moved})

    def before_message(self) -> None:
        """A pool kills its processes once they have sent their results, so they write no end."""
        if not get_worker_info():  # `end_batch` has seen to a worker.
            with self._lock:
                if (moved := self._moved()) != self._pending and self._has_drawn():
                    self._pending = moved
                    self.add({"pending": moved})

    def _moved(self) -> dict[str, int]:
        return {n: now for n, now in generators.checksums().items() if now != self._states[n]}

    def _has_drawn(self) -> bool:
        """A process needs no file if it has only seeded a generator."""
        if self._file is not None or self._used:
            return True
        return not self._moved().keys().isdisjoint(generators.used())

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
                    if self._on_gpu <= most_left:
                        break
                    first.ready.synchronize()
                line = first.line() if isinstance(first, Later) else first
                self._on_gpu -= isinstance(self._waiting.popleft(), Later)
                self._write(line)

    def close(self, is_whole: bool = True) -> None:
        with self._lock:
            if self._is_closed:
                return
            try:
                self.flush()
                is_worker = self._is_worker or (self._process() and get_worker_info())
                # How far a worker has read ahead is chance.
                if is_whole and not is_worker and self._has_drawn():
                    self.check_generators()
                    self.add({"end": not self.has_failed})
            finally:
                self.abandon()

    def abandon(self) -> None:
        self._is_closed = True
        self._waiting.clear()
        if self._file is not None:
            # A network's disk may report only now that it is full.
            with contextlib.suppress(OSError):
                self._file.close()

    def _add(self, line: str | Later) -> None:
        if self._is_closed:
            return
        if isinstance(line, str) and not self._waiting:
            self._write(line)
        else:
            self._waiting.append(line)
            self._on_gpu += isinstance(line, Later)
            self.flush(_MOST_WAITING)

    def _write(self, line: str) -> None:
        if self._file is None:
            self.open()
        self._checksum = zlib.crc32(line.partition(files.AT)[0].encode(), before := self._checksum)
        self._lines += 1
        if self._lines % _MOST_UNCHECKED == 0 or line.startswith(_CHECKED):
            line = f'{{"checksum": {before}}}\n{line}'
        self._put(line)

    def _put(self, line: str) -> None:
        data = f"{line}\n".encode()
        try:
            while data and self._file is not None and not self._is_closed:
                data = data[self._file.write(data) :]  # A disk that is nearly full takes a part.
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """The program goes on. An empty file needs no space, and only its maker warns."""
        self.abandon()
        try:
            open(os.path.join(self.folder, files.INCOMPLETE), "x").close()
        except FileExistsError:
            return
        except OSError:
            pass
        warn(
            f"fastnoise cannot write to {self.folder} ({error.strerror}), so the trace ends here."
            " The program goes on, with the same noise"
        )
