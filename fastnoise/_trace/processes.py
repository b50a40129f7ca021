"""The processes of a traced run, and which process of another run each one corresponds to."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from .._startup.sitecustomize import UNCOVERED
from . import files, reader
from .reader import Process

# A worker's name holds its parent's name, and that one's number of draws when the worker began.
_WORKER = re.compile(r"(.*)-at(\d+)-worker\d+(of\d+)(-\d+)*")
_NUMBER = re.compile(r"(?<=-process)\w*|-\d+")  # What tells apart processes with one role.
Pair = tuple[Process | None, Process | None]


def is_worker(process: Process) -> bool:
    return _WORKER.fullmatch(process.name) is not None


class Run:
    """Raises ValueError or OSError if the folder holds no trace, or one that is damaged."""

    def __init__(self, folder: Path, uncovered: list[str]) -> None:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder; name those that were given to --trace")
        self.folder, paths = folder, sorted(files.of_processes(folder))
        self.is_incomplete = (folder / files.INCOMPLETE).exists()
        if not (self.is_incomplete or any(path.stat().st_size for path in paths)):
            raise ValueError(f"{folder} holds no trace; make one with `fastnoise run --trace`")
        loaders = {int(found[2]) for path in paths if (found := _WORKER.fullmatch(path.stem))}
        self._all = {path.stem: reader.scan(path, loaders, uncovered) for path in paths}
        reader.scan_messages(folder / UNCOVERED, uncovered)
        self.is_old = any(each.is_old for each in self._all.values())
        self._has_ranks = "rank0" in self._all
        self._made: collections.Counter[str] = collections.Counter()
        for each in filter(is_worker, self._all.values()):
            self._made[_loader(each.name)] += each.batches
        # A launcher that never draws is left out.
        idle = "main" if self._has_ranks else None
        kept = [p for p in self._all.values() if p.draws or _NUMBER.sub("", p.name) != idle]
        self.narrow(kept, {})

    def narrow(self, processes: list[Process], names: dict[str, str]) -> None:
        """Only these are compared. `names` has what some would be called in the other run."""
        self.processes, self._names = processes, names
        self.with_blocks = sorted((each for each in processes if each.steps), key=is_worker)
        self._broken = {self.role(each): each for each in filter(self.has_broken_off, processes)}
        self._by_role = {
            _loader(self.role(each)): self.delivered(each) for each in filter(is_worker, processes)
        }

    def role(self, process: Process) -> str:
        """Its name with no numbers that other processes affect. A lone process counts as rank 0."""
        name = _NUMBER.sub("", self._names.get(process.name, process.name))
        return name if self._has_ranks else re.sub("^main", "rank0", name)

    def has_broken_off(self, process: Process) -> bool:
        return not (process.end or is_worker(process) or self._may_be_killed(process))

    def broken_above(self, role: str) -> Process | None:
        """A process that did not end well, and from which one with this role descends."""
        parts = role.split("-")
        above = ("-".join(parts[:count]) for count in range(1, len(parts)))
        return next(filter(None, map(self._broken.get, above)), None)

    def broken_before(self, role: str) -> Process | None:
        """As `broken_above`, or an earlier process with the same role, as in a shell script."""
        return self.broken_above(role) or self._broken.get(role)

    def _may_be_killed(self, process: Process) -> bool:
        is_daemon = process.header.get("daemon", "-process" in process.name)
        return is_daemon and process.end is None and not (process.is_torn or self.is_incomplete)

    def was_dismissed(self, process: Process) -> bool:
        """Whether it was killed in the usual course of things, as a pool's processes are."""
        is_usual = self._may_be_killed(process) and not is_worker(process)
        return is_usual and not self.broken_above(self.role(process))

    def delivered_by_fellows(self, role: str) -> int | None:
        """As `delivered`, for a worker that has no file. None if its fellows have none either."""
        return self._by_role.get(_loader(role))

    def delivered(self, worker: Process) -> int:
        """How many batches the program took from this worker and its fellows. 0 in version 1."""
        found = _WORKER.fullmatch(worker.name)
        assert found is not None
        return self._all[found[1]].delivered[int(found[2])] if found[1] in self._all else 0

    def without_read_ahead(self, process: Process) -> Process:
        """For a worker, only the `lines` of its share of the batches that the program took."""
        if not is_worker(process) or self._made[_loader(process.name)] <= self.delivered(process):
            return process
        number, workers = map(int, re.findall(r"-worker(\d+)of(\d+)", process.name)[-1])
        lines = enumerate(reader.lines_of(process), 1)
        ends = itertools.chain([0], (n for n, line in lines if line.startswith(b'{"batch"')))
        taken = itertools.islice(ends, len(range(number, self.delivered(process), workers)), None)
        return dataclasses.replace(process, lines=next(taken, process.lines))

    def lacks_batches(self, worker: Process) -> bool:
        """Whether its file may lack a batch that the program took."""
        is_short = self._made[_loader(worker.name)] < self.delivered(worker)
        return is_short or worker.is_torn or self.is_incomplete


def _loader(name: str) -> str:
    return _WORKER.sub(r"\1-at\2-\3", name)


def _given_names(process: Process) -> tuple[str, ...]:
    """What the program has called it and the processes above it."""
    return tuple(re.findall(r"-process\d+_(\w*)", process.name))


def _order(process: Process) -> tuple[bool, bool, list[list[int]]]:
    """The order of starting, except that those that draw nothing come last."""
    generations = re.split(r"-at\d+|-child", process.name)
    numbers = [[*map(int, re.findall(r"-(?:process)?(\d+)", each))] for each in generations]
    return not process.draws, process.is_idle, numbers


def paired(first: Run, second: Run) -> Iterator[Pair]:
    """Processes with one role are paired by the names that the program gave them, then in order."""
    by_role: dict[str, tuple[list[Process], list[Process]]] = {}
    for side, run in enumerate((first, second)):
        for process in sorted(run.processes, key=_order):
            by_role.setdefault(run.role(process), ([], []))[side].append(process)
    for _, (ours, theirs) in sorted(by_role.items()):
        named = collections.defaultdict[tuple[str, ...], collections.deque[Process]](
            collections.deque
        )
        for process in filter(_given_names, theirs):
            named[_given_names(process)].append(process)
        rest, taken = [], set()
        for process in ours:
            if namesakes := named.get(_given_names(process)):
                taken.add(namesakes[0].name)
                yield process, namesakes.popleft()
            else:
                rest.append(process)
        yield from itertools.zip_longest(rest, [p for p in theirs if p.name not in taken])
