"""Compares a newly compiled kernel with the CPU before any user's tensor is trusted to it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import cpu, probes
from .job import DTYPE_CODES, DTYPES, TRAITS, Dim, Job, Kernel, Variant, view
from .probes import KEYS, Constants

_ELEMENTS = 16384
# Positions, counted from the offset of KEYS[0]. Both start a Philox block.
_CARRY = probes.CARRY - KEYS[0][2]
_BEFORE_CARRY = _CARRY - 200


def check(kernel: Kernel, device: torch.device, variant: Variant) -> None:
    """Raises on a mismatch. It uses fixed keys, so no generator moves."""
    old = _old_values(variant)
    for constants in probes.probe_of(variant.op, variant.dtype).constants:
        expected, got = (
            _run(each, old.to(where, copy=True), variant, constants).view(torch.uint8)
            for each, where in ((cpu.load(), old.device), (kernel, device))
        )
        if wrong := int((got != expected).view(_ELEMENTS, -1).any(1).sum()):
            raise RuntimeError(
                f"its results differ from the CPU's in {wrong} of {_ELEMENTS} places"
            )


def _old_values(variant: Variant) -> Tensor:
    """What the output holds at first.

    A 16-bit sum is rounded twice. That differs from rounding once only where the float32 sum lies
    halfway between two 16-bit values, so a third of the sums of noise are steered there.
    """
    dtype, traits = DTYPES[variant.dtype], TRAITS[variant.op]
    old = probes.tensor(probes.ramp, torch.float32, _ELEMENTS)
    if dtype.itemsize == 2 and (traits.has_terms or (traits.is_normal and traits.reads_output)):
        wide = variant._replace(dtype=DTYPE_CODES[torch.float32])
        constants = probes.probe_of(wide.op, wide.dtype).constants[-1]
        added = _run(cpu.load(), torch.zeros_like(old), wide, constants)
        half = int(torch.finfo(dtype).eps * 2**22)  # Of a step, in float32's last place.
        halfway = (added.view(torch.int32) & -2 * half | half).view(torch.float32)
        old[::3] = (halfway - added)[::3]
    return old.to(dtype)


def _run(kernel: Kernel, out: Tensor, variant: Variant, constants: Constants) -> Tensor:
    """Takes every branch of the kernel. Returns the whole of `out`, gaps included, on the CPU."""
    keys = probes.key_table(KEYS).to(out.device)
    constants, _terms = probes.on_device(constants, out.device)
    operands = [
        probes.tensor(values, dtype, _ELEMENTS).to(out.device)
        for values, dtype in probes.operands_of(variant.op, variant.dtype)
    ]
    for job, reads_table in _jobs(variant, constants, out, operands):
        kernel(job, *((0, 0, 0, keys.data_ptr()) if reads_table else (*KEYS[0], 0)))
    return out.cpu()


def _jobs(
    variant: Variant, constants: Constants, out: Tensor, operands: list[Tensor]
) -> Iterator[tuple[Job, bool]]:
    """Each job, and whether it reads its keys from a table. They write to separate places."""
    traits = TRAITS[variant.op]

    def job(index: int, start: int, count: int = 0, *, inputs_from: int = 0) -> Job:
        """From out[index] and position `start`. It has inputs, but no operand that is optional."""
        inputs = (each[inputs_from:].data_ptr() for each in operands[: traits.inputs])
        span = out[index:].data_ptr(), start, count
        return Job(variant.op, variant.dtype, constants, span, operands=probes.addresses(*inputs))

    def run_of(size: int) -> list[Dim]:
        return [Dim(size, 1, 1, 0, 1, 1)]

    if variant.strided:
        yield view(job(0, _BEFORE_CARRY), run_of(403)), False
        # A key for each row, gaps in the output, and every operand, broadcast in some way.
        every = probes.addresses(*(each.data_ptr() for each in operands))
        dims = Dim(2, 300, 0, 1, 7, 0), Dim(7, 1, 37, 0, 0, 100), Dim(37, 8, 1, 0, 1, 0)
        yield view(job(501, 5)._replace(operands=every), dims), True
        if traits.attempts:  # A variate's kernel has no other branches for layouts.
            return
        # Transposed, across the carry, and with part of a block at each end of a run.
        crosswise = Dim(12, 1, 344, 0, 1), Dim(342, 16, 1, 0, 12)
        yield view(job(1280, 1, inputs_from=3), crosswise), True
        if traits.inputs:  # Whole vectors, from an input that is not aligned as they are.
            yield view(job(8192, 2, inputs_from=1), run_of(1000)), False
    else:
        # Each way in which addresses and Philox blocks can be out of phase.
        places = (1280, 1), (2560, 1200), (3840, 3)
        phases = [job(index, start, 1100, inputs_from=8) for index, start in places]
        if not traits.inputs:  # Then one job can have several spans.
            phases = [phases[0]._replace(spans=sum((each.spans for each in phases), ()))]
        yield from ((each, False) for each in phases)
        across = job(1, _CARRY - 502, 1200)
        yield across._replace(operands=(across.spans[0] * traits.inputs, 0)), True  # In place.
        # In phase, and several of the largest tiles.
        yield job(5120, _CARRY, 5500, inputs_from=40), False
    if traits.has_terms and traits.inputs:
        ties = job(10752, _CARRY, 5500)  # In place, so that `_old_values` steers its results.
        ties = ties._replace(operands=(ties.spans[0], 0))
        yield view(ties, run_of(5500)) if variant.strided else ties, False
    if out.itemsize == 2 and probes.probe_of(variant.op, variant.dtype).is_affine:
        # Every result lies halfway between two 16-bit values once it is rounded to float32.
        scale, shift = 2.0**-30, 1 + torch.finfo(out.dtype).eps / 2
        ties = job(10752, _CARRY, 5500)._replace(constants=(scale, shift, *constants[2:]))
        yield view(ties, run_of(403)) if variant.strided else ties, False
