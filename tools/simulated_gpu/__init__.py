"""Two simulated GPUs for the real CUDA build of torch. See docs/contributors/simulation.md.

A program that runs under tools/simulate_gpu.py can import this package, to count what it does.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

MODE = os.environ.get("SIMULATED_GPU")  # "interpreted" or "fast". None outside the simulation.


@dataclasses.dataclass
class Counts:
    launches: int = 0  # Of kernels, torch's included, and of graphs.
    waits: int = 0  # Calls that make the host wait for a stream, an event or a device.


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """What all threads ask of the GPUs inside the block. The counts are set when it ends."""
    from .native import library

    counts, launches, waits = Counts(), library.simulated_launches(), library.simulated_waits()
    try:
        yield counts
    finally:
        counts.launches = library.simulated_launches() - launches
        counts.waits = library.simulated_waits() - waits


def go_idle() -> None:
    """From now on torch has its own kernels back, and this thread's launches do nothing.

    What is left is the host's side of each call, which can then be timed. No value is computed.
    """
    from .to_torch import operators

    operators().simulated_go_idle()
