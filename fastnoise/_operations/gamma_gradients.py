"""The gradients of Gamma, Beta and Dirichlet samples by their concentrations.

As in torch's `rsample`, a sample moves so that its quantile stays the same. But the derivative is
taken at the value before it was rounded or clamped, and by formulas that hold at any concentration.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._backends.job import working_type
from .._engine.operators import library
from .._engine.operators.shards import on_dtensors
from .._torch import tracing
from .._torch.distributions import gamma_slope
from .._torch.tensors import is_dtensor, is_tracked

_LEAST_CONCENTRATION = 2.0**-100  # A smaller one, or 0, counts as this.
_ALLOWED_BIAS = 1e-3  # Relative to the gradient of the mean. See `_slope_factor`.


def are_needed(parameters: Sequence[Tensor]) -> bool:
    if tracing.transformed():  # vmap hides whether a tensor requires grad.
        return torch.is_grad_enabled()
    return any(is_tracked(each) for each in parameters)


def attach(kind: str, sample: Tensor, unrounded: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """A copy of `sample` that gradients pass through. `kind` is "gamma", "beta" or "dirichlet".

    `unrounded` is the same draw in the working type. A Beta value `x` above 1/2 is held there as
    `x - 1`, since `x` itself lacks the digits of its distance from 1.
    """
    first, second = (_like(sample, each) for each in (parameters[0], parameters[-1]))
    if not tracing.transformed():  # Only an operator keeps its gradient in an exported graph.
        needs_operator = is_dynamo_compiling() or tracing.exporting()
    elif is_dynamo_compiling():  # Dynamo drops a Function's gradient where vmap hides the need.
        needs_operator = not (first.requires_grad or second.requires_grad)
    else:  # torch.func.functionalize refuses an autograd.Function.
        needs_operator = not tracing.allows_functions()
    apply = _reparameterised if needs_operator else _Reparameterised.apply
    unrounded = unrounded.detach()  # It may be `sample`, and Dynamo refuses one tensor twice.
    return apply(sample, first, second if kind == "beta" else None, kind, unrounded)  # type: ignore[no-any-return]


def _like(sample: Any, parameter: Tensor) -> Tensor:
    parameter = parameter.to(sample.device)
    if is_dtensor(sample) and not is_dtensor(parameter):
        parameter = type(sample).from_local(parameter, sample.device_mesh)  # As a replica.
    return parameter.expand(sample.shape)


class _Reparameterised(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(sample: Tensor, first: Tensor, second: Any, kind: str, unrounded: Any) -> Tensor:
        return sample.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        sample, first, second, ctx.kind, unrounded = inputs
        ctx.save_for_backward(sample, first, second, unrounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        real = working_type(grad.dtype)  # Autograd narrows the results again.
        saved: list[Any] = [each if each is None else each.to(real) for each in ctx.saved_tensors]
        sample, a, b, x = saved
        if x is None:  # Graphs from 1.2.0 keep only the sample.
            x = _estimated_beta(sample, a, b, grad.dtype) if ctx.kind == "beta" else sample
        grad, of_a, of_b = grad.to(real), None, None
        if ctx.kind == "gamma":
            of_a = _by_shard(_gamma_gradient, x, sample, a, grad)
        elif ctx.kind == "dirichlet":
            total = a.sum(-1, keepdim=True).expand(a.shape)
            of_a = _by_shard(_dirichlet_gradient, x, sample, a, total, _centred(grad, x))
        else:
            if ctx.needs_input_grad[1]:
                of_a = _by_shard(_beta_gradient, x, sample, a, b, grad)
            if ctx.needs_input_grad[2]:  # 1 - x is a Beta value with the concentrations swapped.
                of_b = _by_shard(_beta_gradient, -x, sample, b, a, -grad)
        return None, of_a, of_b, None, None


_reparameterised = library.define(
    "reparameterised(Tensor sample, Tensor first, Tensor? second, str kind, Tensor? unrounded=None)"
    " -> Tensor",
    lambda sample, *_: sample.clone(),
    lambda sample, *_: torch.empty_like(sample),
)
torch.library.register_autograd(
    _reparameterised,
    _Reparameterised.backward,
    setup_context=_Reparameterised.setup_context,
    lib=library.LIBRARY,
)


def _batch_reparameterised(info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    batched = (
        library.batch_first(info, each, dim) if isinstance(each, Tensor) else each
        for each, dim in zip(args, dims, strict=True)
    )
    return _reparameterised(*batched), 0


library.register_vmap(_reparameterised, _batch_reparameterised)

# torch cannot trace its own `gamma_slope` with symbolic sizes.
_gamma_slope_of_any_size = library.define(
    "gamma_slope(Tensor concentration, Tensor sample) -> Tensor",
    lambda concentration, sample: gamma_slope(concentration, sample).contiguous(),
    lambda _, sample: sample.new_empty(sample.shape),
)


def _by_shard(function: Callable[..., Tensor], *tensors: Any) -> Any:
    """Applies a function of each element. torch has no rule for `gamma_slope` on DTensors."""
    if not is_dtensor(first := tensors[0]):
        return function(*tensors)
    layout = first.device_mesh, first.placements
    local = function(*(each.redistribute(*layout).to_local() for each in tensors))
    return first.from_local(local, *layout, shape=first.shape, stride=first.stride())


# In what follows, `x` is an unrounded value and `a` is the concentration that pushes it up. Its
# elasticity is the derivative by log(a) of log(x) for a Gamma value, or of logit(x) for a fraction.
# The order of each product keeps its steps from overflowing where the result does not.


def _gamma_gradient(x: Tensor, sample: Tensor, a: Tensor, grad: Tensor) -> Tensor:
    a = a.clamp_min(_LEAST_CONCENTRATION)
    elasticity = _next_gamma_slope(a, x) + (a + 1).digamma() - _log(x, a)
    return _slope_factor(x, sample, a / elasticity) / a * grad * elasticity


def _beta_gradient(signed: Tensor, sample: Tensor, a: Tensor, b: Tensor, grad: Tensor) -> Tensor:
    a, b, distance = (
        a.clamp_min(_LEAST_CONCENTRATION),
        b.clamp_min(_LEAST_CONCENTRATION),
        signed.abs(),
    )
    total = _finite(a + b)
    elasticity = _beta_elasticity(from_signed(signed), a, total)
    of_mean = (a / total) * (b / total) / elasticity
    factor = _slope_factor(distance * (1 - distance), sample * (1 - sample), of_mean)
    return factor / a * grad * elasticity


def _dirichlet_gradient(
    x: Tensor, sample: Tensor, a: Tensor, total: Tensor, centred_grad: Tensor
) -> Tensor:
    """An element moves as a Beta value does, and the others of its row make room in proportion."""
    a, total = a.clamp_min(_LEAST_CONCENTRATION), _finite(total.clamp_min(_LEAST_CONCENTRATION))
    elasticity = _beta_elasticity(x, a, total)
    return _slope_factor(x, sample, a / total / elasticity) / a * centred_grad * elasticity


def _centred(grad: Tensor, x: Tensor) -> Tensor:
    """`grad` less its mean along each row, weighted by `x`.

    Shifting a row of `grad` changes nothing, so the entry of an `x` above 1/2 is made 0 first. That
    `x` then drops out of the sum, and with it its rounding error, which may exceed all the rest.
    """
    grad = grad - grad.where(x > 0.5, 0).sum(-1, keepdim=True)
    return grad - (x * grad).sum(-1, keepdim=True)


def _next_gamma_slope(a: Tensor, x: Tensor) -> Tensor:
    """dx/da for a Gamma value with the concentration `a + 1`.

    torch's approximation is up to 5% off for small concentrations. The recurrence between the
    distribution functions for `a` and `a + 1` lets the formulas here use it only above 1.
    """
    # On a GPU it overflows for a huge concentration, where only x / a matters.
    scale = (1e6 / a).clamp_max(1)
    slope = _gamma_slope_of_any_size if isinstance(x.numel(), torch.SymInt) else gamma_slope
    return slope(a * scale + 1, x * scale)  # type: ignore[no-any-return]


def _beta_elasticity(x: Tensor, a: Tensor, total: Tensor) -> Tensor:
    """The mean of the Gamma elasticity at `x * s`, over an `s` that is Gamma(total).

    That holds because `x * s` is Gamma(a), and `s` is independent of `x`. The mean of log(s) is
    digamma(total). The mean of a slope is `total` times that of slope / s, over Gamma(total + 1).
    There two points suffice: the logarithm's mean, spread and skew fix them and their weights.
    """
    log_mean, variance = (total + 1).digamma(), (total + 1).polygamma(1)
    skew = -variance / 2  # The third central moment is close to -variance^2.
    spread = (variance + skew * skew).sqrt()
    centre, elasticity = log_mean.exp(), (a + 1).digamma() - (log_mean - 1 / total) - _log(x, a)
    for step in (-spread, spread):
        s, weight = centre * (skew + step).exp(), (1 - skew / step) / 2
        elasticity = elasticity + weight * total / s * _next_gamma_slope(a, x * s)
    return elasticity


def _log(x: Tensor, a: Tensor) -> Tensor:
    """log(x), or where `x` has underflowed, the mean logarithm of all the values that do so."""
    tiny = torch.finfo(x.dtype).tiny
    return x.clamp_min(tiny).log() - (x <= tiny) / a


def _slope_factor(unrounded: Tensor, rounded: Tensor, of_mean: Tensor) -> Tensor:
    """What turns the derivative of a logarithm or a logit into that of the value: x or x * (1 - x).

    From the unrounded value, it makes the gradient of the mean exact. From the rounded one, it
    makes that of the logarithm exact, since autograd divides by the same. They are far apart only
    for a value that was clamped or nearly so. The result is the second, as far as that biases the
    mean by no more than is allowed. `of_mean` is the factor that would give the mean's gradient.
    """
    unrounded = unrounded.where(unrounded > torch.finfo(unrounded.dtype).tiny, 0)
    slack = _ALLOWED_BIAS * of_mean
    return rounded.clamp(unrounded - slack, unrounded + slack)


def _finite(total: Tensor) -> Tensor:
    return total.clamp_max(torch.finfo(total.dtype).max / 2)


def from_signed(signed: Tensor) -> Tensor:
    """Beta values, from the form in which those above 1/2 are held as `x - 1`, and 1 as -0."""
    return torch.where(signed.signbit(), 1 + signed, signed)


def _estimated_beta(sample: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Stands in for the unrounded values. One that was clamped below 1 gets a typical distance."""
    step = torch.finfo(dtype).eps / 2
    typical = torch.minimum(1.5 * step * b / (b + 1), b / (a + b).clamp_min(_LEAST_CONCENTRATION))
    return torch.where(sample >= 1 - step, -typical, torch.where(sample > 0.5, sample - 1, sample))


on_dtensors(_reparameterised)(lambda sample, *_: sample.clone())
