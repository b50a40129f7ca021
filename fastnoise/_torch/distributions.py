"""What a subclass of torch's distributions needs of its base."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributions import kl

from .names import needs, private

T = TypeVar("T")
Size = torch.Size | list[int] | tuple[int, ...]
_FEATURE, _BASE = "its distributions", "torch.distributions:Distribution"

all_true = private("torch:_is_all_true", "validating scale_diag")  # It also works under vmap.
# The derivative of a Gamma sample by its concentration, which torch's own `rsample` uses.
gamma_slope = private("torch:_standard_gamma_grad", "the gradients of gamma, beta and dirichlet")


@needs(_FEATURE, f"{_BASE}._validate_args")
def start(d: Any, batch: torch.Size, event: torch.Size, validate_args: bool | None) -> bool:
    """`Distribution.__init__` without its checks. Returns whether they are wanted."""
    d._batch_shape, d._event_shape = batch, event
    if validate_args is not None:
        d._validate_args = validate_args
    return bool(d._validate_args)


@needs(_FEATURE, f"{_BASE}._validate_args")
def validates(d: Any) -> bool:
    return bool(d._validate_args)


@needs(_FEATURE, f"{_BASE}._validate_sample")
def validate_sample(d: Any, value: Tensor) -> None:
    if validates(d):
        d._validate_sample(value)


@needs(_FEATURE, f"{_BASE}._extended_shape")
def full_shape(d: Any, sample_shape: Size) -> Any:
    if (
        type(sample_shape) is tuple and not sample_shape and not d._event_shape
    ):  # torch would build three sizes to say so.
        return d._batch_shape
    return d._extended_shape(sample_shape)


@needs(_FEATURE, f"{_BASE}._get_checked_instance")
def blank(d: Any, kind: type[T], instance: Any) -> T:
    """The object for `expand` to fill in."""
    new: T = d._get_checked_instance(kind, instance)
    return new


@needs("the KL divergence of dense covariances", "torch.distributions.kl:_KL_REGISTRY")
def kl_as(kind: type, p: Any, q: Any) -> Any:
    return kl._KL_REGISTRY[kind, kind](p, q)


FACTOR = "_unbroadcasted_scale_tril"  # Where torch's MultivariateNormal keeps its Cholesky factor.
