"""The draws that are timed."""

import functools
from typing import NamedTuple

import torch

from fastnoise._backends.job import CODES, TRAITS, Dim, Job, Variant, view
from fastnoise._engine.operators import terms

# Those of a standard normal cut to [-2, 2]. Most other operations use the first few.
CONSTANTS = (1.0, 0.0, -2.0, 2.0, 0.9545, 9.771e7, 4.197e9, 4.197e9, 9.771e7)
OWN_CONSTANTS = {
    "dropout": (0xE6666666, 1 / 0.9),
    "bernoulli": (1, 0xE6666666),
    "exponential": (1.0, 0.0, 2.0**-149, 3e38),
    "gamma": (2.0**-126, 3e38),
    "poisson": (3e38,),
    "add_round16": (-0.5,),
    "added": (0, 0, 1.0),
}
SEEDS = 8  # In a sum.


@functools.cache
def sum_terms(device):
    like = [torch.empty(0, device=device)]
    return terms.table(like, 1.0, 1.0, 1, range(SEEDS), [0.25] * SEEDS)


class Case(NamedTuple):
    operation: str
    dtype: torch.dtype
    power: int  # Of two: the number of elements.
    layout: str = "contiguous"

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.operation} {dtype} 2^{self.power}, {self.layout}"

    @property
    def variant(self):
        strided = self.layout in ("channels_last", "transposed")
        op = CODES[self.operation]
        return Variant(op, TRAITS[op].dtype_code(self.dtype), strided or not TRAITS[op].dense)

    def small(self):
        return self._replace(power=13)

    def job(self, out):
        """Fills the flat tensor `out`, which is also any input."""
        count, address = len(out), out.data_ptr()
        constants = OWN_CONSTANTS.get(self.operation, CONSTANTS)
        if self.operation == "sum":  # It rounds stochastically.
            constants = sum_terms(out.device).data_ptr(), SEEDS, 0.0, 0.0, 0.0, 1.0
        job = Job(*self.variant[:2], constants, (address, self.layout == "odd offset", count))
        job = job._replace(operands=(address * TRAITS[job.op].inputs, 0))
        if self.layout == "list":
            size = count // 64
            parts = [(address + at * out.itemsize, at, size) for at in range(0, count, size)]
            return job._replace(spans=sum(parts, ()))
        if not self.variant.strided:
            return job
        if self.layout == "contiguous":
            return view(job, (Dim(count, 1, 1, first_operand=1),))
        inner = 64 if self.layout == "channels_last" else 2 ** (count.bit_length() // 2)
        run = min(4096, count // inner)
        dims = (
            Dim(inner, 1, run),
            Dim(run, inner, 1),
            Dim(count // inner // run, *[inner * run] * 2),
        )
        return view(job, dims)


CASES = [
    *(Case("normal", torch.float32, power) for power in (20, 22, 24, 28)),
    *(Case("normal", torch.bfloat16, power) for power in (24, 28)),
    *(Case("normal", torch.float64, power) for power in (22, 26)),
    *(
        Case(operation, dtype, 26, layout)
        for operation, layout in [
            ("normal", "odd offset"),
            ("add", "contiguous"),
            ("uniform", "contiguous"),
            ("normal", "channels_last"),
        ]
        for dtype in (torch.float32, torch.bfloat16)
    ),
    Case("truncated", torch.float32, 26),
    *(Case("dropout", dtype, 26) for dtype in (torch.float32, torch.bfloat16)),
    Case("bernoulli", torch.uint8, 26),
    Case("exponential", torch.float32, 26),
    *(Case(operation, torch.float32, 22) for operation in ("gamma", "poisson")),
    Case("add_round16", torch.bfloat16, 26),
    Case("added", torch.bfloat16, 26),
    Case("sum", torch.bfloat16, 24),
    Case("add", torch.float32, 22, "list"),
    Case("normal", torch.float32, 26, "transposed"),
    Case("normal", torch.float32, 18, "channels_last"),
]
