"""Say whether two traced runs drew the same random numbers, and if not, where they first differ."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from .._trace.compare import Difference, Record, compare

_CAUSES = {
    "extra": "an extra draw in {run}",
    "process": "only {run} has this process. Check the numbers of ranks and of workers",
    "device": (
        "one run drew this on a GPU, from that GPU's generator, and the other on the CPU. To make"
        " such runs equal, start both with `fastnoise run --match-cpu`"
    ),
    "options": "the runs had other options: {options}",
    "shape": "another shape",
    "numbers": "other arguments",
    "draw": "another kind of draw",
    "seed": "another seed. Seed both runs alike, as `fastnoise run --seed` does",
    "offset": "the same seed at another position. The generator was set, or moved by other code",
    **{
        cause: (
            f"{name}'s global generator, which came to another state here or in the last 64"
            f" draws. If it is not seeded, call {module}.seed or pass --seed to `fastnoise run`."
            " Otherwise one run has used it more, or seeded it again"
        )
        for cause, name, module in (
            ("numpy", "NumPy", "numpy.random"),
            ("python", "Python", "random"),
        )
    },
    "outcomes": (
        "the same noise, but other outcomes. The draw's parameters differ, so the difference lies"
        " in the arithmetic or the data before it"
    ),
}

# For the draws whose numbers are not in torch's order.
_NUMBERS = {
    "normal": ("sigma=", "mean="),
    "add_normal": ("sigma=", "alpha="),
    "trunc_normal": ("sigma=", "mean="),
    "log_normal": ("sigma=", "mean="),
    "cauchy": ("sigma=", "median="),
}


def diff(first: Path, second: Path) -> tuple[dict[str, Any], list[str]]:
    found, runs = compare([first, second]), [str(first), str(second)]
    cut = [{"run": runs[run], "process": name, "draws": count} for run, name, count in found.cut]
    if found.difference:
        text = _described(found.difference, runs)
    else:
        processes = f" in {found.processes} processes" * (found.processes > 1)
        text = [f"All {found.draws:,} draws{processes} are the same."]
        text = ["The only draw is the same."] if found.draws == 1 else text
        if not (cut or found.uncovered):
            text.append("If the runs differ, the cause lies in their arithmetic or their data.")
    text += [
        "The trace in {run} ends after {draws:,} draws of process {process}, which was killed,"
        " failed or is still running. The comparison ends there.".format(**each)
        for each in cut
    ]
    text += [f"The traces do not cover this noise: {message}." for message in found.uncovered]
    report = {"ok": not found.difference, "runs": runs, **dataclasses.asdict(found), "cut": cut}
    return report, text


def _described(found: Difference, runs: list[str]) -> list[str]:
    width = max(map(len, runs)) + 1
    place = f"at draw {found.draw:,}" if any(found.records) else f"after {found.draw - 1:,} draws"
    text = [f"The runs first differ {place} of process {found.process}."]
    if any(found.records):
        pairs = zip(runs, found.records, strict=True)
        text += [f"  {run + ':':{width}} {_draw(record)}" for run, record in pairs]
    cause = _CAUSES[found.cause].format(run=runs[found.run or 0], options=_options(found, runs))
    text.append(f"Likely cause: {cause}.")
    if found.other_lines and found.cause == "extra":
        text.append(
            "It may come as early as draw {:,}, which the runs made alike, but at {} and at"
            " {}.".format(*found.other_lines)
        )
    return text


def _options(found: Difference, runs: list[str]) -> str:
    first, second = found.settings or ({}, {})
    return ", and ".join(
        f"{name}={first[name]!r} in {runs[0]} but {second[name]!r} in {runs[1]}"
        for name in first
        if name != "device" and first[name] != second.get(name, first[name])
    )


def _draw(record: Record | None) -> str:
    if record is None:
        return "no draw at this point"
    names = itertools.chain(_NUMBERS.get(record["draw"], ()), itertools.repeat(""))
    numbers = ", ".join(f"{name}{n}" for name, n in zip(names, record["numbers"], strict=False))
    seed, stream, offset = record["key"][:3]
    key = f"seed {seed:#x}, stream {stream:#x}, offset {offset}"
    return f"{record['at']}: {record['draw']}({numbers}) of shape {record['shape']}, {key}"
