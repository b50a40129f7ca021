"""The short benchmark of `python -m fastnoise bench`. The full suite is in benchmarks/."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._keys.generator import Generator
from .._operations.normal import add_normal_, normal_

Call = Callable[[], object]


def microseconds(call: Call, device: torch.device, seconds: float) -> float:
    """The median time of a call, from batches that each end with the device idle."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / calls

    batch(1)  # Compiles the kernel and touches the memory.
    calls = max(1, int(seconds / 10 / batch(1)))
    end, times = time.perf_counter() + seconds, [batch(calls)]
    while time.perf_counter() < end or len(times) < 3:
        times.append(batch(calls))
    return statistics.median(times) * 1e6


def _cases(device: torch.device) -> Iterator[tuple[str, Call, Call]]:
    power, g = 24 if device.type == "cpu" else 26, Generator(0)
    for exponent, dtype in ((10, torch.float32), (power, torch.bfloat16), (power, torch.float32)):
        x = torch.zeros(2**exponent, dtype=dtype, device=device)
        name = f"normal_ 2^{exponent} {str(dtype).removeprefix('torch.')}"
        yield name, x.normal_, lambda x=x: normal_(x, generator=g)  # type: ignore[misc]
    yield (
        f"add_normal_ 2^{power} float32",
        lambda: x.add_(torch.randn_like(x), alpha=0.1),
        lambda: add_normal_(x, 0.1, generator=g),
    )


def compare(devices: list[torch.device], seconds: float) -> Iterator[dict[str, Any]]:
    for device in devices:
        for name, *calls in _cases(device):
            theirs, ours = (microseconds(c, device, seconds / len(devices) / 8) for c in calls)
            times = {"torch_us": theirs, "fastnoise_us": ours, "ratio": theirs / ours}
            yield {"device": str(device), "case": name, **times}
