"""Feeds the stream's words to dieharder, through its standard input."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

import fastnoise

from .result import Result
from .sources import words

# (test, ntuple): every test that dieharder rates Good. For the four that take an ntuple,
# `dieharder -a` goes on to larger ones, which are most of its cost.
TESTS = [
    *((test, 0) for test in (0, 1, 2, 3, 4, 8, 9, 10, 11, 12, 13, 15, 16, 17, 100, 101, 102)),
    *((200, bits) for bits in range(1, 9)),
    *((201, dimensions) for dimensions in range(2, 6)),
    *((202, length) for length in range(2, 6)),
    *((203, lag) for lag in range(5)),
    *((test, 0) for test in range(204, 210)),
]


def dieharder(test: int, ntuple: int, source: Iterable[np.ndarray]) -> Result:
    """-Y 1 adds samples to a WEAK result until it passes or fails, and needs the exact -k 2."""
    command = ["dieharder", "-g", "200", "-k", "2", "-Y", "1", "-d", str(test), "-n", str(ntuple)]
    with tempfile.TemporaryFile("w+") as output:
        with (
            contextlib.suppress(BrokenPipeError),  # How dieharder says that it has had enough.
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output) as process,
        ):
            for chunk in source:
                process.stdin.write(chunk.data)
        output.seek(0)
        return summary(test, output.read())


def summary(test: int, report: str) -> Result:
    lines = [[cell.strip() for cell in line.split("|")] for line in report.splitlines()]
    rounds: dict[str, list[tuple[str, str]]] = {}
    for line in lines:
        if line[-1] in ("PASSED", "WEAK", "FAILED"):
            rounds.setdefault(line[3], []).append((line[4], line[5]))
            name, ntuple = line[:2]
    if not rounds:
        raise RuntimeError(f"dieharder gave no result for test {test}:\n{report}")
    ps = sorted(p for p, _ in next(iter(rounds.values())))
    measured = f"p = {ps[0]}" if len(ps) == 1 else f"{len(ps)} p from {ps[0]} to {ps[-1]}"
    history = []
    for samples, results in rounds.items():
        flagged = [f"{verdict} {p}" for p, verdict in results if verdict != "PASSED"]
        history.append(f"{', '.join(flagged) or 'PASSED'} at {samples}")
    name = f"{test} {name}" + (f", ntuple {ntuple}" if 200 <= test <= 203 else "")
    return Result(name, measured, "; ".join(history), not flagged)


def run(scale: float) -> Iterator[Result]:
    """Sample sizes are dieharder's own, whatever the scale. Each test reads its own stream."""
    for stream, (test, ntuple) in enumerate(TESTS):
        yield dieharder(test, ntuple, words(2**62, fastnoise.Generator(12, stream=stream)))
