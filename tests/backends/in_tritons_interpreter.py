"""Runs the flash kernels' first-use check in Triton's own interpreter. Set TRITON_INTERPRET=1."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from fastnoise._backends.job import AttentionVariant
from fastnoise._backends.triton import attention
from fastnoise._operations.attention import flash

TYPES = {"i32": np.int32, "i64": np.int64, "u32": np.uint32, "u64": np.uint64, "fp32": np.float32}


def typed(kind, value):
    if isinstance(kind, tuple):
        return tuple(map(typed, kind, value))
    declared = tl.str_to_ty(kind, None)
    return tl.tensor(
        TensorHandle(np.array([value], TYPES.get(kind, np.uint64)), declared), declared
    )


def interpreted(kernel, variant, permutes):
    tiles = attention.Tiles(64, 32, 4, 2)
    function, signature, constants, _ = attention.source(kernel, variant, tiles, permutes)

    def launch(programs, arguments):
        function[programs,](*map(typed, signature.values(), arguments), **constants)

    return launch, tiles


if __name__ == "__main__":
    attention.ASTSource = lambda *parts: parts
    for variant, permutes in {  # The interpreter has no bfloat16, and only NVIDIA permutes.
        AttentionVariant(torch.float16, 64, 64, True, None, True): True,
        AttentionVariant(torch.float16, 24, 40, False, torch.bool, False): False,
        AttentionVariant(torch.float16, 128, 8, True, torch.float32, True): False,
        AttentionVariant(torch.float16, 8, 72, False, torch.float16, False): True,
    }.items():
        launches = {name: interpreted(name, variant, permutes) for name in attention.KERNELS}
        flash.check(attention.Flash(launches), torch.device("cpu"), variant)
        print("agrees")
