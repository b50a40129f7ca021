"""Times every row of cases.py with pytest-benchmark. It asserts nothing about speed."""

import itertools
import os
import time

import pytest
import torch

import fastnoise
from benchmarks import cases

SECONDS = {"cpu": 0.05, "cuda": 0.05}  # For each contender, in each turn.
TURNS = 7  # On the CPU a row's contenders take turns, so that a slow spell falls on them all.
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
        for row in cases.rows(device, threads):
            group = f"{device}-{threads}-{row.case}-{row.size}-{row.dtype}".replace(
                "torch.", ""
            ).replace("^", "p")
            marks = [pytest.mark.benchmark(group=group, timer=CLOCKS[device], disable_gc=True)]
            marks += [pytest.mark.gpu] * (device == "cuda")
            brief = device == "cpu" and row.size not in ("2^28", "16384", "1024x256x256")
            names = [*row.contenders, *[cases.TRITON] * (device == "cuda")]
            # Against itself the differences are smaller than the drift, and need more turns.
            turns = TURNS * (3 if cases.BASELINE in names else 1) if brief else 1
            for turn, name in itertools.product(range(turns), names):
                label = f"{group}-{name}-{turn}"
                yield pytest.param(device, threads, row, name, brief, id=label, marks=marks)


@pytest.mark.parametrize(("device", "threads", "row", "name", "brief"), list(runs()))
def test_speed(benchmark, device, threads, row, name, brief):
    torch.set_num_threads(threads)
    arguments = [row.make(dtype=row.dtype, device=device)]
    if device == "cuda":
        nbytes = sum(x.nbytes for x in torch.utils._pytree.tree_leaves(arguments))
        more = min(PAST_THE_CACHE // nbytes, 255) if nbytes else 0
        arguments += [row.make(dtype=row.dtype, device=device) for _ in range(more)]
    benchmark.extra_info.update(
        device=torch.cuda.get_device_name() if device == "cuda" else "cpu",
        threads=threads,
        case=row.case,
        size=row.size,
        dtype=str(row.dtype).removeprefix("torch."),
        contender=name,
    )
    clock, seconds = CLOCKS[device], SECONDS[device]
    with fastnoise.use_backend("triton" if name == cases.TRITON else "auto"):
        function = row.contenders[cases.OURS if name == cases.TRITON else name](arguments[0])
        turns = itertools.cycle(arguments)

        def batch(count):
            for argument in itertools.islice(turns, count):
                function(argument)

        def once():
            start = clock()
            batch(1)
            return clock() - start

        if device == "cpu" and row.case == "MultivariateNormal" and name == cases.TORCH:
            count = rounds = 1  # It takes most of a minute.
        else:
            each = once()  # Compiles, and touches the memory.
            each = once() if each < 0.05 or device == "cuda" or name == "JAX" else each
            # A GPU starts each batch idle, so its batches are long enough to hide one launch.
            count = max(int(0.005 / each), 1)
            rounds = max(int(seconds / (count * each)), 1 if brief else 3)
        benchmark.extra_info["calls"] = count
        benchmark.pedantic(batch, (count,), rounds=rounds)
