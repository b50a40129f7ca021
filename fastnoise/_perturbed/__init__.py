"""perturbed: a module that computes with noisy weights, while the real ones are never written.

For as long as the block lasts, each parameter has another class, whose every use in an operation
gets a noisy copy instead (weights.py). So it does not matter who holds the parameter, or how.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from .._engine.plan import positions
from .._operations.modules import sharded, trainable
from .._torch import modules
from .._torch.stand_ins import span
from .._torch.tensors import in_memory, is_dtensor
from .._torch.tracing import outside_graph
from . import weights
from .noise import Block, Noise

_on_host = outside_graph("enter fastnoise.perturbed outside the compiled function")


class perturbed:
    """Inside it, `module` computes with the weights that `add_normal_` would give it.

    Those are its parameters that require grad, in order, plus `alpha * sigma * z` from `seed` and
    `offset`. Each noisy weight is made when it is used, and dropped afterwards. The real weights
    cannot be written inside the block, and `state_dict` still gives them.

    >>> layer = torch.nn.Linear(2, 1, bias=False)
    >>> _ = torch.nn.init.ones_(layer.weight)
    >>> with torch.no_grad(), fastnoise.perturbed(layer, 0.1, alpha=-1, seed=12345):
    ...     layer(torch.eye(2)).flatten()
    tensor([0.9084, 1.0894])
    """

    __module__ = "fastnoise"

    @_on_host
    def __init__(
        self,
        module: nn.Module,
        sigma: float | Tensor = 1.0,
        *,
        alpha: float | Tensor = 1.0,
        seed: SupportsIndex,
        offset: SupportsIndex = 0,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module; got {type(module).__name__}")
        self._module, self._arguments = module, (sigma, alpha, seed, offset)
        self._undo = contextlib.ExitStack()

    @_on_host
    def __enter__(self) -> None:
        parameters, parts = trainable(self._module), dict(self._module.named_modules())
        _check_reach(parts, parameters)
        starts = [0, *itertools.accumulate(map(positions, parameters.values()))]
        block = Block(*self._arguments, list(parameters.values()), starts)
        with contextlib.ExitStack() as undo:
            undo.callback(block.close)
            noises = dict(zip(map(id, parameters.values()), block.noises(), strict=True))
            for parameter in sorted(parameters.values(), key=lambda each: -each.nbytes):
                weights.adopt(parameter, noises[id(parameter)])
            _follow_fsdp(undo, sharded(parts.values()), noises)
            weights.keep_out_of_state_dict(undo, parts.values())
            self._undo = undo.pop_all()

    @_on_host
    def __exit__(self, *exception: object) -> None:
        self._undo.close()


def _follow_fsdp(undo: contextlib.ExitStack, roots: list[Any], noises: dict[int, Noise]) -> None:
    """The parameters that FSDP2 gathers get the noise of the shards that they were made from."""

    def on_swap(shards: dict[str, Any], name: str, gathered: Any) -> None:
        if name in shards and not isinstance(gathered, weights.Noisy):
            weights.adopt(gathered, noises[id(shards[name])].for_gathered(shards[name], gathered))

    for each in dict.fromkeys(m for root in roots for m in root.modules()):
        shards = {
            n: p
            for n, p in each.named_parameters(recurse=False, remove_duplicate=False)
            if id(p) in noises
        }
        modules.watch_swaps(undo, each, functools.partial(on_swap, shards))


def _check_reach(parts: dict[str, nn.Module], parameters: dict[str, nn.Parameter]) -> None:
    def refuse(name: str, why: str) -> None:
        raise RuntimeError(
            f"fastnoise.perturbed cannot reach {name or 'the module'}, since {why}; use add_normal_"
            " on a copy of the weights instead"
        )

    fsdp = sys.modules.get("torch.distributed.fsdp")
    for name, each in parts.items():
        if isinstance(each, torch.jit.ScriptModule):
            refuse(name, "TorchScript reads its weights in C++")
        if "make_graphed_callables" in getattr(vars(each).get("forward"), "__qualname__", ""):
            refuse(name, "a CUDA graph reads its weights")
        if fsdp and isinstance(each, fsdp.FullyShardedDataParallel):
            refuse(name, "FullyShardedDataParallel flattens its weights (fully_shard does not)")
    for name, parameter in parameters.items():
        if isinstance(parameter, weights.Noisy):
            refuse(name, "it is perturbed already")
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            refuse(name, "it has no values now, as when it is offloaded or not initialised")
        if not (is_dtensor(parameter) or in_memory(parameter)) or parameter.is_sparse:
            refuse(name, f"it is a {type(parameter).__name__} that is not plain memory")
    spans = sorted(_spans(parts, {id(each) for each in parameters.values()}))
    ends = [(-1, 0, ""), (-1, 0, "")]  # The furthest so far of any tensor, and of a parameter.
    for device, start, end, is_noisy, name in spans:
        if (before := ends[not is_noisy])[0] == device and start < before[1]:
            refuse(
                before[2] if not is_noisy else name, f"{name} and {before[2]} share their memory"
            )
        for kind in range(1 + is_noisy):
            ends[kind] = max(ends[kind], (device, end, name))


def _spans(
    parts: dict[str, nn.Module], noisy: set[int]
) -> Iterator[tuple[int, int, int, bool, str]]:
    """For each tensor: its device's index, its two end addresses, whether it is noisy, its name."""
    seen = set()
    for prefix, each in parts.items():
        for name, tensor in modules.own_tensors(each):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
                    start, path = tensor.data_ptr(), f"{prefix}.{name}".lstrip(".")
                    end = start + _extent(tensor)
                    yield tensor.get_device(), start, end, id(tensor) in noisy, path


def _extent(tensor: Tensor) -> int:
    """The bytes that it spans, which for an expanded tensor are fewer than its `nbytes`."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return span(tensor.shape, tensor.stride(), tensor.dtype)
