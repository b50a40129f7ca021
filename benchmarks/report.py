"""Turns a benchmark run into the tables and charts of docs/results/timings.md.

Only the sections for the devices in the run are rewritten, so a CPU run keeps the GPU's figures.
"""

import argparse
import collections
import json
import statistics
from pathlib import Path

from benchmarks.row import BASELINE, DEFAULT_KEY, LIMIT, OURS, TORCH, TRITON

PAGE = Path(__file__).parent.parent / "docs/results/timings.md"


def load(timings):
    """Seconds per call in each turn, by (case, size, dtype, threads) and contender.

    A timing that was taken again replaces the earlier one. A row that lacks ours is left out.
    """
    rows = collections.defaultdict(dict)
    for each in timings:
        row = rows[each["case"], each["size"], each["dtype"], each["threads"]]
        row.setdefault(each["contender"], {})[each["turn"]] = each["seconds"]
    return {
        key: {name: list(turns.values()) for name, turns in row.items()}
        for key, row in rows.items()
        if OURS in row
    }


def duration(turns):
    seconds = statistics.median(turns)
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def ratio(times, rival):
    """Turn by turn, so that the machine's drift cancels."""
    value = statistics.median(b / a for a, b in zip(times[OURS], times[rival], strict=False))
    text = f"{value:.{2 if value < 2 else 1 if value < 100 else 0}f}x"
    return f"**{text}**" if value < 1 else text


def table(header, lines):
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines]
    )


def main_table(rows, gpu, rival, others):
    header = ["Case", "Size", "dtype", *["Threads"] * (not gpu), OURS, rival, "Speed-up", *others]
    lines = []
    for (*names, threads), times in rows.items():
        if rival in times:
            both = duration(times[OURS]), duration(times[rival]), ratio(times, rival)
            rest = (duration(times[name]) if name in times else "" for name in others)
            lines.append([*names, *[str(threads)] * (not gpu), *both, *rest])
    return table(header, lines)


def peer_table(rows, gpu):
    usual = {OURS, TORCH, TRITON, DEFAULT_KEY, LIMIT, BASELINE}
    names = list(dict.fromkeys(n for times in rows.values() for n in times if n not in usual))
    lines = []
    for (_, size, dtype, threads), times in rows.items():
        if set(times) - usual:
            cells = (
                f"{duration(times[n])} ({ratio(times, n)})" if n in times else "" for n in names
            )
            lines.append([size, dtype, *[str(threads)] * (not gpu), *cells])
    return table(["Size", "dtype", *["Threads"] * (not gpu), *names], lines)


def chart(rows, gpu, hardware, path):
    import matplotlib.pyplot as plt

    power, most = 28 if gpu else 24, max(key[3] for key in rows)
    panels = [("float32", most), ("bfloat16", most)] if gpu else [("float32", 1), ("float32", most)]
    figure, axes = plt.subplots(1, 2, figsize=(10, 3), layout="constrained", sharex=True)
    for axis, (dtype, threads) in zip(axes, panels, strict=True):
        turns = rows["fill", f"2^{power}", dtype, threads]
        times = {name: statistics.median(each) for name, each in turns.items()}
        names = sorted(set(times) - {DEFAULT_KEY}, key=times.get, reverse=True)
        colours = [
            "#1f6feb" if OURS in n else "#e1e4e8" if n == LIMIT else "#8c959f" for n in names
        ]
        shown = {TORCH: "Tensor.normal_", LIMIT: "fill_ (memory limit)"}
        speeds = [2**power / times[name] / 1e9 for name in names]
        bars = axis.barh([shown.get(name, name) for name in names], speeds, color=colours)
        axis.bar_label(bars, fmt="%.0f" if gpu else "%.2f", padding=3)
        axis.set_title(dtype if gpu else f"{dtype}, {threads} thread{'s' * (threads > 1)}")
        axis.set_xlabel("billion values a second")
        axis.margins(x=0.12)
        axis.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Filling $2^{{{power}}}$ values on {hardware}", fontweight="bold")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="the files that --timings wrote")
    parser.add_argument("--print", action="store_true", help="print the tables and write nothing")
    args = parser.parse_args()
    devices = collections.defaultdict(list)
    for path in args.runs:
        for timing in map(json.loads, path.read_text("utf-8").splitlines()):
            devices[timing["device"]].append(timing)
    for device, timings in devices.items():
        gpu, rows, machine = device != "cpu", load(timings), timings[-1]
        kind, hardware = ("gpu", device) if gpu else ("cpu", "{cpu} ({width})".format(**machine))
        host = "{cpu} ({cores} logical cores, {width}). {versions}.".format(**machine)
        text = "\n\n".join(
            [
                f"Timed on {f'one {device}, driven by ' * gpu}{host}",
                f"![Fill rates on {hardware}]({kind}.png)",
                main_table(rows, gpu, TORCH, [*[TRITON] * gpu, DEFAULT_KEY, LIMIT]),
                "fastnoise against itself:",
                main_table(rows, gpu, BASELINE, []),
                "Peers filling a tensor, with fastnoise's speed-up over each:",
                peer_table(rows, gpu),
            ]
        )
        if args.print:
            print(text)
            continue
        chart(rows, gpu, hardware, PAGE.with_name(f"{kind}.png"))
        marker = f"<!-- {kind} results -->"
        before, _, after = PAGE.read_text("utf-8").split(marker)
        PAGE.write_text(f"{before}{marker}\n{text}\n{marker}{after}", "utf-8")


if __name__ == "__main__":
    main()
