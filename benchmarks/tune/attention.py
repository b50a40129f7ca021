"""Compares tile shapes for each of the flash attention kernels."""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

import fastnoise
from benchmarks.tune.candidates import IN_USE
from fastnoise._backends.job import AttentionVariant
from fastnoise._backends.triton import attention
from fastnoise._backends.triton.attention import Tiles
from fastnoise._backends.triton.launch import target_of
from fastnoise._operations.attention import flash
from fastnoise._operations.attention.plain import Inputs, Options

SHAPES = [
    Tiles(queries, keys, warps, stages)
    for (queries, warps), keys, stages in itertools.product(
        [(64, 4), (64, 8), (128, 4), (128, 8)], (32, 64), (1, 2, 3)
    )
]
KEY, OPTIONS = (1, 2, 0), Options(0.1, True, None)


class Case(NamedTuple):
    kernel: str
    width: int
    shape: tuple[int, int, int] = 8, 12, 1024

    def __str__(self):
        return f"attention {self.kernel} bfloat16 {'x'.join(map(str, (*self.shape, self.width)))}"

    def small(self):
        return self._replace(shape=(1, 1, 64))


CASES = [Case(kernel, width) for width in (64, 128) for kernel in attention.KERNELS]


def candidates(device, case, most):
    """By name, a function that checks those tiles, and returns forward or backward with them."""
    variant = AttentionVariant(torch.bfloat16, case.width, case.width, True, None, True)
    target = target_of(device)
    named = {attention.default_tiles(case.kernel, variant, target): IN_USE}
    named = {tiles: named.get(tiles, str(tiles)) for tiles in (*named, *SHAPES)[:most]}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # It fills Triton's cache.
        for tiles in named:  # An error comes again when those tiles are loaded.
            pool.submit(attention.compile, case.kernel, variant, target, tiles)
    x = fastnoise.randn(8, *case.shape, case.width, dtype=variant.dtype, device=device, seed=0)
    inputs, (grad, out, *results) = Inputs(*x[:3], None), x[3:]
    sums = x.new_empty(*case.shape, flash.SUMS, dtype=torch.float32)

    def work(tiles):
        kernels = attention.load(device, variant, **{case.kernel: tiles})
        flash.check(kernels, device, variant)
        flash.forward(kernels, inputs, OPTIONS, KEY, out, sums)
        if case.kernel == "forward":
            return lambda: flash.forward(kernels, inputs, OPTIONS, KEY, out, sums)
        return lambda: flash.backward(kernels, inputs, OPTIONS, KEY, (out, sums), grad, results)

    return {name: functools.partial(work, tiles) for tiles, name in named.items()}
