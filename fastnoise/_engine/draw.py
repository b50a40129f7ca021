"""A draw whose arguments have been checked, as fill.py hands it to eager.py or traced.py."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .._keys.source import Key, Source
from . import tensors as checks
from .operation import TERMS, Request

Formula = Callable[[Tensor], Tensor]


class Part(NamedTuple):
    """Targets that share a request. Where each target has an input of its own, each is a part."""

    tensors: list[Tensor]
    request: Request

    def with_operands(self, change: Callable[[Tensor], Tensor | None]) -> "Part":
        return Part(self.tensors, self.request.with_operands(change))

    def is_skipped(self) -> bool:
        """Whether its input is None. Its target then only takes positions, and is not written."""
        return self.request.operation.has_inputs and self.request.operands[0] is None

    def checked(self) -> "Part":
        """Raises unless the operands fit the targets."""
        operation = self.request.operation
        part = (
            self.with_operands(lambda each: each.detach()) if operation.detaches_operands else self
        )
        for operand, value in zip(operation.operands, part.request.operands, strict=True):
            if value is not None and operand is not TERMS:
                checks.operand(operand.name, value, part.tensors)
        return part


class Draw(NamedTuple):
    """The parts take consecutive positions of one key. `fill.fill` explains the other fields."""

    parts: list[Part]
    source: Source
    new: bool = False
    formula: Formula | None = None
    kept: list[Key] | None = None


def targets(parts: list[Part]) -> list[Tensor]:
    return [tensor for part in parts for tensor in part.tensors]


def written(parts: list[Part]) -> list[Part]:
    return [part for part in parts if not part.is_skipped()]


def operands(parts: list[Part]) -> list[Tensor]:
    return [operand for part in parts for operand in part.request.tensors()]
