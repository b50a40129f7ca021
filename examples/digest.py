"""Prints one digest of every random number in a training run. It is the same on every device.

Usage: python examples/digest.py [device]
"""

import hashlib
import sys

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastnoise


def train(device):
    """An ordinary program: random weights, data, order, noise and dropout."""
    torch.manual_seed(0)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
        points, labels = torch.randn(256, 16), torch.randint(4, (256,))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        for rows in torch.randperm(256, device=device).split(32):
            batch = points[rows] + 0.1 * torch.randn_like(points[rows])
            loss = nn.functional.cross_entropy(model(batch), labels[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


class Digest(TorchDispatchMode):
    """Hashes the result of each random operator. For dropout, that is the mask."""

    def __init__(self):
        super().__init__()
        self.hash, self.draws = hashlib.sha256(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            drawn = result[-1] if isinstance(result, tuple) else result
            self.hash.update(drawn.detach().cpu().numpy().tobytes())
            self.draws += 1
        return result


fastnoise.install(strict=True)
for device in sys.argv[1:] or ["cpu", *["cuda"] * torch.cuda.is_available()]:
    with Digest() as digest:
        loss = train(device)
    print(f"{device}: {digest.draws} draws, sha256 {digest.hash.hexdigest()[:16]}, loss {loss:.4f}")
