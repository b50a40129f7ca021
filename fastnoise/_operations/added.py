"""`add_normal_` into a new tensor, in one pass. `perturbed` makes its noisy weights with it."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _C, _checks
from .._backends.job import working_type
from .._engine.fill import fill
from .._engine.operation import NO_TERMS, TERMS, Operand, Operation
from .._engine.operators import terms
from .._keys.source import Keys
from .bounds import fits
from .normal import ADD

_INPUT = Operand("input")
_BY_NUMBER = Operation(
    "added",
    _checks.REAL,
    lambda scale: (scale,),
    lambda _, scale: (*NO_TERMS, scale),
    (_INPUT,),
    graph_flag=False,
)
_BY_TABLE = Operation(
    "added", _checks.REAL, lambda: (), lambda _: NO_TERMS, (_INPUT, TERMS), graph_flag=True
)


def scale_for(dtype: torch.dtype, sigma: Any, alpha: Any) -> Tensor:
    """The factor that `add_normal_` gives z in this dtype, from numbers or 0-d tensors.

    It is a float64 on the CPU, or a table of terms if one of them lies on a GPU.
    """
    sigma, alpha = (_readable(each) for each in (sigma, alpha))
    size, sign = (1.0 if _is_on_gpu(each) else _number(each) for each in (sigma, alpha))
    ADD.constants(ADD.request((size, sign)).scalars, dtype)  # It raises for bad numbers.
    scale = _C.exactly(_product, (dtype, sigma, alpha))
    if scale.is_cpu:
        fits(working_type(dtype), "alpha * sigma", scale.item())
        return scale
    return terms.table([scale.new_empty(0, dtype=dtype)], 1.0, scale)


def _product(dtype: torch.dtype, sigma: Any, alpha: Any) -> Tensor:
    """It rounds as docs/stream.md says, which differs for a sigma that is a tensor."""
    part, working = math.sqrt(0.5) if dtype.is_complex else 1.0, working_type(dtype)
    if isinstance(alpha, Tensor):
        wide = alpha.double()
    else:
        wide = torch.tensor(float(alpha), dtype=torch.float64, device="cpu")
    if isinstance(sigma, Tensor):
        return ((wide * part).to(working) * sigma.to(working)).double()
    return wide * float(sigma) * part


def _readable(value: Any) -> Any:
    """Only CUDA's devices are sure to have float64, so the host reads any other's tensor."""
    if not isinstance(value, Tensor):
        return value
    return value.detach() if value.is_cuda else value.detach().cpu()


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def added(input: Tensor, scale: Tensor, keys: Keys) -> Tensor:
    """A new tensor with the bits that `add_normal_` would leave in `input`."""
    result = out = torch.empty_like(input)
    if input.is_complex():
        out, input = torch.view_as_real(out), torch.view_as_real(input.resolve_conj())
    if scale.is_cpu:
        fill(out, _BY_NUMBER, (scale.item(), input), keys, new=True)
    else:
        fill(out, _BY_TABLE, (input, scale), keys, new=True)
    return result
