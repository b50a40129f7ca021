"""The keys of a per_sample block's draws, as docs/stream.md defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _checks
from ..._backends.capture import capture_id, lasting, outside_capture
from ..._engine.fill import fill
from ..._keys import numbering, tables
from ..._keys.numbering import POSITION_STRIDES, SEED_STRIDES
from ..._keys.source import taken
from ..._operations.integers import INTEGERS
from ..._torch.devices import capturing, raw_stream, upload
from ..._torch.tensors import is_dtensor
from ..._trace import blocks

_LAST_STEP = 2**62 - 1
_in_graphs: list[Tensor] = []  # Copies of ids that a CUDA graph reads. It may outlive its block.


class Keys:
    """It reads no tensor on a GPU from the host, so in a CUDA graph those can change."""

    def __init__(self, ids: Any, seed: Any, step: Any) -> None:
        if isinstance(seed, list | tuple) or _checks.is_array(seed):
            raise TypeError("seed must be one integer; pass each request's own seed in ids")
        self._has_cpu_tensors = any(isinstance(x, Tensor) and x.is_cpu for x in (ids, seed, step))
        self.ids = _checked_ids(ids)
        self._seed = seed if _is_on_gpu(seed) else _checks.word("seed", seed)
        self._step = step if _is_on_gpu(step) else _checks.integer("step", step, 0, _LAST_STEP)
        self.for_trace = blocks.Block(self._seed, self._step, self.ids)
        self._tables: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._read: dict[Any, Tensor] = {}  # Each is read once, in case the program changes it.

    def table(self, number: int, shape: Sequence[int], parts: int, device: torch.device) -> Tensor:
        """For draw `number` of a tensor whose first dimension is the batch. It costs one kernel."""
        leading = numbering.table_for_samples(shape)
        name = leading, len(shape), parts, _queue(device)
        if name not in self._tables:
            first = self._first_table(leading, len(shape) - 1, parts, device)
            self._tables[name] = first, torch.eye(1, 3, dtype=torch.int64, device=device)[0]
        first, to_next = self._tables[name]
        return torch.add(first, to_next, alpha=number)

    def _first_table(
        self, leading: tuple[int, ...], dims: int, parts: int, device: torch.device
    ) -> Tensor:
        """That of draw 0, for samples with `dims` dimensions."""
        if self._has_cpu_tensors and capturing(device):
            raise RuntimeError(
                "a CUDA graph would not see a CPU tensor change between replays; give"
                f" fastnoise.per_sample its ids, seed and step as tensors on {device}"
            )
        table = torch.zeros(*leading, 3, dtype=torch.int64, device=device)
        if (queue := _queue(device)) not in self._read:
            self._read[queue] = self._words(device)
        table[..., :2] = self._read[queue]
        if not leading:
            return table
        # The dimensions of `rows`: the sample, its run of rows, and those of the sample's own.
        rows = table.view(len(self.ids), leading[0] // len(self.ids), *leading[1:], 3)
        if ("ids", queue) not in self._read:
            self._read["ids", queue] = self._ids_on(device)
        rows.movedim(0, -1)[..., 1, :] += self._read["ids", queue]
        for d in range(1, len(leading) + 1):
            if (size := rows.shape[d]) > 1:
                place = dims + 1 - d  # Counted from the last.
                word, stride = (2, POSITION_STRIDES) if place < 3 else (0, SEED_STRIDES)
                steps = torch.arange(size, device=device) * (
                    stride[place % 3] * (parts if word else 1)
                )
                rows.movedim(d, -1)[..., word, :] += steps
        return table

    def _words(self, device: torch.device) -> Tensor:
        """The two random words that the seed and the step name."""
        seed, step = (
            x.to(device) if isinstance(x, Tensor) else x for x in (self._seed, self._step)
        )
        key: Any = seed, 0, 2 * step
        if isinstance(seed, Tensor) or isinstance(step, Tensor):
            key = tables.from_tensors(seed, 2 * step, 2, [device])
        words = torch.empty(2, dtype=torch.int64, device=device)
        return fill(words, INTEGERS, (-(2**63), 2**63), taken(key), new=True)

    def _ids_on(self, device: torch.device) -> Tensor:
        if not self.ids.is_cpu or device.type == "cpu":
            return self.ids.to(device, copy=True)
        if not capturing(device):
            return upload(torch.empty_like(self.ids, device=device), self.ids)
        with outside_capture(device):
            _in_graphs.append(lasting(self.ids.shape, torch.int64, device).copy_(self.ids))
        return _in_graphs[-1]


def _queue(device: torch.device) -> tuple[Any, ...]:
    """Only work that follows in the same stream and the same capture may use a table again."""
    if device.type != "cuda":
        return (device,)
    return device, capture_id(device) if capturing(device) else raw_stream(device.index)


def _is_on_gpu(value: Any) -> bool:
    return (
        isinstance(value, Tensor) and value.numel() == 1 and tables.stays_a_tensor("", value, None)
    )


def _checked_ids(ids: Any) -> Tensor:
    if isinstance(ids, Tensor):
        if ids.dtype != torch.int64 or is_dtensor(ids) or ids.is_meta:
            got = f"a {type(ids).__name__} of {ids.dtype} on {ids.device}"
            raise TypeError(f"ids must be a plain int64 tensor, or a list of integers; got {got}")
        found = ids.clone() if ids.is_cpu else ids
    else:
        array = np.asarray(ids)
        if array.size and array.dtype.kind not in "iu":
            # NumPy makes floats of integers on both sides of 2^63. Anything else raises here.
            given = np.asarray(ids, object)
            words = [_checks.word("each id", each) for each in given.flat]
            array = np.array(words, np.uint64).reshape(given.shape)
        found = torch.from_numpy(array.astype(np.int64))
    if found.dim() != 1 or not len(found):
        raise ValueError(
            f"ids must have one integer for each sample; got the shape {tuple(found.shape)}"
        )
    return found
