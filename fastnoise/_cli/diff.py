"""Say whether two traced runs drew the same random numbers, and if not, where they first differ."""

import itertools
from pathlib import Path
from typing import Any

from .._trace.causes import first_other_row
from .._trace.compare import compare
from .._trace.reader import Record
from .._trace.verdict import Comparison, Difference

_CAUSES = {
    "extra": "an extra draw in {run}",
    "process": "only {run} has this process. Check the numbers of ranks and of workers",
    "batches": "the program in {run} took more batches from this worker's DataLoader",
    "ids": "the runs have other samples in this step. Check the data's order and the last step",
    "step": (
        "this sample has another step. Check that step counts the optimizer's steps, that it is"
        " restored, and that the runs have the same global batch"
    ),
    "resume": (
        "the resumed run does not go on with the unbroken run's noise. Restore each generator, and"
        " draw nothing in between: even a DataLoader takes a seed when it begins an epoch"
    ),
    "order": "a DataLoader took other items. Restore the sampler's epoch and position",
    "workers": (
        "this worker began in mid-epoch, and its noise is not what the unbroken run's workers drew"
        " there. Take a sample's noise from its index"
    ),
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
            f"{name}'s global generator, which came to another state here, in the last 64 draws or"
            f" before the trace began. If it is not seeded, call {module}.seed or pass --seed to"
            f" `fastnoise run`.{advice} Otherwise one run has used it more, or seeded it again"
        )
        for cause, name, module, advice in (
            ("numpy", "NumPy", "numpy.random", ""),
            ("python", "Python", "random", " A forked process must seed it for itself."),
        )
    },
    "parameters": (
        "the same key, but other values in a tensor of parameters. If that was computed, the"
        " difference lies in the arithmetic or the data before it"
    ),
    "outcomes": (
        "the same noise, but other outcomes. The draw's parameters differ, so the difference lies"
        " in the arithmetic or the data before it"
    ),
}
_BY_SAMPLE = (
    "The runs were compared sample by sample, up to padding. Draws outside per_sample were matched"
    " in any order, without DataLoaders' seeds."
)
_FROM_MEETING = (
    "The runs were compared from where they meet, after {:,} draws of the first and {:,} of the"
    " second."
)
# A correct resume usually looks like one of these.
_AFTER_A_RESUME = "extra", "seed", "offset", "ids", "step"

# For the draws whose numbers are not in torch's order.
_NUMBERS = {
    "normal": ("sigma", "mean"),
    "add_normal": ("sigma", "alpha"),
    "trunc_normal": ("sigma", "mean"),
    "log_normal": ("sigma", "mean"),
    "cauchy": ("sigma", "median"),
}


def diff(first: Path, second: Path, is_resumed: bool) -> tuple[dict[str, Any], list[str]]:
    found, runs = compare([first, second], is_resumed), [str(first), str(second)]
    cut = [{"run": runs[run], "process": name, "draws": count} for run, name, count in found.cut]
    text = _described(found.difference, runs) if found.difference else _agreement(found)
    if found.difference and found.difference.cause in _AFTER_A_RESUME and not is_resumed:
        text.append("If the second run was resumed from a checkpoint, pass --resumed.")
    text += [
        "The trace in {run} ends after {draws:,} draws of process {process}, which was killed,"
        " failed, filled its disk or is still running. The comparison ends there.".format(**each)
        for each in cut
    ]
    text += [f"The verdict does not cover this: {message}." for message in found.uncovered]
    text += [f"Warning: {message}." for message in found.warnings]
    if found.warnings:
        text.append(
            "Unless ranks are meant to share that noise, give each a seed or ids of its own."
        )
    # Not `dataclasses.asdict`, which is slow to copy a key with many rows.
    difference = found.difference and vars(found.difference)
    report = {"ok": not (difference or cut), "runs": runs, **vars(found)}
    return report | {"difference": difference, "cut": cut}, text


def status(report: dict[str, Any]) -> int:
    return 1 if report["difference"] else 3 if report["cut"] else 0


def _agreement(found: Comparison) -> list[str]:
    same = f"{found.draws:,} draws" + f" in {found.processes} processes" * (found.processes > 1)
    text = ["The only draw is the same." if same == "1 draws" else f"All {same} are the same."]
    if found.samples:
        same = f"{found.samples['count']:,} samples"
        if found.samples["steps"]:
            first, last = found.samples["steps"]
            same += f" of step {first}" if first == last else f" of steps {first} to {last}"
        text = [f"All {same} have the same noise.", _BY_SAMPLE]
    elif found.skipped:
        text.append(_FROM_MEETING.format(*found.skipped))
    if found.cut:
        text[0] = f"The runs agree over {same}, and then a trace breaks off."
    elif not found.uncovered:
        text.append(
            "If the runs differ, the cause lies in their arithmetic, their data, or noise that no"
            " trace sees, such as that of numpy.random.default_rng() or of a kernel of their own."
        )
    return text


def _described(found: Difference, runs: list[str]) -> list[str]:
    width = max(map(len, runs)) + 1
    place = f"at draw {found.draw:,}" if any(found.records) else f"after {found.draw - 1:,} draws"
    text = [f"The runs first differ {place} of process {found.process}."]
    if sample := (found.records[found.run or 0] or {}).get("sample"):
        place = "in the sample with id {id} at step {step}".format(**sample)
        text = [
            f"The runs first differ {place}, at draw {found.draw:,} of process {found.process}."
        ]
    if any(found.records):
        first, second = found.records
        row = first_other_row(first, second) if first and second else 0
        pairs = zip(runs, found.records, strict=True)
        text += [f"  {run + ':':{width}} {_draw(record, row)}" for run, record in pairs]
    cause = _CAUSES[found.cause].format(run=runs[found.run or 0], options=_options(found, runs))
    if sample and found.cause == "seed":
        cause = "another seed was given to per_sample"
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


def _draw(record: Record | None, row: int) -> str:
    if record is None:
        return "no draw at this point"
    names = itertools.chain(_NUMBERS.get(record["draw"], ()), itertools.repeat(""))
    numbers = {name or k: n for k, (name, n) in enumerate(zip(names, record["numbers"]))}  # noqa: B905
    # Where a parameter is a tensor, `numbers` has only a neutral value in its place.
    numbers |= {name: "a tensor" for name in record.get("arithmetic", ()) if name != "dtype"}
    numbers |= record.get("parameters", {})
    call = ", ".join(f"{k}={n}" if isinstance(k, str) else str(n) for k, n in numbers.items())
    text = f"{record['at']}: {record['draw']}({call}) of shape {record['shape']}"
    if key := record["key"][3 * row :][:3]:
        text += f", row {row}" * (len(record["key"]) > 3)
        text += ", seed {:#x}, stream {:#x}, offset {}".format(*key)
    if "in_block" in record:
        text += f", draw {record['in_block']} of a per_sample block"
    if "sample" in record:
        text += " with seed {seed} and step {step}".format(**record["sample"])
    return text
