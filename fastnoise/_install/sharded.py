"""torch's draws on DTensors.

torch draws each shard alone, and sets the shards apart through a GPU's generator. Under `install`
that would give every shard the same noise, so these calls are caught before they are taken apart.
"""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor

from .._patch import strict
from .._torch import dispatcher, modes, tracing
from .._torch.dispatcher import Kernel
from .._torch.tensors import is_dtensor
from . import draws, notices
from .keys import keyed
from .seeding import replace
from .startup.sitecustomize import after_import
from .table import Kind, kind_of

_WHOLE = (
    *(draws.normal_, draws.normal, draws.uniform_, draws.exponential_, draws.bernoulli_),
    *(draws.random_from, draws.random_to, draws.native_dropout, draws.choose),
)


def kernel(operator: Any, torchs: Kernel) -> Kernel:
    draw, composite = draws.draw_of(operator), kind_of(operator.name()) is Kind.COMPOSITE

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not any(is_dtensor(each) and not each.is_meta for each in tensors):
            return torchs(keys, *args, **kwargs)
        if tracing.eager() or not tracing.traced():
            if composite:
                return dispatcher.decomposed(operator, *args, **kwargs)
            if draw in _WHOLE:
                others = {name: value for name, value in kwargs.items() if name != "generator"}
                with contextlib.suppress(TypeError, ValueError):
                    result = keyed(draw, args, others, kwargs.get("generator"))
                    return torchs(keys, *args, **kwargs) if result is NotImplemented else result
        if strict.draws(*modes.describe(operator, args, kwargs), args):
            notices.not_reproduced(
                f"this call of {operator} draws each shard of a DTensor alone, so the shards do not"
                " equal the whole tensor, and ranks that were seeded alike repeat one another's"
                " noise; draw outside torch.compile, or on the whole tensor"
            )
        return torchs(keys, *args, **kwargs)

    return kernel


def _new(torchs: Any, factory: Any, /, *args: Any, **kwargs: Any) -> Any:
    if factory not in (torch.rand, torch.randn):
        return torchs(factory, *args, **kwargs)
    tensor = torchs(torch.empty, *args, **kwargs)
    with torch.no_grad():
        return tensor.uniform_() if factory is torch.rand else tensor.normal_()


def cover_factories(undo: contextlib.ExitStack) -> None:
    """torch.distributed.tensor.rand and randn draw before there is a DTensor."""
    module, name = dispatcher.DTENSOR_FACTORY

    def cover() -> None:
        replace(undo, sys.modules[module], name, _new)

    if module in sys.modules:
        cover()
    else:  # It takes a second to import.
        undo.callback(after_import([module], cover))
