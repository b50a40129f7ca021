"""The host's time for small CUDA calls, on the simulated GPU with launches that do nothing.

    python tools/simulate_gpu.py -m benchmarks.host

It is a simulation: a real launch adds a few microseconds, so the launches are counted as well.
"""

import contextlib
import statistics
import time
from typing import NamedTuple

import torch
from torch.nn import functional

import fastnoise
import simulated_gpu
from benchmarks.report import table

TURNS, CALLS = 41, 200


class Case(NamedTuple):
    name: str
    torchs: object
    ours: object = None  # None for torch's own call under install.
    on_side_stream: bool = False


def cases():
    x, weights = torch.full((256, 6), 0.5, device="cuda"), torch.ones(8, 1000, device="cuda")
    tracked, heads = x.clone().requires_grad_(), torch.ones(2, 4, 8, 64, device="cuda").half()
    fill = lambda: x.normal_(0, 0.02), lambda: fastnoise.normal_(x, 0.02)
    p = x.clone()
    return [
        Case("`fastnoise.normal_`", *fill),
        Case("The same on a side stream", *fill, on_side_stream=True),
        Case("`Tensor.normal_` under `install`", fill[0]),
        Case("`randn_like` under `install`", lambda: torch.randn_like(x)),
        Case(
            "`F.dropout` with gradients, under `install`", lambda: functional.dropout(tracked, 0.1)
        ),
        Case("`torch.bernoulli(p)` under `install`", lambda: torch.bernoulli(p)),
        Case("`multinomial`, one sample, under `install`", lambda: torch.multinomial(weights, 1)),
        Case(
            "`multinomial`, four with replacement, under `install`",
            lambda: torch.multinomial(weights, 4, True),
        ),
        Case(
            "Attention with no dropout, under `install`",
            lambda: functional.scaled_dot_product_attention(heads, heads, heads),
        ),
    ]


@contextlib.contextmanager
def installed(wanted):
    if wanted:
        fastnoise.install()
    try:
        yield
    finally:
        fastnoise.uninstall()


def seconds(function):
    function()
    start = time.thread_time()
    for _ in range(CALLS):
        function()
    return (time.thread_time() - start) / CALLS


def launches(function):
    function()
    with simulated_gpu.counting() as counts:
        function()
    return counts.launches


def measure(all_cases, how):
    """For each case, `how` of torch's call and of ours."""
    side, found = torch.cuda.Stream(), [[0, 0] for _ in all_cases]
    for is_installed in (False, True):
        with installed(is_installed):
            for case, pair in zip(all_cases, found, strict=True):
                with torch.cuda.stream(side if case.on_side_stream else None):
                    if not is_installed:
                        pair[:] = how(case.torchs), case.ours and how(case.ours)
                    elif not case.ours:
                        pair[1] = how(case.torchs)
    return found


def main():
    if simulated_gpu.MODE != "interpreted":
        raise SystemExit("run it as: python tools/simulate_gpu.py -m benchmarks.host")
    all_cases = cases()
    counted = measure(all_cases, launches)  # This also loads the kernels, while they still run.
    simulated_gpu.go_idle()
    turns = [measure(all_cases, seconds) for _ in range(TURNS)]
    lines = []
    for case, counts, times in zip(all_cases, counted, zip(*turns, strict=True), strict=True):
        both = (f"{statistics.median(each) * 1e6:.1f} µs" for each in zip(*times, strict=True))
        ratio = statistics.median(torchs / ours for torchs, ours in times)
        lines.append([case.name, *both, f"{ratio:.2f}", "{} and {}".format(*counts)])
    print(table(["Simulated call", "torch", "fastnoise", "torch over ours", "Launches"], lines))


if __name__ == "__main__":
    main()
