"""Noise in bfloat16 training loops: a sum over many seeds, and a zeroth-order step."""

import functools

import torch

import fastnoise
from benchmarks import gpu_steps
from benchmarks.row import BASELINE, OURS, TORCH, Row, plain, zeros

SEEDS = list(range(32))
ALPHAS = [(-1) ** seed * 1e-3 for seed in SEEDS]
EPSILON, RATE = 1e-3, 1e-6


def summed(x):
    fastnoise.add_normal_sum_(x, SEEDS, ALPHAS, rounding_seed=0)


def added_in_turn(x):
    for seed, alpha in zip(SEEDS, ALPHAS, strict=True):
        fastnoise.add_normal_(x, alpha=alpha, seed=seed)


def torchs_pass(tensors, seed, alpha):
    generator = torch.Generator(tensors[0].device).manual_seed(seed)
    for x in tensors:
        x.add_(torch.empty_like(x).normal_(generator=generator), alpha=alpha)


def torchs_loop(x):
    for seed, alpha in zip(SEEDS, ALPHAS, strict=True):
        torchs_pass([x], seed, alpha)


def our_step(model, weights, forward):
    for sign in (1, -1):
        with fastnoise.perturbed(model, EPSILON, alpha=sign, seed=1):
            forward()
    fastnoise.add_normal_(weights, alpha=-RATE, seed=1, rounding_seed=1)


def torchs_step(_, weights, forward):
    for alpha in (EPSILON, -2 * EPSILON):
        torchs_pass(weights, 1, alpha)
        forward()
    for alpha in (EPSILON, -RATE):
        torchs_pass(weights, 1, alpha)


def rows(device, is_rehearsal):
    power = 12 if is_rehearsal else 26 if device == "cuda" else 22
    flat = f"2^{power}", torch.bfloat16, zeros(2**power)
    yield Row("a sum of 32 seeds", *flat, plain(**{OURS: summed, TORCH: torchs_loop}))
    adds = plain(**{OURS: summed, BASELINE: added_in_turn})
    yield Row("a sum of 32 seeds, against 32 adds", *flat, adds)
    size = gpu_steps.TINY if is_rehearsal else gpu_steps.Size()

    def contender(step, is_whole, _):
        model = gpu_steps.language_model(size, device).eval()
        weights = list(model.parameters())
        tokens = fastnoise.randint(size.words, (1, size.length), device=device, seed=0)

        def forward():
            if is_whole:
                return model(tokens)
            for weight in weights:
                weight.view(-1)  # Inside `perturbed`, this makes the noisy weight.

        return torch.no_grad()(lambda _: step(model, weights, forward))

    for case, is_whole in ("the noise of a zeroth-order step", False), ("zeroth-order step", True):
        steps = {OURS: our_step, TORCH: torchs_step}
        contenders = {k: functools.partial(contender, each, is_whole) for k, each in steps.items()}
        yield Row(case, "small GPT", torch.bfloat16, zeros(0), contenders)
