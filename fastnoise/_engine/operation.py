"""What the engine knows of an operation. Each is described once, in fastnoise/_operations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._backends.job import CODES, TRAITS

Scalars = tuple[float, ...]
# A graph knows an operation by its code, and by whether it is trusted.
BY_CODE: dict[tuple[int, bool], "Operation"] = {}


class Operation:
    """`name` is that of its kernels (csrc/ops), which say which arguments may be tensors.

    `check` turns the user's arguments into scalars, and `constants` turns a dtype and the scalars
    into a Job's constants. Both raise for what cannot be drawn rightly, and must be pure: the
    shortcut remembers their answers. With `trusted`, the caller has its own rules for the values
    and gradients of tensor arguments.
    """

    def __init__(
        self,
        name: str,
        dtypes: tuple[torch.dtype, ...],
        check: Callable[..., Scalars],
        constants: Callable[..., Scalars],
        trusted: bool = False,
    ) -> None:
        self.code, self.dtypes, self.trusted = CODES[name], dtypes, trusted
        self._check, self._constants = check, constants
        self._scales, self._shifts = TRAITS[self.code].scales, TRAITS[self.code].shifts
        self.reads_output = TRAITS[self.code].reads_output
        BY_CODE[self.code, trusted] = self

    def request(self, arguments: tuple[Any, ...]) -> "Request":
        """A tensor in the first place scales each element, and one in the second shifts it."""
        sigma = mean = None
        if self._scales and isinstance(arguments[0], Tensor):
            sigma, arguments = arguments[0], (1.0, *arguments[1:])
        if self._shifts and isinstance(arguments[1], Tensor):
            mean, arguments = arguments[1], (arguments[0], 0.0, *arguments[2:])
        return Request(self, self._check(*arguments), sigma, mean)

    def constants(self, scalars: Scalars, dtype: torch.dtype) -> Scalars:
        return _C.exactly(self._constants, (dtype, *scalars))

    def prepare(self, arguments: tuple[Any, ...], dtype: torch.dtype) -> tuple[int, bool, Scalars]:
        """All that the shortcut needs to know."""
        if dtype not in self.dtypes:
            raise TypeError(dtype)
        return self.code, self.trusted, self.constants(self.request(arguments).scalars, dtype)


class Request(NamedTuple):
    """An operation and its checked arguments."""

    operation: Operation
    scalars: Scalars
    sigma: Tensor | None = None
    mean: Tensor | None = None

    def arguments(self) -> tuple[Any, ...]:
        """What `Operation.request` would turn into this."""
        tensors = self.sigma, self.mean, None, None
        return tuple([a if b is None else b for a, b in zip(self.scalars, tensors, strict=False)])

    def unscaled(self) -> "Request":
        return Request(self.operation, (1.0, 0.0))
