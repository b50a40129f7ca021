"""Finds where two traces first differ, in memory that does not grow with their length."""

import copy
import itertools
from contextlib import closing
from pathlib import Path

from . import causes, files, ranks, resume
from .processes import Run, is_worker, paired
from .reader import DRAW, Process, Reader, Record, add_message
from .verdict import Comparison, Difference

_AT, _ARITHMETIC = files.AT.encode(), b', "arithmetic": '


def compare(folders: list[Path], is_resumed: bool = False) -> Comparison:
    """Raises ValueError or OSError if a folder does not hold a trace that this release can read."""
    result = Comparison()
    runs = [Run(folder, result.uncovered) for folder in folders]
    result.warnings = [*dict.fromkeys(itertools.chain(*map(ranks.repeats, runs)))]
    if all(run.with_blocks for run in runs):
        result = _with_blocks(runs, is_resumed, result)
    else:
        if is_resumed:
            resume.leave_out_starts(runs, result)
        _draw_by_draw(runs, result)
    for side, run in enumerate(runs):
        if run.is_incomplete and all(each[0] != side for each in result.cut):
            result.cut.append((side, "unknown", 0))  # The process could not even make its file.
    skipped = [{each.name: each.skipped_draws for each in run.processes} for run in runs]
    cut = dict.fromkeys(result.cut)
    result.cut = [(side, name, draws + skipped[side].get(name, 0)) for side, name, draws in cut]
    return result


def _with_blocks(runs: list[Run], is_resumed: bool, result: Comparison) -> Comparison:
    """Only runs that split their samples alike can be held to the same draws in the same order."""
    from . import samples  # Python can be built without sqlite3, and `run` does not need it.

    by_draw = _draw_by_draw(runs, copy.deepcopy(result))
    if not by_draw.difference:
        return by_draw
    is_same_split = samples.compare(runs, is_resumed, result)
    is_in_block = any(each and "in_block" in each for each in by_draw.difference.records)
    if is_same_split and not is_resumed and not (is_in_block and result.difference):
        return by_draw
    return result


def _draw_by_draw(runs: list[Run], result: Comparison) -> Comparison:
    for first, second in paired(*runs):
        if first and second:
            result.processes += 1
            result.add(_Pair(runs, [first, second], result).compare())
        elif process := first or second:
            result.add(_unpaired(runs, int(first is None), process, result))
    return result


def _unpaired(
    runs: list[Run], side: int, process: Process, result: Comparison
) -> Difference | None:
    """For a process of which only the run `side` has a file."""
    run, other = runs[side], runs[1 - side]
    role = run.role(process)
    # Version 1 has no file for a child that used only NumPy's or Python's generator.
    if process.is_idle or (other.is_old and not process.draws):
        return None
    if other.is_incomplete:
        result.cut.append((1 - side, process.name, 0))
        return None
    if broken := other.broken_before(role):
        result.cut.append((1 - side, broken.name, broken.draws))
        return None
    if is_worker(process):  # It may have been stopped before its first batch.
        here, there = run.delivered(process), other.delivered_by_fellows(role)
        if there is not None:
            is_more = here > there and not other.is_old
            return Difference(process.name, 1, "batches", run=side) if is_more else None
        if not (here or run.is_old):
            return None
    return Difference(process.name, 1, "process", run=side)


class _Pair:
    """The comparison of one process in two runs."""

    def __init__(self, runs: list[Run], processes: list[Process], result: Comparison) -> None:
        self._runs, self._processes, self._result = runs, processes, result
        self._name, self._draws = processes[0].name, 0
        self._is_old = any(each.is_old for each in processes)
        self._is_resumed = processes[1].skipped_events is not None
        self._readers = [
            Reader(each, supplies_end=run.was_dismissed(each) and not self._is_old)
            for run, each in zip(runs, processes, strict=True)
        ]
        first, second = (each.header for each in processes)
        self._unseeded = {name for name in files.GENERATORS if first.get(name) != second.get(name)}
        self._other_lines: tuple[int, str, str] | None = None
        # Lines need agree only up to this. What comes later is reported once, or not at all.
        self._last_field: bytes | None = None

    def compare(self) -> Difference | None:
        with closing(self._readers[0].lines), closing(self._readers[1].lines):
            found = self._compare_starts() or self._compare_lines()
        self._result.draws += self._draws
        if found:
            found.draw += self._processes[1].skipped_draws
        return found

    def _compare_starts(self) -> Difference | None:
        """A generator may have been used before the trace began, as before torch's import."""
        headers = [each.header for each in self._processes]
        if not all("used" in each for each in headers) or self._is_resumed:
            return None
        for name in sorted(self._unseeded.intersection(headers[0]["used"] + headers[1]["used"])):
            if all(each.get("run") for each in headers):
                return Difference(self._name, 1, name)
            message = f"the global generator of {name} was used before the trace began, and differs"
            add_message(self._result.uncovered, message)
        return None

    def _compare_lines(self) -> Difference | None:
        ours, theirs = ((each.end, each.draws, each.digest) for each in self._processes)
        # That spares equal runs a second reading.
        if ours == theirs and ours[0] is not None and not self._is_resumed:
            self._draws = ours[1]
            return None
        first, second = self._readers
        for a, b in itertools.zip_longest(first.lines, second.lines, fillvalue=b""):
            last = self._last_field
            if a.startswith(DRAW) and (a == b or (last and _up_to(last, a) == _up_to(last, b))):
                self._draws += 1
            elif not (a and b):
                return self._compare_ends([not a, not b])
            elif not causes.are_same(x := first.parse(a), y := second.parse(b)):
                return self._explained(x, y)
            elif "end" in x:
                return self._compare_last_states()
            elif "draw" in x:
                self._draws += 1
                self._note_what_else_differs(x, y)
            else:
                self._unseeded -= x.get("generators", {}).keys()
        return self._compare_ends([True, True])

    def _compare_last_states(self) -> Difference | None:
        """A resumed run reads the global generators at other draws, but must leave them alike."""
        first, second = self._readers
        if self._is_resumed and first.process.end and second.process.end:
            for name in sorted(first.moved | second.moved):
                if first.states[name] != second.states[name]:
                    return Difference(self._name, self._draws + 1, name)
        return None

    def _note_what_else_differs(self, x: Record, y: Record) -> None:
        if self._other_lines is None and x["at"] != y["at"]:
            self._other_lines = self._draws, x["at"], y["at"]
            self._last_field = self._last_field or _AT
        if self._is_old:  # Version 1 lacks the field.
            self._last_field = _ARITHMETIC
        elif self._last_field != _ARITHMETIC and (names := causes.other_arithmetic(x, y)):
            self._last_field = _ARITHMETIC
            add_message(
                self._result.uncovered,
                f"draw {self._draws:,} of process {self._name} has the same noise in both runs, but"
                f" another {' and '.join(names)}, so its values differ. Later draws' may too",
            )

    def _explained(self, x: Record, y: Record) -> Difference | None:
        for side, process in enumerate(self._processes):
            # It exited with an error where the other run went on.
            if process.end is False and self._draws == process.draws < self._other(side).draws:
                self._result.cut.append((side, process.name, self._draws))
                return None
        settings = [each.setting for each in self._readers]
        pairs = zip((x, y), self._readers, strict=True)
        ahead = [[record, *reader.ahead(causes.AHEAD)] for record, reader in pairs]
        cause, run = causes.explain(ahead, settings, self._unseeded, self._is_resumed)
        firsts = (causes.draws_and_ends(each)[0] for each in ahead)
        records = [each if "draw" in each else None for each in firsts]
        lines = self._other_lines if self._other_lines and self._other_lines[0] > 1 else None
        return Difference(self._name, self._draws + 1, cause, records, run, lines, settings)

    def _other(self, side: int) -> Process:
        return self._processes[1 - side]

    def _compare_ends(self, have_stopped: list[bool]) -> Difference | None:
        """For when one file or both have run out, with no line that says that the process ended."""
        for side in itertools.compress((0, 1), have_stopped):
            run, process, other = self._runs[side], self._processes[side], self._other(side)
            if is_worker(process):
                is_cut = run.lacks_batches(process)
                if not is_cut and (other.draws > process.draws or other.moves > process.moves):
                    return self._compare_deliveries(side)
            else:
                is_cut = not (run.was_dismissed(process) and other.draws == process.draws)
            if is_cut:
                self._result.cut.append((side, process.name, self._draws))
        return None

    def _compare_deliveries(self, side: int) -> Difference | None:
        """The other run's worker drew more. That does not count if it only read further ahead."""
        run, worker, other = self._runs[side], self._processes[side], self._other(side)
        here, there = run.delivered(worker), self._runs[1 - side].delivered(other)
        if self._is_old or not (here or there):
            message = (
                f"{worker.name} drew more in one run, and the traces do not show whether the"
                " program took those batches"
            )
            add_message(self._result.uncovered, message)
        elif here < there:
            if not (broken := run.broken_above(run.role(worker))):
                return Difference(self._name, self._draws + 1, "batches", run=1 - side)
            self._result.cut.append((side, broken.name, broken.draws))
        return None


def _up_to(field: bytes, line: bytes) -> bytes:
    start, found, _ = line.partition(field)
    return start if found else line.partition(_AT)[0]
