"""A Request as the arguments of an operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..operation import BY_CODE, Request, Scalars

# The fields of Encoded in a schema. Exported graphs know the operands as `sigma` and `mean`, and
# the flag as `trusted`.
REQUEST = (
    "int op, float[] scalars, Tensor? sigma, Tensor? mean, bool trusted, Tensor? variables=None,"
    " SymInt[]? halves=None"
)


class Encoded(NamedTuple):
    """The scalars lie in one of three fields."""

    op: int
    scalars: Sequence[float]
    first: Tensor | None
    second: Tensor | None
    graph_flag: bool
    variables: Tensor | None = None  # Scalars that vary between calls, as float64s on the CPU.
    halves: list[int] | None = None  # Scalars that are integers. See `halved`.

    def request(self) -> Request:
        operation, first = BY_CODE[self.op, self.graph_flag], self.first
        if first is None and len(operation.operands) == 1:  # Graphs of 1.1.0 have an input second.
            first = self.second
        operands = (first, self.second)[: len(operation.operands)]
        return Request(operation, scalars_of(self.scalars, self.variables, self.halves), operands)

    def static_request(self) -> Request:
        """For a fake kernel, which cannot read `variables`. Those scalars are left out."""
        return self._replace(variables=None).request()


def encode(request: Request) -> Encoded:
    operation, scalars, operands = request
    variables = halves = None
    if operation.exact:
        scalars, halves = (), halved(*scalars)
    elif is_dynamo_compiling() and not is_static(scalars):
        scalars, variables = (), float64s(scalars)
    first, second = (*operands, None, None)[:2]
    return Encoded(operation.code, scalars, first, second, operation.graph_flag, variables, halves)


def float64s(numbers: Any) -> Tensor:
    """A sequence of floats as a tensor on the CPU."""
    if not (is_dynamo_compiling() and len(numbers)):
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    # Dynamo compiles again for each value of a float that is used as anything but a factor.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * each for each in numbers])


def is_static(scalars: Sequence[Any]) -> bool:
    """While Dynamo traces: whether they are the same in every call of the graph."""
    return all(torch.fx.experimental.symbolic_shapes.has_static_value(each) for each in scalars)


def scalars_of(
    scalars: Sequence[float], variables: Tensor | None, halves: list[int] | None
) -> Scalars:
    if variables is not None:
        return tuple(variables.tolist())
    return tuple(scalars if halves is None else joined(halves))


def halved(*integers: Any) -> list[int]:
    """Each as two, the high half first, since a schema's int has only 64 bits and is signed."""
    return [half for each in integers for half in (each // 2**32, each % 2**32)]


def joined(halves: list[int]) -> list[int]:
    return [halves[i] * 2**32 + halves[i + 1] for i in range(0, len(halves), 2)]
