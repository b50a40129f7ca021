"""What a draw must give, worked out from docs/stream.md and the NumPy reference alone.

It shares no code with the draws, so that a mistake in their constants cannot cancel out.
"""

import math
from fractions import Fraction

import mpmath
import numpy as np
import torch

from fastnoise._stream import reference


def expected(draw, scalars, key, old):
    """`old` gives the shape, the dtype and the values to add to. Scalars are in public order."""
    seed, stream, offset = key
    parts = _real(old)
    i = np.arange(parts.numel(), dtype=np.uint64) + np.uint64(offset)
    if draw == "permutation":
        return torch.from_numpy(np.argsort(reference.sort_keys(seed, stream, i), kind="stable"))
    dtype = parts.dtype
    working = torch.float64 if dtype == torch.float64 else torch.float32
    real = np.float64 if dtype == torch.float64 else np.float32
    half = 0.7071067811865476 if old.is_complex() else 1.0
    if draw == "normal":
        z = reference.normal(seed, stream, i, real)
        y = reference.fma(z, real(scalars[0] * half), real(scalars[1]))
    elif draw == "add":
        z, x = reference.normal(seed, stream, i, real), parts.to(working).flatten().numpy()
        y = reference.fma(z, real(scalars[1] * scalars[0] * half), x)
    elif draw == "uniform":
        low, high = (scalar + 0.0 for scalar in scalars)
        y = reference.fma(reference.uniform(seed, stream, i, real), real(high - low), real(low))
        held = torch.tensor(high, dtype=torch.float64).to(working).to(dtype).item()
        lowest = min(x for x in _round_about(low, dtype) if x >= low)
        y = reference.clamp(y, lowest, max(x for x in _round_about(held, dtype) if x < held))
    elif draw == "truncated":
        sigma, mean, low, high = (scalar + 0.0 for scalar in scalars)
        z = reference.truncated(seed, stream, i, real, _masses(sigma, mean, low, high))
        lowest = min(x for x in _round_about(low, dtype) if x >= low)
        highest = max(x for x in _round_about(high, dtype) if x <= high)
        y = reference.clamp(reference.fma(z, real(sigma), real(mean)), lowest, highest)
    else:
        raise ValueError(f"the oracle does not know the draw {draw!r}")
    result = torch.from_numpy(y).to(dtype).view(parts.shape)
    return torch.view_as_complex(result) if old.is_complex() else result


def _round_about(number, dtype):
    """Finite values of `dtype`, among them the nearest on each side of `number`."""
    near = torch.tensor([number] * 2, dtype=torch.float64).to(dtype)
    sides = near.nextafter(torch.tensor([-math.inf, math.inf], dtype=dtype))
    return [x + 0.0 for x in near.tolist() + sides.tolist() if math.isfinite(x)]


def _masses(sigma, mean, low, high):
    """W, A, B, A' and B'. Each is a fraction, good to 100 digits, that is rounded once."""
    bounds = ((low - mean) / sigma, (high - mean) / sigma) if sigma else (-12, 12)
    with mpmath.workdps(150):
        erfs = [mpmath.erf(min(max(x, -12), 12) / mpmath.sqrt(2)) for x in bounds]
        a, b = ((1 + Fraction(str(erf))) / 2 for erf in erfs)
    return float(b - a), *(float(2**32 * mass) for mass in (a, b, 1 - a, 1 - b))


def expected_case(case, shape):
    old = torch.full(shape, case.scalars[2] if case.draw == "add" else 0, dtype=case.dtype)
    return expected(case.draw, case.scalars, (case.seed, case.stream, case.offset), old)


def _real(tensor):
    parts = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(parts) if parts.is_complex() else parts


def _bytes(tensor):
    flat = _real(tensor).flatten()
    return torch.empty(len(flat), dtype=flat.dtype, device="cpu").copy_(flat).view(torch.uint8)


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if not torch.equal(_bytes(got), _bytes(want)):
        got, want = got.cpu().flatten(), want.cpu().flatten()
        places = (got != want).nonzero().flatten()[:5].tolist()
        raise AssertionError(f"bits differ; at {places}: {got[places]} != {want[places]}")
