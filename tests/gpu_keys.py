"""A GPU's keys, worked out from docs/stream.md, and a CPU generator that gives the same ones."""

import functools

import torch


def word(seed, offset, j):
    """Word j of a GPU's generator."""
    k0, k1 = seed % 2**32, seed >> 32
    x0, x1, x2, x3 = offset // 4 % 2**32, offset // 2**34, j % 2**32, j >> 32
    for _ in range(10):
        p, q = 0xD2511F53 * x0, 0xCD9E8D57 * x2
        x0, x1, x2, x3 = (q >> 32) ^ x1 ^ k0, q % 2**32, (p >> 32) ^ x3 ^ k1, p % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return x0 << 32 | x1


def key(seed, offset):
    """As the arguments of a fastnoise.Generator."""
    return {"seed": word(seed, offset, 0), "stream": word(seed, offset, 1)}


def _untempered(y):
    """The word of the Mersenne Twister's state that makes it put out y."""
    for shift, mask in ((18, -1), (-15, 0xEFC60000), (-7, 0x9D2C5680), (11, -1)):
        x = y
        for _ in range(5):
            x = y ^ (x >> shift if shift > 0 else x << -shift) & mask
        y = x
    return y


@functools.cache
def cpu_state(seed):
    """A state of torch's CPU generator whose first 155 keys are those of a GPU with this seed."""
    state = torch.Generator("cpu").manual_seed(seed).get_state()
    state.view(torch.int32)[2], state.view(torch.int64)[2] = 624, 1  # It goes on at its word 1.
    words = (word(seed, 4 * call, j) for call in range(155) for j in (0, 1))
    halves = [_untempered(half) for each in words for half in divmod(each, 2**32)]
    state.view(torch.int64)[4 : 4 + len(halves)] = torch.tensor(halves, device="cpu")
    return state
