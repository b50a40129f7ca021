"""The Triton back end: compiles a kernel at its first use, and packs jobs into its arguments."""

import array
import functools
import math
import struct
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ... import _C
from ..job import DTYPES, MAX_DIMS, TRAITS, Dim, Job, Kernel, Variant
from ..tables import real_type
from . import ops, variates
from .kernels import LINE, fastnoise_dense, fastnoise_strided, fastnoise_variates
from .launch import Launch, launcher, target_of
from .stream import new_table

DENSE_BLOCK, DENSE_WARPS = 2048, 4  # The elements in a tile, and the warps that share them.
DENSE_TILES = 8  # The most for one program. Its set-up is then a few per cent of its work.
DENSE_PROGRAMS = 2048  # A program gets more than one tile only while this many programs remain.
STRIDED_BLOCK, STRIDED_WARPS = 512, 4
SUM_BLOCK = 2048  # A thread's four Philox blocks share the set-up of each term's keys.
VARIATES_BLOCK = 64  # For one warp, which repeats an attempt until all of them are accepted.
MAX_SPANS = 32  # In one launch. Each is four arguments, which every dense launch pays for.

STEPS: dict[str, Any] = ops.STEPS | variates.STEPS
_CONSTANTS, _INTEGERS = 9, 2
_STORED = [getattr(tl, str(dtype).removeprefix("torch.")) for dtype in DTYPES]
_NO_SPANS = (0, 0, 0, 2**31 - 1) * MAX_SPANS  # No program reaches them.


class Tuning(NamedTuple):
    """The constants above, for one kernel. No value depends on them."""

    block: int  # A power of two, at least 4.
    warps: int  # A power of two.
    tiles: int
    programs: int


class _Operation:
    """What a kernel knows as OP: the fields of Traits and of Steps."""

    def __init__(self, code: int) -> None:
        traits = TRAITS[code]
        steps = STEPS[traits.name]
        vars(self).update(traits._asdict() | steps._asdict())
        # Triton's cache tells constants apart by this.
        self.cache_key = f"{traits}{[getattr(step, 'cache_key', step) for step in steps]}"

    def __repr__(self) -> str:
        return str(vars(self)["name"])


def default_tuning(variant: Variant) -> Tuning:
    if TRAITS[variant.op].attempts:
        return Tuning(VARIATES_BLOCK, 1, 1, 1)
    if variant.strided:
        is_long = TRAITS[variant.op].sums and real_type(variant) == torch.float32
        return Tuning(SUM_BLOCK if is_long else STRIDED_BLOCK, STRIDED_WARPS, 1, 1)
    # Where an element costs more, a shorter tile hides the loop as well, and compiles sooner.
    cost = 4 if real_type(variant) == torch.float64 else STEPS[TRAITS[variant.op].name].cost
    return Tuning(DENSE_BLOCK // cost, DENSE_WARPS, DENSE_TILES, DENSE_PROGRAMS)


_table = functools.cache(new_table)  # Never freed, since a graph may hold its address.


def table(device: torch.device, variant: Variant) -> torch.Tensor:
    return _table(device, real_type(variant), TRAITS[variant.op].table)


def load(device: torch.device, variant: Variant) -> Kernel:
    launch = launcher(device, compile(variant, target_of(device)))
    return bind(variant, table(device, variant).data_ptr(), launch)


def compile(
    variant: Variant, target: GPUTarget | None = None, tuning: Tuning | None = None
) -> CompiledKernel:
    """For `target`, which needs no GPU, or else for the current device."""
    target = target or triton.runtime.driver.active.get_current_target()
    block, warps, _, _ = tuning or default_tuning(variant)
    bits = 8 * real_type(variant).itemsize
    types: list[Any] = [f"*fp{bits}", ("u64",) * 4, (f"u{bits}",) * _CONSTANTS]
    types.append(("u64",) * _INTEGERS)
    constants: dict[str, Any] = {}
    function, traits = fastnoise_strided if variant.strided else fastnoise_dense, TRAITS[variant.op]
    if traits.attempts:
        function = fastnoise_variates
    if variant.strided:
        dims = (("u32",) * 3 + ("i64",) * 5,) * MAX_DIMS
        types += ("u64", "i64", "u64", "u64"), ("i32",) * 4 + ("i64",) * 3 + (dims,)
        operands = [_STORED[codes[variant.dtype]] for codes in traits.operand_codes]
        constants["FIRST"], constants["SECOND"], *_ = *operands, None, None
    else:
        types += "u64", "i32", ("u64", "i64", "i64", "i32") * MAX_SPANS
    constants |= {
        "OP": _Operation(variant.op),
        "DTYPE": _STORED[variant.dtype],
        "BLOCK": block,
        "THREADS": warps * target.warp_size,
    }
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    source = ASTSource(function, signature, constants, {(0,): [["tt.divisibility", 16]]})
    options = {"num_warps": warps, "enable_fp_fusion": False, "sanitize_overflow": False}
    options["debug"] = STEPS[traits.name].check is not None  # It keeps assertions.
    return triton.compile(source, target=target, options=options)


def bind(variant: Variant, table: int, launch: Launch, tuning: Tuning | None = None) -> Kernel:
    """All of a Kernel but the launch itself. `table` is an address on the device."""
    block, _, most_tiles, least_programs = tuning or default_tuning(variant)
    itemsize, line = DTYPES[variant.dtype].itemsize, LINE.value
    real, word = "dQ" if real_type(variant) == torch.float64 else "fI"
    unpack, zeros = struct.Struct(word * _CONSTANTS).unpack, (0.0,) * _CONSTANTS
    integers, no_integers = TRAITS[variant.op].integers, (0,) * _INTEGERS

    def packed(constants: tuple[Any, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The rounded constants as bit patterns, and the exact ones."""
        rounded = (constants[integers:] + zeros)[:_CONSTANTS]
        exact = (*[each % 2**64 for each in constants[:integers]], *no_integers[integers:])
        return unpack(_C.exactly(array.array, (real, rounded))), exact

    def dense(job: Job, seed: int, stream: int, offset: int, keys: int) -> None:
        constants, all_spans = job[2:4]
        to_input = (job[6][0] - all_spans[0]) % 2**64
        common = table, (seed, stream, offset, keys), *packed(constants), to_input
        for done in range(0, len(all_spans), 3 * MAX_SPANS):
            batch = all_spans[done : done + 3 * MAX_SPANS]
            tiles = min(sum(batch[2::3]) // (block * least_programs) or 1, most_tiles)
            spans: list[int] = []
            programs = 0
            for s in range(0, len(batch), 3):
                address, start, count = batch[s : s + 3]
                spans += address, start, count, programs
                lead = address % line // itemsize
                lag = 3 if keys else (offset + start - lead) % 4
                programs += -(-(lead + lag + count) // (tiles * block))
            launch(programs, (*common, tiles, (*spans, *_NO_SPANS[len(spans) :])))

    def strided(job: Job, seed: int, stream: int, offset: int, keys: int) -> None:
        constants, (address, start, _), dims, run, operands, row = job[2:]
        shape = _shape(dims, run, not keys and (offset + start) % 4 == 0)
        key = seed, stream, offset, keys and keys + 24 * row
        view = address, start, *operands
        launch(-(-4 * shape[0] // block), (table, key, *packed(constants), view, shape))

    return strided if variant.strided else dense


@functools.lru_cache(maxsize=1024)
def _shape(dims: tuple[Dim, ...], run: int, starts_block: bool) -> tuple[Any, ...]:
    """The strided kernel's `shape`. Along the run it counts Philox blocks instead of elements."""
    dims = tuple(map(Dim._make, dims))
    size, out, _, _, *operands = dims[run]
    # Unless every run starts a block, some need an extra one at the end.
    in_phase = starts_block and all(d == run or dim.position % 4 == 0 for d, dim in enumerate(dims))
    counted = [*dims[:run], Dim((size + (3 if in_phase else 6)) // 4, 0, 0), *dims[run + 1 :]]
    counted += [Dim(1, 0, 0)] * (MAX_DIMS - len(dims))
    items = math.prod(dim.size for dim in counted)
    packed = tuple((*_divisor(dim.size), *dim[1:]) for dim in counted)
    return items, len(dims), run, size, out, *operands, packed


def _divisor(value: int) -> tuple[int, int, int]:
    """For n below 2^31, n // value is (mulhi(n, multiplier) + n) >> bits."""
    bits = (value - 1).bit_length()
    return value, ((2**bits - value) << 32) // value + 1, bits
