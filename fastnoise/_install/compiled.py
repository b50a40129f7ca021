"""torch's draws under torch.compile.

Left alone, a compiler would give them noise of its own, reorder or drop them, and replay them in a
checkpoint from a GPU's generator. So each becomes an operator that runs once, in its turn, and
makes the very call that eager code makes.
"""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from .._keys.default import HIDDEN_KEYS
from .._torch import compilers, dispatcher
from .._torch.tracing import uncompiled
from . import notices
from .table import row_of

# Part of the key of each graph on disk. Change it whenever a draw is traced differently.
TAG = " fastnoise.install 1"


def in_order(operator: Any, *args: Any, **kwargs: Any) -> Any:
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
        return dispatcher.call(functools.partial(row.draw, HIDDEN_KEYS), operator, given)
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
    result = _drawn(torch.empty(0, device=device), call, tensors, sizes)
    for name in dispatcher.written(operator):
        target = given[name]
        return (target.resize_(result.shape) if name == "out" else target).copy_(result)
    return result


def _run(_: Tensor, call: str, tensors: list[Tensor], sizes: list[int]) -> Any:
    """The first argument only tells a compiler on which device the call works."""
    kinds: dict[str, Any] = {
        "tensor": tensors.__getitem__,
        "size": sizes.__getitem__,
        "device": torch.device,
        "torch": functools.partial(getattr, torch),
    }
    name, items = json.loads(call, object_hook=lambda d: next(kinds[k](v) for k, v in d.items()))
    operator, given = functools.reduce(getattr, name.split("."), torch.ops), dict(items)
    for written in dispatcher.written(operator):
        given[written] = torch.empty_like(given[written])
    return dispatcher.call(operator, operator, given)  # type: ignore[arg-type]


def _run_fake(*args: Any) -> Any:
    compilers.require_run_once()
    return _run(*args)


_library = torch.library.Library("fastnoise", "FRAGMENT")
_library.define(
    "drawn(Tensor anchor, str call, Tensor[] tensors, SymInt[] sizes) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded),
)
_library.impl("drawn", uncompiled(_run), dispatcher.EXPLICIT)
torch.library.register_fake("fastnoise::drawn", _run_fake, lib=_library)
_drawn = torch.ops.fastnoise.drawn.default
compilers.run_once(_library, _drawn)
