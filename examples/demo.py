"""The two problems that fastnoise ends: noise that differs between GPUs, and slow sampling."""

import hashlib
import time

import torch

import fastnoise
from fastnoise.__main__ import main

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
main(["info"])

print("\n1. Seed 12345, 10241 values. The last one is:")
for gpu in ("GTX 950M", "GTX 1050 Ti"):
    last = fastnoise.replay.Generator(12345, gpu=gpu).randn(10241)[-1]
    print(f"   {last:7.4f} from torch.randn on a {gpu} (replayed)")
x = fastnoise.randn(10241, seed=12345, device=device).cpu()
digest = hashlib.sha256(x.numpy().tobytes()).hexdigest()[:16]
print(f"   {x[-1]:7.4f} from fastnoise on any device. Here, on {device}, the digest is {digest}")
assert digest == "ffff4f291d9fb31c"


def milliseconds(draw):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        draw()[0, 0, 0].item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return sorted(times)[2] * 1000


shape = (1024, 128, 128)
theirs = milliseconds(lambda: torch.distributions.Normal(0.0, 0.1).sample(shape).to(device))
ours = milliseconds(lambda: fastnoise.Normal(0.0, 0.1, device=device).sample(shape))
print(f"\n2. Normal(0.0, 0.1).sample({shape}), on {device}:")
print(f"   {theirs:7.2f} ms with torch\n   {ours:7.2f} ms with fastnoise ({theirs / ours:.0f}x)")
