"""Evolution strategies in bfloat16. Two workers exchange only seeds and rewards, and stay equal.

The reward is the share of right answers, which has no gradient. The second worker is on `device`.

Usage: python examples/evolution_strategies.py [device]
"""

import copy
import sys

import torch
from torch import nn

import fastnoise

device = sys.argv[1] if sys.argv[1:] else "cpu"
SIGMA, RATE, POPULATION, GENERATIONS = 0.1, 0.1, 32, 30

with fastnoise.patch(fastnoise.Generator(0)):
    first = nn.Linear(8, 3).bfloat16()
    inputs = torch.randn(256, 8)
    labels = (inputs @ torch.randn(8, 3)).argmax(1)
workers = [first, copy.deepcopy(first).to(device)]


@torch.no_grad()
def accuracy(model):
    answers = model(inputs.to(model.weight.device, torch.bfloat16)).argmax(1)
    return (answers.cpu() == labels).float().mean()


def reward(model, seed):
    with fastnoise.perturbed(model, SIGMA, seed=seed):
        return accuracy(model)


before = accuracy(first)
for generation in range(GENERATIONS):
    seeds = range(generation * POPULATION, (generation + 1) * POPULATION)
    rewards = torch.stack([reward(workers[seed % 2], seed) for seed in seeds])  # Each tries half.
    alphas = RATE / POPULATION * (rewards - rewards.mean()) / (rewards.std() + 1e-8)
    for model in workers:  # One pass over the weights and one rounding, for all of the seeds.
        fastnoise.add_normal_sum_(model, seeds, alphas, rounding_seed=generation)

after = accuracy(first)
print(f"The accuracy rose from {before:.0%} to {after:.0%}.")
assert after > 0.85
assert all(torch.equal(a, b.cpu()) for a, b in zip(*(w.parameters() for w in workers), strict=True))
print("Both workers have the same weights.")
