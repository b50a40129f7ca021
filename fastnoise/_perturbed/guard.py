"""Refuses a backward pass that would read other weights than its forward pass did.

That is so if only one of the two runs inside the block, and the backward pass reads the parameter
itself again: from a saved tensor, from a Function's `ctx`, or by recomputing a checkpoint.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch import backward, checkpoints
from .._torch.modules import shift_versions

_blocks = itertools.count()


class Guard:
    """Lasts from the start of a block until `close`."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._is_open, self._first_node = True, backward.next_node_number()
        self._thread, self._outer_pass = threading.get_ident(), checkpoints.backward_pass()
        # A checkpoint or a Function round the whole block has to enter it again by itself.
        for owner, _ in checkpoints.unfinished():
            checkpoints.notes(owner)[self] = None
        # Each block shows other versions of the weights, as if it had written them. So torch
        # refuses a weight that was saved on the other side, and caches by version miss.
        self._weights, self._shift = weights, 2**20 * (1 + next(_blocks) % 4095)
        shift_versions(weights, self._shift)

    def close(self) -> None:
        shift_versions(self._weights, -self._shift)
        self._is_open, self._weights = False, []

    def note_read(self) -> None:
        """Call it when eager code reads a weight."""
        if torch.is_grad_enabled():
            if threading.get_ident() != self._thread:
                self._first_node = 0  # That thread's nodes have numbers of their own.
        elif not torch.is_inference_mode_enabled():  # A Function may keep the weight in its `ctx`.
            for owner in self._new_readers(checkpoint=False):
                owner.register_prehook(lambda _: self._require_open("an autograd.Function"))

    def follow_checkpoints(self) -> None:
        """Call it before a noisy weight is made."""
        is_new_pass = checkpoints.backward_pass() not in (-1, self._outer_pass)
        if is_new_pass and not self._forward_ran_inside():
            raise RuntimeError(
                "this backward pass would read a noisy weight, but its forward pass ran before"
                " fastnoise.perturbed began; call backward outside the block"
            )
        for owner in self._new_readers(checkpoint=True):
            checkpoints.wrap_recomputation(owner, self._while_open)

    def _new_readers(self, checkpoint: bool) -> list[Any]:
        """The checkpoints, or else the Functions, round this call. Each is given only once."""
        owners = [
            owner
            for owner, is_checkpoint in checkpoints.unfinished()
            if is_checkpoint == checkpoint and self not in checkpoints.notes(owner)
        ]
        for owner in owners:
            checkpoints.notes(owner)[self] = None
        return owners

    def _forward_ran_inside(self) -> bool:
        if found := checkpoints.recomputation(even_if_replayed=True):
            return self in checkpoints.notes(found.owner)
        if (node := checkpoints.current_node()) is None or self in checkpoints.notes(node):
            return True
        return bool(checkpoints.node_number(node) >= self._first_node)

    def _while_open(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def recompute(*args: Any, **kwargs: Any) -> Any:
            self._require_open("a checkpoint")
            return function(*args, **kwargs)

        return recompute

    def _require_open(self, reader: str) -> None:
        if not self._is_open:
            raise RuntimeError(
                f"{reader} that read a weight inside fastnoise.perturbed could now read it without"
                " its noise; call backward inside the block"
            )
