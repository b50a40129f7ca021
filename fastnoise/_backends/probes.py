"""The inputs with which kernels are checked: keys, and each operation's constants and operands.

selfcheck.py runs them on the CPU against known checksums, and guard.py runs them on a GPU against
the CPU. They are made by NumPy in IEEE mode, so they are the same under any mode of torch's and
however the caller's thread rounds.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _C
from .job import DTYPES, TRAITS, Words

CARRY = 2**34  # At this position, a Philox counter carries from word 0 into word 1.
# Every bit of these matters, and a short window from the first crosses the carry.
KEYS: list[Words] = [
    (0xDEADBEEFCAFEBABE, 0x0123456789ABCDEF, CARRY - 4002),
    (0x7FEDCBA987654321, 0x9E3779B97F4A7C15, 2**62 + 1),
]
# A table of terms (csrc/ops/sums.h): a rounding seed and a scale, and then two terms.
TERMS = np.array(
    [(0x8F1BBCDCCA62C1D6, 1.3), (0x5A8279996ED9EBA1, -0.7), (0xC3D2E1F010325476, 0.9)], "u8,f8"
)

Array = NDArray[Any]
Integers = NDArray[np.int64]
Constants = tuple[float, ...]  # As in a Job.
Values = Callable[[Integers, torch.dtype], Array]  # From indices to valid values for an operand.


class Probe(NamedTuple):
    constants: list[Constants]  # One set for each of the kernel's methods.
    operands: tuple[Values, ...] = ()
    # Whether the first two constants are a scale and a shift. A check replaces those, to steer
    # results to where a wrong way of rounding would show.
    is_affine: bool = False


def key_table(keys: Sequence[Words]) -> torch.Tensor:
    return torch.from_numpy(np.array(keys, np.uint64).view(np.int64))


def scrambled(index: Integers, multiplier: int = 40503) -> Integers:
    """Integers from 0 to 65520, in no simple order."""
    return index * multiplier % 65521


def ramp(index: Integers, _: torch.dtype) -> Array:
    return index / 1024


def _fractions(index: Integers, _: torch.dtype) -> Array:
    return scrambled(index) / 65520


def _weights(index: Integers, dtype: torch.dtype) -> Array:
    """From 0 to a little over 1, with subnormals.

    Times a scale of 1.3, some 16-bit ones are rounded to halfway between two 16-bit values.
    """
    values = scrambled(index) / 60000
    values[::5] *= torch.finfo(dtype).tiny
    return values


def _signed(index: Integers, dtype: torch.dtype) -> Array:
    return _weights(index, dtype) * np.where(index % 7, 1, -1)


def _to_be_rounded(index: Integers, dtype: torch.dtype) -> Array:
    """Some lie around float16's least normal value."""
    return _signed(index, dtype) * np.where(index % 5 == 1, 2.0**-13, 1)


def _sums(index: Integers, _: torch.dtype) -> Array:
    """Positive, and of up to 63 bits."""
    return scrambled(index) * (2**47 - 12345) + 1


def _sizes(index: Integers, _: torch.dtype) -> Array:
    """From 2^-14 to 2^15, which reaches each method of a variate."""
    return (2 ** (index * 7 % 30) + index % 5) / 2**14


def _other_sizes(index: Integers, dtype: torch.dtype) -> Array:
    return _sizes(index[::-1], dtype) * _fractions(index, dtype)


def _counts(index: Integers, dtype: torch.dtype) -> Array:
    return np.floor(_sizes(index, dtype))


def _logarithms(index: Integers, dtype: torch.dtype) -> Array:
    return -_sizes(index, dtype)


def _small_sums(index: Integers, _: torch.dtype) -> Array:
    return index * 12345 + 1


@functools.cache
def _probes(dtype: torch.dtype) -> dict[str, Probe]:
    """By the operation's name, for kernels that write this dtype."""
    scale, shift = 1.3, 0.25
    clamped = scale, shift, -1.0, 2.5
    masses = 0.8186, 6.814e8, 4.197e9, 3.6135e9, 9.771e7  # Of a normal cut to about [-1, 2].
    one, threshold = 0x8877665544332211, 0xB3333333  # Every byte of a 1 shows.
    unchecked = 0  # So that `p` may lie outside [0, 1].
    # With these ranges, some blocks need the last word and others do not.
    ranges = [0x23456789, 0x23456789ABCDEF01] if dtype.itemsize == 8 else [0x23456789]
    lowest, highest = 2.0**-14, 60000.0  # Every real dtype holds them, and they seldom matter.
    terms = TERMS.ctypes.data  # `on_device` replaces it.
    return {
        "normal": Probe([(scale, shift)], (ramp, ramp), is_affine=True),
        "add": Probe([(scale,)], (ramp,)),
        "uniform": Probe([clamped], is_affine=True),
        "truncated": Probe([(*clamped, *masses)], is_affine=True),
        "permutation": Probe([()]),
        "bernoulli": Probe([(one, threshold)]),
        "bernoulli32": Probe([(one, unchecked)], (_signed,)),
        "bernoulli64": Probe([(one, unchecked)], (_signed,)),
        "dropout": Probe([(threshold, scale)], (_signed,)),
        "integers": Probe([(one, last) for last in ranges]),
        "exponential": Probe([(scale, shift, -1.0, 9.0)], is_affine=True),  # Its tail stays.
        "race": Probe([()], (_weights,)),
        "choice": Probe([()], (_sums,)),
        "slopes": Probe([clamped], (_signed,), is_affine=True),
        "gamma": Probe([(lowest, highest, 0.0)], (_sizes,)),
        "beta": Probe([(lowest, highest, 0.3)], (_other_sizes, _sizes)),
        "log_gamma32": Probe([(0.0, 0.0, 0.0)], (_sizes,)),
        "log_gamma64": Probe([(0.0, 0.0, 0.0)], (_sizes,)),
        "weights": Probe([(0.3,)], (_logarithms, _fractions)),
        "normalise": Probe([(lowest, highest)], (_sizes, _small_sums)),
        "poisson": Probe([(highest,)], (_sizes,)),
        "binomial": Probe([(highest, 0.0)], (_counts, _fractions)),
        "log_normal": Probe([(0.3, 0.25)]),
        "cauchy": Probe([(0.3, 0.25)]),
        "geometric": Probe([(0.3, highest)]),
        "round": Probe([()], (_to_be_rounded,)),
        "add_round32": Probe([(scale,)], (_to_be_rounded,)),
        "add_round16": Probe([(scale,)], (_to_be_rounded,)),
        "added": Probe([(0, 0, scale), (terms, 0)], (_signed,)),
        # Two terms, rounded stochastically. Then none, with the scale of a complex tensor.
        "sum": Probe([(terms, 2, 0.0, 0.0, 0.0, 1.0), (terms, 0, 0.0, 0.0, 1.0)], (ramp,)),
    }


def probe_of(op: int, dtype: int) -> Probe:
    return _probes(DTYPES[dtype])[TRAITS[op].name]


def on_device(constants: Constants, device: torch.device) -> tuple[Constants, torch.Tensor | None]:
    """A probe's constants for a kernel there, and any tensor that they point to."""
    if constants[:1] != (TERMS.ctypes.data,):
        return constants, None
    terms = torch.from_numpy(TERMS.view(np.int64)).to(device)
    return (terms.data_ptr(), *constants[1:]), terms


def operands_of(op: int, dtype: int) -> list[tuple[Values, torch.dtype]]:
    """The first two arguments of `array`, for each operand."""
    return list(zip(probe_of(op, dtype).operands, TRAITS[op].operand_types(dtype), strict=True))


def array(values: Values, dtype: torch.dtype, count: int) -> Array:
    """With the bits of `dtype`. NumPy has no bfloat16, so for that it is an array of int16."""

    def make() -> Array:
        exact = values(np.arange(count, dtype=np.int64), dtype)
        if dtype == torch.bfloat16:
            return (exact.astype(np.float32).view(np.int32) >> 16).astype(np.int16)
        return exact.astype(f"{'f' if dtype.is_floating_point else 'i'}{dtype.itemsize}")

    with np.errstate(under="ignore"):
        return _C.exactly(make, ())


def tensor(values: Values, dtype: torch.dtype, count: int) -> torch.Tensor:
    """It is allocated by torch, and so aligned as the dense kernels need."""
    return torch.from_numpy(array(values, dtype, count)).view(dtype).clone()


def addresses(*given: int) -> tuple[int, int]:
    """A Job's `operands`."""
    first, second, *_ = *given, 0, 0
    return first, second
