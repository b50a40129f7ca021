"""torch's draws on DTensors.

torch draws each shard alone, so its values depend on the sharding. These calls are caught before
they are taken apart, and each shard gets its part of the whole tensor's noise. The same kernel
also sees a compiler's stand-in tensors, which it only hands on.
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
from .._torch import compilers, dispatcher, modes, tracing
from .._torch.dispatcher import DTENSOR_FACTORY, Kernel
from .._torch.names import missing
from .._torch.tensors import is_dtensor
from .._torch.wrappers import once_imported, replace
from . import dtensors, notices
from .settings import settings
from .stored import keeps_original_values
from .table import Kind, row_of

_PACKAGE = "torch.distributed.tensor"


def kernel(operator: Any, original_kernel: Kernel) -> Kernel:
    row = row_of(operator.name())

    def kernel(dispatch_keys: Any, *args: Any, **kwargs: Any) -> Any:
        original = functools.partial(original_kernel, dispatch_keys, *args, **kwargs)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if tracing.in_compiler():
            compilers.configure_compiler()
        if not any(is_dtensor(each) and not each.is_meta for each in tensors):
            return original()
        if tracing.records_wrappers():  # The graph keeps torch's operator, which later comes here.
            return original()
        dtensors.before_draw(operator, first := next(filter(is_dtensor, tensors)))
        if row.kind is Kind.COMPOSITE:
            return dispatcher.decomposed(operator, *args, **kwargs)
        given = dispatcher.by_name(operator, args, kwargs)
        if keeps_original_values(generator := given.pop("generator", None), first.device):
            return original()
        if row.draw and row.sharded and (generator is None or not tracing.traced()):
            draw = functools.partial(row.draw, of_torch(generator))
            with contextlib.suppress(Refusal):
                result = dispatcher.call(draw, operator, given)
                return original() if result is NotImplemented else result
        if draws(*modes.describe(operator, args, kwargs), args):
            _each_shard_alone(operator, first)
        return original()

    return kernel


def _each_shard_alone(operator: Any, tensor: Tensor) -> None:
    """torch then sets the shards apart through a GPU's generator, as far as it does anywhere."""
    alone = f"this call of {operator} draws each shard of a DTensor alone"
    if settings.match_cpu and not tensor.is_cpu:
        raise RuntimeError(
            f"under fastnoise.install(match_cpu=True), {alone}, and ranks would repeat one"
            " another's noise; draw on the whole tensor, or leave out match_cpu"
        )
    notices.not_reproduced(f"{alone}, so it depends on the devices; draw on the whole tensor")


def _new(original: Any, factory: Any, /, *args: Any, **kwargs: Any) -> Any:
    if factory not in (torch.rand, torch.randn):
        return original(factory, *args, **kwargs)
    tensor = original(torch.empty, *args, **kwargs)
    with torch.no_grad():
        return tensor.uniform_() if factory is torch.rand else tensor.normal_()


def cover_factories(undo: contextlib.ExitStack) -> None:
    """torch.distributed.tensor.rand and randn draw before there is a DTensor."""

    def cover(undo: contextlib.ExitStack) -> None:
        # This runs inside the user's import, so it must not raise.
        if lacking := missing(f"{_PACKAGE}.rand and randn", DTENSOR_FACTORY):
            for name in ("rand", "randn"):
                replace(undo, sys.modules[_PACKAGE], name, lacking)
        else:
            module, name = DTENSOR_FACTORY.split(":")
            replace(undo, sys.modules[module], name, _new)

    once_imported(_PACKAGE, undo, cover)
