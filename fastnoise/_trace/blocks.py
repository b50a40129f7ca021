"""Tells a trace which per_sample block a draw belongs to, so that it records ids and not keys."""

import json
import threading
from typing import Any

from torch import Tensor

from . import values
from .writer import Later

MOST_IDS = 2**17  # This bounds a line's length.
_thread = threading.local()


class Block:
    """`seed` and `step` are integers, or tensors that the host does not read, as `ids` may be."""

    def __init__(self, seed: Any, step: Any, ids: Tensor) -> None:
        self._given, self.size = (seed, step, ids), len(ids)
        self._kept: dict[int, Block] = {}

    def kept(self, capture: int) -> "Block":
        """During the capture with this number: a copy that each replay refreshes."""
        if capture not in self._kept:
            self._kept[capture] = Block(*map(values.kept, self._given))
        return self._kept[capture]

    def line(self) -> str | Later:
        seed, step, ids = map(values.on_host, self._given)

        def line() -> str:
            numbers = [each if isinstance(each, int) else each.item() for each in (seed, step)]
            block = {"seed": numbers[0] % 2**64, "step": numbers[1], "ids": ids.tolist()}
            return json.dumps({"block": block})

        return values.when_copied(line, self._given)


def note_keys(table: Tensor, block: Block, number: int) -> None:
    """Call it when the block has made the table of keys for its draw with this number."""
    _thread.noted = table, block, number


def of_keys(key: Any) -> tuple[Block, int] | None:
    """What `note_keys` was told, if `key` is that table, a view of it, or a copy.

    Compiled code runs the operator that makes keys and the one that records a draw in turn, too.
    In between, torch 2.11's Inductor may copy the table into a CUDA graph's memory.
    """
    table, block, number = vars(_thread).pop("noted", (None, None, None))
    is_noted = table is not None and (
        table.data_ptr() == key.data_ptr() or table.shape == key.shape
    )
    return (block, number) if is_noted else None
