"""Training from forward passes alone, as in MeZO. Each step's noise is regenerated, not stored."""

import torch
from torch import nn

import fastnoise

EPSILON, RATE = 1e-3, 0.02

with fastnoise.patch(fastnoise.Generator(0)):
    model = nn.Linear(8, 1)
    inputs = torch.randn(256, 8)
    targets = inputs @ torch.randn(8, 1)
parameters = list(model.parameters())


def loss():
    return nn.functional.mse_loss(model(inputs), targets).item()


@torch.no_grad()
def step(seed):
    def move(distance):  # Always along the same direction: the seed names it.
        fastnoise.add_normal_(parameters, alpha=distance, seed=seed)

    move(EPSILON)
    ahead = loss()
    move(-2 * EPSILON)
    slope = (ahead - loss()) / (2 * EPSILON)
    move(EPSILON - RATE * slope)  # Back to the start and downhill, in one pass.


before = loss()
for seed in range(300):
    step(seed)
print(f"The loss fell from {before:.3f} to {loss():.1e}.")
assert loss() < before / 1000
