"""What the engine knows of an operation. Each is described once, in fastnoise/_operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C, _checks
from .._backends.job import CODES, TRAITS
from .._errors import RefusedTypeError, RefusedValueError
from .._torch.tracing import uncompiled

Scalars = tuple[float, ...]
Operands = tuple[Tensor | None, ...]  # One for each of an operation's. None stands for a number.
# By the pair that graphs store: the kernels' code, and a `graph_flag`. The operators' schemas call
# that flag `trusted`, and keep the name so that exported graphs still load.
BY_CODE: dict[tuple[int, bool], "Operation"] = {}
_NEUTRAL = 1.0, 0.0  # The sigma and the mean that a kernel gets beside a tensor of them.


def is_known(scalars: Scalars) -> bool:
    """A graph that is traced with symbolic sizes may learn them only when it runs."""
    return not any(isinstance(each, torch.SymInt) for each in scalars)


class Operand(NamedTuple):
    """An argument that can have a value for each element."""

    name: str
    highest: float | None = None  # If it is given, values must be finite, and from 0 to this.
    asserts: bool = False  # Whether a GPU's kernel stops the device at any other.
    integral: bool = False  # Whether they must also be whole numbers. Only a first operand may ask.
    is_parameter: bool = False  # Whether a trace records it although it has no `highest`.

    def check_number(self, value: Any) -> None:
        number = _checks.bounded(self.name, value, self.highest or 0)
        if self.integral and number % 1 != 0:
            raise RefusedValueError(f"{self.name} must be a whole number; got {value}")

    def check_values(self, tensor: Tensor) -> None:
        """Only on the CPU: looking at a GPU's tensor would make the host wait for it."""
        if self.highest is not None and tensor.is_cpu and tensor.numel():
            values = tensor.detach()
            fractional = values[values % 1 != 0][:1] if self.integral else ()
            for each in (*values.aminmax(), *fractional):
                self.check_number(each.item())


# An operation's last operand may be a table of terms (operators/terms.py). Unlike the others it
# does not broadcast, and a kernel gets all of it: its address and its number of terms replace the
# first two constants.
TERMS, NO_TERMS = Operand("terms"), (0, 0)


class Operation:
    """One kind of draw. `name` is that of its kernels, in csrc/ops.

    `check` turns the user's arguments into scalars, and `constants` turns a dtype and the scalars
    into a Job's constants. Both raise a Refusal for what cannot be drawn rightly. They must be
    pure, since the shortcut remembers their answers.

    `operands` are the tensors that its kernels read. If they are inputs (see csrc/ops/all.h), they
    are its last arguments. Otherwise they are its first, and each may be a number instead.

    If it `detaches_operands`, they may require grad, and the caller sees to the gradient. `exact`
    says that the scalars are integers, which must not pass through a float.

    Two operations may share their kernels. Each then needs a different `graph_flag`, by which
    graphs tell them apart. Exported graphs hold it, so it never changes.

    A trace calls it by its `title`, or else by `name`. With an empty one it is a step of another
    draw, and is left out. If it `picks` outcomes by its operands, a trace has their checksum.
    """

    def __init__(
        self,
        name: str,
        dtypes: tuple[torch.dtype, ...],
        check: Callable[..., Scalars],
        constants: Callable[..., Scalars],
        operands: tuple[Operand, ...] = (),
        *,
        detaches_operands: bool = False,
        graph_flag: bool | None = None,
        exact: bool = False,
        title: str | None = None,
        picks: bool = False,
    ) -> None:
        self.code, self.dtypes, self.operands = CODES[name], dtypes, operands
        self._check, self._constants, self.exact = check, constants, exact
        self.detaches_operands, self.graph_flag = detaches_operands, bool(graph_flag)
        self.title, self.picks = name if title is None else title, picks
        traits = TRAITS[self.code]
        self.has_inputs, self.reads_output = traits.inputs > 0, traits.reads_output
        self.has_terms = TERMS in operands
        assert len(operands) == len(traits.operand_codes) + self.has_terms
        for flag in (False, True) if graph_flag is None else (graph_flag,):
            assert (self.code, flag) not in BY_CODE, f"each {name} operation needs a graph_flag"
            BY_CODE[self.code, flag] = self

    def request(self, arguments: tuple[Any, ...]) -> "Request":
        count = len(self.operands)
        if self.has_inputs:
            return Request(self, self._check(*arguments[:-count]), arguments[-count:])
        tensors = tuple(each if isinstance(each, Tensor) else None for each in arguments[:count])
        numbers = [arguments[k] if tensors[k] is None else _NEUTRAL[k] for k in range(count)]
        return Request(self, self._check(*numbers, *arguments[count:]), tensors)

    def constants(self, scalars: Scalars, dtype: torch.dtype) -> Scalars:
        return _C.exactly(self._constants, (dtype, *scalars))

    @uncompiled
    def prepare(self, arguments: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, ...]:
        """All that the shortcut needs to know. See csrc/python/prepared.h."""
        if dtype not in self.dtypes:
            raise RefusedTypeError(dtype)
        count = len(self.operands)
        plain = arguments[: len(arguments) - count] if self.has_inputs else arguments[count:]
        if any(type(each) not in (int, float) for each in plain):
            raise RefusedTypeError("the shortcut remembers an answer only by its numbers' values")
        constants = self.constants(self.request(arguments).scalars, dtype)
        highest = (-1 if each.highest is None else each.highest for each in self.operands)
        integral = any(each.integral for each in self.operands)
        return self.code, self.detaches_operands, constants, integral, self.has_terms, *highest


class Request(NamedTuple):
    """An operation and its checked arguments."""

    operation: Operation
    scalars: Scalars
    operands: tuple[Any, ...] = ()

    def tensors(self) -> list[Tensor]:
        return [each for each in self.operands if each is not None]

    def with_operands(self, change: Callable[[Tensor], Tensor | None]) -> "Request":
        changed = [each if each is None else change(each) for each in self.operands]
        return Request(self.operation, self.scalars, tuple(changed))

    def terms(self) -> Tensor | None:
        return self.operands[-1] if self.operation.has_terms else None

    def operands_to_validate(self) -> Operands:
        """Its operands, with None for each whose values have no rule."""
        rules = self.operation.operands
        return tuple(None if rules[k].highest is None else t for k, t in enumerate(self.operands))

    def check_values(self) -> None:
        for operand, tensor in zip(
            self.operation.operands, self.operands_to_validate(), strict=True
        ):
            if tensor is not None:
                operand.check_values(tensor)

    def arguments(self) -> tuple[Any, ...]:
        """What `Operation.request` would turn into this."""
        operation, scalars, operands = self
        if operation.has_inputs:
            return *scalars, *operands
        first = (scalars[k] if each is None else each for k, each in enumerate(operands))
        return *first, *scalars[len(operands) :]

    def unscaled(self) -> "Request":
        """For a normal draw: the standard values beneath it."""
        return Request(self.operation, _NEUTRAL, (None, None))
