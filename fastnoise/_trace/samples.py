"""Compares two runs that use per_sample, whichever batch and process each sample was in.

Samples come in any order, so they are sorted in a temporary database, which bounds the memory.
"""

import contextlib
import itertools
import json
import re
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from . import causes
from .processes import Run, is_worker
from .reader import Process, Reader, Record, add_message, damaged
from .verdict import Comparison, Difference

# `side` is the run, 0 or 1. Blocks of one run that have the same ids, seed and step count as one.
# `place` is a sample's index in its block, and `number` a draw's. A fact is a checksum on which the
# runs must agree: of one of a sample's tensors in a draw, or of all its calls or their dtypes.
_TABLES = """
CREATE TABLE members (block, side, step, seed, id, place);
CREATE TABLE draws (block, number, call, dtype, draw, UNIQUE (block, number, call));
CREATE TABLE facts (block, side, step, seed, id, place, number, name, shape, value);
CREATE TABLE outside (side, noise, arithmetic, kind, at, may_differ, is_start, draw);
"""
_SUM_OF_DRAWS = """
INSERT INTO facts SELECT members.*, ?, ?, '', total
FROM members JOIN (SELECT block, sum({}) AS total FROM draws GROUP BY block) USING (block)
"""
_COMPARED_FACTS = """
SELECT step, seed, id, number, name, sum(DISTINCT CASE side WHEN 0 THEN value END),
    sum(DISTINCT CASE side WHEN 1 THEN value END)
FROM facts GROUP BY step, number, seed, id, name, shape ORDER BY step, number, seed, id, name, shape
"""
# A sample's blocks in one run. Those with a fact that the other run lacks come last.
_BLOCKS = """
SELECT side, block, place FROM facts
JOIN (SELECT value, count(DISTINCT side) AS sides FROM facts WHERE {0} GROUP BY value) USING (value)
WHERE {0} ORDER BY sides DESC
""".format("(step, seed, id, number, name) = (?1, ?2, ?3, ?4, ?5)")
_NEAREST_PLACE_OF_ID = """
SELECT step, seed, block, place FROM members WHERE id = ? GROUP BY step, seed
HAVING count(DISTINCT side) = 1 AND side = ? ORDER BY abs(step - ?) LIMIT 1
"""
_OTHER_IDS = """
SELECT id FROM members WHERE side != ?1 AND step = ?2 AND seed = ?3
EXCEPT SELECT id FROM members WHERE side = ?1 AND step = ?2 AND seed = ?3
"""
_UNMATCHED_OUTSIDE = """
SELECT side, kind, at, is_lone AND NOT may_differ, is_start, draw FROM outside JOIN (
    SELECT noise, count(DISTINCT side) = 1 AS is_lone FROM outside GROUP BY noise
    HAVING is_lone OR count(DISTINCT arithmetic) > 1
) USING (noise) ORDER BY outside.rowid
"""
_LAST = 2**62  # The number of a fact about all of a sample's draws.
_IN_WORKERS = "a DataLoader's workers drew outside per_sample, so their noise follows the batches"


def compare(runs: list[Run], is_resumed: bool, result: Comparison) -> bool:
    """Returns whether each process of the runs had the same blocks, with the same shapes."""
    try:
        with contextlib.closing(sqlite3.connect("")) as database:
            database.executescript(_TABLES)
            return _Samples(database, runs, is_resumed, result).compare()
    except (sqlite3.Error, OverflowError) as error:
        raise OSError(f"cannot sort the samples in a temporary file; {error}") from None


def _checksum(*values: Any) -> int:
    """It has 34 bits, so that the sum for all of a block's draws fits an int64."""
    return hash(repr(values)) % 2**34


def _plain_arguments(record: Record) -> list[Any]:
    named = [x for x in record.get("parameters", {}).items() if not causes.is_checksum(x[1])]
    given = [*record["numbers"], *itertools.chain(*sorted(named))]
    return [int(n) if type(n) is float and n.is_integer() else n for n in given]


def _tensors(record: Record) -> Iterator[tuple[str, Any]]:
    """The checksums of a block's draw: a list for each tensor, or a number that samples share."""
    if "outcomes" in record:
        yield "outcomes", record["outcomes"]
    for field in ("parameters", "arithmetic"):
        for name, value in record.get(field, {}).items():
            if type(value) is list:
                yield f"{field} {name}", value


class _Draw(NamedTuple):
    process: str
    number: int  # In that process, from 1.
    record: Record
    setting: Record


class _Samples:
    def __init__(
        self, database: sqlite3.Connection, runs: list[Run], is_resumed: bool, result: Comparison
    ) -> None:
        self._query, self._insert = database.execute, database.executemany
        self._runs, self._result = runs, result
        self._first_step = runs[1].with_blocks[0].steps[0] if is_resumed else None
        self._end_step = _LAST  # The step in which a process broke off is not whole.
        for side, run in enumerate(runs):
            for each in run.processes:
                if run.lacks_batches(each) if is_worker(each) else run.has_broken_off(each):
                    result.cut.append((side, each.name, each.draws))
                    if each.steps or re.fullmatch(r"rank\d+", each.name):
                        self._end_step = min(self._end_step, (-_LAST, *each.steps)[-1])

    def compare(self) -> bool:
        splits: list[list[int]] = [[], []]
        for side, run in enumerate(self._runs):
            # Workers may have gone on beyond the step in which a run broke off.
            for process in (p for p in run.processes if not (self._result.cut and is_worker(p))):
                splits[side] += filter(None, [self._load(side, process)])
                self._result.processes += side == 0
        self._query(_SUM_OF_DRAWS.format("call"), [_LAST, "draw"])
        self._query(_SUM_OF_DRAWS.format("dtype"), [_LAST + 1, "arithmetic dtype"])
        inside, (outside, is_start) = self._compare_facts(), self._compare_outside()
        self._result.difference = outside if is_start else inside or outside
        return splits[0] == splits[1]

    def _say(self, message: str) -> None:
        add_message(self._result.uncovered, message)

    def _read(self, side: int, process: Process) -> Iterator[_Draw]:
        """The records of the steps that are compared, and not only the draws among them."""
        reader = Reader(self._runs[side].without_read_ahead(process), supplies_end=False)
        draws, has_begun = 0, self._first_step is None
        for record in map(reader.parse, reader.lines):
            draws += "draw" in record
            if "block" in record:
                if (step := record["block"]["step"]) >= self._end_step:
                    return
                has_begun = has_begun or step >= self._first_step
            if has_begun:
                yield _Draw(process.name, draws, record, reader.setting)
            elif side and ("block" in record or ("draw" in record and not process.steps)):
                self._say(f"the draws of {process.name} that are in no step after the resume")

    def _load(self, side: int, process: Process) -> int:
        """Returns a checksum of its blocks and their draws' shapes."""
        split, members = 0, []
        if is_worker(process) and process.moves > 1:  # The first move is torch's seeding.
            self._say(_IN_WORKERS)
        for draw in self._read(side, process):
            if "block" in (record := draw.record):
                block, (seed, step, ids) = hash((side, str(record))), record["block"].values()
                members = [(block, side, step, str(seed), id, n) for n, id in enumerate(ids)]
                self._insert("INSERT INTO members VALUES (?, ?, ?, ?, ?, ?)", members)
            elif "in_block" in record:
                self._load_draw(process, members, draw)
                self._result.draws += side == 0
            else:
                self._load_outside(
                    side, process, draw, is_start=not (members or is_worker(process))
                )
                continue
            split = zlib.crc32(str(record.get("shape", record)).encode(), split)
        return split

    def _load_draw(self, process: Process, members: list[Any], draw: _Draw) -> None:
        record = draw.record
        tensors = [(n, x if type(x) is list else [x] * len(members)) for n, x in _tensors(record)]
        if not members or any(len(values) != len(members) for _, values in tensors):
            raise damaged(process.path, "a draw does not fit its block")
        number, shape = record["in_block"], record["shape"]
        call = _checksum(number, record["draw"], len(shape), _plain_arguments(record))
        dtype = _checksum(number, record.get("arithmetic", {}).get("dtype"))
        row = members[0][0], number, call, dtype, json.dumps(draw)
        self._query("INSERT OR IGNORE INTO draws VALUES (?, ?, ?, ?, ?)", row)
        size = str([n // len(members) for n in shape[:1]] + shape[1:])
        for name, values in tensors:
            rows = ((*m, number, name, size, x) for m, x in zip(members, values, strict=True))
            self._insert("INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def _load_outside(self, side: int, process: Process, draw: _Draw, is_start: bool) -> None:
        record = draw.record
        states = {} if is_worker(process) else record.get("generators", {})
        rows = [
            (hash(x), "", x[0], f"the global generator of {x[0]}", True) for x in states.items()
        ]
        if "draw" in record and not causes.is_a_seed(record):
            if is_worker(process):
                self._say(_IN_WORKERS)
            fields = [*map(record.get, ("draw", "shape", "key", "outcomes", "parameters"))]
            noise = hash(repr([fields, _plain_arguments(record)]))
            # The first rank's initial weights usually replace those of the others.
            is_first = not process.steps or process is self._runs[side].with_blocks[0]
            arithmetic, may_differ = str(record.get("arithmetic")), is_start and not is_first
            rows.append((noise, arithmetic, record["draw"], record["at"], may_differ))
        whole = [(side, *row, is_start, json.dumps(draw)) for row in rows]
        self._insert("INSERT INTO outside VALUES (?, ?, ?, ?, ?, ?, ?, ?)", whole)

    def _compare_facts(self) -> Difference | None:
        same: Record = {"count": 0, "steps": []}
        self._result.samples, is_padded = same, False
        for *fact, ours, theirs in self._query(_COMPARED_FACTS):
            step, (field, _, name) = fact[0], fact[4].partition(" ")
            if ours == theirs:
                if field == "draw":
                    same["count"] += 1
                    same["steps"] = [(*same["steps"], step)[0], step]
            elif field != "draw" and None in (ours, theirs):
                is_padded = True
            elif field == "arithmetic":
                self._say(f"a sample has the same noise but another {name}, so its values differ")
            else:
                return self._explained(fact)
        if is_padded:
            self._say("the parameters and outcomes of a sample that was padded to another size")
        return None

    def _draws(self, step: int, seed: str, id: int, block: int, place: int) -> Iterator[_Draw]:
        """A sample's, with its own checksums in the place of its batch's."""
        for (text,) in self._query(
            "SELECT draw FROM draws WHERE block = ? ORDER BY number", [block]
        ):
            record = (draw := _Draw(*json.loads(text))).record
            for name, value in [*_tensors(record)]:
                field, _, tensor = name.partition(" ")
                value = value[place] if type(value) is list else value
                record[field] = record[field] | {tensor: f"checksum {value}"} if tensor else value
            record["sample"] = {"id": id, "seed": int(seed), "step": step}
            yield draw

    def _explained(self, fact: list[Any]) -> Difference:
        step, seed, id, number, name = fact
        blocks = {side: block for side, *block in self._query(_BLOCKS, fact)}
        if len(blocks) == 1:
            return self._explained_absence(step, seed, id, *blocks.popitem())
        draws = [self._draws(step, seed, id, *blocks[side]) for side in (0, 1)]
        cause, run = name.partition(" ")[0], None
        for pair in itertools.zip_longest(*draws):  # The calls may differ before this fact does.
            x, y = map(_without_sizes, pair)
            if not causes.are_same(x, y):
                ahead = [
                    [*map(_without_sizes, (first, *itertools.islice(rest, causes.AHEAD), None))]
                    for first, rest in zip(pair, draws, strict=True)
                ]
                cause, run = causes.explain(ahead, [{}, {}], set())
                break
            if x["in_block"] == number:
                break
        return _difference(pair, cause, run)

    def _explained_absence(
        self, step: int, seed: str, id: int, side: int, block: list[int]
    ) -> Difference:
        """Only the run `side` has this sample. The other may have its id at another step."""
        pair: list[_Draw | None] = [None, None]
        pair[side], cause = next(self._draws(step, seed, id, *block)), "ids"
        if near := self._query(_NEAREST_PLACE_OF_ID, [id, 1 - side, step]).fetchone():
            pair[1 - side] = next(self._draws(near[0], near[1], id, near[2], near[3]))
            has_other_ids = self._query(_OTHER_IDS, [side, step, seed]).fetchone()
            cause = "seed" if near[0] == step else "ids" if has_other_ids else "step"
        return _difference(pair, cause, side)

    def _compare_outside(self) -> tuple[Difference | None, bool]:
        """Returns any difference, and whether it comes before the first block.

        One run may make more of these draws than the other. They differ only if each run has one,
        of the same kind, that the other lacks.
        """
        lone: list[dict[str, tuple[bool, str]]] = [{}, {}]
        for side, kind, at, counts, is_start, text in self._query(_UNMATCHED_OUTSIDE):
            folder = self._runs[side].folder
            self._say(f"outside per_sample, only {folder} has some of the values from {at}")
            if counts:
                lone[side].setdefault(kind, (is_start, text))
        if (kind := next((each for each in lone[0] if each in lone[1]), None)) is None:
            return None, False
        pair = [_Draw(*json.loads(each[kind][1])) for each in lone]
        cause, _ = causes.explain([[x.record] for x in pair], [x.setting for x in pair], set())
        return _difference(pair, cause), all(each[kind][0] for each in lone)


def _difference(pair: Sequence[_Draw | None], cause: str, run: int | None = None) -> Difference:
    named = pair[run or 0] or pair[1]
    assert named is not None
    records = [each.record if each else None for each in pair]
    settings = [each.setting if each else {} for each in pair]
    return Difference(named.process, named.number, cause, records, run, settings=settings)


def _without_sizes(draw: _Draw | None) -> Record:
    """What padding cannot change."""
    if draw is None:
        return {"end": True}
    record = draw.record
    plain = {name: record[name] for name in ("draw", "key", "in_block", "at")}
    return plain | {"shape": [0] * len(record["shape"]), "numbers": _plain_arguments(record)}
