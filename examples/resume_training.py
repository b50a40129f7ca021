"""Training with weight noise, stopped in the middle of an epoch and resumed, bit for bit."""

import io

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastnoise
from fastnoise.data import RandomSampler

inputs = fastnoise.randn(64, 8, seed=1)
dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def train(first_step: int, last_step: int, saved: bytes | None = None) -> tuple[nn.Module, bytes]:
    root = fastnoise.Generator(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    with torch.no_grad():
        fastnoise.normal_(model.parameters(), 0.3, generator=root.child("init"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    noise = root.child("weight noise")
    # Workers would read ahead of this loop. With them, save torchdata's StatefulDataLoader instead.
    sampler = RandomSampler(dataset, seed=0)
    loader = DataLoader(dataset, batch_size=8, sampler=sampler)

    parts = {"model": model, "optimizer": optimizer, "noise": noise, "sampler": sampler}
    if saved is not None:
        for name, state in torch.load(io.BytesIO(saved)).items():
            parts[name].load_state_dict(state)

    step = first_step
    while step < last_step:
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            with torch.no_grad():
                fastnoise.add_normal_(model.parameters(), 0.001, generator=noise)
            step += 1
            if step == last_step:
                break

    file = io.BytesIO()
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
    return model, file.getvalue()


unbroken, _ = train(0, 30)
_, saved = train(0, 11)  # An epoch has 8 steps.
resumed, _ = train(11, 30, saved)
assert all(map(torch.equal, unbroken.parameters(), resumed.parameters()))
print("the resumed run ends with the same bits as the unbroken one")
