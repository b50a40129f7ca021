"""The shapes of the CUDA kernels. No value depends on them; `make gpu-tune` compares others."""

from typing import NamedTuple

from ..._stream import table32, table64
from ..job import DTYPES, TRAITS, Variant


class Tuning(NamedTuple):
    """For the dense or the transposing kernel, and last for the kernel that takes any view."""

    threads: int = 512  # In a block.
    resident: int = 1  # The blocks that a multiprocessor must hold, which limits their registers.
    tile: int = 512  # The elements that a warp computes at once.
    team: int = 16  # The warps that take neighbouring tiles in turn. It divides a block's.
    copies: int = 8  # Of each table row in shared memory...
    single_rows: int = 0  # ...but for this many of the rarest.
    chunk: int = 4096  # The most turns that a thread takes on one set-up. 0 turns transposing off.
    view_threads: int = 128
    view_chunk: int = 32

    def compiled(self) -> dict[str, int]:
        """The fields that the code depends on. The others only shape the launch."""
        return {name: value for name, value in self._asdict().items() if name in self._fields[:6]}

    def shared_bytes(self, variant: Variant) -> int:
        if not TRAITS[variant.op].table:
            return 0
        rows, size = (len(table64()), 80) if _is_wide(variant) else (len(table32()), 16)
        return (self.single_rows + (rows - self.single_rows) * self.copies) * size


def _is_wide(variant: Variant) -> bool:
    return DTYPES[variant.dtype].itemsize == 8


def default_tuning(variant: Variant, arch: int) -> Tuning:
    tuning = Tuning(chunk=8) if variant.strided else Tuning()
    if not (variant.strided or TRAITS[variant.op].table):
        # With no table to copy, short-lived blocks cost little. Triton's kernel has them too.
        tuning = tuning._replace(threads=256, resident=2, team=8, chunk=16)
    if _is_wide(variant):
        # All but one value in 256 fall in the last 65 rows. With their copies the table takes
        # 77,440 bytes, which a block may have on every card from sm_80 on.
        tuning = tuning._replace(tile=128, single_rows=448, copies=8 if arch >= 80 else 1)
    return tuning
