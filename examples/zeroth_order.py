"""Trains a bfloat16 network from forward passes alone, as in MeZO. No noise is ever stored.

Usage: python examples/zeroth_order.py [device]
"""

import copy
import sys

import torch
from torch import nn

import fastnoise

device = sys.argv[1] if sys.argv[1:] else "cpu"
EPSILON, STEPS = 0.02, 300

with fastnoise.patch(fastnoise.Generator(0)):
    start = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).to(device, torch.bfloat16)
    inputs = torch.randn(128, 8).to(device, torch.bfloat16)
    targets = (inputs.float() @ torch.randn(8, 1).to(device) / 3).tanh()


def loss(model):
    return nn.functional.mse_loss(model(inputs).float(), targets)


@torch.no_grad()
def train(rate):
    model = copy.deepcopy(start)
    for step in range(STEPS):  # The step's number is the seed that names its direction.
        with fastnoise.perturbed(model, EPSILON, seed=step):
            ahead = loss(model)
        with fastnoise.perturbed(model, EPSILON, alpha=-1, seed=step):
            behind = loss(model)
        slope = (ahead - behind) / (2 * EPSILON)  # A tensor, so the host never waits for a GPU.
        fastnoise.add_normal_(
            model.parameters(), alpha=-rate * slope, seed=step, rounding_seed=step
        )
    return model


assert all(map(torch.equal, train(0).parameters(), start.parameters()))
print(f"At a learning rate of 0, {STEPS} steps changed no weight.")
before, after = loss(start).item(), loss(train(0.01)).item()
print(f"At 0.01, the loss fell from {before:.3f} to {after:.3f}.")
assert after < before / 10
