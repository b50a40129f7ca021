"""Finds ranks of one run that drew with the same key, and so repeated each other's noise."""

import itertools
import re
import zlib
from collections.abc import Iterator

from . import causes
from .processes import Run
from .reader import BLOCK, DRAW, INDICES, Process, key_of, lines_of, parse

_RANK = re.compile(r"rank\d+|main.*?-process\d+")  # torch.multiprocessing.spawn starts the second.
_MOST_KEYS = 2**16  # Of more, all ranks check the same share, chosen by the keys' checksums.
_MOST_PLACES = 3
_SHARED = b'"shared": true'
_TRAINING = INDICES, BLOCK, DRAW + b'"dropout"'  # The first such line ends the initialisation.
_IN_BLOCK = "the same id, seed and step in per_sample"


def repeats(run: Run) -> list[str]:
    """Warnings, since ranks may be meant to share their noise, as tensor-parallel ones are."""
    ranks = [(found[0], each) for each in run.processes if (found := _RANK.match(each.name))]
    if len({rank for rank, _ in ranks}) < 2 or run.is_old:  # Version 1 marks no DTensor.
        return []
    one_in = 1 + sum(each.draws + each.samples for _, each in ranks) // _MOST_KEYS
    owners: dict[bytes, str] = {}
    places: dict[str, str] = {}
    for rank, process in ranks:
        for key, line in _keys(process):
            if zlib.crc32(key) % one_in or len(places) == _MOST_PLACES:
                continue
            first = owners.setdefault(key, rank) if len(owners) < 2 * _MOST_KEYS else rank
            if first != rank and (place := _place(process, line)):
                places.setdefault(place, f"in {run.folder}, {first} and {rank} drew with {place}")
    return [*places.values()]


def _keys(process: Process) -> Iterator[tuple[bytes, bytes]]:
    """Each with its line. Those of the initialisation are left out, if the process has batches."""
    lines: Iterator[bytes] = lines_of(process)
    if process.indices or process.samples:
        lines = itertools.dropwhile(lambda line: not line.startswith(_TRAINING), lines)
    for line in lines:
        if line.startswith(BLOCK):
            block = parse(process.path, line)["block"]
            for each in block["ids"]:
                yield b"%d %d %d" % (block["seed"], block["step"], each), BLOCK
        elif line.startswith(DRAW) and _SHARED not in line and (key := key_of(line)):
            yield key, line


def _place(process: Process, line: bytes) -> str | None:
    """None for a draw that orders the data, on which ranks have to agree."""
    if line == BLOCK:
        return _IN_BLOCK
    record = parse(process.path, line)
    is_order = causes.is_a_seed(record) or "randperm" in record["draw"]
    return None if is_order else f"the same key at {record['at']}"
