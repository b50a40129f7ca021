"""Checks each candidate's bits, times them all in shuffled turns, and names the winners.

A candidate that fails is named and left out. The exit status is 1 if a kernel in use fails.
"""

import argparse
import functools
import os
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.tune import attention
from benchmarks.tune.candidates import IN_USE, RELEASED, candidates
from benchmarks.tune.cases import CASES
from benchmarks.tune.gpu import Gpu
from fastnoise._backends import cpu, guard

KEY = 0x0123456789ABCDEF, 7, 2**40, 0
LIMIT = "fill_"
WORTHWHILE = 1.02
# Bytes. A replay rotates through this much memory, if its draws are not too many.
PAST_THE_CACHE = 2**28


class Fault(Exception):
    """The candidate that it names has left this process unable to use the GPU."""


@functools.cache
def builds(gpu, variant, most):
    """Each candidate, and the future of its program. Several cases may have one variant."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found, distinct = [], {}  # Candidates that differ only in their launch share one program.
        for each in candidates(variant, gpu.arch)[:most]:
            if (name := repr(source := each.sources(variant))) not in distinct:
                distinct[name] = pool.submit(gpu.compiler.build, *source, gpu.arch)
            found.append((each, distinct[name]))
    return found


def draws(gpu, case, most):
    """By name, a function that checks a candidate and returns its work. Also the draws in that."""
    size = 2**case.power
    count = min(max(PAST_THE_CACHE // (size * case.dtype.itemsize), 1), gpu.most_draws)
    outs = torch.ones(count, size, dtype=case.dtype, device=gpu.device).unbind()
    want = torch.ones(size, dtype=case.dtype)
    cpu.load()(case.job(want), *KEY)
    want = want.to(gpu.device)

    def work(candidate, program):
        kernel = gpu.load(case.variant, candidate.tuning, program.result())
        guard.check(kernel, gpu.device, case.variant)
        kernel(case.job(got := torch.ones_like(want)), *KEY)  # The guard's window is small.
        if not torch.equal(got.view(torch.uint8), want.view(torch.uint8)):
            raise RuntimeError("it gives wrong bits")
        return lambda: [kernel(case.job(out), *KEY) for out in outs]

    built = builds(gpu, case.variant, most)
    found = {each.name: functools.partial(work, each, program) for each, program in built}
    return found | {LIMIT: lambda: lambda: [out.fill_(1.5) for out in outs]}, count


def race(gpu, case, options):
    """By name: the microseconds of one draw in each turn, and why a candidate was left out."""
    most = 3 if options.rehearse else None
    if isinstance(case, attention.Case):
        entrants, count = attention.candidates(gpu.device, case, most), 1
    else:
        entrants, count = draws(gpu, case, most)
    timers, refused = {}, {}
    for name, checked_work in entrants.items():
        if f"{case}: {name}" in options.without:
            refused[name] = "it faulted on the GPU"
            continue
        try:
            timer = gpu.timer(checked_work())
            timer()  # So that a fault is put down to this candidate.
            timers[name] = timer
        except Exception as error:
            if not gpu.works():
                raise Fault(f"{case}: {name}") from error
            refused[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
    times = {name: [] for name in timers}
    for turn in range(1 if options.rehearse else options.turns):
        for name in random.Random(turn).sample(list(timers), len(timers)):
            times[name].append(timers[name]() / count)
    return times, refused


def gain(times, name):
    """Over the kernel in use, turn by turn, so that drift cancels."""
    return statistics.median(a / b for a, b in zip(times[IN_USE], times[name], strict=True))


def cells(times, lists_all):
    """A row of the table, from its second column to the winners."""
    shown = {name: f"{statistics.median(each):.1f}" for name, each in times.items()}
    rivals = [name for name in times if name != LIMIT and IN_USE in times]
    gains = sorted(((gain(times, name), name) for name in rivals), reverse=True)
    best = gains if lists_all else [each for each in gains[:3] if each[0] > WORTHWHILE]
    winners = "; ".join(f"{name} ({shown[name]}, {by:.2f}x)" for by, name in best)
    return *(shown.get(name, "") for name in (IN_USE, RELEASED, LIMIT)), winners or "none"


def main(arguments=None, gpu=None, cases=(*CASES, *attention.CASES)):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    parser.add_argument("--start", type=int, default=0, help="leave out this many of those cases")
    parser.add_argument("--without", action="append", default=[], metavar="'CASE: CANDIDATE'")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--all", action="store_true", help="list every candidate as a winner")
    parser.add_argument("--rehearse", action="store_true", help="small, and with few candidates")
    arguments = sys.argv[1:] if arguments is None else arguments
    options = parser.parse_args(arguments)
    if not gpu and not (torch.version.cuda and torch.cuda.is_available()):
        return "gpu-tune needs an NVIDIA GPU that torch can use"
    if not (cases := [case for case in cases if options.only in str(case)]):
        return f"no case's name contains {options.only!r}"
    gpu, status = gpu or Gpu(), 0
    timed = "one turn at a small size" if options.rehearse else f"{options.turns} turns"
    print(f"\n{gpu.name}: median microseconds of {timed}\n")
    winners = f"Winners, by over {WORTHWHILE - 1:.0%}"
    print(f"| Case | {IN_USE} | {RELEASED} | {LIMIT} | {winners} | Left out |")
    print("| --- " * 6 + "|", flush=True)
    for place, case in list(enumerate(cases))[options.start :]:
        try:
            times, refused = race(gpu, case.small() if options.rehearse else case, options)
        except Fault as fault:  # A new process goes on from this case, without that candidate.
            rest = [*arguments, f"--start={place}", f"--without={fault}"]
            return subprocess.call([sys.executable, "-m", "benchmarks.tune", *rest]) or status
        left_out = "; ".join(f"{name} ({why})" for name, why in refused.items())
        print("|", " | ".join([str(case), *cells(times, options.all), left_out]), "|", flush=True)
        status |= IN_USE in refused
    return status


if __name__ == "__main__":
    sys.exit(main())
