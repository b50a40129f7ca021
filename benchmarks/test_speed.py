"""Times every row of cases.py with pytest-benchmark.

It asserts nothing about speed, but fails if a back end has fallen back to a slower one.
"""

import itertools
import os
import random
import time

import pytest
import torch

import fastnoise
import simulated_gpu
from benchmarks import cases, installed
from benchmarks.row import BASELINE, DEFAULT_KEY, LIMIT, OURS, TORCH, TRITON
from fastnoise import _backends

SECONDS = {"cpu": 0.015, "cuda": 0.05}  # For each contender, in each turn.
# On the CPU a row's contenders take short turns, so that a slow spell falls on them all.
TURNS = 21
SLOW = {"2^28": 3, "1024x256x256": 5, "channels_last": 5, "transposed": 5, "trunc_normal_": 5}
SLOW |= {"16 x 2^24": 9, "nn.Transformer": 9, "MultivariateNormal": 1}
# Whole steps differ by a few percent, and an augmentation's work is itself random.
CLOSE = {"eager": 63, "compiled": 63, "torchvision, 64 pixels": 147, installed.SIZE: 35}
PAST_THE_CACHE = 2**28  # Bytes. On a GPU, calls rotate through this much memory.


class EventClock:
    """Seconds as the GPU's current stream sees them."""

    def __init__(self):
        self.last, self.seconds = None, 0.0

    def __call__(self):
        now = torch.cuda.Event(enable_timing=True)
        now.record()
        now.synchronize()
        if self.last is not None:  # In steps, because an elapsed time is only a float32.
            self.seconds += self.last.elapsed_time(now) / 1000
        self.last = now
        return self.seconds


CLOCKS = {"cpu": time.perf_counter, "cuda": EventClock()}


def runs():
    places = [("cpu", count) for count in sorted({1, os.cpu_count()})]
    for device, threads in places + [("cuda", os.cpu_count())] * torch.cuda.is_available():
        for row in cases.rows(device, threads, bool(simulated_gpu.MODE)):
            group = f"{device}-{threads}-{row.case}-{row.size}-{row.dtype}".replace(
                "torch.", ""
            ).replace("^", "p")
            marks = [pytest.mark.benchmark(group=group, timer=CLOCKS[device], disable_gc=True)]
            marks += [pytest.mark.gpu] * (device == "cuda")
            unusual = SLOW | CLOSE
            turns = unusual.get(row.case, unusual.get(row.size, TURNS)) if device == "cpu" else 1
            names = [*row.contenders, *[TRITON] * (device == "cuda" and row.size != installed.SIZE)]
            for turn in range(turns):
                for name in names:
                    label = f"{group}-{name}-{turn}"
                    yield pytest.param(device, threads, row, name, turn, id=label, marks=marks)
                random.Random(turn).shuffle(names)  # Whatever follows fill_ is slowed by it.


def make_arguments(row, device):
    arguments = [row.make(dtype=row.dtype, device=device)]
    if device == "cuda":
        nbytes = sum(x.nbytes for x in torch.utils._pytree.tree_leaves(arguments))
        more = min(PAST_THE_CACHE // nbytes, 255) if nbytes else 0
        arguments += [row.make(dtype=row.dtype, device=device) for _ in range(more)]
    return arguments


def prepare(row, name, device, arguments):
    """A warmed-up function that makes some calls, the calls in a batch, and batches in a turn."""
    function = row.contenders[OURS if name == TRITON else name](arguments[0])
    rotation, clock = itertools.cycle(arguments), CLOCKS[device]

    def batch(count):
        for argument in itertools.islice(rotation, count):
            function(argument)

    def once():
        start = clock()
        batch(1)
        return clock() - start

    if device == "cpu" and row.case == "MultivariateNormal" and name == TORCH:
        return batch, 1, 1  # It takes most of a minute.
    if simulated_gpu.MODE:
        return batch, 1, 1  # A rehearsal, whose times mean nothing.
    each = once()  # Compiles, and touches the memory.
    slow_at_first = device == "cuda" or name == "JAX" or row.size == "compiled"
    each = once() if each < 0.05 or slow_at_first else each
    # A GPU starts each batch idle, so its batches are long enough to hide one launch.
    count = max(int(0.005 / each), 1)
    few = 3 if device == "cuda" or row.case == "MultivariateNormal" else 1
    return batch, count, max(int(SECONDS[device] / (count * each)), few)


current = {}  # The row being timed, its arguments, and what `prepare` gave for each contender.


@pytest.mark.parametrize(("device", "threads", "row", "name", "turn"), list(runs()))
def test_speed(benchmark, record, device, threads, row, name, turn):
    if simulated_gpu.MODE and name not in (OURS, TORCH, TRITON, DEFAULT_KEY, LIMIT, BASELINE):
        pytest.skip("the simulated GPU cannot run a peer's kernels")
    torch.set_num_threads(threads)
    if current.get("row") is not row:
        current.clear()
        current.update(row=row, arguments=make_arguments(row, device))
    backend = "triton" if name == TRITON else "auto"
    with fastnoise.use_backend(backend), installed.setting(row, name):
        if name not in current:
            current[name] = prepare(row, name, device, current["arguments"])
        batch, count, rounds = current[name]
        # Installing empties the caches, which a program pays for only once.
        warm = int(row.size == installed.SIZE)
        benchmark.pedantic(batch, (count,), rounds=rounds, warmup_rounds=warm)
    assert name == TORCH or not _backends.failures, "a slower way ran under fastnoise's name"
    record(
        device=torch.cuda.get_device_name() if device == "cuda" else "cpu",
        threads=threads,
        case=row.case,
        size=row.size,
        dtype=str(row.dtype).removeprefix("torch."),
        contender=name,
        turn=turn,
        seconds=benchmark.stats["median"] / count,
    )
