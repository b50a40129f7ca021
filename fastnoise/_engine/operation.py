"""What the engine knows of an operation. Each is described once, in fastnoise/_operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C, _checks
from .._backends.job import CODES, TRAITS
from .._torch.tracing import uncompiled

Scalars = tuple[float, ...]
# A graph knows an operation by its code, and by whether it is trusted.
BY_CODE: dict[tuple[int, bool], "Operation"] = {}


def is_known(scalars: Scalars) -> bool:
    """A graph that is traced with symbolic sizes may learn them only when it runs."""
    return not any(isinstance(each, torch.SymInt) for each in scalars)


class Operation:
    """`name` is that of its kernels (csrc/ops), which say which arguments may be tensors.

    `check` turns the user's arguments into scalars, and `constants` turns a dtype and the scalars
    into a Job's constants. Both raise for what cannot be drawn rightly, and must be pure: the
    shortcut remembers their answers. With `trusted`, the caller has its own rules for the values
    and gradients of tensor arguments.

    An operation with an input (see csrc/ops/all.h) takes that tensor as its last argument, which
    errors call `input_name`. Unless it is trusted, it holds probabilities. `exact` says that the
    scalars are integers, which must not pass through a float.
    """

    def __init__(
        self,
        name: str,
        dtypes: tuple[torch.dtype, ...],
        check: Callable[..., Scalars],
        constants: Callable[..., Scalars],
        trusted: bool = False,
        input_name: str = "input",
        exact: bool = False,
    ) -> None:
        self.code, self.dtypes, self.trusted = CODES[name], dtypes, trusted
        self._check, self._constants = check, constants
        traits = TRAITS[self.code]
        self._scales, self._shifts, self.has_input = traits.scales, traits.shifts, traits.input
        self.reads_output, self.exact = traits.reads_output, exact
        self.names = "sigma", input_name if traits.input else "mean"  # Of a Request's tensors.
        BY_CODE[self.code, trusted] = self

    def request(self, arguments: tuple[Any, ...]) -> "Request":
        """A tensor in the first place scales each element, and one in the second shifts it."""
        if self.has_input:
            return Request(self, self._check(*arguments[:-1]), None, arguments[-1])
        sigma = mean = None
        if self._scales and isinstance(arguments[0], Tensor):
            sigma, arguments = arguments[0], (1.0, *arguments[1:])
        if self._shifts and isinstance(arguments[1], Tensor):
            mean, arguments = arguments[1], (arguments[0], 0.0, *arguments[2:])
        return Request(self, self._check(*arguments), sigma, mean)

    def constants(self, scalars: Scalars, dtype: torch.dtype) -> Scalars:
        return _C.exactly(self._constants, (dtype, *scalars))

    def check_values(self, doubted: Tensor) -> None:
        """Only on the CPU: looking at a GPU's tensor would make the host wait for it."""
        if doubted.is_cpu and doubted.numel():
            for extreme in doubted.detach().aminmax():
                (_checks.probability if self.has_input else _checks.sigma)(extreme.item())

    @uncompiled
    def prepare(
        self, arguments: tuple[Any, ...], dtype: torch.dtype
    ) -> tuple[int, int, bool, Scalars]:
        """All that the shortcut needs to know."""
        if dtype not in self.dtypes:
            raise TypeError(dtype)
        constants = self.constants(self.request(arguments).scalars, dtype)
        return self.code, TRAITS[self.code].dtype_code(dtype), self.trusted, constants


class Request(NamedTuple):
    """An operation and its checked arguments."""

    operation: Operation
    scalars: Scalars
    sigma: Tensor | None = None
    mean: Tensor | None = None  # Or the input.

    def doubted(self) -> Tensor | None:
        """The tensor for `Operation.check_values`."""
        if self.operation.trusted:
            return None
        return self.mean if self.operation.has_input else self.sigma

    def arguments(self) -> tuple[Any, ...]:
        """What `Operation.request` would turn into this."""
        operation, scalars, sigma, mean = self
        if operation.has_input:
            return *scalars, mean
        if sigma is None and mean is None:
            return scalars
        return scalars[0] if sigma is None else sigma, scalars[1] if mean is None else mean

    def unscaled(self) -> "Request":
        return Request(self.operation, (1.0, 0.0))
