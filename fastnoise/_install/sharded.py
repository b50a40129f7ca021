"""torch's draws on DTensors.

torch draws each shard alone, and sets the shards apart through a GPU's generator. Under `install`
that would give every shard the same noise, so these calls are caught before they are taken apart.
"""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .._errors import Refusal
from .._keys.source import of_torch
from .._operations.as_torch import draws
from .._startup.sitecustomize import after_import
from .._torch import compilers, dispatcher, modes, tracing
from .._torch.dispatcher import DTENSOR_FACTORY, Kernel
from .._torch.names import missing
from .._torch.tensors import is_dtensor
from . import dtensors, notices
from .stored import keeps_original_values
from .table import Kind, row_of
from .wrappers import replace

_PACKAGE = "torch.distributed.tensor"
_EACH_ALONE = (
    "draws each shard of a DTensor alone, so the shards do not equal the whole tensor, and ranks"
    " that were seeded alike repeat one another's noise"
)


def kernel(operator: Any, original_kernel: Kernel) -> Kernel:
    row = row_of(operator.name())

    def kernel(dispatch_keys: Any, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(original_kernel, dispatch_keys, *args, **kwargs)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if tracing.in_compiler():
            compilers.configure_compiler()
        if not any(is_dtensor(each) and not each.is_meta for each in tensors):
            return original()
        if tracing.eager() or not tracing.traced():
            dtensors.before_draw(operator, first := next(filter(is_dtensor, tensors)))
            if row.kind is Kind.COMPOSITE:
                return dispatcher.decomposed(operator, *args, **kwargs)
            given = dispatcher.by_name(operator, args, kwargs)
            generator = given.pop("generator", None)
            if row.draw and row.sharded and not keeps_original_values(generator, first.device):
                draw = functools.partial(row.draw, of_torch(generator))
                with contextlib.suppress(Refusal):
                    result = dispatcher.call(draw, operator, given)
                    return original() if result is NotImplemented else result
        if draws(*modes.describe(operator, args, kwargs), args):
            notices.not_reproduced(
                f"this call of {operator} {_EACH_ALONE}; draw outside torch.compile, or on the"
                " whole tensor"
            )
        return original()

    return kernel


def _new(original: Any, factory: Any, /, *args: Any, **kwargs: Any) -> Any:
    if factory not in (torch.rand, torch.randn):
        return original(factory, *args, **kwargs)
    tensor = original(torch.empty, *args, **kwargs)
    with torch.no_grad():
        return tensor.uniform_() if factory is torch.rand else tensor.normal_()


def cover_factories(undo: contextlib.ExitStack) -> None:
    """torch.distributed.tensor.rand and randn draw before there is a DTensor."""

    def cover() -> None:
        # This runs inside the user's import, so it must not raise.
        if lacking := missing(f"{_PACKAGE}.rand and randn", DTENSOR_FACTORY):
            notices.warn_once(
                f"{lacking.message}. Until then, each of those {_EACH_ALONE}; fill an empty DTensor"
                " in place instead"
            )
        else:
            module, name = DTENSOR_FACTORY.split(":")
            replace(undo, sys.modules[module], name, _new)

    if _PACKAGE in sys.modules:
        cover()
    else:  # It takes a second to import.
        undo.callback(after_import([_PACKAGE], cover))
