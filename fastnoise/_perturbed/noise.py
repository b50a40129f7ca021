"""The noise of one perturbed block, and the operator that adds it to a copy of a weight."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _checks
from .._engine import tensors
from .._engine.operators import library
from .._keys.source import source, taken
from .._keys.tables import from_tensors, send, signed
from .._operations.added import added, scale_for
from .._torch.modules import as_plain_tensors, was_written
from .._torch.tensors import is_dtensor
from .._torch.tracing import transformed
from .guard import Guard

_AS_IT_IS = contextlib.nullcontext()


class Noise(NamedTuple):
    """What one weight gets. The numbers are in tensors, so that compiled code takes new ones."""

    block: "Block"
    key: Tensor  # On the CPU, unless the seed or the offset was on a GPU.
    scale: Tensor  # From `scale_for`.
    shard: Any = None  # Where the noise is to be added to a shard, before FSDP2 casts it.
    real: Any = None  # The weight's own values, once it has been adopted.

    def added_to(self, weight: Tensor) -> Tensor:
        if not is_dynamo_compiling():
            self.block.guard.note_read()
        with as_plain_tensors():
            if self.shard is not None:
                shard: Any = self.shard.fastnoise_noise.added_to(self.shard)
                return _with_gradient(shard.detach().full_tensor().to(weight), weight)
            if is_dtensor(weight):
                return _with_gradient(_run(self.real, self.key, self.scale), weight)
            needs_gradient = torch.is_grad_enabled() and weight.requires_grad
            if is_dynamo_compiling() or needs_gradient or transformed():
                return cast(Tensor, with_noise(weight, self.real, self.key, self.scale))
            # Even with no gradients, a weight's flag chooses how torch multiplies, and so rounds.
            # But autocast would keep its cast of a leaf that requires grad.
            is_flagged = weight.requires_grad and not torch.is_autocast_enabled(weight.device.type)
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
                noisy = self.block.writes.detach()
                noisy.data = _run(self.real, self.key, self.scale)
                return noisy.requires_grad_(is_flagged)

    def for_gathered(self, shard: Tensor, gathered: Tensor) -> "Noise":
        """For the parameter that FSDP2 has gathered from this one."""
        if gathered.dtype == shard.dtype:
            return self
        if is_dtensor(gathered):
            raise RuntimeError(
                "fastnoise.perturbed cannot reach a tensor-parallel weight that FSDP2 casts to"
                f" {gathered.dtype}; keep the weights in that dtype"
            )
        return self._replace(shard=shard)


class Block:
    """Whatever can be wrong with the arguments raises here."""

    def __init__(
        self, sigma: Any, alpha: Any, seed: Any, offset: Any, weights: list[Any], starts: list[int]
    ) -> None:
        keys = source((None, _required(seed), offset))
        given = {"sigma": sigma, "alpha": alpha}
        if keys.by_row or any(isinstance(each, Tensor) and each.dim() for each in given.values()):
            raise ValueError(
                "sigma, alpha, seed and offset must be numbers, or tensors with no dimensions"
            )
        for name, each in given.items():
            if isinstance(each, Tensor):
                tensors.operand(name, each, [])
        dtypes = [each.dtype for each in tensors.listed(weights, _checks.FLOATING)]
        scales = {dtype: scale_for(dtype, sigma, alpha) for dtype in set(dtypes)}
        self._scales = [scales[dtype] for dtype in dtypes]
        if keys.has_tensors():
            device = next(each.device for each in (keys.seed, keys.offset) if _is_on_device(each))
            first = from_tensors(keys.seed, keys.offset, starts[-1], [device])
        else:
            _checks.window(keys.offset, starts[-1])
            first = torch.tensor([signed(keys.seed), 0, signed(keys.offset)], device="cpu")
        steps = torch.tensor([(0, 0, start) for start in starts[:-1]], device="cpu")
        table = first + send(first.new_empty(steps.shape), steps)
        # Not views, whose offsets compiled code would depend on.
        self._keys = cast(tuple[Tensor, ...], cast(Any, torch).unbind_copy(table))
        self.adopted: list[Callable[[], None]] = []  # Each gives a tensor its own class back.
        self.kept: dict[int, Tensor] = {}  # Noisy weights whose addresses have been given out.
        # The noisy copies share this tensor's count of writes, and so do their views.
        with torch.inference_mode(False):
            self.writes = torch.empty(0, device="cpu")
        self.guard = Guard(weights)
        _guards.update((key.data_ptr(), self.guard) for key in self._keys)

    def noises(self) -> list[Noise]:
        """One for each weight."""
        return [Noise(self, *each) for each in zip(self._keys, self._scales, strict=True)]

    def close(self) -> None:
        self.kept.clear()
        while self.adopted:
            self.adopted.pop()()
        for key in self._keys:
            del _guards[key.data_ptr()]
        self.guard.close()
        if was_written(self.writes):
            raise RuntimeError(
                "inside fastnoise.perturbed a weight cannot be written, and a write to a view or a"
                " slice of one was lost; update it after the block"
            )


# By the address of each key of an open block, since compiled code passes on only tensors.
_guards: dict[int, Guard] = {}


def _required(seed: Any) -> Any:
    return _checks.word("seed", seed) if seed is None else seed


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _run(weight: Tensor, key: Tensor, scale: Tensor) -> Tensor:
    if guard := _guards.get(key.data_ptr()):
        guard.follow_checkpoints()
    words: Any = (
        tuple(word % 2**64 for word in key.tolist()) if key.is_cpu else key.to(weight.device)
    )
    return added(weight, scale, taken(words))


def _with_gradient(noisy: Tensor, weight: Tensor) -> Tensor:
    return noisy + (weight - weight.detach()) if torch.is_grad_enabled() else noisy


# `weight` is there only for its gradient.
with_noise = library.define(
    "with_noise(Tensor weight, Tensor real, Tensor key, Tensor scale) -> Tensor",
    lambda _weight, *rest: _run(*rest),
    lambda weight, *_: torch.empty_like(weight),
    twin=False,
)
torch.library.register_autograd(
    with_noise, lambda _, grad: (grad, None, None, None), lib=library.LIBRARY
)
