"""Keeps track of the asynchronous copies and matrix products that threads have not yet waited for.

The interpreter works their results out at once. A GPU may take until the wait, so up to then their
registers and shared memory are reserved, and any other use of those is a race.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .errors import RaceError


@dataclass
class _Operation:
    running: np.ndarray  # The threads that have started it, and not waited for it.
    group: np.ndarray  # For each thread, the number of the group that it is in.
    release: Callable  # Frees the shared memory of the threads in a mask.
    inputs: frozenset[str]  # Registers.
    outputs: frozenset[str]


class Queue:
    """Each thread's operations of one kind. A commit closes a group, and a wait counts groups."""

    def __init__(self, thread_count: int):
        self.commits = np.zeros(thread_count, int)
        self.operations: list[_Operation] = []

    def start(
        self, mask, release=lambda mask: None, inputs=frozenset(), outputs=frozenset()
    ) -> None:
        self.operations.append(_Operation(mask, self.commits, release, inputs, outputs))

    def commit(self, mask) -> None:
        self.commits = self.commits + mask

    def wait(self, mask, groups_left: int) -> None:
        """Finishes all that was committed, except the latest `groups_left` groups."""
        for each in self.operations:
            finished = each.running & mask & (each.group < self.commits - groups_left)
            each.release(finished)
            each.running = each.running & ~finished
        self.operations = [each for each in self.operations if each.running.any()]

    def check_registers(self, mask, reads, writes) -> None:
        """Raises if an instruction that reads and writes these registers would race with one."""
        for each in self.operations:
            clash = each.inputs.intersection(writes) or each.outputs.intersection(reads + writes)
            if clash and (each.running & mask).any():
                name = min(clash).partition("@")[0]
                raise RaceError(
                    f"{name} is in use by a matrix product that has not been waited for"
                )
