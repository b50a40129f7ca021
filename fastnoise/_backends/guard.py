"""Compares a newly compiled kernel with the CPU before any user's tensor is trusted to it."""

from collections.abc import Callable

import torch

from . import cpu
from .cuda.order import Sort
from .job import CODES, DTYPE_CODES, DTYPES, TRAITS, Dim, Job, Kernel, Variant, views, working_type

_ELEMENTS = 16384
# Every bit of the key matters, and the window crosses the carry into counter word 1.
_KEYS = [
    (-0x2152411035014542, 0x0123456789ABCDEF, 2**34 - 4002),
    (0x7FEDCBA987654321, -0x61C8864680B583EB, 2**62 + 1),
]
# Those of a normal cut to about [-1, 2], then scaled, shifted and clamped.
_CONSTANTS = (1.3, 0.25, -1.0, 2.5, 0.8186, 6.814e8, 4.197e9, 3.6135e9, 9.771e7)


def check(kernel: Kernel, device: torch.device, variant: Variant) -> None:
    """Raises on a mismatch. It uses fixed keys, so no generator moves."""
    old = _old_values(variant)
    expected, got = (
        _probe(each, old.to(where, copy=True), variant).view(torch.uint8).view(_ELEMENTS, -1)
        for each, where in ((cpu.load(), old.device), (kernel, device))
    )
    if wrong := int((got != expected).any(1).sum()):
        raise RuntimeError(f"its results differ from the CPU's in {wrong} of {_ELEMENTS} places")


def sort(load: Callable[[torch.device], Sort], device: torch.device) -> Sort:
    """Loads a sort, and raises if it misplaces keys that tie, or that share their top bits."""
    keys = torch.empty(1500, dtype=torch.int64, device="cpu")
    job = Job(CODES["permutation"], DTYPE_CODES[keys.dtype], (), (keys.data_ptr(), 0, len(keys)))
    cpu.load()(job, 1, 2, 3, 0)
    keys = torch.cat([keys, keys[:300], keys[200:500] ^ 1])
    loaded = load(device)
    if not torch.equal(loaded(keys.to(device)).cpu(), keys.argsort(stable=True)):
        raise RuntimeError("its order differs from the CPU's")
    return loaded


def _ramp() -> torch.Tensor:
    return torch.arange(_ELEMENTS, device="cpu", dtype=torch.float32) / 1024


def _old_values(variant: Variant) -> torch.Tensor:
    """A 16-bit result is rounded twice. That differs from rounding once only where the float32
    result lies halfway between two 16-bit values, so a third of the sums are steered there."""
    dtype, old = DTYPES[variant.dtype], _ramp()
    if dtype.itemsize == 2 and TRAITS[variant.op].reads_output:
        wide = variant._replace(dtype=DTYPE_CODES[torch.float32])
        added = _probe(cpu.load(), torch.zeros_like(old), wide)
        half = int(torch.finfo(dtype).eps * 2**22)  # Of a step, in float32's last place.
        halfway = (added.view(torch.int32) & -2 * half | half).view(torch.float32)
        old[::3] = (halfway - added)[::3]
    return old.to(dtype)


def _probe(kernel: Kernel, out: torch.Tensor, variant: Variant) -> torch.Tensor:
    """Takes every branch of the kernel. Returns the whole of `out`, gaps included, on the CPU."""
    dtype, traits = out.dtype, TRAITS[variant.op]
    parameters = _ramp().to(working_type(dtype)).to(out.device)
    keys = torch.tensor(_KEYS, device="cpu").to(out.device)
    by_value = (*(word % 2**64 for word in _KEYS[0]), 0)
    from_memory = (0, 0, 0, keys.data_ptr())

    def job(*spans: tuple[int, int, int]) -> Job:
        flat = ((out.data_ptr() + at * dtype.itemsize, start, n) for at, start, n in spans)
        return Job(variant.op, variant.dtype, _CONSTANTS, sum(flat, ()))

    def run(job: Job, key: tuple[int, ...], *dims: Dim) -> None:
        for part in views(job, dims) if dims else [job]:
            kernel(part, *key)

    if variant.strided:
        scales = parameters.data_ptr() if traits.scales else 0
        shifts = parameters.data_ptr() if traits.shifts else 0
        run(job((0, 3802, 0)), by_value, Dim(403, 1, 1))
        rows = Dim(2, 300, 0, 1, 7 * bool(scales))
        dims = rows, Dim(7, 1, 37, 0, 0, bool(shifts)), Dim(37, 8, 1, 0, bool(scales))
        run(job((501, 5, 0))._replace(scales=scales, shifts=shifts), from_memory, *dims)
        # Transposed, across the carry, and with part of a block at each end of a run.
        run(job((1280, 1, 0)), from_memory, Dim(12, 1, 344), Dim(342, 16, 1))
    else:  # Each of the four phases between pointer and position.
        run(job((1280, 1, 1100), (2560, 1200, 1100), (3840, 3, 1100)), by_value)
        run(job((1, 3500, 1200)), from_memory)  # Across the carry.
        run(job((5120, 4002, 5500)), by_value)  # In phase, and several of the largest tiles.
    if dtype.itemsize == 2 and not traits.reads_output:  # Here the shift puts every result halfway.
        constants = 2.0**-30, 1 + torch.finfo(dtype).eps / 2, *_CONSTANTS[2:]
        ties = job((10752, 4002, 5500))._replace(constants=constants)
        run(ties, by_value, *[Dim(403, 1, 1)] * variant.strided)
    return out.cpu()
