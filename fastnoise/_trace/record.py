"""Turns a draw into a line of the trace. Call `draw` only while there are `tracers`."""

import contextlib
import functools
import json
import math
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._backends.capture import capture_id, lasting, outside_capture
from .._backends.job import Key
from .._torch.checkpoints import recomputation
from .._torch.devices import capturing
from .._torch.stack import users_line
from .._torch.tensors import in_memory
from .._torch.tracing import eager, in_compiler, unwatched
from . import files
from .writer import Later, Writer

# While a trace is on, it holds the function that the shortcut calls after a draw.
tracers: list[Callable[..., None]] = []
writer: Writer | None = None
_MOST_OUTCOMES = 2**16  # A draw's checksum covers its first results, up to this many.


class Draw(NamedTuple):
    head: str  # The line up to the key.
    key: Key
    outcomes: Tensor | bytes | None
    at: str
    device: str  # Its kind.


# The draws of each capture that is under way, by CUDA's number for it.
captured: dict[int, list[Draw]] = {}


def start(folder: str) -> None:
    global writer
    if writer is not None and writer.folder == folder:
        return
    name = files.inherited(folder)
    is_first = name is None and files.prepare(folder)
    new = Writer(folder, name or files.rank_name())
    if name is None:
        new.open(is_first)
    new.close_at_exit()
    files.pass_on(folder, new.name())
    writer = new


def start_in_child(folder: str, place: str) -> None:
    global writer
    if writer is not None:
        writer.abandon()
    writer = Writer(folder, place, is_child=True)
    files.pass_on(folder, place)


def stop() -> None:
    global writer
    old, writer = writer, None
    os.environ.pop(files.VARIABLE, None)
    if old is not None:
        if files.RUN in os.environ:
            old.add(
                {"uncovered": "the program called fastnoise.uninstall(), which ended its trace"}
            )
        old.close()


def _after_fork() -> None:
    if writer is not None:
        start_in_child(writer.folder, writer.place())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def draw(
    name: str,
    shape: tuple[int, ...],
    numbers: Sequence[float],
    key: Key,
    device: torch.device | None = None,
    outcomes: Tensor | None = None,
) -> None:
    """A draw on the CPU needs no `device`. `outcomes` were picked by computed parameters."""
    # A compiled checkpoint does not draw again, and a compiler's own draws are not the program's.
    if recomputation() or in_compiler():
        return
    head, at = _head(name, shape, tuple(numbers)), _quoted(users_line())
    values = None if outcomes is None else _readable(outcomes)
    if device is None or not capturing(device):
        add(head, key, values, at, "cpu" if device is None else device.type)
    elif captured and (draws := captured.get(capture_id(device)[0])) is not None:
        draws.append(Draw(head, _kept(key, None), _kept(values, _MOST_OUTCOMES), at, device.type))


def _readable(outcomes: Tensor) -> Tensor | bytes | None:
    return _C.as_doubles(outcomes, _MOST_OUTCOMES) or (outcomes if in_memory(outcomes) else None)


def add(head: str, key: Key, outcomes: Tensor | bytes | None, at: str, device: str) -> None:
    """Also call it for each of a graph's draws, after a replay."""
    if writer is None:
        return
    if isinstance(key, tuple) and (outcomes is None or isinstance(outcomes, bytes)):
        return writer.add_draw(_line(head, key, outcomes, at), device)
    gpus = [each.device for each in (key, outcomes) if isinstance(each, Tensor) and each.is_cuda]
    with contextlib.nullcontext() if eager() else unwatched():
        arrays = _on_host(key, None), _on_host(outcomes, _MOST_OUTCOMES)
    if not gpus:
        return writer.add_draw(_line(head, *arrays, at), device)
    ready = torch.cuda.current_stream(gpus[0]).record_event()
    writer.add_draw(Later(functools.partial(_line, head, *arrays, at), ready), device)


def _line(head: str, key: Any, outcomes: Any, at: str) -> str:
    """The key is a tuple or an array, and the outcomes are an array or the bytes of float64s."""
    words = [*key] if isinstance(key, tuple) else key.view("uint64").tolist()
    if outcomes is None:
        return f'{head}{words}, "at": {at}}}'
    checksum = zlib.crc32(outcomes if isinstance(outcomes, bytes) else outcomes.astype("<f8"))
    return f'{head}{words}, "outcomes": {checksum}, "at": {at}}}'


@functools.lru_cache(maxsize=1024)
def _head(name: str, shape: tuple[int, ...], numbers: tuple[float, ...]) -> str:
    plain = [n if isinstance(n, int) or math.isfinite(n) else str(n) for n in numbers]
    return json.dumps({"draw": name, "shape": shape, "numbers": plain})[:-1] + ', "key": '


@functools.lru_cache(maxsize=1024)
def _quoted(line: tuple[str, int]) -> str:
    return json.dumps("{}:{}".format(*line))


def _on_host(value: Any, most: int | None) -> Any:
    """A tensor's first elements, as an array that a GPU may have yet to fill."""
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.bfloat16:  # NumPy has no such type.
        value = value.detach().reshape(-1)[:most].float()
    if not value.is_cuda:
        is_plain = value.is_cpu and not (value.requires_grad or value.is_neg())
        return value.numpy(force=not is_plain).ravel()[:most]
    value = value.detach().reshape(-1)[:most]
    copy = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True)
    return copy.copy_(value, non_blocking=True).numpy()


def _kept(value: Any, most: int | None) -> Any:
    """During a capture: a copy that each replay refreshes, and that the graph will not reuse."""
    if not isinstance(value, Tensor):
        return value
    with unwatched():
        value = value.detach().reshape(-1)[:most]
        with outside_capture(value.device):
            copy = lasting((len(value),), value.dtype, value.device)
        return copy.copy_(value)
