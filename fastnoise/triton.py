"""Normal values and dropout masks inside your own Triton kernels. Importing this needs Triton."""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import functools

import torch
import triton
import triton.language as tl

from ._backends.capture import outside_capture
from ._backends.job import CODES, TRAITS
from ._backends.triton.stream import new_table, quantile, signed_uniform, words

__all__ = ["keep_mask", "randn", "table"]

_KIND = tl.constexpr(TRAITS[CODES["normal"]].kind)
_DROPOUT = TRAITS[CODES["dropout"]]
_DROPOUT_KIND, _DROPOUT_SALT = tl.constexpr(_DROPOUT.kind), tl.constexpr(_DROPOUT.salt)


def table(device: torch.device | str | int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The tensor to pass to a kernel that calls `randn`. Its `dtype` is that of the values.

    It is made once for each `device` and dtype. Its layout is private; do not change or cast it.

    >>> fastnoise.triton.table("cpu", torch.float64).dtype
    torch.float64
    """
    if dtype not in (torch.float32, torch.float64):
        raise TypeError(
            f"dtype must be torch.float32 or torch.float64; got {dtype!r}. For a 16-bit type, draw"
            " float32 and cast it in the kernel"
        )
    device = torch.device(device)
    if device.index is None:  # "cuda" means the current GPU, which may change between calls.
        device = torch.empty(0, device=device).device
    return _table(device, dtype)


@functools.cache
def _table(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Not the back end's copy, which no user's mistake must be able to reach."""
    with outside_capture(device), torch.inference_mode(False):
        return new_table(device, dtype)


@triton.jit
def randn(table, seed, stream, offset, index):
    """The standard normal values at positions `offset + index`. Call it from a Triton kernel.

    They equal, bit for bit, those elements of
    `fastnoise.randn(..., generator=fastnoise.Generator(seed, stream=stream, offset=offset))`.

    `table` is a kernel argument that received `fastnoise.triton.table(device, dtype)`. The others
    are integers or integer tensors of any width, which broadcast together. Positions run from 0 to
    2**63 - 1. Others are safe to compute in masked lanes, but their values are unspecified.
    """
    tl.static_assert(
        table.dtype == tl.pointer_type(tl.float32) or table.dtype == tl.pointer_type(tl.float64),
        "table must be the result of fastnoise.triton.table(device, dtype)",
    )
    REAL: tl.constexpr = table.dtype.element_ty
    w, extra = _words_at(seed, _word(stream, "stream"), offset, index, _KIND, REAL.is_fp64())
    return quantile(signed_uniform(w, extra, REAL), table)


@triton.jit
def keep_mask(p, seed, stream, offset, index):
    """Whether dropout keeps the elements at positions `offset + index`. Call it from a kernel.

    It is true where `fastnoise.bernoulli_(..., 1 - p)` with that key gives 1, and so where
    `fastnoise.dropout(..., p)` keeps its input. `seed` and `stream` are as in `randn`.

    `p` is a constant, or a float64 scalar or tensor. Triton would round a Python float to float32,
    which gives another mask, so annotate the kernel's argument as `p: tl.float64`.
    """
    if isinstance(p, tl.tensor):
        tl.static_assert(
            p.dtype == tl.float64,
            "fastnoise needs p as a float64 or a constant, since rounding it would change the mask:"
            " annotate the kernel's argument as `p: tl.float64`, or cast a tensor that you load",
        )
        exact = p
    else:
        exact = tl.full([], p, tl.float64)
    # (1 - p) * 2^33, rounded as 1 - p is. A NaN keeps nothing.
    scaled = tl.fma(exact, -(2.0**33), 2.0**33)
    threshold = tl.ceil(tl.where(scaled > 0, tl.minimum(scaled, 2.0**33), 0)).to(tl.int64) >> 1
    salted = _word(stream, "stream") ^ _DROPOUT_SALT
    w, _ = _words_at(seed, salted, offset, index, _DROPOUT_KIND, False)
    return w.to(tl.int64) < threshold


@triton.jit
def _words_at(seed, stream, offset, index, KIND: tl.constexpr, SECOND: tl.constexpr):
    position = _word(offset, "offset") + _word(index, "index")
    low, high = (position >> 2).to(tl.uint32), (position >> 34).to(tl.uint32)
    w, extra = words(low, high, _word(seed, "seed"), stream, KIND, SECOND)
    return _pick(w, position), _pick(extra, position)


@triton.jit
def _word(value, name: tl.constexpr):
    """Triton types an integer by its value, and makes a constant of 1. Negatives wrap round."""
    integer = value  # Assigning a constant makes a tensor of it.
    tl.static_assert(integer.dtype.is_int(), name + " must be an integer")
    return integer.to(tl.uint64)


@triton.jit
def _pick(four, position):
    odd = position & 1 != 0
    first, second = tl.where(odd, four[1], four[0]), tl.where(odd, four[3], four[2])
    return tl.where(position & 2 != 0, second, first)
