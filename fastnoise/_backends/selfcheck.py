"""Known answers that the CPU's code must give before any user's tensor is trusted to it.

They catch a faulty compiler, library or chip. torch takes no part, since a first use may come
under any of its modes, and no input depends on how the caller's thread rounds.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _C
from .job import DTYPES, TRAITS, Dim, Job, Kernel

# Every bit of the key matters, and the window crosses the carry into counter word 1.
_KEY = 0xDEADBEEFCAFEBABE, 0x0123456789ABCDEF, 2**34 - 560, 0
# Those of a normal cut to about [-1, 2], then scaled, shifted and clamped.
CONSTANTS = (1.3, 0.25, -1.0, 2.5, 0.8186, 6.814e8, 4.197e9, 3.6135e9, 9.771e7)
_ONE, _THRESHOLD = 0x8877665544332211, 0xB3333333  # Every byte of a 1 shows.
# The exact constants of each operation that has any. The ranges are such that the last word is
# needed for some blocks and not for others. Only an 8-byte dtype takes the second.
_EXACT: dict[str, list[tuple[int, ...]]] = {
    "bernoulli": [(_ONE, _THRESHOLD)],
    "bernoulli32": [(_ONE, 0)],
    "bernoulli64": [(_ONE, 0)],
    "dropout": [(_THRESHOLD,)],
    "integers": [(_ONE, 0x23456789), (_ONE, 0x23456789ABCDEF01)],
}
# For the operations of csrc/ops/variate.h: a sigma or a p, a shift, and bounds that seldom matter.
VARIATE_CONSTANTS = (0.3, 0.25, 2.0**-14, 60000.0)
_LONG, _WIDE, _SHORT = 602, 8, 65  # A run of more than a batch, and the sides of a tile.

# What `checksums` gives wherever the code follows docs/stream.md.
_CHECKSUMS = {
    "normal": 0x68FCFBBD,
    "add": 0x97D383B2,
    "uniform": 0xD818C5E0,
    "truncated": 0x559A2DF0,
    "permutation": 0x790FABED,
    "bernoulli": 0x84B18856,
    "bernoulli32": 0x76E11A15,
    "bernoulli64": 0x76E11A15,
    "dropout": 0x878581C3,
    "integers": 0x43D8B8BA,
    "exponential": 0xD17F9075,
    "race": 0x148F958F,
    "choice": 0xC477B6B6,
    "slopes": 0xF83EA3F6,
    "gamma": 0xB0A23AB2,
    "beta": 0x8DC196BA,
    "log_gamma32": 0xC992E706,
    "log_gamma64": 0x10275174,
    "weights": 0xAD88180E,
    "normalise": 0xF939D275,
    "poisson": 0x331FD989,
    "binomial": 0xBC305679,
    "log_normal": 0xFBA73B63,
    "cauchy": 0x6E19A30B,
    "geometric": 0x5623EB36,
    "round": 0xA27F60CF,
    "add_round32": 0x4BD31BC2,
    "add_round16": 0x4BD31BC2,
    "randperm": 0x8F9147CE,
    "multinomial": 0x977D70AC,
}
# The first, the last and the sum of 1000 replayed float32s, then float64s. Last bits may vary.
_REPLAYED = (
    (-1.475543, 1.000607, -9.206847),
    (-0.384062488303866, -0.476790846698131, 13.742164915615458),
)


def exact_constants(op: int, dtype: int) -> list[tuple[int, ...]]:
    if "round" in (name := TRAITS[op].name):
        return [(int(dtype == 0),)]  # Whether it is float16.
    return _EXACT.get(name, [()])


def wrong_operations(kernel: Kernel) -> list[str]:
    return [name for name, checksum in checksums(kernel) if checksum != _CHECKSUMS[name]]


def checksums(kernel: Kernel) -> Iterator[tuple[str, int]]:
    """For each operation, that of its results in every dtype, and likewise for the other steps."""
    scrambled = np.arange(_LONG + _WIDE * _SHORT + 8, dtype=np.int64) * 40503 % 251
    keys = (scrambled - 125) * (2**56 + 12345)
    integers = abs(keys), *(scrambled.astype(each) for each in (np.uint32, np.uint16, np.uint8))
    # By the dtype's code. Every real dtype holds these numbers.
    fractions, wholes = ([*_reals(x), *integers] for x in (scrambled / 256, scrambled))
    for op, traits in enumerate(TRAITS):
        results = []
        for dtype in (code for code in range(len(DTYPES)) if traits.dtypes >> code & 1):
            results.append(out := fractions[dtype].copy())
            shifts = wholes if traits.attempts and not traits.scales else fractions
            if traits.name == "round":  # It needs numbers that no 16-bit dtype holds.
                shifts = [*_reals(scrambled * 4099 / 2**20)]
            inputs = wholes[traits.scale_type[dtype]], shifts[traits.shift_type[dtype]]
            for job in _jobs(op, dtype, out, *(each.ctypes.data * traits.input for each in inputs)):
                kernel(job, *_KEY)
        yield traits.name, _checksum(*results)

    order = keys + np.arange(len(keys), dtype=np.int64) % 5 * 2**40
    _C.argsort(order.ctypes.data, len(order), 1)
    yield "randperm", _checksum(order)
    best, points = np.empty(40, np.int64), keys.copy()
    _C.winners(fractions[3].ctypes.data, 2, 500, 8, best.ctypes.data, 20, 1)
    _C.choose(fractions[2].ctypes.data, 2, 500, 4, points.ctypes.data, 200, 1)
    yield "multinomial", _checksum(best, points)


def _reals(values: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    single = values.astype(np.float32)
    bfloat16 = (single.view(np.uint32) >> 16).astype(np.uint16)
    return single.astype(np.float16), bfloat16, single, single.astype(np.float64)


def _jobs(op: int, dtype: int, out: NDArray[Any], scales: int, shifts: int) -> Iterator[Job]:
    traits, address, exact = TRAITS[op], out.ctypes.data, exact_constants(op, dtype)
    inputs, steps = (scales * traits.scales, shifts), (traits.input * traits.scales, traits.input)
    whole = () if traits.dense else (Dim(_LONG, 1, 1, 0, *steps),)
    constants = VARIATE_CONSTANTS if traits.attempts else exact[0] + CONSTANTS
    yield Job(op, dtype, constants, (address, 0, _LONG), whole, 0, *inputs)
    if not traits.attempts:
        # Many of these products lie halfway between two values, so only a true fma sees the shift.
        constants = exact[-(out.itemsize == 8)] + (1.5, 1e-36) + CONSTANTS[2:]
    tile = Dim(_WIDE, 1, _SHORT, 0, *steps), Dim(_SHORT, _WIDE, 1, 0, *(_WIDE * s for s in steps))
    span = address + _LONG * out.itemsize, 301, _WIDE * _SHORT
    yield Job(op, dtype, constants, span, tile, 1, *inputs)


def _checksum(*arrays: NDArray[Any]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).data, total)
    return total


def replay_is_right(path: int) -> bool:
    for wide, known in enumerate(_REPLAYED):
        out: NDArray[Any] = np.zeros(1000, np.float64 if wide else np.float32)
        _C.replay(path, 1, out.ctypes.data, 1000, _KEY[0], 2**32 - 1, 256, 1.0, 0.0, bool(wide))
        got, slack = (out[0], out[-1], out.sum(dtype=np.float64)), 1e-12 if wide else 1e-4
        if not all(abs(x - y) < slack for x, y in zip(got, known, strict=True)):
            return False
    return True
