"""torch's random operators as fastnoise's draws. They run below autograd.

Each takes the operator's arguments but its generator, and uses the default key. TypeError and
ValueError leave the call to the fallback, which has torch's own errors, and NotImplemented leaves
it to torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._backends.job import working_type
from .._engine.fill import fill
from .._engine.operation import Operation
from .._operations import bernoulli, multinomial, permutation
from .._operations.exponential import EXPONENTIAL
from .._operations.integers import INTEGERS, integers
from .._operations.normal import NORMAL, SAMPLE
from .._operations.uniform import UNIFORM
from .._patch.calls import stds
from .._torch.devices import assert_later


def _fill(tensor: Tensor, operation: Operation, arguments: tuple[Any, ...]) -> Tensor:
    """As a new tensor, since torch has seen to its version and to whether it may be written."""
    drawn = fill(tensor, operation, arguments, None, None, 0, True)
    return tensor if drawn is tensor else tensor.copy_(drawn)


def _untracked(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _into(out: Tensor | None, values: Tensor) -> Tensor:
    if out is None:
        return values
    if out.dtype != values.dtype or out.device != values.device:
        raise RuntimeError(
            f"out must be {values.dtype} on {values.device}; got {out.dtype} on {out.device}"
        )
    return (out if out.shape == values.shape else out.resize_(values.shape)).copy_(values)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return _fill(tensor, NORMAL, (std, mean))


def normal(mean: Any, std: Any = 1.0, out: Tensor | None = None) -> Tensor:
    first = mean if isinstance(mean, Tensor) else std
    shape = first.shape
    if isinstance(std, Tensor):
        if std.shape != shape:
            shape = torch.broadcast_tensors(first, std)[0].shape
        if not std.is_cpu:  # There fastnoise does not look at the values, but torch does.
            stds(std)
    if out is None:
        out = torch.empty_like(first, memory_format=torch.contiguous_format)
    if out.is_complex():
        raise TypeError("torch shifts only the real parts")
    if out.shape != shape:
        out.resize_(shape)
    arguments = _untracked(std), _untracked(mean)
    try:
        return _fill(out, NORMAL, arguments)
    except ValueError:
        if not isinstance(std, Tensor):
            raise
    stds(std)  # torch allows an infinite one, which only the CPU has refused.
    return _fill(out, SAMPLE, arguments)


def uniform_(tensor: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return _fill(tensor, UNIFORM, (low, high))


def exponential_(tensor: Tensor, rate: float = 1.0) -> Tensor:
    return _fill(tensor, EXPONENTIAL, (rate,))


def bernoulli_(tensor: Tensor, p: Any = 0.5) -> Tensor:
    if not isinstance(p, Tensor):
        return _fill(tensor, bernoulli.BERNOULLI, (p,))
    if not tensor.is_cpu and p.is_floating_point():  # As in `normal`.
        assert_later(
            ((p >= 0) & (p <= 1)).all(), "under fastnoise.install, bernoulli got a p outside [0, 1]"
        )
    bernoulli.bernoulli_(_untracked(tensor), p.to(tensor.device))
    return tensor


def bernoulli_out(p: Tensor, *, out: Tensor) -> Tensor:
    return bernoulli_(out.resize_(p.shape), p)


def random_from(tensor: Tensor, low: int = 0, to: Any = None) -> Tensor:
    if to is None:
        dtype = tensor.dtype
        if dtype.is_floating_point:
            to = int(2 / torch.finfo(dtype).eps) + 1
        elif dtype in (torch.uint16, torch.uint32, torch.uint64):
            raise TypeError("torch has rules of its own for these")
        else:
            to = 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1
    drawn = integers(tensor, low, to, False, None, None, 0)
    return tensor if drawn is tensor else tensor.copy_(drawn)


def random_to(tensor: Tensor, to: int) -> Tensor:
    return random_from(tensor, 0, to)


def randperm(n: int, *, out: Tensor) -> Tensor:
    dtype = None if out.dtype == torch.int64 else out.dtype
    return _into(out, permutation.randperm(n, dtype=dtype, device=out.device))


def choose(
    weights: Tensor, samples: int, replacement: bool = False, out: Tensor | None = None
) -> Tensor:
    if weights.dim() not in (1, 2) or samples < 1 or (out is not None and out.dtype != torch.int64):
        raise ValueError("torch refuses this")
    if samples > 1 and not replacement:
        return _into(out, multinomial.ranking(_untracked(weights), samples))
    return _into(out, multinomial.multinomial(_untracked(weights), samples, replacement))


def native_dropout(input: Tensor, p: float, train: bool | None) -> Any:
    """The values of `fastnoise.dropout`, and the mask that torch's backward wants."""
    if train is False or input.dtype not in _checks.REAL or not 0 <= p <= 1:
        return NotImplemented
    mask = torch.empty_like(input, dtype=torch.bool)
    if not p:
        return input.clone(), mask.fill_(True)
    noise = bernoulli_(mask, 1 - p).to(working_type(input.dtype)) * (1 / (1 - p) if p < 1 else 0)
    return (input * noise).to(input.dtype), mask


def rrelu(
    input: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Every element takes a position, so that no slope depends on the signs of the others."""
    if not training:
        return NotImplemented
    if input.dtype not in _checks.REAL or noise.shape != input.shape:
        raise TypeError("torch refuses this")
    slopes = torch.empty_like(input)
    if lower == upper:
        uniform_(slopes).fill_(lower)
    else:
        uniform_(slopes, lower, upper)
    noise.copy_(torch.where(input <= 0, slopes, 1))
    return _into(out, (input * noise).contiguous())


def rrelu_(input: Tensor, *args: Any) -> Any:
    return rrelu(input, *args, out=input)  # type: ignore[misc]


DRAWS: dict[str, Callable[..., Any]] = {
    "bernoulli.out": bernoulli_out,
    "bernoulli_.Tensor": bernoulli_,
    "bernoulli_.float": bernoulli_,
    "exponential_": exponential_,
    "multinomial": choose,
    "multinomial.out": choose,
    "native_dropout": native_dropout,
    **{
        f"normal.{given}{out}": normal
        for given in ("Tensor_Tensor", "Tensor_float", "float_Tensor")
        for out in ("", "_out")
    },
    "normal_": normal_,
    "random_": random_from,
    "random_.from": random_from,
    "random_.to": random_to,
    "randperm.generator_out": randperm,
    "rrelu_with_noise": rrelu,
    "rrelu_with_noise.out": rrelu,
    "rrelu_with_noise_": rrelu_,
    "uniform_": uniform_,
}


# For the commonest: the operation, the defaults of the arguments that follow the tensor, and
# whether the operation takes those in reverse.
FILLS: dict[str, tuple[Operation, tuple[Any, ...], bool]] = {
    "aten::bernoulli_.float": (bernoulli.BERNOULLI, (0.5,), False),
    "aten::exponential_": (EXPONENTIAL, (1.0,), False),
    "aten::normal_": (NORMAL, (0.0, 1.0), True),
    "aten::random_.from": (INTEGERS, (0, None), False),
    "aten::uniform_": (UNIFORM, (0.0, 1.0), False),
}


def draw_of(operator: Any) -> Callable[..., Any] | None:
    return DRAWS.get(operator.name().removeprefix("aten::"))
