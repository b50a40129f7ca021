"""Finds where a resumed run meets an unbroken one, and checks what it drew before that.

A process's *events* are its draws and the batches of indices that its DataLoaders took. The runs
are lined up by their last events, and meet at the first that is then the same in both.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator

from . import causes, files
from .processes import Run, is_worker, paired
from .reader import DRAW, INDICES, Process, add_message, lines_of, noise_of, parse
from .verdict import Comparison, Difference

_START = re.compile(r"(?<=-at)\d+")  # In a child's name, its parent's number of draws by then.


def leave_out_starts(runs: list[Run], result: Comparison) -> None:
    """Narrows the runs, of which the second was resumed, to what follows their meeting."""
    if any(run.is_old for run in runs):
        raise ValueError("--resumed needs traces of version 2, which record the data's order")
    rests: list[dict[str, Process]] = [{}, {}]
    leads: dict[str, int] = {}
    for first, second in paired(*runs):
        if first and second and not is_worker(first):
            pair = [first, second]
            if first.draws or second.draws:
                pair = _after_meeting(pair, result)
                result.skipped = max(result.skipped or [], [each.skipped_draws for each in pair])
            for rest, process in zip(rests, pair, strict=True):
                rest[process.name] = process
            leads[second.name] = pair[0].skipped_draws - pair[1].skipped_draws
    early = [_narrow(runs[0], rests[0], {}), _narrow(runs[1], rests[1], leads)]
    if not result.difference:
        _check_early_children(runs, early, result)


def _events(process: Process) -> Iterator[bytes]:
    return (line for line in lines_of(process) if line.startswith((DRAW, INDICES)))


def _place(line: bytes) -> bytes:
    """A draw's kind and its line of source, without the folder. Batches all have one place."""
    if not line.startswith(DRAW):
        return b""
    path = line.rpartition(files.AT.encode())[2].rstrip().replace(b"\\", b"/")
    return line.partition(b",")[0] + path.rpartition(b"/")[2]


def _lead(pair: list[Process]) -> int:
    """How many more events the unbroken run has had, when both are at the same point."""
    counts = [each.draws + each.indices for each in pair]
    if pair[0].last_draw != pair[1].last_draw or not all(each.end for each in pair):
        for last in (pair[1].last_draw, pair[0].last_draw):  # One run has gone further.
            (ours, our_batch), (theirs, their_batch) = (_find(last, each) for each in pair)
            # With no lead or another batch, the resumed run is repeating the first steps' noise.
            if ours > theirs >= 0 and our_batch == their_batch:
                return ours - theirs
    return counts[0] - counts[1]


def _find(draw: bytes, process: Process) -> tuple[int, bytes]:
    """The number of the last event that is this draw, or -1, and the batch that was then taken."""
    found, batch = (-1, b""), b""
    for number, event in enumerate(map(noise_of, _events(process))):
        batch = event if event.startswith(INDICES) else batch
        found = (number, batch) if event == draw else found
    return found


class _Start:
    """What a process did before the runs meet."""

    def __init__(self, process: Process) -> None:
        self.process, self.events, self.draws = process, 0, 0
        self.latest: dict[bytes, tuple[int, bytes]] = {}  # The last event at each `_place`.

    def add(self, line: bytes) -> None:
        if line:
            self.events, self.draws = self.events + 1, self.draws + line.startswith(DRAW)
            self.latest[_place(line)] = self.events, line

    def rest(self) -> Process:
        return dataclasses.replace(
            self.process,
            draws=self.process.draws - self.draws,
            skipped_draws=self.draws,
            skipped_events=self.events,
        )


def _after_meeting(pair: list[Process], result: Comparison) -> list[Process]:
    lead, (unbroken, resumed) = _lead(pair), map(_Start, pair)
    lined_up = (
        itertools.chain(itertools.repeat(b"", gap), _events(process))
        for gap, process in zip((-lead, lead), pair, strict=True)
    )
    firsts: dict[bytes, tuple[int, bytes, bytes]] = {}  # The first pair at each `_place`.
    has_met = False
    for ours, theirs in itertools.zip_longest(*lined_up, fillvalue=b""):
        if has_met := noise_of(ours) == noise_of(theirs):
            break
        if theirs:
            firsts.setdefault(_place(theirs), (resumed.draws + 1, ours, theirs))
        unbroken.add(ours)
        resumed.add(theirs)
    if has_met or pair[0].end:  # Otherwise the unbroken run may have broken off too soon to tell.
        found = _check_start(unbroken, resumed, firsts, result)
        result.add(found or (None if has_met else Difference(pair[1].name, 1, "resume")))
    return [unbroken.rest(), resumed.rest()]


def _check_start(
    unbroken: _Start,
    resumed: _Start,
    firsts: dict[bytes, tuple[int, bytes, bytes]],
    result: Comparison,
) -> Difference | None:
    """Before they meet, each place's last event must be one that the unbroken run had last too.

    That holds for equal initial weights, and for the order of the epoch that is under way. It fails
    for steps with wrong noise, even if the runs agree again once a later epoch is seeded afresh.
    """
    process, theirs = resumed.process, {noise_of(line) for _, line in unbroken.latest.values()}
    # The places that belong to training, and not to initialisation.
    recurring = {*map(_place, itertools.islice(_events(process), resumed.events, None))}
    recurring |= {place for place, (n, _) in unbroken.latest.items() if n > resumed.events}
    for place, (number, other, line) in firsts.items():
        record = parse(process.path, line)
        if noise_of(resumed.latest[place][1]) in theirs or causes.is_a_seed(record):
            continue
        if "indices" in record:
            return Difference(process.name, number, "order")
        if place in recurring:
            other = other if _place(other) == place else unbroken.latest.get(place, (0, b""))[1]
            records = [parse(unbroken.process.path, other) if other else None, record]
            return Difference(process.name, number, "resume", records)
        message = (
            f"before they meet, the runs drew other values at {record['at']}, which is harmless"
            " only if the checkpoint replaces them"
        )
        add_message(result.uncovered, message)
    return None


def _narrow(run: Run, rests: dict[str, Process], leads: dict[str, int]) -> list[Process]:
    """Takes out the children that began before the meeting, and returns them."""
    kept, early, names = [], [], {}
    for process in run.processes:
        name, is_early = process.name, False
        for start in _START.finditer(process.name):
            parent = rests.get(process.name[: start.start() - len("-at")])
            if parent and parent.skipped_events is not None:
                is_early = int(start[0]) <= parent.skipped_draws
                later = int(start[0]) + leads.get(parent.name, 0) * (not is_early)
                name = f"{process.name[: start.start()]}{later}{process.name[start.end() :]}"
        if is_early and process.name not in rests:
            early.append(process)
        else:
            kept.append(rests.get(process.name, process))
            names[process.name] = name
    run.narrow(kept, names)
    return early


def _check_early_children(runs: list[Run], early: list[list[Process]], result: Comparison) -> None:
    """Workers that began in mid-epoch have other batches, but the epoch's last noise must agree."""

    def last_noise(run: Run, worker: Process) -> set[bytes]:
        start = DRAW if worker.draws else b'{"generators"'
        lines = (x for x in lines_of(run.without_read_ahead(worker)) if x.startswith(start))
        return {*map(noise_of, collections.deque(lines, maxlen=1))}

    # torch seeds the global generators in each worker, which counts as one move.
    ours, theirs = ([each for each in side if each.draws or each.moves > 1] for side in early)
    if theirs:
        message = f"{theirs[0].name} began before the runs meet, so its draws were not all compared"
        add_message(result.uncovered, message)
    workers = [*filter(is_worker, theirs)]
    if workers and not any(run.has_broken_off(each) for run in runs for each in run.processes):
        wanted = set().union(*(last_noise(runs[1], each) for each in workers))
        if wanted and not any(wanted & last_noise(runs[0], each) for each in ours):
            result.add(Difference(workers[0].name, 1, "workers"))
