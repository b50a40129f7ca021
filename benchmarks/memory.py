"""What a transformer block's forward pass keeps for backward: `python -m benchmarks.memory`."""

import functools

import torch
from torch import nn

import fastnoise

BATCH, LENGTH, WIDTH, HEADS = 8, 512, 768, 12


def saved_bytes(forward, ignored=()):
    """The size of the storages that autograd saves during `forward()`, each counted once."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for tensor in ignored:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


class Block(nn.Module):
    """As in BERT: dropout on the attention weights, and before each residual sum."""

    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        wide = 4 * WIDTH
        self.mlp = nn.Sequential(nn.Linear(WIDTH, wide), nn.GELU(), nn.Linear(wide, WIDTH))
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = self.dropout((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1))
        x = self.norms[0](x + self.dropout(self.out((weights @ v).transpose(1, 2).flatten(2))))
        return self.norms[1](x + self.dropout(self.mlp(x)))


DROPOUTS = {
    "torch on the CPU": lambda x: nn.functional.dropout(x, 0.1),
    "torch.native_dropout": lambda x: torch.native_dropout(x, 0.1, True)[0],  # As on a GPU.
    "fastnoise": lambda x: fastnoise.dropout(x, 0.1),
}

if __name__ == "__main__":
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(BATCH, LENGTH, WIDTH, dtype=dtype, requires_grad=True)
        for name, dropout in DROPOUTS.items():
            block = Block(dropout).to(dtype)
            size = saved_bytes(functools.partial(block, x), block.parameters())
            print(f"{dtype}, {name}: {size / 2**20:.0f} MiB")
