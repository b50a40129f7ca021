"""The operator that multiplies its input by noise. Its derivative is itself, with the same key."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._backends.job import working_type
from ..._torch.tensors import has_tangent, is_tracked
from ..._torch.tracing import below_autograd, traced, transformed, uncompiled
from .encoding import Encoded
from .fills import write
from .library import LIBRARY, batch_first, define, register_vmap


def as_fill(input: Tensor, op: int, scalars: list[float], variables: Tensor | None) -> Encoded:
    return Encoded(op, scalars, first=input, second=None, graph_flag=True, variables=variables)


def _multiplied(
    input: Tensor, key: Tensor, op: int, scalars: list[float], variables: Tensor | None
) -> Tensor:
    out = torch.empty_like(input)
    write([out], key, 0, as_fill(input.detach(), op, scalars, variables).request(), new=True)
    return out


def _batch(info: Any, dims: Any, input: Tensor, key: Tensor, *others: Any) -> tuple[Tensor, int]:
    input, key = batch_first(info, input, dims[0]), batch_first(info, key, dims[1])
    return multiplied(input, key, *others), 0


class Multiplied(torch.autograd.Function):
    """`numbers` returns the operator's `op` and `scalars`. vmap would look into a plain list."""

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, key: Tensor, variables: Any, numbers: Callable[[], Any]) -> Any:
        return multiplied(input, key, *numbers(), variables)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, key, variables, ctx.numbers = inputs
        # A checkpoint must save the same tensors when it is recomputed, perhaps with no mode on.
        # An eager draw saves none (see multiply.py), so neither may one that a mode only watches.
        ctx.kept = None if traced() or transformed() else (key, variables)
        if ctx.kept is None:
            ctx.save_for_backward(key, variables)
            ctx.save_for_forward(key, variables)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        return Multiplied.apply(tangent, *(ctx.kept or ctx.saved_tensors), ctx.numbers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return Multiplied.jvp(ctx, grad), None, None, None


def _multiplied_autograd(
    input: Tensor, key: Tensor, op: int, scalars: list[float], variables: Tensor | None
) -> Any:
    """torch.library's own way to register a gradient drops forward derivatives in silence."""
    if transformed():  # torch.func allows no Function here, so the noise is a tensor of its own.
        ones = torch.ones_like(input, dtype=working_type(input.dtype))
        with below_autograd():
            noise = multiplied(ones, key, op, scalars, variables)
        return (input * noise).to(input.dtype)
    if is_tracked(input) or has_tangent(input, in_graph=True):
        return Multiplied.apply(input, key, variables, lambda: (op, scalars))
    with below_autograd():
        return multiplied(input, key, op, scalars, variables)


multiplied: Any = define(
    "multiplied(Tensor input, Tensor key, int op, float[] scalars, Tensor? variables) -> Tensor",
    _multiplied,
    lambda input, *_: torch.empty_like(input),
)
LIBRARY.impl("multiplied", uncompiled(_multiplied_autograd), "Autograd")
register_vmap(multiplied, _batch)
