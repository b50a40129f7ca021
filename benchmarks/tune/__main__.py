"""Checks each candidate's bits, times them all in shuffled turns, and names the winners."""

import argparse
import os
import random
import statistics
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


def load_all(gpu, variants):
    """For each variant, its candidates' kernels by name. Each has passed the guard."""
    listed = [(v, each) for v in variants for each in candidates(v, gpu.arch)]
    sources = [each.sources(variant) for variant, each in listed]
    kernels = {variant: {} for variant in variants}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        # Candidates that differ only in their launch share one program.
        distinct = {repr(source): source for source in sources}
        builds = {k: pool.submit(gpu.compiler.build, *s, gpu.arch) for k, s in distinct.items()}
        for (variant, each), source in zip(listed, sources, strict=True):
            kernel = gpu.load(variant, each.tuning, builds[repr(source)].result())
            try:
                guard.check(kernel, gpu.device, variant)
            except RuntimeError as error:
                raise RuntimeError(f"{each.name!r} for {variant}: {error}") from error
            kernels[variant][each.name] = kernel
    return kernels


def check(gpu, case, kernels):
    """The guard's window is small, so compare the whole of the timed draw too."""
    want = torch.ones(2**case.power, dtype=case.dtype)
    cpu.load()(case.job(want), *KEY)
    want = want.to(gpu.device)
    got = torch.empty_like(want)
    for name, kernel in kernels.items():
        kernel(case.job(got.fill_(1)), *KEY)
        if not torch.equal(got.view(torch.uint8), want.view(torch.uint8)):
            raise RuntimeError(f"{name!r} gives wrong bits for {case}")


def race(gpu, case, kernels, turns):
    """The microseconds of one draw in each turn, by name."""
    size = 2**case.power
    draws = min(max(PAST_THE_CACHE // (size * case.dtype.itemsize), 1), gpu.most_draws)
    outs = torch.ones(draws, size, dtype=case.dtype, device=gpu.device).unbind()
    timers = {
        name: gpu.timer(lambda kernel=kernel: [kernel(case.job(out), *KEY) for out in outs])
        for name, kernel in kernels.items()
    }
    timers[LIMIT] = gpu.timer(lambda: [out.fill_(1.5) for out in outs])
    return in_turns(timers, turns, draws)


def in_turns(timers, turns, draws=1):
    times = {name: [] for name in timers}
    for turn in range(turns):
        for name in random.Random(turn).sample(list(timers), len(timers)):
            times[name].append(timers[name]() / draws)
    return times


def gain(times, name):
    """Over the kernel in use, turn by turn, so that drift cancels."""
    return statistics.median(a / b for a, b in zip(times[IN_USE], times[name], strict=True))


def main(arguments=None, gpu=None, cases=(*CASES, *attention.CASES)):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the cases whose names contain this")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--all", action="store_true", help="list every candidate's time")
    options = parser.parse_args(arguments)
    if not gpu and not (torch.version.cuda and torch.cuda.is_available()):
        return "gpu-tune needs an NVIDIA GPU that torch can use"
    if not (cases := [case for case in cases if options.only in str(case)]):
        return f"no case's name contains {options.only!r}"
    gpu = gpu or Gpu()
    noise = [case for case in cases if not isinstance(case, attention.Case)]
    kernels = load_all(gpu, list(dict.fromkeys(case.variant for case in noise)))
    print(f"{gpu.name}: median microseconds of {options.turns} turns\n")
    print(f"| Case | {IN_USE} | {RELEASED} | {LIMIT} | Winners, by over {WORTHWHILE - 1:.0%} |")
    print("| --- " * 5 + "|")
    details = []
    for case in cases:
        if case in noise:
            check(gpu, case, kernels[case.variant])
            times = race(gpu, case, kernels[case.variant], options.turns)
        else:
            works = attention.works(gpu.device, case)
            times = in_turns({name: gpu.timer(work) for name, work in works.items()}, options.turns)
        shown = {name: f"{statistics.median(each):.1f}" for name, each in times.items()}
        gains = sorted(((gain(times, name), name) for name in times if name != LIMIT), reverse=True)
        winners = [f"{name} ({by:.2f}x)" for by, name in gains[:3] if by > WORTHWHILE]
        others = (shown.get(name, "") for name in (RELEASED, LIMIT))
        cells = case, shown[IN_USE], *others, "; ".join(winners) or "none"
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        details += [f"\n{case}", *(f"{shown[name]:>9} {by:.3f}x {name}" for by, name in gains)]
    print(*details * options.all, sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
