"""Building a model changes torch's shuffle. It does not change fastnoise's."""

import torch
from torch.utils.data import DataLoader

from fastnoise.data import RandomSampler

dataset = range(10)


def first_epoch(model_width: int, use_fastnoise: bool) -> list[int]:
    torch.manual_seed(0)
    torch.nn.Linear(model_width, model_width)  # Initialisation draws from torch's one stream.
    if use_fastnoise:
        loader = DataLoader(dataset, batch_size=5, sampler=RandomSampler(dataset, seed=0))
    else:
        loader = DataLoader(dataset, batch_size=5, shuffle=True)
    return torch.cat(list(loader)).tolist()


for name, use_fastnoise in [("shuffle=True", False), ("RandomSampler", True)]:
    small, large = first_epoch(4, use_fastnoise), first_epoch(8, use_fastnoise)
    print(f"{name:13}  after a small model: {small}  after a larger one: {large}")
    assert (small == large) == use_fastnoise
