"""A step of noisy gradient descent as one Triton kernel, with noise that a CPU can reproduce."""

import sys

import torch

import fastnoise

try:
    import triton
    import triton.language as tl

    import fastnoise.triton
except ImportError:
    print("This example needs Triton and a GPU; Triton is not installed.")
    sys.exit(0)


@triton.jit
def noisy_step(weights, grads, n, rate, sigma, table, seed, stream, offset, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < n
    z = fastnoise.triton.randn(table, seed, stream, offset, index)
    w = tl.fma(-rate, tl.load(grads + index, mask), tl.load(weights + index, mask))
    tl.store(weights + index, tl.fma(sigma, z, w), mask)


def step(weights, grads, rate, sigma, generator):
    n, table = weights.numel(), fastnoise.triton.table(weights.device)
    key = generator.seed, generator.stream, generator.offset
    generator.offset += n  # Reserves the window that the kernel reads.
    noisy_step[(triton.cdiv(n, 512),)](weights, grads, n, rate, sigma, table, *key, BLOCK=512)


def main(device):
    expected, grads = fastnoise.randn(2, 1001, seed=0)
    weights = expected.to(device, copy=True)
    ours, theirs = (fastnoise.Generator(12345).child("noise") for _ in range(2))
    for _ in range(3):
        step(weights, grads.to(device), 0.125, 0.01, ours)
        fastnoise.add_normal_(expected.sub_(grads, alpha=0.125), 0.01, generator=theirs)
    assert torch.equal(weights.cpu(), expected)
    print(f"Three fused steps on {device} equal add_normal_ on the CPU, bit for bit.")


if __name__ == "__main__":
    if torch.cuda.is_available():
        main("cuda")
    else:
        print("This example needs a GPU; torch sees none.")
