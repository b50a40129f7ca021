"""What a back end is asked to do, in plain numbers. Mirrors csrc/job.h."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .. import _C

_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, *_INTEGERS.values())
# All that a draw can fill, in the order of kTypes in csrc/plan/layout.h. Kernels know only DTYPES.
_UNSIGNED = torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64
TYPES = (*DTYPES, *_UNSIGNED, torch.complex64, torch.complex128)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(TYPES)}
MAX_DIMS = 8
MAX_VIEW_ELEMENTS = 2**29
# On a GPU a lone tensor below this size goes as a view, whose kernel starts sooner.
SMALL = 2**20


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


class Traits(NamedTuple):
    """An operation as the kernels know it. csrc/ops/all.h explains the fields."""

    name: str
    kind: int
    dtypes: int
    table: int  # 0 for none, 1 for the normal's and 2 for the exponential's.
    is_normal: bool
    reads_output: bool
    dense: bool
    has_terms: bool
    sums: bool
    inputs: int
    words: int
    integers: int
    blocks: int
    attempts: int
    salt: int
    working: tuple[int, ...]  # A dtype's code for each code of the output's.
    operand_codes: tuple[tuple[int, ...], ...]  # The same for each operand.

    def operand_types(self, code: int) -> list[torch.dtype]:
        """The dtypes in which the kernel for a dtype's code reads its operands."""
        return [DTYPES[codes[code]] for codes in self.operand_codes]

    def dtype_code(self, dtype: torch.dtype) -> int:
        """That of the kernel which writes a real `dtype`: its own, or else the one for its size."""
        code = DTYPE_CODES[dtype]
        return code if self.dtypes >> code & 1 else DTYPE_CODES[_INTEGERS[dtype.itemsize]]


TRAITS = [Traits(*fields) for fields in _C.operations()]  # By the operation's code.
CODES = {traits.name: code for code, traits in enumerate(TRAITS)}


class Variant(NamedTuple):
    """Names one kernel of a back end. A strided kernel takes the jobs that have `dims`."""

    op: int
    dtype: int
    strided: bool


class AttentionVariant(NamedTuple):
    """Names one set of the flash attention kernels."""

    dtype: torch.dtype
    width: int  # Of a query or a key. This and the next are multiples of 8.
    value_width: int
    causal: bool
    mask: torch.dtype | None
    whole_blocks: bool  # Whether every row of scores starts a Philox block.


VARIANTS = [
    Variant(op, dtype, strided)
    for op, traits in enumerate(TRAITS)
    for dtype in range(len(DTYPES))
    if traits.dtypes >> dtype & 1
    for strided in (False, True)
    if strided or traits.dense
]


class Dim(NamedTuple):
    """A size, then how far one step moves in the output, the stream, the keys and each operand."""

    size: int
    out: int
    position: int
    key: int = 0
    first_operand: int = 0
    second_operand: int = 0


class Job(NamedTuple):
    """Contiguous spans, or (with `dims`) one view."""

    op: int
    dtype: int
    # Those that the operation's header names. First its exact integers, which count modulo 2^64.
    # Then floats, which the back end rounds to the working type.
    constants: tuple[float, ...]
    # Flat triples of address, start and count, none empty. `start` counts from the key's offset.
    spans: tuple[int, ...]
    dims: tuple[Dim, ...] = ()  # In order of memory stride, smallest first.
    run: int = 0  # The dimension along which positions are consecutive and the key is fixed.
    # Their addresses, with 0 for none. A job without `dims` can only have one input, for its one
    # span. That is contiguous, and a multiple of 16 bytes from the span.
    operands: tuple[int, int] = (0, 0)
    row: int = 0  # The index of the first element's key.


Words = tuple[int, int, int]  # A key on the host: a seed, a stream and an offset.
# Those words, or the same in an int64 tensor on any device. Such a table has the
# shape (3,), or with a key for each row (rows, 3).
Key = Words | torch.Tensor
# (job, seed, stream, offset, keys). Unless it is 0, `keys` is the address on the device of rows of
# three 64-bit words (seed, stream, offset), which replace the three arguments before it.
# A kernel reads the job by position, since the planner makes plain tuples.
Kernel = Callable[[Job, int, int, int, int], None]


def view(job: Job, dims: Sequence[Dim]) -> Job:
    """For checks of a kernel: `job` over exactly these dimensions, of which one is a run.

    Steps in an operand that the job lacks are dropped.
    """
    has_first, has_second = map(bool, job.operands)
    dims = [
        Dim(*dim[:4], dim.first_operand * has_first, dim.second_operand * has_second)
        for dim in sorted(dims, key=lambda dim: dim.out)
    ]
    run = next(d for d, dim in enumerate(dims) if dim.position == 1 and not dim.key)
    spans = *job.spans[:2], math.prod(dim.size for dim in dims)
    return job._replace(spans=spans, dims=tuple(dims), run=run)
