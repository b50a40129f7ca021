"""Compares a newly compiled kernel with the CPU before any user's tensor is trusted to it."""

import torch

from . import cpu
from .job import DTYPE_CODES, DTYPES, TRAITS, Dim, Job, Kernel, Variant, view
from .selfcheck import CONSTANTS, VARIATE_CONSTANTS, exact_constants
from .tables import EXPONENTIAL, real_type

_ELEMENTS = 16384
_HALVES = DTYPE_CODES[torch.float16], DTYPE_CODES[torch.bfloat16]
# Every bit of the key matters, and the window crosses the carry into counter word 1.
KEYS = [
    (-0x2152411035014542, 0x0123456789ABCDEF, 2**34 - 4002),
    (0x7FEDCBA987654321, -0x61C8864680B583EB, 2**62 + 1),
]


def check(kernel: Kernel, device: torch.device, variant: Variant) -> None:
    """Raises on a mismatch. It uses fixed keys, so no generator moves."""
    old, probe = _old_values(variant), _probe_variates if TRAITS[variant.op].attempts else _probe
    for exact in exact_constants(*variant[:2])[: 2 if old.itemsize == 8 else 1]:
        expected, got = (
            probe(each, old.to(where, copy=True), variant, exact).view(torch.uint8)
            for each, where in ((cpu.load(), old.device), (kernel, device))
        )
        if wrong := int((got != expected).view(_ELEMENTS, -1).any(1).sum()):
            raise RuntimeError(
                f"its results differ from the CPU's in {wrong} of {_ELEMENTS} places"
            )


def _ramp() -> torch.Tensor:
    return torch.arange(_ELEMENTS, device="cpu", dtype=torch.float32) / 1024


def _old_values(variant: Variant) -> torch.Tensor:
    """A 16-bit result is rounded twice. That differs from rounding once only where the float32
    result lies halfway between two 16-bit values, so a third of the sums are steered there."""
    dtype, old = DTYPES[variant.dtype], _ramp()
    if dtype.itemsize == 2 and TRAITS[variant.op].name == "add":
        wide = variant._replace(dtype=DTYPE_CODES[torch.float32])
        added = _probe(cpu.load(), torch.zeros_like(old), wide, ())
        half = int(torch.finfo(dtype).eps * 2**22)  # Of a step, in float32's last place.
        halfway = (added.view(torch.int32) & -2 * half | half).view(torch.float32)
        old[::3] = (halfway - added)[::3]
    return old.to(dtype)


def _inputs(variant: Variant) -> torch.Tensor:
    """Sums of up to 63 bits, or floats from 0 to a little over 1 that include subnormals.

    Times the scale of 1.3, some 16-bit ones are rounded to halfway between two 16-bit values.
    """
    traits = TRAITS[variant.op]
    dtype = DTYPES[traits.shift_type[variant.dtype]]
    scrambled = torch.arange(_ELEMENTS, device="cpu") * 40503 % 65521
    if not dtype.is_floating_point:
        return scrambled * (2**47 - 12345) + 1
    values = scrambled.double() / 60000
    values[::5] *= torch.finfo(dtype).tiny
    if "round" in traits.name:  # Around float16's least normal value.
        values[1::5] *= 2**-13
    if traits.name != "race":  # A weight is never negative.
        values[::7] *= -1
    return values.to(dtype)


def _probe(
    kernel: Kernel, out: torch.Tensor, variant: Variant, exact: tuple[int, ...]
) -> torch.Tensor:
    """Takes every branch of the kernel. Returns the whole of `out`, gaps included, on the CPU."""
    dtype, traits = out.dtype, TRAITS[variant.op]
    parameters = _inputs(variant) if traits.input else _ramp().to(real_type(variant))
    parameters = parameters.to(out.device)
    # The exponential's long tail must not be clamped away.
    highest = 9.0 if traits.table == EXPONENTIAL else CONSTANTS[3]
    constants = (*exact, *CONSTANTS[:3], highest, *CONSTANTS[4:])
    keys = torch.tensor(KEYS, device="cpu").to(out.device)
    by_value = (*(word % 2**64 for word in KEYS[0]), 0)
    from_memory = (0, 0, 0, keys.data_ptr())

    def job(*spans: tuple[int, int, int]) -> Job:
        flat = ((out.data_ptr() + at * dtype.itemsize, start, n) for at, start, n in spans)
        return Job(variant.op, variant.dtype, constants, sum(flat, ()))

    def fed(job: Job, first: int) -> Job:
        """With an input that starts at that element, if the operation has one."""
        return job._replace(shifts=parameters[first:].data_ptr() * traits.input)

    def run(job: Job, key: tuple[int, ...], *dims: Dim) -> None:
        kernel(view(job, dims) if dims else job, *key)

    if variant.strided:
        scales = parameters.data_ptr() if traits.scales else 0
        shifts = parameters.data_ptr() if traits.shifts else 0
        step = int(traits.input)
        run(fed(job((0, 3802, 0)), 0), by_value, Dim(403, 1, 1, 0, 0, step))
        rows = Dim(2, 300, 0, 1, 7 * bool(scales))
        dims = rows, Dim(7, 1, 37, 0, 0, bool(shifts)), Dim(37, 8, 1, 0, bool(scales))
        run(job((501, 5, 0))._replace(scales=scales, shifts=shifts), from_memory, *dims)
        # Transposed, across the carry, and with part of a block at each end of a run.
        crosswise = Dim(12, 1, 344, 0, 0, step), Dim(342, 16, 1, 0, 0, 12 * step)
        run(fed(job((1280, 1, 0)), 3), from_memory, *crosswise)
        if traits.input:  # Whole vectors, from an input that is not aligned as they are.
            run(fed(job((8192, 2, 0)), 1), by_value, Dim(1000, 1, 1, 0, 0, 1))
    else:
        phases = (1280, 1, 1100), (2560, 1200, 1100), (3840, 3, 1100)  # Of pointer and position.
        for spans in zip(phases) if traits.input else [phases]:  # An input serves one span.
            run(fed(job(*spans), 8), by_value)
        across = job((1, 3500, 1200))  # The carry, and in place.
        run(across._replace(shifts=across.spans[0] * traits.input), from_memory)
        # In phase, and several of the largest tiles.
        run(fed(job((5120, 4002, 5500)), 40), by_value)
    if variant.dtype in _HALVES and not (traits.reads_output or traits.words):
        halfway = 2.0**-30, 1 + torch.finfo(dtype).eps / 2  # This shift puts every result there.
        ties = fed(job((10752, 4002, 5500)), 0)._replace(constants=(*halfway, *constants[2:]))
        run(ties, by_value, *[Dim(403, 1, 1, shift=int(traits.input))] * variant.strided)
    return out.cpu()


def parameters(variant: Variant, count: int) -> list[torch.Tensor]:
    """Valid scales and shifts for a variate, which reach each of its methods."""
    traits, steps = TRAITS[variant.op], torch.arange(count, device="cpu")
    fractions = (steps * 40503 % 65521 / 65520).double()
    sizes = (2 ** (steps * 7 % 30) + steps % 5).double() / 2**14  # From 2^-14 to 2^15.
    both = {
        "binomial": (sizes.floor(), fractions),
        "weights": (-sizes, fractions),
        "normalise": (sizes, steps * 12345 + 1),
    }.get(traits.name, (sizes.flip(0) * fractions, sizes))
    types = traits.scale_type[variant.dtype], traits.shift_type[variant.dtype]
    return [each.to(DTYPES[code]) for each, code in zip(both, types, strict=True)]


def _probe_variates(
    kernel: Kernel, out: torch.Tensor, variant: Variant, _: tuple[int, ...]
) -> torch.Tensor:
    traits, keys = TRAITS[variant.op], torch.tensor(KEYS, device="cpu").to(out.device)
    scales, shifts = (each.to(out.device) for each in parameters(variant, 512))
    inputs = scales.data_ptr() * traits.scales, shifts.data_ptr() * traits.shifts

    def job(first: int, start: int, *dims: Dim) -> Job:
        spans = out[first:].data_ptr(), start
        return view(Job(*variant[:2], VARIATE_CONSTANTS, spans, (), 0, *inputs), dims)

    kernel(job(0, 3802, Dim(403, 1, 1, 0, 1, 1)), KEYS[0][0] % 2**64, *KEYS[0][1:], 0)
    dims = Dim(2, 300, 0, 1, 7, 0), Dim(3, 1, 37, 0, 0, 100), Dim(37, 8, 1, 0, 3, 2)
    kernel(job(501, 5, *dims), 0, 0, 0, keys.data_ptr())
    return out.cpu()
