"""torch's random operators as fastnoise's draws. They run below autograd.

Each takes the source of its key, and then the operator's arguments but its generator. A Refusal
leaves the call to the fallback, which has torch's own errors. NotImplemented leaves it to torch.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._backends.job import working_type
from .._C import is_eager_memory
from .._engine import shortcut
from .._engine.fill import fill
from .._engine.multiply import again
from .._engine.operation import Operation
from .._engine.tensors import check_memory, listed, unshared
from .._errors import Refusal, RefusedTypeError, RefusedValueError
from .._keys.source import TORCH_DEFAULT, Key, Source, on_behalf_of
from .._operations import bernoulli, derived, gamma, multinomial, permutation
from .._operations.as_torch import check_std, resized, result_of_normal, uniform_with
from .._operations.counts import POISSON, TORCH_BINOMIAL
from .._operations.dropout import DROPOUT, MASK
from .._operations.exponential import EXPONENTIAL
from .._operations.integers import integers
from .._operations.normal import NORMAL, SAMPLE
from .._operations.parameters import empty_for, lacks_float64, reduced
from .._operations.uniform import SLOPES
from .._torch.tensors import in_memory
from .._torch.tracing import uncompiled
from .._trace import record


def _fill(
    keys: Source,
    tensor: Tensor,
    operation: Operation,
    *arguments: Any,
    kept: list[Key] | None = None,
) -> Tensor:
    """The tensor counts as new: torch has checked that it may be written, and bumps its version."""
    drawn = fill(tensor, operation, arguments, keys, new=True, kept=kept)
    return tensor if drawn is tensor else tensor.copy_(drawn)


def _in_float64(keys: Source, tensor: Tensor, operation: Operation, *arguments: Any) -> Tensor:
    """A new tensor, for arguments that torch allows and that our kernel for this dtype refuses."""
    unshared(listed(tensor, (*_checks.FLOATING, torch.complex32))[0])
    if in_memory(tensor) and tensor.numel():
        check_memory(tensor)
    record.uncovered("a draw's arguments did not suit its dtype, and were applied afterwards")
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return _fill_wide(keys, tensor, dtype, operation, *arguments)


def _fill_wide(
    keys: Source, like: Tensor, dtype: torch.dtype, operation: Operation, *arguments: Any
) -> Tensor:
    """A new tensor of a dtype that the device may lack."""
    if lacks_float64(like.device):
        like, keys = like.cpu(), on_behalf_of(like.device, keys)
    return _fill(keys, torch.empty_like(like, dtype=dtype), operation, *arguments)


def _untracked(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def normal_(keys: Source, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    try:
        return _fill(keys, tensor, NORMAL, std, mean)
    except Refusal:
        if not std >= 0:
            raise
    shift = complex(mean, mean) if tensor.is_complex() else mean
    return tensor.copy_(_in_float64(keys, tensor, NORMAL, 1.0, 0.0).mul_(std).add_(shift))


def normal(keys: Source, mean: Any, std: Any = 1.0, out: Tensor | None = None) -> Tensor:
    if isinstance(std, Tensor) and not std.is_cpu:  # There fastnoise does not look at the values.
        check_std(std)
    out = result_of_normal(mean, std, out)
    arguments = _untracked(std), _untracked(mean)
    if not out.is_complex():  # There torch adds a real mean only to the real parts.
        with contextlib.suppress(Refusal):
            return _fill(keys, out, NORMAL, *arguments)
    if isinstance(std, Tensor):
        check_std(std)  # torch allows an infinite one, which only the CPU has refused.
        if not out.is_complex():
            return _fill(keys, out, SAMPLE, *arguments)
    elif not std >= 0:
        raise RefusedValueError("torch refuses this")
    z = _in_float64(keys, out, NORMAL, 1.0, 0.0)
    return out.copy_(z.mul_(arguments[0]).add_(arguments[1]))


def uniform_(keys: Source, tensor: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return uniform_with(functools.partial(_fill, keys), tensor, low, high)


def exponential_(keys: Source, tensor: Tensor, rate: float = 1.0) -> Tensor:
    try:
        return _fill(keys, tensor, EXPONENTIAL, rate)
    except Refusal:
        if not rate > 0:
            raise
    return tensor.copy_(_in_float64(keys, tensor, EXPONENTIAL, 1.0).mul_(1 / rate))


def bernoulli_(keys: Source, tensor: Tensor, p: Any = 0.5) -> Tensor:
    if not isinstance(p, Tensor):
        return _fill(keys, tensor, bernoulli.BERNOULLI, p)
    if (operation := bernoulli.BY_DTYPE.get(p.dtype)) is None:
        raise RefusedTypeError("torch refuses this")
    if p.device != tensor.device and not (p.is_cpu and p.dim() == 0):
        p = p.to(tensor.device)
    return _fill(keys, tensor, operation, _untracked(p))


def bernoulli_out(keys: Source, p: Tensor, *, out: Tensor) -> Tensor:
    return bernoulli_(keys, resized(out, p.shape), p)


def random_from(keys: Source, tensor: Tensor, low: int = 0, to: Any = None) -> Tensor:
    if to is None:
        dtype = tensor.dtype
        if dtype in _checks.REAL:
            to = int(2 / torch.finfo(dtype).eps) + 1
        elif dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool):
            to = 2 if dtype == torch.bool else torch.iinfo(dtype).max + 1
        else:
            raise RefusedTypeError("torch refuses this")
    unshared(tensor)  # A real dtype is drawn elsewhere, and copied only after the key is taken.
    drawn = integers(tensor, low, to, keys)
    return tensor if drawn is tensor else tensor.copy_(drawn)


def random_to(keys: Source, tensor: Tensor, to: int) -> Tensor:
    return random_from(keys, tensor, 0, to)


def randperm(keys: Source, n: int, *, out: Tensor) -> Tensor:
    dtype = None if out.dtype == torch.int64 else out.dtype
    resized(out, (_checks.integer("n", n, 0, 2**63 - 1),))
    return out.copy_(permutation.permutation(n, dtype, out.device, keys))


def choose(
    keys: Source,
    weights: Tensor,
    samples: int,
    replacement: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    if weights.dim() not in (1, 2) or samples < 1 or (out is not None and out.dtype != torch.int64):
        raise RefusedValueError("torch refuses this")
    if out is not None:
        resized(out, (*weights.shape[:-1], samples))
    if samples > 1 and not replacement:
        chosen = multinomial.ranking(_untracked(weights), samples, keys)
    else:
        chosen = multinomial.draw(_untracked(weights), samples, replacement, keys)
    return chosen if out is None else out.copy_(chosen)


def multinomial_kernel(general: Callable[..., Any]) -> Callable[..., Any]:
    @uncompiled
    def kernel(weights: Tensor, samples: int, replacement: bool = False, **generator: Any) -> Any:
        is_usual = weights.is_cuda and not (generator or shortcut.low_rank_calls)
        done = multinomial.on_gpu_quickly(weights, samples, replacement) if is_usual else None
        return general(weights, samples, replacement, **generator) if done is None else done

    return kernel


def _checking(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The fallback must not get a bad value, such as an infinite rate, for which torch's CPU kernel
    returns nonsense."""

    def checked(keys: Source, *given: Tensor) -> Tensor:
        if given[0].dtype not in _checks.REAL or given[0].dtype != given[-1].dtype:
            raise RefusedTypeError("torch refuses this")
        try:
            return draw(keys, *map(reduced, given))
        except RefusedValueError as error:
            raise RuntimeError(f"under fastnoise.install, {error}") from None

    return checked


def _new(operation: Operation, keys: Source, *given: Tensor) -> Tensor:
    return fill(empty_for(given), operation, given, keys, new=True)


def variate_kernel(operation: Operation, general: Callable[..., Any]) -> Callable[..., Any]:
    """Hands the usual call straight to the shortcut, since a small draw is mostly Python."""

    @uncompiled
    def kernel(x: Tensor, *generator: Any) -> Any:
        done = None if generator else _quickly(operation, TORCH_DEFAULT, x)
        return general(x, *generator) if done is None else done

    return kernel


def _quickly(operation: Operation, keys: Source, *given: Tensor) -> Any:
    if not (is_eager_memory(given[0]) and given[0].is_contiguous()):
        return None
    return shortcut.attempt(torch.empty_like(given[0]), operation, given, keys, new=True)


standard_gamma: Callable[..., Tensor] = _checking(functools.partial(_new, gamma.TORCH_GAMMA))
poisson: Callable[..., Tensor] = _checking(functools.partial(_new, POISSON))


_binomial = _checking(lambda keys, *given: _new(TORCH_BINOMIAL, keys, *map(_untracked, given)))


def binomial(keys: Source, count: Tensor, prob: Tensor) -> Tensor:
    is_usual = count.shape == prob.shape and count.dtype == prob.dtype
    done = _quickly(TORCH_BINOMIAL, keys, count, prob) if is_usual else None
    return _binomial(keys, count, prob) if done is None else done


@_checking
def dirichlet(keys: Source, concentration: Tensor) -> Tensor:
    return gamma.on_simplex(concentration, concentration.dtype, keys, is_lenient=True)


def _converted(keys: Source, tensor: Tensor, operation: Operation, *arguments: Any) -> Tensor:
    """Draws in the working type if the operation has it, and otherwise in float64."""
    if tensor.dtype in operation.dtypes:
        return _fill(keys, tensor, operation, *arguments)
    unshared(tensor)
    return tensor.copy_(_fill_wide(keys, tensor, operation.dtypes[0], operation, *arguments))


def log_normal_(keys: Source, tensor: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return _converted(keys, listed(tensor, _checks.REAL)[0], derived.LOG_NORMAL, std, mean)


def cauchy_(keys: Source, tensor: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return _converted(keys, listed(tensor, _checks.REAL)[0], derived.CAUCHY, sigma, median)


def geometric_(keys: Source, tensor: Tensor, p: float) -> Tensor:
    listed(tensor, (*_checks.REAL, *_checks.INTEGRAL[:5]))
    return _converted(keys, tensor, derived.GEOMETRIC, p, derived.greatest(tensor.dtype))


def native_dropout(keys: Source, input: Tensor, p: float, train: bool | None) -> Any:
    """The values of `fastnoise.dropout`, and the mask that torch's backward wants."""
    if train is False or input.dtype not in _checks.REAL or not 0 <= p <= 1:
        return NotImplemented
    mask = torch.empty_like(input, dtype=torch.bool)
    if not p:
        return input.clone(), mask.fill_(True)
    if in_memory(input) and input.numel():
        check_memory(input)  # It is read only after the key is taken.
    kept: list[Key] = []
    _fill(keys, mask, MASK, p, kept=kept)
    if kept:
        vars(mask)["fastnoise_key"] = kept  # dropout.py keeps this in place of the mask.
        return again(_untracked(input), DROPOUT, (p,), kept), mask
    # The draw is being traced, and a compiler can fuse this arithmetic.
    noise = mask.to(working_type(input.dtype)) * (1 / (1 - p) if p < 1 else 0)
    return (input * noise).to(input.dtype), mask


def rrelu(
    keys: Source,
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
        raise RefusedTypeError("torch refuses this")
    unshared(noise)
    if out is not None:
        if out.dtype != (dtype := torch.result_type(input, noise)):
            raise RuntimeError(f"out must be {dtype}; got {out.dtype}")
        resized(out, input.shape)
    if lower != upper and noise.dtype == input.dtype:
        _fill(keys, noise, SLOPES, lower, upper, input)
    else:
        slopes = uniform_(keys, torch.empty_like(input), lower, upper)
        noise.copy_(torch.where(input <= 0, slopes, 1))
    if out is None:
        out = input.new_empty(input.shape, dtype=torch.result_type(input, noise))
    torch.mul(_untracked(input), noise, out=_untracked(out))
    return out


def rrelu_(keys: Source, input: Tensor, *args: Any) -> Any:
    return rrelu(keys, input, *args, out=input)  # type: ignore[misc]
