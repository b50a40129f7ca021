"""Finds where two traces first differ, in memory that does not grow with their length."""

import contextlib
import dataclasses
import itertools
import json
import re
from pathlib import Path
from typing import Any

from . import files

Record = dict[str, Any]
_DRAW, _AT = b'{"draw": ', b', "at": '
_AHEAD = 130  # The records after a difference that are read to find its cause.
_MOST_EXTRA = 32  # The most extra draws in a row that are recognised as such.
_WORKER = re.compile(r"-worker\d+(of\d+)$")


@dataclasses.dataclass
class Difference:
    process: str
    draw: int  # Its number in that process, from 1.
    cause: str
    records: list[Record | None]  # That draw in each run, if the run has it.
    run: int | None = None  # The one that has the extra draw or process: 0 or 1.
    # If the runs drew alike from other lines before it, the first such draw's number and lines.
    other_lines: tuple[int, str, str] | None = None
    # In each run, that draw's kind of device and the options of `install`, as far as they are
    # known.
    settings: list[Record] = dataclasses.field(default_factory=list)

    def order(self) -> tuple[list[float], str]:
        """A child's draws come between those that its parent made before and after starting it."""
        starts = map(float, re.findall(r"-at(\d+)-", self.process))
        return [*starts, self.draw - 0.5], self.process


@dataclasses.dataclass
class Comparison:
    draws: int = 0  # Those that are the same.
    processes: int = 0
    difference: Difference | None = None
    # The run, the process and its number of draws, for each file that breaks off.
    cut: list[tuple[int, str, int]] = dataclasses.field(default_factory=list)
    uncovered: list[str] = dataclasses.field(default_factory=list)


def compare(folders: list[Path]) -> Comparison:
    """Raises ValueError or OSError if a folder does not hold a trace that this release can read."""
    runs, result = [_processes(folder) for folder in folders], Comparison()
    found = []
    for name in sorted(runs[0].keys() & runs[1].keys()):
        result.processes += 1
        found.append(_compare_files([run[name] for run in runs], result))
    for run, other in ((0, 1), (1, 0)):
        # A worker may be stopped before its first batch, and a killed run starts no more processes.
        loaders = {_WORKER.sub(r"\1", name) for name in runs[other]}
        cut = tuple(f"{_as_rank(process)}-" for side, process, _ in result.cut if side == other)
        for name in runs[run].keys() - runs[other].keys():
            was_cut = _as_rank(name).startswith(cut)
            if not (was_cut or _WORKER.sub(r"\1", name) in loaders):
                found.append(Difference(runs[run][name].stem, 1, "process", [None, None], run))
    result.difference = min(filter(None, found), key=Difference.order, default=None)
    return result


def _as_rank(name: str) -> str:
    return re.sub("^main", "rank0", name)


def _processes(folder: Path) -> dict[str, Path]:
    """A run of one process is compared as rank 0, and a launcher that never draws is left out."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; name those that were given to --trace")
    paths = {path.stem: path for path in files.of_processes(folder) if path.stat().st_size}
    if not paths:
        raise ValueError(f"{folder} holds no trace; make one with `fastnoise run --trace`")
    for path in paths.values():
        files.header(path)
    if "rank0" not in paths:
        return {_as_rank(name): path for name, path in paths.items()}
    if "main" in paths:
        with paths["main"].open("rb") as file:
            if not any(line.startswith(_DRAW) for line in file):
                del paths["main"]
    return paths


class _Reader:
    def __init__(self, path: Path, uncovered: list[str]) -> None:
        self.path, self.header, self._uncovered = path, files.header(path), uncovered
        # Version 1 records none. Its release took every key from the CPU's generator.
        self.setting: Record = self.header.get("setting", {"match_cpu": True})
        self._file = path.open("rb")
        self._file.readline()

    def close(self) -> None:
        self._file.close()

    def line(self) -> bytes:
        """Empty at the end. A killed run's last line may be incomplete."""
        while (line := self._file.readline()).endswith(b"\n"):
            if line.startswith(b'{"setting"'):
                self.setting = self.parse(line)["setting"]
            elif not line.startswith(b'{"uncovered"'):
                return line
            elif (message := self.parse(line)["uncovered"]) not in self._uncovered:
                self._uncovered.append(message)
        return b""

    def parse(self, line: bytes) -> Record:
        with contextlib.suppress(ValueError, AttributeError):
            fields = (record := json.loads(line)).keys()
            if fields >= {"draw", "shape", "numbers", "key", "at"} or (
                len(fields) == 1
                and fields <= {"generators", "setting", "uncovered", "batch", "end"}
            ):
                return dict(record)
        raise ValueError(f"{self.path} is damaged; it has the line {line[:80]!r}")

    def ahead(self) -> list[Record]:
        return [self.parse(line) for line in itertools.islice(iter(self.line, b""), _AHEAD)]


def _compare_files(paths: list[Path], result: Comparison) -> Difference | None:
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(contextlib.closing(_Reader(path, result.uncovered)))
            for path in paths
        )
        name, draws, parted = paths[0].stem, 0, None
        # The generators that the two runs have never been seen to have in the same state.
        unseeded = {n for n in files.GENERATORS if first.header.get(n) != second.header.get(n)}
        stack.callback(lambda: setattr(result, "draws", result.draws + draws))
        while True:
            a, b = first.line(), second.line()
            if not (a and b):
                cut = [(run, paths[run].stem, draws) for run, line in enumerate((a, b)) if not line]
                # Workers read ahead, and a pool ends its processes by killing them.
                is_usual = _WORKER.search(name) or ("-process" in name and not (a or b))
                result.cut += [] if is_usual else cut
                return None
            if a.startswith(_DRAW) and (a == b or (parted and a.split(_AT)[0] == b.split(_AT)[0])):
                draws += 1
                continue
            x, y = first.parse(a), second.parse(b)
            if not _are_same(x, y):
                settings = [first.setting, second.setting]
                ahead = [x, *first.ahead()], [y, *second.ahead()]
                difference = _explain(name, draws + 1, ahead, unseeded)
                difference.settings = settings
                difference.cause = _cause_in_settings(x, y, settings) or difference.cause
                difference.other_lines = parted if parted and parted[0] > 1 else None
                return difference
            if "end" in x:
                return None
            unseeded -= x.get("generators", {}).keys()
            draws += "draw" in x
            if "draw" in x and not parted and x["at"] != y["at"]:
                parted = draws, x["at"], y["at"]


def _call(record: Record) -> list[Any]:
    return [record.get(field) for field in ("draw", "shape", "numbers")]


def _is_same_noise(x: Record, y: Record) -> bool:
    return _call(x) == _call(y) and x.get("key") == y.get("key")


def _are_same(x: Record, y: Record) -> bool:
    outcomes = {each["outcomes"] for each in (x, y) if "outcomes" in each}  # Some draws lack them.
    return _is_same_noise(x, y) and len(outcomes) < 2 and (x == y or "draw" in x)


def _cause_in_settings(x: Record, y: Record, settings: list[Record]) -> str | None:
    """Whether the runs' devices or options account for two records that differ."""
    if "draw" not in x or "draw" not in y or _is_same_noise(x, y):
        return None

    def differ(option: str) -> bool:
        return len({each[option] for each in settings if option in each}) > 1

    on_gpu = [each.get("device", "cpu") != "cpu" for each in settings]
    # A key from one of torch's generators has a stream, and starts at 0.
    has_torch_keys = all(each["key"][1:3] != [0, 0] and each["key"][2:3] == [0] for each in (x, y))
    is_torchs = [each["draw"].startswith("aten::") for each in (x, y)]
    if x["shape"] == y["shape"] and (has_torch_keys or all(is_torchs)) and x["draw"] == y["draw"]:
        # Whether each run's key came from a GPU's generator.
        own = {
            gpu and not each.get("match_cpu") for gpu, each in zip(on_gpu, settings, strict=True)
        }
        if len(own) > 1:
            return "device" if differ("device") else "options"
    if differ("keep_cpu_generators") and is_torchs[0] != is_torchs[1]:
        return "options"
    return "options" if differ("attention") and any(on_gpu) else None


def _explain(
    name: str, number: int, ahead: tuple[list[Record], list[Record]], unseeded: set[str]
) -> Difference:
    """`ahead` holds each run's records, from the first that differs."""
    a, b = ([each for each in records if "generators" not in each] or [{}] for records in ahead)
    x, y = a[0], b[0]
    heads = [records[0].get("generators", {}) for records in ahead]

    def because(cause: str, run: int | None = None) -> Difference:
        return Difference(name, number, cause, [r if "draw" in r else None for r in (x, y)], run)

    if _is_same_noise(x, y) or not (x and y):
        moved = (n for n in files.GENERATORS if heads[0].get(n) != heads[1].get(n))
        return because(next(moved, "outcomes"))
    is_same_call = _call(x) == _call(y)
    is_shifted = any(r.get("key") == s.get("key") for s, rest in ((x, b), (y, a)) for r in rest)
    if is_same_call and not is_shifted:
        return because("offset" if x["key"][:2] == y["key"][:2] else "seed")
    for generator in files.GENERATORS:
        moves = [
            next(
                (r["generators"][generator] for r in run if generator in r.get("generators", ())),
                None,
            )
            for run in ahead
        ]
        is_at_once = all(generator in head for head in heads)
        if (generator in unseeded or is_at_once) and None not in moves and moves[0] != moves[1]:
            return because(generator)
    if (run := _run_with_extra_draws(a, b)) is not None:
        return because("extra", run)
    if is_same_call:
        return because("offset")
    return because(
        next(field for field in ("draw", "shape", "numbers") if x.get(field) != y.get(field))
    )


def _run_with_extra_draws(a: list[Record], b: list[Record]) -> int | None:
    """Leaves draws out of either run, to see whether the rest then agree better."""

    def agreement(first: list[Record], second: list[Record]) -> float:
        pairs = list(zip(first, second, strict=False))[: _AHEAD // 2]
        same = sum(1 for _ in itertools.takewhile(lambda p: _call(p[0]) == _call(p[1]), pairs))
        return _AHEAD if pairs and same == len(pairs) else same

    x, y = a[0], b[0]
    if "draw" not in x or "draw" not in y:  # One run has ended, or has finished a batch.
        return int("draw" in y)
    orders = (a, b), (b, a)
    # An extra draw with a key of its own shifts no other key, so the next one may match exactly.
    for run, (own, other) in enumerate(orders):
        if any(_is_same_noise(each, other[0]) for each in own[1 : 1 + _MOST_EXTRA]):
            return run
    scores = [
        (agreement(own[skipped:], other), -skipped, run)
        for run, (own, other) in enumerate(orders)
        for skipped in range(1, _MOST_EXTRA + 1)
    ]
    (best, _, run), in_step = max(scores), agreement(a[1:], b[1:])
    return run if best > in_step or (best == in_step > 0 and x["at"] != y["at"]) else None
