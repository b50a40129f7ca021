"""Initialises a sharded model that no rank ever holds whole, with the bits of a single device.

torchrun --standalone --nproc-per-node 2 examples/sharded_init.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fastnoise


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 33), nn.ReLU(), nn.Linear(33, 1))


@torch.no_grad()
def initialise(model: nn.Module) -> None:
    root = fastnoise.Generator(0)  # The same on every rank.
    for name, parameter in model.named_parameters():
        fastnoise.normal_(parameter, 0.02, generator=root.child(name))


if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:  # Started without torchrun.
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

with torch.device("meta"):
    sharded = build()
fully_shard(sharded, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
sharded.to_empty(device="cpu")
initialise(sharded)

single = build()  # Only to check the claim.
initialise(single)
for ours, whole in zip(sharded.parameters(), single.parameters(), strict=True):
    assert torch.equal(ours.full_tensor(), whole)
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} shards together equal the single-device model")
dist.destroy_process_group()
