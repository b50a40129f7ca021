"""Compares tile shapes for each of the flash attention kernels."""

import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from triton.runtime import OutOfResources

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


CASES = [Case(kernel, width) for width in (64, 128) for kernel in attention.KERNELS]


def works(device, case, shapes=SHAPES):
    """By name, a function that runs forward or backward with those tiles. Each has been checked."""
    variant = AttentionVariant(torch.bfloat16, case.width, case.width, True, None, True)
    target = target_of(device)
    named = {attention.default_tiles(case.kernel, variant, target): IN_USE}
    named = {tiles: named.get(tiles, str(tiles)) for tiles in (*named, *shapes)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # It fills Triton's cache.
        list(pool.map(lambda tiles: attention.compile(case.kernel, variant, target, tiles), named))
    x = fastnoise.randn(8, *case.shape, case.width, dtype=variant.dtype, device=device, seed=0)
    inputs, (grad, out, *results) = Inputs(*x[:3], None), x[3:]
    sums = x.new_empty(*case.shape, flash.SUMS, dtype=torch.float32)

    def work(kernels):
        flash.forward(kernels, inputs, OPTIONS, KEY, out, sums)
        if case.kernel == "forward":
            return lambda: flash.forward(kernels, inputs, OPTIONS, KEY, out, sums)
        return lambda: flash.backward(kernels, inputs, OPTIONS, KEY, (out, sums), grad, results)

    found = {}
    for tiles, name in named.items():
        with contextlib.suppress(OutOfResources):  # It needs more shared memory than the GPU has.
            kernels = attention.load(device, variant, **{case.kernel: tiles})
            flash.check(kernels, device, variant)
            found[name] = work(kernels)
    return found
