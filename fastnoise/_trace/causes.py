"""Whether two runs' records are the same, and the likely cause if they are not."""

import itertools
from typing import Any

from . import files
from .reader import Record

AHEAD = 130  # The records after a difference that are read to find its cause.
_MOST_EXTRA = 32  # The most extra draws in a row that are recognised as such.


def _call(record: Record) -> list[Any]:
    return [*map(record.get, ("draw", "shape", "numbers")), "in_block" in record]


def _is_same_noise(x: Record, y: Record) -> bool:
    return _call(x) == _call(y) and all(x.get(name) == y.get(name) for name in ("key", "in_block"))


def is_a_seed(record: Record) -> bool:
    """Whether it is a seed, such as a DataLoader takes. That matters only if it is drawn from."""
    return record.get("draw") == "aten::random_ of torch.int64"


def is_checksum(parameter: Any) -> bool:
    """Whether it stands for a tensor. In a per_sample block, each sample has a checksum."""
    return type(parameter) is list or str(parameter).startswith("checksum")


def _cause_in_values(x: Record, y: Record) -> str | None:
    """For two draws of the same noise. A field counts only if both have it."""
    ours, theirs = x.get("parameters", {}), y.get("parameters", {})
    if "arithmetic" in x and "arithmetic" in y and ours.get("complex") != theirs.get("complex"):
        return "numbers"
    for name in sorted(ours.keys() & theirs.keys()):
        are_tensors = [is_checksum(each[name]) for each in (ours, theirs)]
        if ours[name] != theirs[name] and are_tensors[0] == are_tensors[1]:
            return "parameters" if are_tensors[0] else "numbers"
    has_outcomes = "outcomes" in x and "outcomes" in y
    return "outcomes" if has_outcomes and x["outcomes"] != y["outcomes"] else None


def are_same(x: Record, y: Record) -> bool:
    if "draw" in x and "draw" in y:
        return _is_same_noise(x, y) and not _cause_in_values(x, y)
    return x == y or ("end" in x and "end" in y)


def other_arithmetic(x: Record, y: Record) -> list[str]:
    """For draws that `are_same`: what may still make their values differ, such as the dtype."""
    ours, theirs = ({**r.get("parameters", {}), **r.get("arithmetic", {})} for r in (x, y))
    return [name for name in ours if ours[name] != theirs.get(name, ours[name])]


def first_other_row(x: Record, y: Record) -> int:
    """Where two draws' keys first differ, if rows have their own. Otherwise 0."""
    pairs = enumerate(zip(x["key"], y["key"], strict=False))
    return next((place // 3 for place, (a, b) in pairs if a != b), 0)


def _cause_in_settings(x: Record, y: Record, settings: list[Record]) -> str | None:
    """Whether the runs' devices or options account for two records that differ."""
    if "draw" not in x or "draw" not in y or _is_same_noise(x, y):
        return None

    def differ(option: str) -> bool:
        return len({each[option] for each in settings if option in each}) > 1

    on_gpu = [each.get("device", "cpu") != "cpu" for each in settings]
    keys = [each["key"][3 * first_other_row(x, y) :][:3] for each in (x, y)]
    # A key from one of torch's generators has a stream, and starts at 0.
    has_torch_keys = all(key and key[1] and not key[2] for key in keys)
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


def draws_and_ends(records: list[Record]) -> list[Record]:
    return [each for each in records if each.keys() & {"draw", "batch", "end"}] or [{}]


def explain(
    ahead: list[list[Record]], settings: list[Record], unseeded: set[str], is_resumed: bool = False
) -> tuple[str, int | None]:
    """Returns the cause, and the run that has something extra, if one has.

    `ahead` holds each run's records, from the first that differs. `unseeded` names the global
    generators that the two runs have never been seen to have in the same state.
    """
    if cause := _cause_in_settings(ahead[0][0], ahead[1][0], settings):
        return cause, None
    a, b = map(draws_and_ends, ahead)
    x, y = a[0], b[0]
    are_indices = ["indices" in records[0] for records in ahead]
    if all(are_indices) or (any(are_indices) and _is_same_noise(x, y)):
        return "order", None
    heads = [records[0].get("generators", {}) for records in ahead]
    if _is_same_noise(x, y) or not (x and y):
        moved = (n for n in files.GENERATORS if heads[0].get(n) != heads[1].get(n))
        return next(moved, None) or _cause_in_values(x, y) or "extra", None
    is_same_call = _call(x) == _call(y)
    if is_same_call and is_resumed:
        return "resume", None
    is_shifted = any(r.get("key") == s.get("key") for s, rest in ((x, b), (y, a)) for r in rest)
    if is_same_call and not is_shifted:
        streams = [(each["key"][0::3], each["key"][1::3]) for each in (x, y)]
        return "offset" if streams[0] == streams[1] else "seed", None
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
            return generator, None
    if (run := _run_with_extra_draws(a, b)) is not None:
        return "extra", run
    if is_same_call:
        return "offset", None
    return next((n for n in ("draw", "shape", "numbers") if x.get(n) != y.get(n)), "draw"), None


def _run_with_extra_draws(a: list[Record], b: list[Record]) -> int | None:
    """Leaves draws out of either run, to see whether the rest then agree better."""

    def agreement(first: list[Record], second: list[Record]) -> float:
        pairs = list(zip(first, second, strict=False))[: AHEAD // 2]
        same = sum(1 for _ in itertools.takewhile(lambda p: _call(p[0]) == _call(p[1]), pairs))
        return AHEAD if pairs and same == len(pairs) else same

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
