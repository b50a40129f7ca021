"""Loads PTX and launches its kernels."""

import dataclasses
import functools
import gc
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# These register the opcodes.
from . import control_ops, float_ops, integer_ops, matrix_ops, memory_ops  # noqa: F401
from .decoding import decode
from .errors import LaunchError
from .execution import Scheduler, Threads
from .floats import ieee_environment
from .memory import Arena, GlobalSpace, Layout, Memory, Region, SharedArena
from .parser import Entry, Variable, parse

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
# Enough threads to hide NumPy's cost per call, and few enough that registers stay in cache.
BATCH_THREADS = 8192


class Param(NamedTuple):
    size: int
    alignment: int


class Module:
    """Every instruction is decoded here, so an unknown one is refused even if it never runs."""

    def __init__(self, ptx_text: str):
        program = parse(ptx_text)
        self.target = program.target
        storage = {v.name: _Global(v) for v in program.variables if v.space == "global"}
        self.kernels = {
            entry.name: Kernel(entry, program.variables, storage) for entry in program.entries
        }


@functools.lru_cache(maxsize=128)
def lasting_module(ptx_text: str) -> Module:
    """For code that never writes its own variables, and so may be shared.

    A module is some 100,000 objects. Unless they are frozen, collecting garbage takes longer than
    decoding them does.
    """
    gc.disable()
    try:
        return Module(ptx_text)
    finally:
        gc.freeze()
        gc.enable()


def rounded(ptx_text: str) -> str:
    """With correctly rounded instructions in place of approximate ones, which are refused."""
    return re.sub(r"\.(approx|full)\b", ".rn", ptx_text.replace(".ftz", ""))


class _Global(Region):
    """A module's own variable, which keeps its value from one launch to the next."""

    def __init__(self, variable: Variable):
        self.owner = np.zeros(variable.size + variable.alignment, np.uint8)
        skip = -self.owner.ctypes.data % variable.alignment
        self.owner[skip : skip + len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
        super().__init__(self.owner.ctypes.data + skip, variable.size)


def _dimensions(what: str, value: int | Sequence[int], limits) -> tuple[int, ...]:
    sizes = [int(size) for size in np.atleast_1d(value)]
    sizes += [1] * (3 - len(sizes))
    if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
        raise LaunchError(f"{what} {sizes} must lie between 1 and {limits}")
    return tuple(sizes)


class Kernel:
    def __init__(self, entry: Entry, outer: list[Variable], storage: dict[str, _Global]):
        self.name = entry.name
        self._directives, self._globals = entry.directives, list(storage.values())
        # A module's shared variable takes room only in the kernels that use it.
        code = "\n".join(instruction.text for instruction in entry.instructions)
        variables = [v for v in outer if v.name in code] + entry.variables
        self._layouts = {
            space: Layout([v for v in variables if v.space == space])
            for space in ("param", "const", "shared", "local")
        }
        self.params = [Param(v.size, v.alignment) for v in self._layouts["param"].variables]
        self.static_shared_bytes = sum(v.size or 0 for v in self._layouts["shared"].variables)
        symbols = {"WARP_SZ": 32} | {name: region.start for name, region in storage.items()}
        for layout in self._layouts.values():
            symbols |= layout.addresses
        self._steps = [decode(instruction, symbols) for instruction in entry.instructions]

    def check_shape(self, grid, block) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The grid and block in three dimensions, or a LaunchError."""
        grid, block = _dimensions("grid", grid, MAX_GRID), _dimensions("block", block, MAX_BLOCK)
        if math.prod(block) > MAX_THREADS:
            raise LaunchError(f"block {block} has more than {MAX_THREADS} threads")
        if (most := self._directives.get("maxntid")) and math.prod(block) > math.prod(most):
            raise LaunchError(f"block {block} breaks .maxntid {most}")
        if (exact := self._directives.get("reqntid")) and block != (*exact, 1, 1)[:3]:
            raise LaunchError(f"block {block} breaks .reqntid {exact}")
        return grid, block

    def launch(
        self,
        memory: Memory,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        args: Sequence[bytes],
        shared_bytes: int = 0,
        *,
        only_blocks: Sequence[int] | None = None,
    ) -> None:
        """Run to completion. `only_blocks` picks, by linear index, a few blocks of a huge grid."""
        grid, block = self.check_shape(grid, block)
        sizes, expected = [len(arg) for arg in args], [param.size for param in self.params]
        if sizes != expected:
            raise LaunchError(f"{self.name} takes arguments of {expected} bytes, not {sizes}")
        params = zip(self._layouts["param"].variables, args, strict=True)
        filled = Layout([dataclasses.replace(v, initial=bytes(arg)) for v, arg in params])
        common = {
            "global": GlobalSpace(memory.regions + self._globals),
            "param": Arena("param", filled),
            "const": Arena("const", self._layouts["const"]),
        }
        block_ids = range(math.prod(grid)) if only_blocks is None else only_blocks
        batch = BATCH_THREADS // max(math.prod(block), 32)
        with ieee_environment():
            for first in range(0, len(block_ids), batch):
                threads = Threads(grid, block, block_ids[first : first + batch])
                shared = SharedArena(
                    self._layouts["shared"], threads.block, threads.warp, shared_bytes
                )
                local = Arena("local", self._layouts["local"], np.arange(threads.count))
                threads.spaces = common | {"shared": shared, "local": local}
                Scheduler(self._steps, threads).run()
