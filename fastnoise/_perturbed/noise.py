"""The noise of one perturbed block, and the operator that adds it to a copy of a weight."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _checks
from .._engine import tensors
from .._engine.operators import library
from .._keys.source import source, taken
from .._keys.tables import from_tensors, signed
from .._operations.normal import ADD, added
from .._torch import checkpoints
from .._torch.modules import as_plain_tensors
from .._torch.tensors import is_dtensor


class Noise(NamedTuple):
    """What one weight gets. The numbers are in tensors, so that compiled code takes new ones."""

    block: "Block"
    key: Tensor  # On the CPU, unless the seed or the offset was on a GPU.
    sigma: Tensor
    alpha: Tensor
    shard: Any = None  # Where the noise is to be added to a shard, before FSDP2 casts it.

    def added_to(self, weight: Tensor) -> Tensor:
        with as_plain_tensors():
            if self.shard is not None:
                shard: Any = self._replace(shard=None).added_to(self.shard)
                return _with_gradient(shard.detach().full_tensor().to(weight), weight)
            if is_dtensor(weight):
                return _with_gradient(_run(weight, self.key, self.sigma, self.alpha), weight)
            if is_dynamo_compiling() or torch.is_grad_enabled():
                return cast(Tensor, with_noise(weight, self.key, self.sigma, self.alpha))
            # Even with no gradients, a weight's flag chooses how torch multiplies, and so rounds.
            # But autocast would keep its cast of a leaf that requires grad.
            is_flagged = weight.requires_grad and not torch.is_autocast_enabled(weight.device.type)
            with torch.inference_mode(False):
                return _run(weight, self.key, self.sigma, self.alpha).requires_grad_(is_flagged)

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
        numbers = [1.0 if _is_on_device(each) else _number(each) for each in given.values()]
        scalars = ADD.request(tuple(numbers)).scalars
        for dtype in {each.dtype for each in tensors.listed(weights, ADD.dtypes)}:
            ADD.constants(scalars, dtype)
        self._scales = [
            each.detach()
            if _is_on_device(each)
            else torch.tensor(number, dtype=torch.float64, device="cpu")
            for each, number in zip(given.values(), scalars, strict=True)
        ]
        if keys.has_tensors():
            device = next(each.device for each in (keys.seed, keys.offset) if _is_on_device(each))
            first = from_tensors(keys.seed, keys.offset, starts[-1], [device])
        else:
            _checks.window(keys.offset, starts[-1])
            first = torch.tensor([signed(keys.seed), 0, signed(keys.offset)], device="cpu")
        self._first, self._starts = first, starts
        self.adopted: list[Callable[[], None]] = []  # Each gives a tensor its own class back.
        self.kept: dict[int, Tensor] = {}  # Noisy weights whose addresses have been given out.
        open_blocks.add(self)

    def noise(self, index: int) -> Noise:
        key = self._first.clone()
        key[2] += self._starts[index]
        return Noise(self, key, *self._scales)

    def close(self) -> None:
        open_blocks.discard(self)
        self.kept.clear()
        while self.adopted:
            self.adopted.pop()()

    def while_open(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def recompute(*args: Any, **kwargs: Any) -> Any:
            if self not in open_blocks:
                raise RuntimeError(
                    "a checkpoint that ran inside fastnoise.perturbed would now be recomputed with"
                    " other weights; call backward inside the block"
                )
            return function(*args, **kwargs)

        return recompute


open_blocks: set[Block] = set()


def _required(seed: Any) -> Any:
    return _checks.word("seed", seed) if seed is None else seed


def _is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _run(weight: Tensor, key: Tensor, sigma: Tensor, alpha: Tensor) -> Tensor:
    for owner, is_checkpoint in checkpoints.unfinished():
        for block in list(open_blocks) if is_checkpoint else ():
            if block not in (notes := checkpoints.notes(owner)):
                notes[block] = None
                checkpoints.wrap_recomputation(owner, block.while_open)
    words: Any = (
        tuple(word % 2**64 for word in key.tolist()) if key.is_cpu else key.to(weight.device)
    )
    size, sign = (each.item() if each.is_cpu else each.to(weight.device) for each in (sigma, alpha))
    return added(weight.detach(), size, sign, taken(words))


def _with_gradient(noisy: Tensor, weight: Tensor) -> Tensor:
    return noisy + (weight - weight.detach()) if torch.is_grad_enabled() else noisy


with_noise = library.define(
    "with_noise(Tensor weight, Tensor key, Tensor sigma, Tensor alpha) -> Tensor",
    _run,
    lambda weight, *_: torch.empty_like(weight),
    twin=False,
)
torch.library.register_autograd(
    with_noise, lambda _, grad: (grad, None, None, None), lib=library.LIBRARY
)
