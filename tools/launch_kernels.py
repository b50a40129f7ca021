"""Launches every GPU kernel of both back ends, briefly. It is what compute-sanitizer watches."""

import os
from concurrent.futures import ThreadPoolExecutor

import torch

from fastnoise import _backends
from fastnoise._backends import cpu, guard, probes, sampler
from fastnoise._backends.job import (
    DTYPES,
    TRAITS,
    VARIANTS,
    AttentionVariant,
    Dim,
    Job,
    Kernel,
    Variant,
    view,
)
from fastnoise._operations.attention import flash

COUNT = 4099  # Whole tiles, and then a part of a vector.
# The tiles depend on the width of the heads and on the mask.
ATTENTION = [
    AttentionVariant(torch.bfloat16, 64, 64, True, None, True),
    AttentionVariant(torch.bfloat16, 128, 128, True, None, True),
    AttentionVariant(torch.float16, 128, 128, False, torch.bool, True),
    AttentionVariant(torch.float16, 24, 24, False, torch.float16, False),
    AttentionVariant(torch.float16, 128, 72, False, torch.bool, False),
]


def fill_to_the_end(kernel: Kernel, variant: Variant, device: torch.device) -> torch.Tensor:
    """The output and the input are whole allocations, so an access past either end shows."""
    traits = TRAITS[variant.op]
    out = torch.ones(COUNT, dtype=DTYPES[variant.dtype], device=device)
    types = traits.operand_types(variant.dtype)[: traits.inputs]
    inputs = [torch.ones(COUNT, dtype=dtype, device=device) for dtype in types]
    constants = probes.probe_of(variant.op, variant.dtype).constants[0]
    constants, _terms = probes.on_device(constants, device)
    job = Job(variant.op, variant.dtype, constants, (out.data_ptr(), 0, COUNT))
    job = job._replace(operands=probes.addresses(*(each.data_ptr() for each in inputs)))
    kernel(view(job, [Dim(COUNT, 1, 1, 0, 1, 1)]) if variant.strided else job, 1, 2, 3, 0)
    return out.cpu().view(torch.uint8)


def main() -> None:
    device = torch.device("cuda", 0)
    torch.zeros(1, device=device)  # Starts CUDA on this thread, before the others use it.
    for name in _backends.candidates(device):
        load = _backends.LOADERS[name]
        load(device, VARIANTS[0])  # Likewise for the compiler.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            kernels = list(pool.map(load, [device] * len(VARIANTS), VARIANTS))
        for variant, kernel in zip(VARIANTS, kernels, strict=True):
            guard.check(kernel, device, variant)  # It takes every branch, transposing included.
            want = fill_to_the_end(cpu.load(), variant, torch.device("cpu"))
            if not torch.equal(fill_to_the_end(kernel, variant, device), want):
                raise SystemExit(f"{name}: {variant} differs from the CPU")
        print(f"{name}: {len(kernels)} kernels give the CPU's bits", flush=True)
        for dtype in DTYPES[:4] if name in _backends.SAMPLER_LOADERS else ():
            sampler.check(_backends.SAMPLER_LOADERS[name](device, dtype), device, dtype)
    if torch.cuda.get_device_capability(device) < (8, 0):
        print("flash attention: skipped, since it needs compute capability 8.0")
    else:
        for variant in ATTENTION:  # Their first-use check runs all three kernels.
            _backends.attention_for(device, variant, flash.check)
    if _backends.failures:
        raise SystemExit(str(_backends.failures))


if __name__ == "__main__":
    main()
