"""Known answers that the CPU's code must give before any user's tensor is trusted to it.

They catch a faulty compiler, library or chip. No tensor takes part, since a first use may come
under any of torch's modes.
"""

import functools
import zlib
from collections.abc import Iterator

import numpy as np

from .. import _C
from . import probes
from .job import DTYPES, TRAITS, Dim, Job, Kernel, view
from .probes import KEYS, Array

_KEY = *KEYS[0][:2], probes.CARRY - 560, 0
_LONG, _WIDE, _SHORT = 602, 8, 65  # A run of more than a batch, and the sides of a tile.

# What `checksums` gives wherever the code follows docs/stream.md.
_CHECKSUMS = {
    "normal": 0x2C4B1A0C,
    "add": 0x13D7A405,
    "uniform": 0x9CAF2451,
    "truncated": 0x112DCC41,
    "permutation": 0x68119F50,
    "bernoulli": 0x5D62F0E5,
    "bernoulli32": 0x01418AD6,
    "bernoulli64": 0x01418AD6,
    "dropout": 0x011D66BB,
    "integers": 0x9A0BC009,
    "exponential": 0x69CAE349,
    "race": 0xD7BBCDC9,
    "choice": 0x4C5A2D1C,
    "slopes": 0xD4A43427,
    "gamma": 0xAD32B0C7,
    "beta": 0x28BD4742,
    "log_gamma32": 0x3978FC44,
    "log_gamma64": 0x07F72AED,
    "weights": 0x01918C84,
    "normalise": 0x1B4BB669,
    "poisson": 0xBA6D795D,
    "binomial": 0xDEC4EC70,
    "log_normal": 0x7CBD11A3,
    "cauchy": 0xE90389CB,
    "geometric": 0x5E3F6D46,
    "round": 0x27CEB79F,
    "add_round32": 0x3611E535,
    "add_round16": 0xEE46F965,
    "added": 0x5BECED59,
    "sum": 0x03C40EED,
    "randperm": 0xE8A2FEBB,
    "multinomial": 0xCA3616D4,
}
# The first, the last and the sum of 1000 replayed float32s, then float64s. Last bits may vary.
_REPLAYED = (
    (-1.475543, 1.000607, -9.206847),
    (-0.384062488303866, -0.476790846698131, 13.742164915615458),
)


def wrong_operations(kernel: Kernel) -> list[str]:
    return [name for name, checksum in checksums(kernel) if checksum != _CHECKSUMS[name]]


def checksums(kernel: Kernel) -> Iterator[tuple[str, int]]:
    """For each operation, that of its results in every dtype, and likewise for the other steps."""
    array = functools.cache(functools.partial(probes.array, count=_LONG + _WIDE * _SHORT + 8))
    for op, traits in enumerate(TRAITS):
        results = []
        for dtype in (code for code in range(len(DTYPES)) if traits.dtypes >> code & 1):
            results.append(out := array(probes.ramp, DTYPES[dtype]).copy())
            inputs = [array(*each) for each in probes.operands_of(op, dtype)[: traits.inputs]]
            for job in _jobs(op, dtype, out, inputs):
                kernel(job, *_KEY)
        yield traits.name, _checksum(*results)

    index = np.arange(1130, dtype=np.int64)
    few = probes.scrambled(index) % 251  # So that the sort and the race meet ties.
    keys = (few - 125) * (2**56 + 12345)
    order = keys + index % 5 * 2**40
    _C.argsort(order.ctypes.data, len(order), 1)
    yield "randperm", _checksum(order)
    scores, weights, best = few / 256, (few / 256).astype(np.float32), np.empty(40, np.int64)
    _C.winners(scores.ctypes.data, 2, 500, 8, best.ctypes.data, 20, 1)
    _C.choose(weights.ctypes.data, 2, 500, 4, keys.ctypes.data, 200, 1)
    yield "multinomial", _checksum(best, keys)


def _jobs(op: int, dtype: int, out: Array, inputs: list[Array]) -> Iterator[Job]:
    """A run across the carry, and then a tile."""
    probe, operands = probes.probe_of(op, dtype), probes.addresses(*(x.ctypes.data for x in inputs))
    job = Job(op, dtype, probe.constants[0], (out.ctypes.data, 0, _LONG), operands=operands)
    yield job if TRAITS[op].dense else view(job, [Dim(_LONG, 1, 1, 0, 1, 1)])
    constants = probe.constants[-1]
    if probe.is_affine:
        # Many of these products lie halfway between two values, so only a true fma sees the shift.
        constants = 1.5, 1e-36, *constants[2:]
    job = Job(op, dtype, constants, (out[_LONG:].ctypes.data, 301), operands=operands)
    yield view(job, [Dim(_WIDE, 1, _SHORT, 0, 1, 1), Dim(_SHORT, _WIDE, 1, 0, _WIDE, _WIDE)])


def _checksum(*arrays: Array) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).data, total)
    return total


def replay_is_right(path: int) -> bool:
    for wide, known in enumerate(_REPLAYED):
        out: Array = np.zeros(1000, np.float64 if wide else np.float32)
        _C.replay(path, 1, out.ctypes.data, 1000, _KEY[0], 2**32 - 1, 256, 1.0, 0.0, bool(wide))
        got, slack = (out[0], out[-1], out.sum(dtype=np.float64)), 1e-12 if wide else 1e-4
        if not all(abs(x - y) < slack for x, y in zip(got, known, strict=True)):
            return False
    return True
