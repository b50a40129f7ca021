"""torch's draws under torch.compile.

Left alone, a compiler would give them noise of its own, reorder or drop them, and replay them in a
checkpoint from a GPU's generator. So each becomes an operator that runs once, in its turn, and
makes the very call that eager code makes.
"""

import functools
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.operators import library
from .._keys.source import TORCH_DEFAULT
from .._torch import dispatcher
from . import fused, notices
from .table import row_of


def in_order(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if fused.is_left_to_the_compiler():
        notices.not_reproduced(
            "a draw inside a compiled cond, loop or nested_compile_region gets the compiler's own"
            " noise, which depends on the device; draw before the call, and pass the noise in"
        )
        return NotImplemented
    given = dispatcher.by_name(operator, args, kwargs)
    if given.get("generator") is not None:
        notices.not_reproduced(
            f"{operator} with a torch.Generator may not give compiled code the noise of eager code;"
            " draw outside the compiled function, or pass no generator"
        )
        return NotImplemented
    row = row_of(operator.name())
    if row.draw and row.traced:  # A checkpoint then need keep only the key.
        given.pop("generator", None)
        return dispatcher.call(functools.partial(row.draw, TORCH_DEFAULT), operator, given)
    if dispatcher.results(operator) > 1:
        return dispatcher.decomposed(operator, *args, **kwargs)
    tensors: list[Tensor] = []
    sizes: list[torch.SymInt] = []

    def encode(value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return {"size": len(sizes) - 1}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        return {"torch": str(value).removeprefix("torch.")}  # A dtype, layout or memory format.

    call = json.dumps([str(operator), list(given.items())], default=encode)
    device = given.get("device") or (tensors[0].device if tensors else "cpu")
    is_unbounded = operator.name().startswith("aten::random") and given.get("to") is None
    # Under match_cpu it draws on the host, so a CPU tensor keeps it out of Inductor's CUDA graphs.
    if is_unbounded:
        tensors.append(torch.empty(0, device="cpu"))
    result = _drawn(torch.empty(0, device=device), call, tensors, sizes)
    for name in dispatcher.written(operator):
        target = given[name]
        return (target.resize_(result.shape) if name == "out" else target).copy_(result)
    return result


class _Given(NamedTuple):
    """An argument that the graph passes: one of its tensors, or one of its sizes."""

    is_tensor: bool
    place: int


@functools.lru_cache(maxsize=4096)
def _parsed(call: str) -> tuple[Any, list[Any]]:
    kinds: dict[str, Any] = {
        "tensor": functools.partial(_Given, True),
        "size": functools.partial(_Given, False),
        "device": torch.device,
        "torch": functools.partial(getattr, torch),
    }
    name, items = json.loads(call, object_hook=lambda d: next(kinds[k](v) for k, v in d.items()))
    return functools.reduce(getattr, name.split("."), torch.ops), items


def _filled_in(value: Any, tensors: list[Tensor], sizes: list[int]) -> Any:
    if type(value) is _Given:
        return tensors[value.place] if value.is_tensor else sizes[value.place]
    return [_filled_in(each, tensors, sizes) for each in value] if type(value) is list else value


def _run(_: Tensor, call: str, tensors: list[Tensor], sizes: list[int]) -> Any:
    """The first argument only tells a compiler on which device the call works."""
    operator, items = _parsed(call)
    given = {name: _filled_in(value, tensors, sizes) for name, value in items}
    for written in dispatcher.written(operator):
        given[written] = torch.empty_like(given[written])
    return dispatcher.call(operator, operator, given)


_drawn = library.define_ordered(
    "drawn(Tensor anchor, str call, Tensor[] tensors, SymInt[] sizes) -> Tensor",
    _run,
    _run,  # On fake tensors, torch's operator gives a fake result.
    torch.Tag.nondeterministic_seeded,
)
