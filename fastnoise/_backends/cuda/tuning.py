"""The shapes of the CUDA kernels. No value depends on them; `make gpu-tune` compares others."""

from typing import NamedTuple

from .. import tables
from ..job import DTYPES, TRAITS, Variant


class Tuning(NamedTuple):
    """For the dense, the transposing or a sum's kernel, and last for any other of a view."""

    threads: int = 512  # In a block.
    resident: int = 1  # The blocks that a multiprocessor must hold, which limits their registers.
    tile: int = 512  # The elements that a warp computes at once.
    team: int = 16  # The warps that take neighbouring tiles in turn. It divides a block's.
    copies: int = 8  # Of each table row in shared memory (0 leaves it in global memory)...
    single_rows: int = 0  # ...but for this many of the rarest.
    chunk: int = 4096  # The most turns that a thread takes on one set-up. 0 turns transposing off.
    view_threads: int = 128
    view_chunk: int = 32

    def compiled(self) -> dict[str, int]:
        """The fields that the code depends on. The others only shape the launch."""
        return {name: value for name, value in self._asdict().items() if name in self._fields[:6]}

    def shared_bytes(self, variant: Variant) -> int:
        table, real = TRAITS[variant.op].table, tables.real_type(variant)
        if not (table and self.copies):
            return 0
        singles = self.single_rows * (2 if table == tables.EXPONENTIAL else 1)
        copied = len(tables.coefficients(table, real)) - singles
        return (singles + copied * self.copies) * (80 if real.itemsize == 8 else 16)


def most_shared_bytes(arch: int) -> int:
    """A block may have at least this many."""
    return 1024 * (227 if arch in (90, 100) else 99 if arch >= 80 else 48)


def default_tuning(variant: Variant, arch: int) -> Tuning:
    traits = TRAITS[variant.op]
    transposes = not (traits.inputs or traits.attempts)
    tuning = Tuning(chunk=8 * transposes) if variant.strided else Tuning()
    if not (variant.strided or traits.table):
        # With no table to copy, short-lived blocks cost little. Triton's kernel has them too.
        tuning = tuning._replace(threads=256, resident=2, team=8, chunk=16)
    if DTYPES[variant.dtype].itemsize == 8:
        tuning = tuning._replace(tile=128)
    if traits.sums:
        tile = 256 if DTYPES[variant.dtype].itemsize == 8 else 1024
        tuning = tuning._replace(threads=256, resident=2, team=8, tile=tile, chunk=4)
    if tables.real_type(variant).itemsize == 8:
        tuning = tuning._replace(single_rows=448)  # All but one value in 256 fall in the last 65.
    choices = (tuning._replace(copies=copies) for copies in (8, 4, 1, 0))
    return next(each for each in choices if each.shared_bytes(variant) <= most_shared_bytes(arch))
