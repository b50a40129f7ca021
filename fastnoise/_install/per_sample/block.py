"""An open per_sample block: it numbers the draws, and refuses those that fit no rule."""

import contextvars
import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._backends.capture import capture_id
from ..._keys import numbering
from ..._keys.rewinds import Watch
from ..._keys.source import Kind, Source
from ..._keys.threads import Batch, per_thread
from ..._torch import checkpoints
from ..._torch.devices import capturing
from ..._torch.tracing import unwatched
from ..._trace import blocks, record
from .keys import Keys

T = TypeVar("T")
_MOST_DRAWS = numbering.SEED_STRIDES[0]
# The thread's block again. If the two differ, an asyncio task has waited inside a block.
_of_task: contextvars.ContextVar["Block | None"] = contextvars.ContextVar("block", default=None)
captures_with_draws: set[int] = set()  # CUDA's numbers for those that are under way.


class Block:
    def __init__(self, keys: Keys, batch: Batch, opened_by: object) -> None:
        self._keys, self._batch = keys, batch
        self.opened_by = opened_by  # The frame with the `with` statement.
        self.draws = 0
        self._watch: Watch | None = Watch()

    def open(self) -> None:
        self._mark = object()  # In the notes of each checkpoint that needs no more care.
        for each in checkpoints.unfinished():  # Recomputing these enters the block again anyway.
            checkpoints.notes(each.owner)[self._mark] = None
        self._outer = switch_to(self, tuple(self._batch))

    def close(self) -> None:
        self._watch = self.opened_by = None
        if per_thread.samples is self:
            switch_to(*self._outer)
        elif per_thread.samples is not None:
            switch_to(None, None)
            raise RuntimeError(INTERLEAVED)

    def take(self, batch: Batch, shape: Sequence[int], device: torch.device) -> Tensor:
        """The table of keys for the next draw, as if its batch were its first dimension."""
        self._check_state()
        if 0 in shape and not self._run(batch, shape):  # It is not a draw for these samples.
            leading = Source(Kind.SAMPLES, batch=batch).fitted(shape).leading()
            return torch.zeros(*leading, 3, dtype=torch.int64, device=device)
        moved = self._checked_shape(batch, tuple(shape))
        with unwatched():
            table = self._keys.table(self.draws, moved, batch.parts, device)
        for owner, is_checkpoint in checkpoints.unfinished():
            if is_checkpoint and self._mark not in (notes := checkpoints.notes(owner)):
                notes[self._mark] = notes[Block] = None
                checkpoints.wrap_recomputation(owner, self.resumed)
        if record.tracers:
            blocks.note_keys(table, self._keys.for_trace, self.draws)
        self.draws += 1
        if capturing(device):
            captures_with_draws.add(capture_id(device)[0])
        return table

    def resumed(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, whose every call runs in a copy of this block as it is now."""
        start = copy.copy(self)
        start.opened_by = None
        start._watch = None  # A checkpoint restores torch's generators.

        def wrapper(*args: Any, **kwargs: Any) -> T:
            (block := copy.copy(start)).open()
            try:
                return function(*args, **kwargs)
            finally:
                block.close()

        return wrapper

    def _check_state(self) -> None:
        if _of_task.get() is not self:
            raise RuntimeError(INTERLEAVED)
        if self._watch and not self._watch.allows_draw():
            raise RuntimeError(
                "torch's generator was seeded, rewound or swapped inside fastnoise.per_sample,"
                " whose noise would ignore that; do so outside the block, or give the draw a"
                " generator"
            )
        if self.draws == _MOST_DRAWS:
            raise RuntimeError("a per_sample block can make 2**28 draws; use a new step for more")

    def _run(self, batch: Batch, shape: Sequence[int]) -> int:
        """How many of the batch's entries each sample has, or 0 if the shape fits no rule."""
        if not -len(shape) <= batch.dim < len(shape):
            return 0
        each, left = divmod(shape[batch.dim], len(self._keys.ids) * batch.heads)
        return 0 if left or (each > 1 and not batch.flattened) else each * batch.heads

    def _checked_shape(self, batch: Batch, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns it with the batch first."""
        if not shape:
            return shape
        count = len(self._keys.ids)
        if not (run := self._run(batch, shape)):
            raise RuntimeError(
                f"inside fastnoise.per_sample, a draw has the shape {shape}, but its dimension"
                f" {batch.dim} does not have an entry for each of the {count} ids. Set batch_dim if"
                " the batch is another dimension, or flattened=True if each sample has several"
                " rows. For noise that is no sample's, pass a generator, or draw outside the block"
            )
        moved = batch.first_in(shape)
        sample = run, *moved[1:]
        for d, size in enumerate(sample):
            if size > (most := numbering.longest(sample, d, batch.parts)):
                raise RuntimeError(
                    f"inside fastnoise.per_sample, a draw has the shape {shape}, but where a sample"
                    f" has the size {size} the most is {most}; draw it in parts, or flatten it"
                )
        return moved


INTERLEAVED = (
    "a fastnoise.per_sample block belongs to its thread, but another task or generator has run"
    " inside this one; do not await or yield inside the block"
)


def switch_to(block: Block | None, batch: tuple[Any, ...] | None) -> tuple[Any, Any]:
    """Makes it this thread's block. Returns the arguments that undo that."""
    before = per_thread.samples, per_thread.batch
    per_thread.samples, per_thread.batch = block, batch
    _of_task.set(block)
    return before


if hasattr(os, "register_at_fork"):  # A DataLoader's worker has nothing to do with the batch.
    os.register_at_fork(after_in_child=lambda: switch_to(None, None))
