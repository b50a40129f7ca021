"""Checks a process's file and reads it, in memory that does not grow with its length."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from . import files

Record = dict[str, Any]
DRAW, BLOCK, INDICES = b'{"draw": ', b'{"block": ', b'{"indices": '  # How their lines start.
_CHUNK, _LONGEST_LINE, _MOST_MESSAGES = 2**17, 10 * 2**20, 100
_START_OF_A_LINE = re.compile(rb"(\{[ -~\r]*)?")
_UNESCAPED = r"[ !#-\[\]-~]*"
_STRING = rf'"{_UNESCAPED}(?:\\(?:["\\/bfnrt]|u[0-9a-f]{{4}}){_UNESCAPED}){{0,4096}}"'
_COUNT = r"(?:[1-9]\d{0,19}|0)"
_NUMBER = rf"-?{_COUNT}(?:\.\d+)?"
_LAST_FIELD = re.compile(rf"{files.AT}{_STRING}\}}\r?\n".encode())
# Most draws' lines look like this. Matching one is quicker than parsing it.
_USUAL = re.compile(
    rf'\{{"draw": "{_UNESCAPED}", "shape": \[(?:{_COUNT}(?:, {_COUNT}){{0,9}})?\],'
    rf' "numbers": \[(?:{_NUMBER}(?:, {_NUMBER}){{0,9}})?\],'
    rf' "key": \[{_COUNT}, {_COUNT}, {_COUNT}\](?:, "outcomes": {_COUNT})?'.encode()
    + _LAST_FIELD.pattern
)
_Check = Callable[[Any], bool]


def _of(*types: type) -> _Check:
    return lambda value: type(value) in types


def _list_of(check: _Check) -> _Check:
    return lambda value: type(value) is list and all(map(check, value))


def _dict_of(check: _Check, names: Collection[str] | None = None) -> _Check:
    return lambda value: (
        type(value) is dict
        and all(map(check, value.values()))
        and (names is None or all(name in names for name in value))
    )


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _or_one_for_each_sample(check: _Check) -> _Check:
    return lambda value: check(value) or (value != [] and _list_of(_is_count)(value))


def _is_block(value: Any) -> bool:
    has_fields = type(value) is dict and [*value] == ["seed", "step", "ids"]
    has_ids = has_fields and value["ids"] and _list_of(_of(int))(value["ids"])
    return bool(has_ids) and _is_count(value["seed"]) and type(value["step"]) is int


_is_scalar = _of(int, float, str, bool)
_is_arguments = _dict_of(_or_one_for_each_sample(_is_scalar))
_is_states = _dict_of(_is_count, files.GENERATORS)
_IN_HEADER: dict[str, _Check] = {
    files.MARK: lambda value: _is_count(value) and value > 0,
    "run": _of(str, type(None)),
    "ranks": _of(int, type(None)),
    **dict.fromkeys(files.GENERATORS, _is_count),
    "used": _list_of(files.GENERATORS.__contains__),
    "daemon": _of(bool),
    "setting": _dict_of(_is_scalar),
}
_IN_EVERY_DRAW = {"draw", "shape", "numbers", "key", "at"}
_IN_DRAW: dict[str, _Check] = {
    "draw": _of(str),
    "shape": _list_of(_is_count),
    "numbers": _list_of(_is_scalar),
    "key": lambda value: _list_of(_is_count)(value) and len(value) % 3 == 0,
    "shared": _of(bool),
    "in_block": _is_count,
    "outcomes": _or_one_for_each_sample(_is_count),
    "parameters": _is_arguments,
    "arithmetic": _is_arguments,
    "at": _of(str),
}
# Every other line has one of these fields alone.
_ALONE: dict[str, _Check] = {
    "generators": _is_states,
    "block": _is_block,
    "indices": _is_count,
    "batch": _of(bool),
    "end": _of(bool),
    "pending": _is_states,
    "delivered": _is_count,
    "setting": _dict_of(_is_scalar),
    "uncovered": _of(str),
    "checksum": _is_count,
}
# Besides the draws. Equal runs may differ in the other lines.
_COMPARED = "generators", "block", "batch", "end"
# The global generators are read after so many draws, and a resumed run has made fewer.
_COMPARED_IF_RESUMED = "indices", "end"


@dataclasses.dataclass
class Process:
    """What a file says of its process as a whole."""

    path: Path
    header: Record  # Empty if the file breaks off within it.
    lines: int = 0  # The whole ones after the header.
    draws: int = 0
    moves: int = 0  # How often a global generator was seen to have moved.
    batches: int = 0  # Those that it has made, as a worker.
    indices: int = 0  # The batches that its DataLoaders have asked for.
    samples: int = 0  # The ids in its per_sample blocks.
    steps: tuple[int, ...] = ()  # Those of the first and the last block.
    last_draw: bytes = b""  # As `noise_of` gives it.
    digest: int = 0  # A checksum of all that is compared.
    end: bool | None = None  # Whether it ended well, or None if it wrote no end.
    is_torn: bool = False  # Whether the file stops within a line.
    pending: dict[str, int] = dataclasses.field(default_factory=dict)
    # The batches that each of its DataLoaders' sets of workers delivered, by when they began.
    delivered: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    # What it did before it meets a resumed run. `draws` then counts only the rest. See resume.py.
    skipped_draws: int = 0
    skipped_events: int | None = None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def is_old(self) -> bool:
        """Whether it has version 1 of the format."""
        return self.header.get(files.MARK) == 1

    @property
    def is_idle(self) -> bool:
        return not (self.draws or self.moves or self.pending or self.header.get("used"))


def damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged; {reason}")


def _has_fields(record: Record, checks: dict[str, _Check]) -> bool:
    return all(name in checks and checks[name](value) for name, value in record.items())


def parse(path: Path, line: bytes) -> Record:
    with contextlib.suppress(ValueError, RecursionError):
        # `int` refuses NaN, which is not JSON and would not equal itself.
        if type(record := json.loads(line, parse_constant=int)) is dict:
            if line.startswith(DRAW):
                if record.keys() >= _IN_EVERY_DRAW and _has_fields(record, _IN_DRAW):
                    return record
            elif len(record) == 1 and _has_fields(record, _ALONE):
                return record
    raise damaged(path, f"it has the line {line[:80]!r}")


def lines_of(process: Process) -> Iterator[bytes]:
    """Those that `scan` has checked, without the header."""
    with process.path.open("rb") as file:
        yield from itertools.islice(file, 1, 1 + process.lines)


def key_of(draw: bytes) -> bytes:
    return draw.partition(b'"key": [')[2].partition(b"]")[0]


def noise_of(line: bytes) -> bytes:
    """A draw's line up to the end of its key, or any other line."""
    start, found, rest = line.partition(b'"key": [')
    return start + rest.partition(b"]")[0] if found else line.rstrip()


def add_message(messages: list[str], message: str) -> None:
    if len(messages) < _MOST_MESSAGES and message[:1000] not in messages:
        messages.append(message[:1000])


def _blocks(path: Path, file: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    """Whole lines, and what follows them: nothing, or the start of a line that was not finished."""
    while block := file.read(_CHUNK):
        lines, newline, rest = (block + file.readline(_LONGEST_LINE)).rpartition(b"\n")
        if len(rest) >= _LONGEST_LINE or not _START_OF_A_LINE.fullmatch(rest):
            raise damaged(path, f"it has the line {rest[:80]!r}")
        yield lines + newline, rest
        if rest:
            return


def scan_messages(path: Path, uncovered: list[str]) -> None:
    """For the file in which processes with no trace leave their messages."""
    if path.is_file():
        with path.open("rb") as file:
            for lines, _ in _blocks(path, file):
                for line in lines.splitlines():
                    if message := parse(path, line).get("uncovered"):
                        add_message(uncovered, message)


def scan(path: Path, loaders: Collection[int], uncovered: list[str]) -> Process:
    """Raises ValueError if any part is damaged. It counts the batches of only these `loaders`."""
    found = Process(path, header := files.header(path), is_torn=not header)
    if not _has_fields(header, _IN_HEADER):
        raise damaged(path, "its first line is not a header")
    checksum = checked_lines = checked_draws = 0
    for draws, line in _stretches(found) if header else ():
        if found.end is not None and (draws or line is not None or found.is_torn):
            raise damaged(path, "it goes on after its end")
        count = draws.count(b"\t")
        found.draws, found.lines = found.draws + count, found.lines + count + (line is not None)
        if count:
            found.last_draw = noise_of(draws[draws.rfind(b"\t", 0, -1) + 1 :])
        text = draws.replace(b"\t", b"")
        checksum, found.digest = zlib.crc32(text, checksum), zlib.crc32(text, found.digest)
        if line is None:
            continue
        if "checksum" not in (record := parse(path, line)):
            checksum = zlib.crc32(line, checksum)
            if next(iter(record)) in _COMPARED:
                found.digest = zlib.crc32(line, found.digest)
            _count(found, record, loaders, uncovered)
        elif record["checksum"] == checksum:
            checked_lines, checked_draws = found.lines, found.draws
        else:
            raise damaged(path, f"lines {checked_lines + 2} to {found.lines + 1} have changed")
    if found.draws > checked_draws:  # A killed run's last lines, or all those of version 1.
        with path.open("rb") as file:
            unchecked = itertools.islice(file, 1 + checked_lines, 1 + found.lines)
            for line in itertools.filterfalse(_USUAL.fullmatch, unchecked):
                parse(path, line)
    return found


def _stretches(found: Process) -> Iterator[tuple[bytes, bytes | None]]:
    """Any number of draws, and the line after them, if it is in the same block and is no draw.

    Each draw has a tab in the place of its last field and its newline. That lets one `split` find
    the other lines, so Python takes no step for each draw.
    """
    with found.path.open("rb") as file:
        file.readline()
        for lines, rest in _blocks(found.path, file):
            if b"\t" in lines:
                raise damaged(found.path, "it has a tab")
            found.is_torn = bool(rest)
            *parts, last = _LAST_FIELD.sub(b"\t", lines).split(b"\n")
            for part in parts:
                draws, tab, line = part.rpartition(b"\t")
                yield draws + tab, line.removesuffix(b"\r")
            yield last, None


def _count(found: Process, record: Record, loaders: Collection[int], uncovered: list[str]) -> None:
    match record:
        case {"generators": _}:
            found.moves, found.pending = found.moves + 1, {}
        case {"pending": states}:
            found.pending = states
        case {"block": {"step": step, "ids": ids}}:
            found.samples, found.steps = found.samples + len(ids), ((*found.steps, step)[0], step)
        case {"indices": _}:
            found.indices += 1
        case {"batch": _}:
            found.batches += 1
        case {"delivered": loader} if loader in loaders:
            found.delivered[loader] += 1
        case {"uncovered": message}:
            add_message(uncovered, message)
        case {"end": is_good}:
            found.end = is_good
        case {"draw": _}:
            raise damaged(found.path, "a draw's line does not end as it should")


class Reader:
    """The lines of a checked file that equal runs have in common.

    With `supplies_end`, a process that was killed gets the lines that it would have ended with.
    """

    def __init__(self, process: Process, supplies_end: bool) -> None:
        self.process, self.parse = process, functools.partial(parse, process.path)
        # Version 1 records none. Its release took every key from the CPU's generator.
        self.setting: Record = process.header.get("setting", {"match_cpu": True})
        # The global generators' states so far, and those that have moved among the `lines`.
        self.states = {name: process.header.get(name) for name in files.GENERATORS}
        self.moved: set[str] = set()
        self.lines = self._lines(supplies_end)

    def _lines(self, supplies_end: bool) -> Generator[bytes, None, None]:
        lines, skipped = lines_of(self.process), self.process.skipped_events
        compared = _COMPARED if skipped is None else _COMPARED_IF_RESUMED
        if skipped is not None:
            lines = self._after(skipped, lines)
        for line in lines:
            if line.startswith(DRAW) or self._note(self.parse(line)) in compared:
                yield line
        if supplies_end:
            if self.process.pending and skipped is None:
                yield json.dumps({"generators": self.process.pending}).encode()
            yield b'{"end": true}'

    def _after(self, events: int, lines: Iterator[bytes]) -> Iterator[bytes]:
        for line in lines:
            if not line.startswith((DRAW, INDICES)):
                self._note(self.parse(line))
            elif (events := events - 1) < 0:
                self.moved.clear()
                return itertools.chain([line], lines)
        return lines

    def _note(self, record: Record) -> str:
        """Returns the name of the line's one field."""
        self.setting = record.get("setting", self.setting)
        self.states |= record.get("generators", {})
        self.moved.update(record.get("generators", ()))
        return next(iter(record))

    def ahead(self, most: int) -> list[Record]:
        """The next records. There are fewer if their lines are very long."""
        records, size = [], 0
        for line in itertools.islice(self.lines, most):
            if (size := size + len(line)) > _LONGEST_LINE:
                break
            records.append(self.parse(line))
        return records
