"""The operator that makes a table of terms, from which a kernel reads a sum's seeds and alphas.

The table is int64, and each row has a seed and the bits of a float64. Row 0 holds the rounding seed
and the scale, and the terms follow it. csrc/ops/sums.h reads it.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from ... import _C
from ..._backends.job import working_type
from ..._errors import RefusedValueError
from ..._keys.source import keyed_device
from ..._keys.tables import send, signed
from ..._torch.devices import assert_later
from ..._torch.tracing import unwatched
from .encoding import float64s, halved, joined
from .library import define, register_vmap

_CPU = torch.device("cpu")


def table(
    targets: list[Tensor],
    sigma: float,
    alpha: float | Tensor,
    rounding_seed: int | Tensor = 0,
    seeds: Sequence[int] | Tensor = (),
    alphas: Sequence[float] | Tensor = (),
) -> Tensor:
    """For a draw into `targets`, whose scale is `alpha * sigma`. Types and shapes are checked."""
    device = keyed_device([_CPU, *[each.device for each in targets]])
    is_wide = all(working_type(each.dtype) == torch.float64 for each in targets)
    like = torch.empty(
        0,
        dtype=torch.float64 if is_wide else torch.float32,
        device=device if device.type == "cuda" else _CPU,
    )
    first = rounding_seed if isinstance(rounding_seed, Tensor) else None
    rest = seeds if isinstance(seeds, Tensor) else None
    words = [0 if first is not None else rounding_seed, *(seeds if rest is None else ())]
    floats = [
        each.detach() if isinstance(each, Tensor) else float64s(numbers)
        for each, numbers in ((sigma, [sigma]), (alpha, [alpha]), (alphas, alphas))
    ]
    return cast(Tensor, _terms(like, halved(*words), first, rest, *floats))


def columns(table: Tensor) -> dict[str, Tensor]:
    """For a trace, which reads values as float64s. So a sum's seeds come in halves."""
    with unwatched():
        alphas = table.view(torch.float64)[:, 1]
        if len(table) == 1:  # An add, whose tensors must broadcast to its target.
            return {"scale": alphas[0], "rounding_seed": table[0, 0]}
        return {"seeds": table.view(torch.int32)[:, :2], "alphas": alphas}


def _make(like: Tensor, halves: list[int], *given: Any) -> Tensor:
    """The table lies on the device of `like`, and its numbers must fit the dtype of `like`.

    `halves` has the rounding seed and then the seeds. A tensor of either takes its place.
    """
    if like.is_cpu:
        given = tuple(each if each is None else each.cpu() for each in given)
    rounding_seed, seeds, sigma, alpha, alphas = given
    words = torch.tensor([signed(each) for each in joined(halves)], device="cpu")
    scale, alphas = _C.exactly(lambda: (alpha.double() * sigma.item(), alphas.double()), ())
    _check("alpha" if sigma.item() == 1 else "alpha * sigma", scale, like.dtype)
    _check("each of alphas", alphas, like.dtype)
    pieces = [
        words[:1] if rounding_seed is None else rounding_seed.reshape(1),
        words[1:] if seeds is None else seeds,
        scale.reshape(1).view(torch.int64),
        alphas.contiguous().view(torch.int64),
    ]
    if not all(each.is_cpu for each in pieces):
        pieces = [_moved(each, like.device) for each in pieces]
    return _moved(torch.cat(pieces).view(2, -1).t().contiguous(), like.device)


def _check(name: str, values: Tensor, dtype: torch.dtype) -> None:
    if values.numel():
        fits = values.abs() <= torch.finfo(dtype).max
        rule = f"{name} must be finite, and within the range of {dtype}"
        if not values.is_cpu:
            assert_later(fits.all(), f"fastnoise: {rule}")
        elif not fits.all():
            raise RefusedValueError(f"{rule}; got {values[~fits][0].item()}")


def _moved(words: Tensor, device: torch.device) -> Tensor:
    return words if words.device == device else send(torch.empty_like(words, device=device), words)


def _refuse_vmap(*_: Any) -> NoReturn:
    raise RuntimeError(
        "vmap cannot batch an alpha or a seed; give add_normal_ a tensor sigma, or call it for each"
        " member"
    )


_terms = define(
    "terms(Tensor like, SymInt[] halves, Tensor? rounding_seed, Tensor? seeds, Tensor sigma,"
    " Tensor alpha, Tensor alphas) -> Tensor",
    _make,
    lambda like, *given: like.new_empty((1 + given[-1].shape[0], 2), dtype=torch.int64),
    twin=False,  # Each new seed would need a new graph.
)
register_vmap(_terms, _refuse_vmap)
