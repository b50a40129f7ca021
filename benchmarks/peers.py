"""Other libraries' normal fills, each called in its fastest fair way.

Each function takes an example tensor, skips if the peer cannot serve it, and returns a function
that fills a tensor like it. Set-up and compilation stay outside that function.
"""

import ctypes
import functools
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fastnoise._cli.timing import microseconds


def fastest(fills, x):
    return min(fills, key=lambda fill: microseconds(lambda: fill(x), x.device, 0.02))


def library(name, *patterns):
    for root, pattern in itertools.product([sys.prefix, Path(torch.__file__).parents[1]], patterns):
        for path in Path(root).glob(pattern):
            return ctypes.CDLL(str(path))
    pytest.skip(f"{name} is not installed")


def checked(status):
    assert status == 0, status


def stateless(x):
    random = pytest.importorskip("torch.func._random", reason="torch.func._random is not installed")
    key = random.key(0, device=x.device)
    return lambda x: random.normal_(key, x)


def numpy(x):
    out = x.numpy()
    generator = np.random.Generator(np.random.SFC64(0))  # NumPy's fastest.
    return lambda _: generator.standard_normal(dtype=out.dtype, out=out)


def randompack(x):
    module = pytest.importorskip("randompack", reason="randompack is not installed")
    out, generator = x.numpy(), module.Rng("sfc64simd")
    return lambda _: generator.normal(out=out)


def jax(x):
    """JAX has no in-place fill. It is given its own output back, to reuse the memory."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    try:
        device = jax.devices(x.device.type)[0]
    except RuntimeError:
        pytest.skip(f"JAX for {x.device.type} is not installed")
    dtype = str(x.dtype).removeprefix("torch.")

    @functools.partial(jax.jit, donate_argnums=1, keep_unused=True)
    def draw(key, old):
        return jax.random.normal(key, old.shape, dtype)

    def with_generator(name):
        key, last = jax.device_put([jax.random.key(0, impl=name), np.zeros(x.shape, dtype)], device)

        def fill(_):
            nonlocal last
            last = draw(key, last).block_until_ready()

        return fill

    return fastest([with_generator(name) for name in ("threefry2x32", "rbg")], x)


@functools.cache
def _mkl():
    """The fastest pairing of a generator and a method, tried on a tensor that fits the cache."""
    os.environ["MKL_THREADING_LAYER"] = "sequential"
    mkl = library("MKL", "lib/libmkl_rt.so*")
    generators = {"MCG31": 1, "MCG59": 4, "MT19937": 8, "SFMT19937": 13, "ARS5": 15, "PHILOX": 16}
    scale = ctypes.c_float(0), ctypes.c_float(1)

    def pairing(generator, method):
        stream = ctypes.c_void_p()
        checked(mkl.vslNewStream(ctypes.byref(stream), generator << 20, 1))
        return lambda x: checked(
            mkl.vsRngGaussian(method, stream, x.numel(), ctypes.c_void_p(x.data_ptr()), *scale)
        )

    pairs = itertools.product(generators.values(), range(3))  # Box-Muller, Box-Muller 2, ICDF.
    return fastest([pairing(*pair) for pair in pairs], torch.zeros(2**18))


def mkl(x):
    return _mkl()


def curand(x):
    curand = library("cuRAND", "nvidia/*/lib/libcurand.so*")
    scale = ctypes.c_float(0), ctypes.c_float(1)

    def with_generator(kind):
        generator = ctypes.c_void_p()
        checked(curand.curandCreateGenerator(ctypes.byref(generator), kind))
        return lambda x: checked(
            curand.curandGenerateNormal(
                generator, ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.numel()), *scale
            )
        )

    return fastest([with_generator(kind) for kind in (101, 161)], x)  # XORWOW, Philox.


def randn4x(x):
    triton = pytest.importorskip("triton", reason="Triton is not installed")
    from benchmarks.randn4x import kernel

    def with_block(block):
        grid = (triton.cdiv(x.numel(), block),)
        return lambda x: kernel[grid](x, x.numel(), 12345, block)

    return fastest([with_block(block) for block in (1024, 4096)], x)
