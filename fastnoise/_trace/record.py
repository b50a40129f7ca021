"""Turns a draw into a line of the trace. Call `draw` only while there are `tracers`."""

import atexit
import functools
import json
import os
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._backends.capture import capture_id
from .._backends.job import Key
from .._torch.checkpoints import recomputation
from .._torch.devices import capturing
from .._torch.stack import users_line
from .._torch.tracing import in_compiler
from . import blocks, files, values
from .values import Parameter, Values
from .writer import Writer

# While a trace is on, it holds the function that the shortcut calls after a draw.
tracers: list[Callable[..., None]] = []
writer: Writer | None = None
_MOST_WORDS = 3 * 2**17  # Of a key for each row. A checksum stands for the rest, to bound a line.
_ON_HOST = {tuple, bytes, type(None)}  # The types that need no copy from a tensor.
UNREAD = "a draw's parameters or outcomes could not be read, as with a DTensor or under vmap"


class Draw(NamedTuple):
    head: str  # The line up to the key.
    key: Key
    outcomes: Values | None
    parameters: Sequence[Parameter]
    dtype: torch.dtype | None
    at: str
    device: str  # Its kind.
    block: blocks.Block | None


# The draws of each capture that is under way, by CUDA's number for it.
captured: dict[int, list[Draw]] = {}


def start(folder: str) -> None:
    global writer
    folder = files.of_this_attempt(folder)
    if writer is not None and writer.folder == folder:
        return
    name = files.inherited(folder)
    is_first = name is None and files.prepare(folder)
    new = Writer(folder, name or files.rank_name())
    if name is None:
        new.open(is_first)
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
    if files.RUN in os.environ:
        uncovered("the program called fastnoise.uninstall(), which ended its trace")
    old, writer = writer, None
    os.environ.pop(files.VARIABLE, None)
    if old is not None:
        old.has_failed = False  # The program has caught any SystemExit.
        old.close()


@atexit.register
def _at_exit() -> None:
    if writer is not None:
        writer.close(is_whole=not hasattr(sys, "last_value"))  # An uncaught exception sets that.


def _after_fork(is_child: bool) -> None:
    if writer is not None:
        place = writer.place()  # The parent too, so that it counts the child.
        if is_child:
            start_in_child(writer.folder, place)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )


def uncovered(message: str) -> None:
    if writer is not None:
        writer.add_uncovered(message)


def draw(
    name: str,
    shape: tuple[int, ...],
    numbers: Sequence[float],
    key: Key,
    device: torch.device | None = None,
    outcomes: Tensor | None = None,
    parameters: Mapping[str, Tensor | float] | None = None,
    dtype: torch.dtype | None = None,
    *,
    is_shared: bool = False,
) -> None:
    """A draw on the CPU needs no `device`. `outcomes` were picked by computed parameters.

    `parameters` are the arguments that change its values and are not among its `numbers`.
    `is_shared` says that ranks may well have the same key, as for a DTensor or a module's weight.
    """
    noted = None if isinstance(key, tuple) else blocks.of_keys(key)
    # A compiled checkpoint does not draw again, and a compiler's own draws are not the program's.
    if recomputation(even_if_replayed=True) or in_compiler():
        return
    head, at = _head(name, shape, tuple(numbers), is_shared), _quoted(users_line())
    block, samples = None, 0
    if noted and noted[0].size > blocks.MOST_IDS:
        uncovered(f"a block with over {blocks.MOST_IDS:,} ids was not recorded sample by sample")
    elif noted:
        block, samples = noted[0], noted[0].size if shape else 0
        head, key = f'{head}"in_block": {noted[1]}, ', cast(Key, ())
    picked = (
        None if outcomes is None else _covered(outcomes, samples, values.read(outcomes, samples))
    )
    found: Sequence[Parameter] = ()
    if parameters:
        found = [
            each
            for each in values.parameters(name, parameters, picked is not None, shape, samples)
            if each.is_number or _covered(parameters[each.name], samples, each.values) is not None
        ]
    if device is None or not capturing(device):
        add(head, key, picked, found, dtype, at, "cpu" if device is None else device.type, block)
    elif captured and (draws := captured.get(capture := capture_id(device)[0])) is not None:
        found = [each._replace(values=values.kept(each.values)) for each in found]
        key, picked, block = values.kept(key), values.kept(picked), block and block.kept(capture)
        draws.append(Draw(head, key, picked, found, dtype, at, device.type, block))


def _covered(tensor: Any, samples: int, read: Values | None) -> Values | None:
    """Returns `read`, after telling the trace if that is not the whole tensor."""
    if read is None:
        uncovered(UNREAD)
    elif tensor.numel() > values.MOST * (samples or 1):
        uncovered(f"a draw's parameters or outcomes were read only up to the {values.MOST:,}th")
    return read


def after_replay(draws: list[Draw]) -> None:
    if writer is not None:
        writer.block = None  # Its ids, seed and step may have changed.
        for each in draws:
            add(*each)


def add(
    head: str,
    key: Key,
    outcomes: Values | None,
    found: Sequence[Parameter],
    dtype: torch.dtype | None,
    at: str,
    device: str,
    block: blocks.Block | None,
) -> None:
    if writer is None:
        return
    read = key, outcomes, *([each.values for each in found] if found else ())
    if _ON_HOST.issuperset(map(type, read)):
        return writer.add_draw(_line(head, key, outcomes, found, dtype, at), device, block)
    key, outcomes = values.on_host(key), values.on_host(outcomes)
    found = [each._replace(values=values.on_host(each.values)) for each in found]
    line = functools.partial(_line, head, key, outcomes, found, dtype, at)
    writer.add_draw(values.when_copied(line, read), device, block)


def _line(
    head: str,
    key: Any,
    outcomes: Values | None,
    found: Sequence[Parameter],
    dtype: torch.dtype | None,
    at: str,
) -> str:
    """The key is a tuple or an array."""
    words = [*key] if isinstance(key, tuple) else key.ravel().view("uint64").tolist()
    if len(words) > _MOST_WORDS:
        words[_MOST_WORDS:] = zlib.crc32(str(words).encode()), 0, 0
    rest = values.fields(found, dtype) if found else _dtype_field(dtype)
    if outcomes is not None:
        rest = f', "outcomes": {values.checksum(outcomes)}{rest}'
    return f'{head}"key": {words}{rest}, "at": {at}}}'


@functools.cache
def _dtype_field(dtype: torch.dtype | None) -> str:
    return values.fields((), dtype)


@functools.lru_cache(maxsize=1024)
def _head(name: str, shape: tuple[int, ...], numbers: tuple[float, ...], is_shared: bool) -> str:
    call = {"draw": name, "shape": shape, "numbers": [*map(values.plain, numbers)]}
    return json.dumps(call)[:-1] + ', "shared": true' * is_shared + ", "


@functools.lru_cache(maxsize=1024)
def _quoted(line: tuple[str, int]) -> str:
    return json.dumps("{}:{}".format(*line))
