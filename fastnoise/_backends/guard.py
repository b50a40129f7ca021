"""Compares a newly compiled kernel with the CPU before any user's tensor is trusted to it."""

import torch

from . import cpu
from .job import DTYPES, TRAITS, Dim, Job, Kernel, Variant, views, working_type

_ELEMENTS = 10752
# Every bit of the key matters, and the window crosses the carry into counter word 1.
_KEYS = [
    (-0x2152411035014542, 0x0123456789ABCDEF, 2**34 - 4002),
    (0x7FEDCBA987654321, -0x61C8864680B583EB, 2**62 + 1),
]
# Those of a normal cut to about [-1, 2], then scaled, shifted and clamped.
_CONSTANTS = (1.3, 0.25, -1.0, 2.5, 0.8186, 6.814e8, 4.197e9, 3.6135e9, 9.771e7)


def check(kernel: Kernel, device: torch.device, variant: Variant) -> None:
    """Raises on a mismatch. It uses fixed keys, so no generator moves."""
    expected = _probe(cpu.load(), torch.device("cpu"), variant)
    wrong = int((_probe(kernel, device, variant) != expected).any(1).sum())
    if wrong:
        raise RuntimeError(f"its results differ from the CPU's in {wrong} of {_ELEMENTS} places")


def _probe(kernel: Kernel, device: torch.device, variant: Variant) -> torch.Tensor:
    """Takes every branch of the kernel. Returns the bytes of the whole buffer, gaps included."""
    dtype = DTYPES[variant.dtype]
    ramp = torch.arange(_ELEMENTS, device="cpu", dtype=torch.float32) / 1024
    out = ramp.to(dtype, copy=True).to(device)
    parameters = ramp.to(working_type(dtype)).to(device)
    keys = torch.tensor(_KEYS, device="cpu").to(device)
    by_value = (*(word % 2**64 for word in _KEYS[0]), 0)
    from_memory = (0, 0, 0, keys.data_ptr())

    def job(*spans: tuple[int, int, int]) -> Job:
        flat = ((out.data_ptr() + at * dtype.itemsize, start, n) for at, start, n in spans)
        return Job(variant.op, variant.dtype, _CONSTANTS, sum(flat, ()))

    def run(job: Job, key: tuple[int, ...], *dims: Dim) -> None:
        for part in views(job, dims) if dims else [job]:
            kernel(part, *key)

    if variant.strided:
        scales = parameters.data_ptr() if TRAITS[variant.op].scales else 0
        shifts = parameters.data_ptr() if TRAITS[variant.op].shifts else 0
        run(job((0, 3802, 0)), by_value, Dim(403, 1, 1))
        rows = Dim(2, 300, 0, 1, 7 * bool(scales))
        dims = rows, Dim(7, 1, 37, 0, 0, bool(shifts)), Dim(37, 8, 1, 0, bool(scales))
        run(job((501, 5, 0))._replace(scales=scales, shifts=shifts), from_memory, *dims)
    else:  # Each of the four phases between pointer and position.
        run(job((1280, 1, 1100), (2560, 1200, 1100), (3840, 3, 1100)), by_value)
        run(job((1, 3500, 1200)), from_memory)  # Across the carry.
        run(job((5120, 4002, 5500)), by_value)  # In phase, and several of the largest tiles.
    return out.cpu().view(torch.uint8).view(_ELEMENTS, -1)
