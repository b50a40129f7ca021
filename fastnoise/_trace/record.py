"""Turns a draw into a line of the trace. Call `draw` only while there are `tracers`."""

import functools
import json
import math
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends.capture import capture_id, lasting, outside_capture
from .._backends.job import Key
from .._torch.checkpoints import recomputation
from .._torch.devices import capturing
from .._torch.stack import users_line
from .._torch.tracing import in_compiler, unwatched
from . import files
from .writer import Writer

# While a trace is on, it holds the function that the shortcut calls after a draw.
tracers: list[Callable[..., None]] = []
writer: Writer | None = None
_MOST_OUTCOMES = 2**16  # A draw's checksum covers its first results, up to this many.


class Draw(NamedTuple):
    head: str  # The line up to the key.
    key: Key
    outcomes: Tensor | None
    at: str


# The draws of each capture that is under way, by CUDA's number for it.
captured: dict[int, list[Draw]] = {}


def start(folder: str) -> None:
    global writer
    if writer is not None and writer.folder == folder:
        return
    if (name := files.inherited(folder)) is None:
        files.prepare(folder)
    new = Writer(folder, name or files.rank_name())
    if name is None:
        new.open(is_first=True)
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
    if outcomes is not None:
        with unwatched():
            outcomes = outcomes.detach().reshape(-1)[:_MOST_OUTCOMES]
    found = Draw(_head(name, shape, tuple(numbers)), key, outcomes, _quoted(users_line()))
    if device is None or not capturing(device):
        add(found)
    elif captured and (draws := captured.get(capture_id(device)[0])) is not None:
        draws.append(found._replace(key=_kept(key), outcomes=_kept(outcomes)))


def add(draw: Draw) -> None:
    """Also call it for each of a graph's draws, after a replay."""
    head, key, outcomes, at = draw
    if writer is None:
        return
    if outcomes is None and isinstance(key, tuple):
        return writer.add_draw(lambda: f'{head}[{key[0]}, {key[1]}, {key[2]}], "at": {at}}}')
    device = next((x.device for x in (key, outcomes) if isinstance(x, Tensor) and x.is_cuda), None)
    with unwatched():
        copies = _on_host(key), _on_host(outcomes)
    ready = device and torch.cuda.current_stream(device).record_event()
    writer.add_draw(functools.partial(_line, head, *copies, at), ready)


def _line(head: str, key: Key, outcomes: Tensor | None, at: str) -> str:
    with unwatched():
        words = key.flatten().tolist() if isinstance(key, Tensor) else key
        checksum = "" if outcomes is None else zlib.crc32(outcomes.double().numpy().tobytes())
    field = "" if outcomes is None else f' "outcomes": {checksum},'
    return f'{head}{[word % 2**64 for word in words]},{field} "at": {at}}}'


@functools.lru_cache(maxsize=1024)
def _head(name: str, shape: tuple[int, ...], numbers: tuple[float, ...]) -> str:
    plain = [n if isinstance(n, int) or math.isfinite(n) else str(n) for n in numbers]
    return json.dumps({"draw": name, "shape": shape, "numbers": plain})[:-1] + ', "key": '


@functools.lru_cache(maxsize=1024)
def _quoted(line: tuple[str, int]) -> str:
    return json.dumps("{}:{}".format(*line))


def _on_host(value: Any) -> Any:
    """A copy, since the program may change the tensor before its line is written."""
    if not isinstance(value, Tensor):
        return value
    copy = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=value.is_cuda)
    return copy.copy_(value, non_blocking=value.is_cuda)


def _kept(value: Any) -> Any:
    """During a capture: a copy that each replay refreshes, and that the graph will not reuse."""
    if not isinstance(value, Tensor):
        return value
    with unwatched():
        with outside_capture(value.device):
            copy = lasting(tuple(value.shape), value.dtype, value.device)
        return copy.copy_(value)
