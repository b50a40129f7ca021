"""Multinomial draws."""

import torch

import fastnoise
from benchmarks.row import DEFAULT_KEY, OURS, TORCH, Row, plain

CASES = [
    ("one sample", (8, 50_000), 1, False),
    ("50 samples", (8, 50_000), 50, False),
    ("every category in turn", (10**5,), 10**5, False),
    ("10^6 samples with replacement", (10**6,), 10**6, True),
    ("100 samples with replacement", (2 * 10**6,), 100, True),
    ("2 samples with replacement", (400, 50_000), 2, True),
    ("one sample", (64,), 1, False),
    ("8 samples", (64,), 8, False),
    ("64 samples with replacement", (64,), 64, True),
]


def rows(g):
    for case, shape, samples, replacement in CASES:

        def weights(shape=shape, **options):
            return fastnoise.randn(shape, seed=1, **options).softmax(-1)

        def call(function, arguments=(samples, replacement), **key):
            return lambda x: function(x, *arguments, **key)

        functions = {
            OURS: call(fastnoise.multinomial, generator=g),
            TORCH: call(torch.multinomial),
            DEFAULT_KEY: call(fastnoise.multinomial),
        }
        size = "x".join(map(str, shape))
        yield Row(f"multinomial, {case}", size, torch.float32, weights, plain(**functions))
