"""A module as the target of a draw: its parameters that require grad, in order."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from .._errors import RefusedValueError


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    """By their names. One that is tied to another comes once."""
    for each in sharded(module.modules()):
        each.reshard()  # Otherwise its parameters may be gathered copies, which FSDP throws away.
    found = {name: each for name, each in module.named_parameters() if each.requires_grad}
    if not found:
        raise RefusedValueError(
            f"this {type(module).__name__} has no parameter that requires grad, so nothing would"
            " get noise; call requires_grad_() on those that should"
        )
    return found


def sharded(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that FSDP2 manages. torch.distributed is slow to import."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [each for each in modules if isinstance(each, fsdp.FSDPModule)] if fsdp else []
