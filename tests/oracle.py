"""What a draw must give, worked out from docs/stream.md and the NumPy reference alone.

It shares no code with the draws, so that a mistake in their constants cannot cancel out.
"""

import hashlib
import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import torch

from spec import reference, variates


def expected(draw, scalars, key, old):
    """`old` gives the shape, the dtype and any input: values to add to or drop, or weights.

    Scalars are in public order. Bernoulli's p may be a tensor.
    """
    seed, stream, offset = key
    parts = _real(old)
    i = np.arange(parts.numel(), dtype=np.uint64) + np.uint64(offset)
    if draw == "permutation":
        return torch.from_numpy(np.argsort(reference.sort_keys(seed, stream, i), kind="stable"))
    if draw == "bernoulli":
        p = torch.as_tensor(scalars[0], dtype=torch.float64, device="cpu").detach()
        ones = reference.bernoulli(seed, stream, i, p.expand(old.shape).flatten().numpy())
        return torch.from_numpy(ones).to(old.dtype).view(old.shape)
    if draw == "integers":
        values = reference.integers(seed, stream, i, *scalars).tolist()
        return torch.tensor(values, dtype=old.dtype, device="cpu").view(old.shape)
    dtype = parts.dtype
    working = torch.float64 if dtype == torch.float64 else torch.float32
    real = np.float64 if dtype == torch.float64 else np.float32
    if draw == "multinomial":
        return _multinomial(*scalars, key, parts.to(working).numpy())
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
    elif draw == "dropout":
        y = reference.dropout(seed, stream, i, scalars[0], parts.to(working).flatten().numpy())
    elif draw == "exponential":
        with np.errstate(over="ignore"):
            y = reference.exponential(seed, stream, i, real) * real(1 / scalars[0])
        y = reference.clamp(y, max(_round_about(0.0, dtype)), torch.finfo(dtype).max)
    else:
        raise ValueError(f"the oracle does not know the draw {draw!r}")
    result = torch.from_numpy(y).to(dtype).view(parts.shape)
    return torch.view_as_complex(result) if old.is_complex() else result


@np.errstate(over="ignore", under="ignore")
def expected_variate(draw, key, *parameters):
    """Gamma, Beta, Dirichlet, Poisson or binomial values, for tensors that broadcast."""
    parameters = torch.broadcast_tensors(*(each.detach().cpu() for each in parameters))
    shape, dtype = parameters[0].shape, parameters[0].dtype
    is_count, info = draw in ("poisson", "binomial"), torch.finfo(dtype)
    working = torch.float64 if is_count else torch.promote_types(dtype, torch.float32)
    rows = (-1, shape[-1]) if draw == "dirichlet" else (-1,)
    arrays = [each.to(working).reshape(rows).numpy() for each in parameters]
    y = getattr(variates, draw)(*key[:2], _positions(key, shape).reshape(rows), *arrays)
    highest = info.max if is_count or draw == "gamma" else 1 - info.eps / 2
    y = torch.from_numpy(y).clamp(
        0 if is_count else 2**-24 if dtype == torch.half else info.tiny, highest
    )
    return y.to(torch.promote_types(dtype, torch.float32)).to(dtype).view(shape)


def expected_rounding(key, source, dtype):
    info, x = torch.finfo(dtype), source.detach().cpu().float().flatten().numpy()
    bits = 1 - int(math.log2(info.eps))
    y = variates.rounded(*key[:2], _positions(key, source.shape), x, bits, info.tiny * info.eps)
    return torch.from_numpy(y).to(dtype).view(source.shape)


def expected_sum(key, target, other, alpha):
    old, other = (each.detach().cpu().float() for each in torch.broadcast_tensors(target, other))
    total = reference.fma(other.flatten().numpy(), np.float32(alpha), old.flatten().numpy())
    return expected_rounding(key, torch.from_numpy(total).view(old.shape), target.dtype)


def expected_in_part_3(case, shape):
    draw, dtype, seed, stream, offset, scalars, _ = case
    x, key = case.tensor(shape, "cpu"), (seed, stream, offset)
    if draw.startswith("to_"):
        return expected_rounding(key, x, getattr(torch, draw[3:]))
    if draw == "add_rounded":
        return expected_sum(key, torch.full_like(x, scalars[0]), x, scalars[1])
    if draw == "slopes":
        return torch.where(x <= 0, expected("uniform", scalars, key, x), 1)
    if draw in ("log_normal", "cauchy", "geometric"):
        real = [np.float64 if dtype == torch.float64 else np.float32] * (draw != "geometric")
        y = getattr(variates, draw)(seed, stream, _positions(key, shape), *real, *scalars)
        return torch.from_numpy(y).to(dtype).view(shape)
    given = [x, *(torch.full_like(x, each) for each in scalars)]
    return expected_variate(draw, key, *(given[::-1] if draw == "binomial" else given))


def expected_normal_sum(old, seeds, alphas, offset=0, rounding_seed=None):
    parts, half = _real(old), 0.7071067811865476 if old.is_complex() else 1.0
    x = parts.to(torch.promote_types(parts.dtype, torch.float32)).flatten().numpy()
    key, seeds = (rounding_seed, 0, offset), [seed % 2**64 for seed in seeds]
    y = reference.normal_sum(seeds, alphas, _positions(key, parts.shape), x, half)
    y = torch.from_numpy(y).view(parts.shape)
    if old.itemsize == 2:
        return expected_rounding(key, y, old.dtype)
    return torch.view_as_complex(y) if old.is_complex() else y


def expected_in_part_4(case, shape):
    draw, dtype, seed, stream, offset, scalars, _ = case
    x, key = case.tensor(shape, "cpu"), (seed, stream, offset)
    if draw == "sum":
        seeds = [seed ^ k for k in range(3)]
        return expected_normal_sum(x, seeds, scalars[:3], offset, int(scalars[3]))
    if draw == "add_with_rounding":
        wide = expected("add", scalars, key, x.float())
        return expected_rounding((int(scalars[2]), stream, offset), wide, dtype)
    if draw == "perturbed":
        return expected("add", scalars, key, x)
    y, alpha = x.float().numpy(), np.float32(scalars[0] if draw == "add_to_float32" else 0)
    return torch.from_numpy(reference.fma(y, alpha, y))


def _positions(key, shape):
    return np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(key[2])


def _multinomial(samples, replacement, key, weights):
    seed, stream, offset = key
    racing = samples == 1 or not replacement
    sample = reference.race if racing else reference.choice
    count = weights.shape[-1] if racing else samples
    i = np.arange(count, dtype=np.uint64) + np.uint64(offset)
    rows = [
        sample(seed, stream, i + np.uint64(r * count), row)[:samples]
        for r, row in enumerate(weights.reshape(-1, weights.shape[-1]))
    ]
    return torch.from_numpy(np.array(rows, np.int64)).view(*weights.shape[:-1], samples)


def kind_constant(name):
    return int.from_bytes(hashlib.sha256(f"fastnoise kind {name}".encode()).digest()[:8], "little")


def key_with_words(kind, first, second, seed=1):
    """A key at which the named kind's w starts with these two words. It runs Philox backwards."""
    for spare in itertools.count():
        x0, x1, x2, x3 = first, second, spare, 0
        for n in reversed(range(10)):
            k0, k1 = (seed + n * 0x9E3779B9) % 2**32, ((seed >> 32) + n * 0xBB67AE85) % 2**32
            a, b = x3 * pow(0xD2511F53, -1, 2**32) % 2**32, x1 * pow(0xCD9E8D57, -1, 2**32) % 2**32
            x0, x1, x2, x3 = (
                a,
                x0 ^ k0 ^ (b * 0xCD9E8D57 >> 32),
                b,
                x2 ^ k1 ^ (a * 0xD2511F53 >> 32),
            )
        if x1 < 2**29:  # A first block, of kind 0.
            return seed, (x3 << 32 | x2) ^ kind_constant(kind), 4 * (x1 << 32 | x0)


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


def read_question(question):
    """expected()'s first three arguments, and the dtype and input, from known_answers_2.txt."""
    draw, dtype, seed, stream, offset, *words = question
    dtype, key = getattr(torch, dtype), (int(seed), int(stream), int(offset))
    if draw == "integers":
        return draw, tuple(map(int, words)), key, dtype, None
    numbers = torch.tensor([float(word) for word in words], dtype=torch.float64)
    if draw == "bernoulli_tensor":
        return "bernoulli", (numbers.to(dtype),), key, dtype, None
    if draw == "multinomial":
        weights = numbers[3:].to(dtype).view(int(words[2]), -1)
        return draw, (int(words[0]), words[1] == "1"), key, dtype, weights
    return draw, (float(words[0]),), key, dtype, numbers[1:].to(dtype) if words[1:] else None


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
