"""Attention with dropout, forward and backward."""

import functools

import torch
from torch.nn import functional

import fastnoise
from benchmarks.draws import with_backward
from benchmarks.row import OURS, TORCH, Row

# The batch, the heads, the length and the head size.
SHAPES = {
    "cuda": [(12, 12, 1024, 64), (32, 12, 512, 64), (64, 12, 197, 64), (2, 32, 4096, 128)],
    "cpu": [(8, 12, 128, 64), (1, 8, 2048, 64)],
}


def rows(device, is_rehearsal):
    functions = {
        OURS: fastnoise.scaled_dot_product_attention,
        TORCH: functional.scaled_dot_product_attention,
    }
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    for shape in [(1, 2, 32, 64)] if is_rehearsal else SHAPES[device]:
        for causal in (False, True):
            contenders = {
                name: with_backward(lambda x, f=f, c=causal: f(x, x, x, None, 0.1, c))
                for name, f in functions.items()
            }
            case = "causal " * causal + "attention and backward"
            make = functools.partial(torch.zeros, shape)
            yield Row(case, "x".join(map(str, shape)), dtype, make, contenders)
