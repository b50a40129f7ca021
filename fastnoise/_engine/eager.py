"""A draw into real memory that nothing traces: plan it, take the key, and write."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._keys.source import Key, Kind, Source
from .._torch.tensors import is_dtensor, is_tracked
from .._trace.record import tracers
from . import notes
from .draw import Draw, Part
from .plan import Plan, Window, positions
from .tensors import writable


def fill(draw: Draw) -> Tensor | None:
    """Returns the formula's result, if anything was drawn."""
    if not draw.parts:
        return None
    planned, (tensors, request) = _Planned(draw.parts, draw.source), draw.parts[0]
    if not planned.count:
        if draw.source.batch is not None and tensors and not tensors[0].is_meta:
            draw.source.take(0, [tensors[0].device])  # With more padding, it would be a draw.
        return None
    unscaled = draw.formula and _Planned([Part(tensors, request.unscaled())], draw.source)
    key, out = planned.take(), None
    if draw.kept is not None:
        draw.kept.append(key)
    if draw.formula and unscaled:
        unscaled.write(key)
        out = draw.formula(tensors[0])
        _Planned([Part([out.detach()], request)], draw.source).write(key)
    else:
        planned.write(key)
        if not draw.new:
            increment_version(planned.written)
    if tracers and draw.source.kind != Kind.TAKEN:
        notes.filled(draw.parts, key)
    return out


class _Planned:
    """Whatever can fail does so while this is made, and so before the key is taken."""

    def __init__(self, parts: list[Part], source: Source) -> None:
        operation, scalars, _ = parts[0].request
        self._source = source
        self.count = 0  # The positions that it takes from each key.
        self._devices: list[torch.device] = []
        self._sharded: list[Tensor] = []
        self._cleared: list[Tensor] = []
        windows = [
            window
            for part in parts
            for tensor in part.tensors
            for window in self._add(tensor, part)
        ]
        self.written = [window.tensor for window in windows] + self._sharded
        self._plan = Plan(operation, scalars, windows, source.by_row)
        for _, request in parts if self.count else ():
            if any(each is not None for each in request.operands_to_validate()):
                request.with_operands(_local).check_values()

    def _add(self, tensor: Tensor, part: Part) -> list[Window]:
        operation, scalars, operands = part.request
        if not (is_skipped := part.is_skipped()):
            writable(tensor)
            if not operation.reads_output and is_tracked(tensor):
                self._cleared.append(tensor)
        if is_skipped or tensor.is_meta or not tensor.numel():
            operation.constants(scalars, tensor.dtype)  # Bad arguments are bad at any size.
        if tensor.is_meta or not tensor.numel():
            return []
        window = Window(tensor, self.count, operands)
        self.count += positions(tensor) // self._source.key_count
        if tensor.device not in self._devices:
            self._devices.append(tensor.device)
        if is_skipped:
            return []
        if not is_dtensor(tensor):
            return [window.in_table(self._source.leading())]
        from . import dtensor

        self._sharded.append(tensor)
        return dtensor.shards(window, self._source.leading(), operation.operands)

    def take(self) -> Key:
        if not self._sharded:
            return self._source.take(self.count, self._devices)
        from . import dtensor

        return dtensor.take(self._source, self.count, self._devices, self._sharded)

    def write(self, key: Key) -> None:
        for tensor in self._cleared:
            tensor.zero_()  # Tells autograd that the old values no longer matter.
        self._plan.run(key)


def _local(tensor: Any) -> Tensor:
    return cast(Tensor, tensor.to_local() if is_dtensor(tensor) else tensor)
