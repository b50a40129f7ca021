"""Runs decoded instructions over a batch of blocks, with one array element per thread.

Threads at the same instruction run together, and the group at the earliest instruction goes first,
which is what makes them reconverge.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .asynchronous import Queue
from .errors import SimError, SyncError

WARP = 32
MAX_JUMPS = 1_000_000  # Turns an endless loop into a failure.


class Threads:
    """The registers of a batch of blocks, and which threads the current instruction applies to.

    Register arrays are replaced, never modified. One that all threads agree on has length 1.
    """

    def __init__(self, grid, block, block_ids):
        self.per_block = -(-math.prod(block) // WARP) * WARP
        self.count = self.per_block * len(block_ids)
        self.block, linear = np.divmod(np.arange(self.count), self.per_block)
        self.warp, self.lane = np.divmod(linear, WARP)
        self.live = linear < math.prod(block)
        self.stored = np.zeros(self.count, bool)
        self.spaces = {}
        self.copies, self.products = Queue(self.count), Queue(self.count)
        special = {"%laneid": self.lane}
        ids = np.asarray(block_ids, np.int64)[self.block]
        for axis, name in enumerate("xyz"):
            special[f"%ntid.{name}"], special[f"%nctaid.{name}"] = [block[axis]], [grid[axis]]
            linear, special[f"%tid.{name}"] = np.divmod(linear, block[axis])
            ids, special[f"%ctaid.{name}"] = np.divmod(ids, grid[axis])
        self.registers = {name: np.array(value, np.uint32) for name, value in special.items()}
        self.select(self.live)

    def select(self, mask, everyone: bool = False) -> None:
        """`everyone` says that no live thread is left out, so that writes need no merging."""
        self.mask, self.everyone = mask, everyone

    def spread(self, values):
        return values if len(values) == self.count else np.broadcast_to(values, self.count)


@dataclass
class Step:
    """A decoded instruction."""

    run: Callable | None = None
    # Each gives, for the selected threads: [(target, mask)]; (those held up, those they wait for).
    jump: Callable | None = None
    wait: Callable | None = None
    guard: Callable | None = None
    text: str = ""
    reads: tuple[str, ...] = ()  # Registers.
    writes: tuple[str, ...] = ()


EXIT = -1


class Scheduler:
    def __init__(self, steps: list[Step], threads: Threads):
        self.steps, self.threads = steps, threads
        self.ready = {0: threads.live}
        self.waiting = {}

    def run(self) -> None:
        for _ in range(MAX_JUMPS):
            if not self.ready:
                # A thread that has left is no longer waited for.
                for position in list(self.waiting):
                    self._arrive(position, self.waiting[position])
            if self.ready:
                self._advance(min(self.ready))
            elif self.waiting:
                self._refuse(min(self.waiting))
            else:
                return
        raise SimError(f"still running after {MAX_JUMPS} jumps")

    def _refuse(self, position: int):
        raise SyncError(f"not all live threads reach `{self.steps[position].text}`")

    def _send(self, position: int, mask) -> None:
        if not mask.any():
            return
        if position in (EXIT, len(self.steps)):
            self._leave(mask)
        else:
            self.ready[position] = mask | self.ready.get(position, False)

    def _leave(self, mask) -> None:
        # An early return is fine. Going round a barrier and carrying on with the work is not.
        for position, waiting in self.waiting.items():
            self.threads.select(waiting)
            _, awaited = self.steps[position].wait(self.threads)
            if (awaited & mask & self.threads.stored).any():
                self._refuse(position)
        self.threads.live = self.threads.live & ~mask

    def _arrive(self, position: int, mask) -> None:
        step, threads = self.steps[position], self.threads
        mask = mask | self.waiting.pop(position, False)
        threads.select(mask)
        held, awaited = step.wait(threads)
        if held.any():
            self.waiting[position], mask = held, mask & ~held
            threads.stored &= ~awaited
        if mask.any():
            threads.select(mask)
            step.run(threads)
            self._send(position + 1, mask)

    def _advance(self, start: int) -> None:
        """Run one group until it jumps, waits or catches up with the next."""
        threads, group = self.threads, self.ready.pop(start)
        everyone = not self.ready and not self.waiting
        stop = min(self.ready, default=len(self.steps))
        for position in range(start, stop):
            step = self.steps[position]
            mask = group & step.guard(threads) if step.guard else group
            if step.guard and not mask.any():
                continue
            threads.select(mask, everyone and not step.guard)
            try:
                if threads.products.operations:
                    threads.products.check_registers(mask, step.reads, step.writes)
                if step.jump:
                    for target, taken in step.jump(threads):
                        self._send(target, taken)
                elif step.wait:
                    self._arrive(position, mask)
                else:
                    step.run(threads)
                    continue
            except SimError as error:
                raise type(error)(f"{error}, at `{step.text}`") from None
            return self._send(position + 1, group & ~mask)
        return self._send(stop, group)
