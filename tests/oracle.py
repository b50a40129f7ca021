"""What a draw must give, from the NumPy reference."""

import numpy as np
import torch

from fastnoise._backends.job import TRUNCATED, UNIFORM, working_type
from fastnoise._constants import constants
from fastnoise._stream import reference
from fastnoise._verify import little_endian


def expected(draw, scalars, key, old):
    """`old` gives the shape, the dtype and the values to add to. Scalars are in public order."""
    seed, stream, offset = key
    dtype, parts = old.dtype, old.cpu().resolve_conj().resolve_neg().contiguous()
    parts = torch.view_as_real(parts) if dtype.is_complex else parts
    i = np.arange(parts.numel(), dtype=np.uint64) + np.uint64(offset)
    if draw == "permutation":
        return torch.from_numpy(np.argsort(reference.sort_keys(seed, stream, i), kind="stable"))
    real = np.float64 if working_type(dtype) == torch.float64 else np.float32
    half = np.sqrt(0.5) if dtype.is_complex else 1.0
    if draw == "normal":
        z = reference.normal(seed, stream, i, real)
        y = reference.fma(z, real(scalars[0] * half), real(scalars[1]))
    elif draw == "add":
        x = parts.to(working_type(dtype)).flatten().numpy()
        z = reference.normal(seed, stream, i, real)
        y = reference.fma(z, real(scalars[1] * scalars[0] * half), x)
    else:
        c = constants(UNIFORM if draw == "uniform" else TRUNCATED, scalars, dtype)
        if draw == "uniform":
            z = reference.uniform(seed, stream, i, real)
        else:
            z = reference.truncated(seed, stream, i, real, c[4:])
        y = reference.clamp(reference.fma(z, real(c[0]), real(c[1])), c[2], c[3])
    result = torch.from_numpy(y).to(parts.dtype).view(parts.shape)
    return torch.view_as_complex(result) if dtype.is_complex else result


def expected_case(case, shape):
    old = torch.full(shape, case.scalars[2] if case.draw == "add" else 0, dtype=case.dtype)
    return expected(case.draw, case.scalars, case[2:5], old)


def assert_same_bits(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if little_endian(got) != little_endian(want):
        got, want = got.cpu().flatten(), want.cpu().flatten()
        places = (got != want).nonzero().flatten()[:5].tolist()
        raise AssertionError(f"bits differ; at {places}: {got[places]} != {want[places]}")
