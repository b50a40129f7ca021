"""What the distributions share: the draw, its gradient, and their arguments and pickles."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import maybe_get_fake_mode

from . import _checks, _fill, _keys, _ops, _quick, _small, _traced
from ._backends.job import NORMAL
from ._draws import fresh
from ._fill import Operation
from ._keys import Generators

Values = tuple[float | Tensor, float | Tensor]  # loc and scale, as the kernel is to see them.

_STANDARD = Operation(NORMAL, (1.0, 0.0))
_PICKLE_VERSION = 1


class Stored:
    """A distribution's generator and its pickled form."""

    generator: Generators = None

    def __getstate__(self) -> dict[str, Any]:
        # Later releases must go on reading these attributes, the private ones too.
        return {"version": _PICKLE_VERSION, "attributes": self.__dict__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _PICKLE_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was saved in format {state.get('version')!r}, but this"
                f" fastnoise knows only format {_PICKLE_VERSION}; upgrade fastnoise"
            )
        self.__dict__.update(state["attributes"])


def check_options(generator: Generators, dtype: torch.dtype | None) -> None:
    if generator is not None:
        _keys.source(generator, None, 0)
    if dtype is not None and dtype not in _checks.REAL:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64; got {dtype!r}")


def differentiated(tensor: Tensor) -> bool:
    """Whether a derivative may be taken with respect to `tensor`, in any mode."""
    # Under vmap inside grad, or grad inside grad, a tensor does not know.
    return _traced.is_tracked(tensor) or torch._C._are_functorch_transforms_active()


def empty(shape: Sequence[int], loc: Tensor, scale: Tensor) -> Tensor:
    """Room for a sample, with the dtype and device of `loc + scale`."""
    like = scale if loc.is_cpu and not loc.dim() else loc
    return fresh(like.new_empty(shape, dtype=torch.promote_types(loc.dtype, scale.dtype)))


def draw(out: Tensor, loc: float | Tensor, scale: float | Tensor, generator: Generators) -> Tensor:
    """Fills `out`, which comes from `empty`, with `loc + scale * z`."""
    plain = _quick.eager() and type(out) is Tensor
    if plain and _quick.fill_new(out, NORMAL, scale, loc, generator, None, 0):
        return out
    if not plain or _small.sample(out, loc, scale, generator) is None:
        _fill.fill(out, _operation(loc, scale), generator, None, 0)
    return out


def reparameterised(
    out: Tensor, loc: Tensor, scale: Tensor, values: Values, generator: Generators
) -> Tensor:
    """As `draw(out, *values, generator)`, with the derivatives of `loc + scale * z`."""
    if differentiated(scale):
        if loc.device != scale.device:  # One is a 0-d CPU tensor, which addcmul may refuse.
            return recorded(out, lambda z: loc + z * scale, values, generator)
        return recorded(out, lambda z: loc.addcmul(z, scale), values, generator)
    if differentiated(loc):
        out.copy_(loc)  # Only for autograd to record; see `recorded`.
    draw(out.detach(), *values, generator)
    return out


def recorded(
    z: Tensor, formula: Callable[[Tensor], Tensor], values: Values, generator: Generators
) -> Tensor:
    """As `draw(z, *values, generator)`, with the derivatives of `formula` of the same normals.

    torch's arithmetic rounds differently from the kernel's, and from one device to the next. So the
    formula is there only for autograd to record, and the kernel overwrites its values.
    """
    if _quick.eager() and (out := _small.sample(z, *values, generator, formula)) is not None:
        return out
    operation, source = _operation(*values), _keys.source(generator, None, 0)
    _checks.tensors(z, _checks.REAL)
    parameters = {"scale": operation.sigma, "loc": operation.mean}
    for name, value in parameters.items():
        if value is not None:
            _checks.parameter(name, value, [z])
    rows = len(source.generators) if source.by_row else 1
    if source.by_row:
        _checks.rows(rows, z, "sample")
    if z.is_meta or not rows:
        return formula(z)

    if _quick.eager() and (_checks.in_memory(z) or _fill.is_dtensor(z)):
        source = _OneKey(*source)
        _fill._fill_now([z], _STANDARD, source)
        out = formula(z).contiguous()
        _fill._fill_now([out.detach()], operation, source)
        return out
    if not torch.compiler.is_dynamo_compiling():
        _traced._check_now([z], operation, source)
    # A fake tensor takes no real key, even outside its mode.
    mode = None if torch.compiler.is_dynamo_compiling() else maybe_get_fake_mode(z)
    with mode or contextlib.nullcontext():
        key = _traced._key(source, z.numel() // rows, z.device)
    normals, result = (_ops.filled(z, key, 0, *each) for each in (_STANDARD, operation))
    # A copy, since a selective checkpoint may have kept the formula's own result.
    out = formula(normals).clone(memory_format=torch.contiguous_format)
    out.detach().copy_(result)
    return out


class _OneKey(_keys.Source):
    """Takes a key for the first fill, and gives the same one to the next."""

    key: _keys.Key | None = None

    def take(self, count: int, devices: set[torch.device]) -> _keys.Key:
        if self.key is None:
            self.key = super().take(count, devices)
        return self.key


def _operation(loc: float | Tensor, scale: float | Tensor) -> Operation:
    sigma, sigmas = (1.0, scale.detach()) if isinstance(scale, Tensor) else (scale, None)
    mean, means = (0.0, loc.detach()) if isinstance(loc, Tensor) else (loc, None)
    # Trusted, since validate_args decides which values a distribution accepts.
    return Operation(NORMAL, (sigma, mean), sigmas, means, trusted=True)
