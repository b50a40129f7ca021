"""A module's own table of parameters, calls that pass a subclass by, and counts of writes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .names import needs, private

# Inside it, a tensor subclass's __torch_function__ is not called.
as_plain_tensors = private("torch._C:DisableTorchFunctionSubclass", "perturbed")
_PLAIN = {torch.Tensor, torch.nn.Parameter}


def own_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Its parameters, buffers and attributes that are plain tensors, with their names.

    The public methods for the first two take ten times as long.
    """
    everything = *module._parameters.items(), *module._buffers.items(), *vars(module).items()
    return [each for each in everything if type(each[1]) in _PLAIN]  # type: ignore[misc]


@needs("perturbed", "torch._C._autograd:_unsafe_set_version_counter")
def shift_versions(tensors: list[torch.Tensor], by: int) -> None:
    """Adds to autograd's count of the writes to each. Tensors that share a count add once."""
    counted = tuple(each for each in tensors if not each.is_inference())
    versions = tuple((each._version + by) % 2**32 for each in counted)
    torch._C._autograd._unsafe_set_version_counter(counted, versions)


def was_written(tensor: torch.Tensor) -> bool:
    """Since it was made, and also through a view or through what `detach` gave."""
    return tensor._version > 0


class _Watched(dict[str, Any]):
    on_swap: Callable[[str, Any], None]

    def __setitem__(self, name: str, parameter: Any) -> None:
        self.on_swap(name, parameter)
        super().__setitem__(name, parameter)


def watch_swaps(
    undo: contextlib.ExitStack, module: torch.nn.Module, on_swap: Callable[[str, Any], None]
) -> None:
    """Until `undo` closes, `on_swap(name, parameter)` hears of each that the module is given.

    FSDP2 swaps in its gathered parameters without any hook of the module's own being called.
    """
    original = module._parameters
    module._parameters = watched = _Watched(original)
    watched.on_swap = on_swap

    def restore() -> None:
        original.update(watched)
        module._parameters = original

    undo.callback(restore)
