"""What a trace adds to a small draw on the CPU, and how long `diff` takes.

python -m benchmarks.tracing
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional

import fastnoise
from benchmarks.report import duration, table

TURNS, CALLS = 21, 1000


def cases():
    x, p = torch.ones(64), torch.full((64,), 0.5)
    return {
        "`Tensor.normal_`": x.normal_,
        "`torch.randn`": lambda: torch.randn(64),
        "`F.dropout`": lambda: functional.dropout(p, 0.1),
        "`torch.bernoulli(p)`": lambda: torch.bernoulli(p),
        "`torch.normal(mean, std)`": lambda: torch.normal(p, p),
        "`torch.poisson`": lambda: torch.poisson(p),
        "`multinomial`, one sample": lambda: torch.multinomial(p, 1),
        "`torch.randn_like`, compiled": torch.compile(lambda: torch.randn_like(p)),
    }


def seconds(function, trace):
    fastnoise.install(trace=trace)
    function()
    start = time.perf_counter()
    for _ in range(CALLS):
        function()
    elapsed = time.perf_counter() - start
    fastnoise.uninstall()
    return elapsed / CALLS


def diff_seconds(folder, draws):
    """The whole command's time, with Python's start."""
    runs, x = [str(folder / name) for name in "ab"], torch.ones(1)
    for run in runs:
        fastnoise.install(trace=run)
        torch.manual_seed(0)
        for _ in range(draws):
            x.normal_()
        fastnoise.uninstall()
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "fastnoise", "diff", *runs], check=True)
    return time.perf_counter() - start


def main():
    torch.set_num_threads(1)
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for name, function in cases().items():
            turns = [
                (seconds(function, None), seconds(function, tempfile.mkdtemp(dir=folder)))
                for _ in range(TURNS)
            ]
            plain, added = [off for off, _ in turns], [on - off for off, on in turns]
            lines.append([name, duration(plain), duration(added)])
        print(table(["Call under `install`", "With no trace", "A trace adds"], lines))
        print(f"diff took {diff_seconds(Path(folder), 10**6):.1f} s.")


if __name__ == "__main__":
    main()
