"""What the distributions share: the draw, its gradient, and their arguments and pickles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._engine.fill import fill
from .._keys.source import Generators, source
from .._operations.normal import SAMPLE
from .._torch.tensors import is_tracked
from .._torch.tracing import transformed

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
        source((generator, None, 0))
    if dtype is not None and dtype not in _checks.REAL:
        raise TypeError(f"dtype must be float16, bfloat16, float32 or float64; got {dtype!r}")


def differentiated(tensor: Tensor) -> bool:
    """Whether a derivative may be taken with respect to `tensor`, in any mode."""
    # Under vmap inside grad, or grad inside grad, a tensor does not know.
    return is_tracked(tensor) or bool(transformed())


def empty(shape: Sequence[int], loc: Tensor, scale: Tensor) -> Tensor:
    """Room for a sample, with the dtype and device of `loc + scale`."""
    like = scale if loc.is_cpu and not loc.dim() else loc
    if loc.dtype is scale.dtype:
        return like.new_empty(size=shape)  # torch parses this form most quickly.
    return like.new_empty(shape, dtype=torch.promote_types(loc.dtype, scale.dtype))


def reparameterised(
    out: Tensor, loc: Tensor, scale: Tensor, values: tuple[Any, Any], generator: Generators
) -> Tensor:
    """A sample with the derivatives of `loc + scale * z`, in room that came from `empty`.

    `values` are the scale and the loc as the kernel is to see them.
    """

    def formula(z: Tensor) -> Tensor:
        x = z.mul(scale).add(loc)  # One addcmul would have a dearer backward.
        return (x if x.dtype is z.dtype else x.to(z.dtype)).contiguous()

    keys = generator, None, 0
    if differentiated(scale):
        return fill(out, SAMPLE, values, keys, new=True, formula=formula)
    if not differentiated(loc):
        return fill(out, SAMPLE, values, keys, new=True)
    fill(out.copy_(loc).detach(), SAMPLE, values, keys)  # Autograd records only the copy.
    return out
