"""Trains a small network wholly in bfloat16. Plain rounding stalls, where stochastic goes on.

bfloat16 has 8 bits, so an update below about 1/512 of a weight is rounded away.

Usage: python examples/bfloat16_training.py [device]
"""

import sys

import torch
from torch import nn

import fastnoise

device = sys.argv[1] if sys.argv[1:] else "cpu"
RATE, STEPS = 0.01, 1500


def train(dtype, update):
    g = fastnoise.Generator(0)
    inputs = fastnoise.randn(128, 8, device=device, generator=g)
    targets = 3 + (inputs @ fastnoise.randn(8, 8, device=device, generator=g) / 3).tanh()
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(device, dtype)
    weights = list(model.parameters())
    with torch.no_grad():
        fastnoise.normal_(weights, 1.0, generator=g)
    for _ in range(STEPS):
        loss = nn.functional.mse_loss(model(inputs.to(dtype)), targets.to(dtype))
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            update(weights, gradients, g)
    return loss.item()


def plain(weights, gradients, _):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.add_(gradient, alpha=-RATE)


def stochastic(weights, gradients, g):
    fastnoise.add_stochastic_(weights, gradients, alpha=-RATE, generator=g)


losses = {
    "float32": train(torch.float32, plain),
    "bfloat16, plain rounding": train(torch.bfloat16, plain),
    "bfloat16, stochastic rounding": train(torch.bfloat16, stochastic),
}
for name, loss in losses.items():
    print(f"{name:30} loss {loss:.3f}")
exact, stalled, ours = losses.values()
assert ours < 1.2 * exact < 0.8 * stalled
