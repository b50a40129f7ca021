"""Tells the trace what other processes do: how they start, what they hand over and how they end."""

import contextlib
import importlib
import os
import subprocess
import sys
import threading
import weakref
import zlib
from numbers import Integral
from typing import Any

import torch

from .._startup import sitecustomize
from .._torch import deliveries, loaders
from .._torch.tracing import in_compiler
from .._torch.wrappers import replace
from .._trace import files, record

# The methods by which a child hands over a result. `multiprocess` is a copy of `multiprocessing`.
_SENDERS = (
    ("queues", "SimpleQueue", "put"),
    ("queues", "Queue", "put"),
    ("connection", "PipeConnection" if sys.platform == "win32" else "Connection", "send"),
)
_watched: set[str] = set()  # The packages whose senders are wrapped.
# For each DataLoader's iterator that has workers, this process's number of draws when they began.
_iterators: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def watch(undo: contextlib.ExitStack) -> None:
    for fetcher in loaders.fetchers():
        replace(undo, fetcher, "fetch", _fetch)
    replace(undo, deliveries.loader_iterator(), "__init__", _begin_loading)
    replace(undo, deliveries.loader_iterator(), "__next__", _deliver)
    replace(undo, deliveries.loader_iterator(), "_next_index", _take_indices)
    undo.callback(_iterators.clear)
    replace(undo, subprocess.Popen, "__init__", _start_program)
    replace(undo, sys, "exit", _exit)
    replace(undo, os, "_exit", _exit_at_once)
    undo.callback(_watched.clear)
    _watch_senders("multiprocessing", undo)


def _watch_senders(package: str, undo: contextlib.ExitStack) -> None:
    _watched.add(package)
    for module, owner, method in _SENDERS:
        replace(undo, getattr(importlib.import_module(f"{package}.{module}"), owner), method, _send)


def _after_fork() -> None:
    """A program may import `multiprocess` at any time before it forks."""
    if _watched and "multiprocess.queues" in sys.modules and "multiprocess" not in _watched:
        _watch_senders("multiprocess", contextlib.ExitStack())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _send(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if record.writer is not None and record.writer.is_child:
        record.writer.before_message()
    return original(*args, **kwargs)


def _fetch(original: Any, /, *args: Any) -> Any:
    batch = original(*args)
    if record.writer is not None:
        record.writer.end_batch()
    return batch


def _begin_loading(original: Any, iterator: Any, /, loader: Any) -> None:
    original(iterator, loader)
    if record.writer is not None and loader.num_workers:
        _iterators[iterator] = record.writer.draws


def _deliver(original: Any, iterator: Any, /) -> Any:
    """Workers read ahead, so only this shows which of their draws the program has used."""
    batch = original(iterator)
    if record.writer is not None and iterator in _iterators:
        record.writer.add({"delivered": _iterators[iterator]})
    return batch


def _take_indices(original: Any, iterator: Any, /) -> Any:
    """A resumed run that repeats its data may well make the right draws. This shows the fault."""
    taken = original(iterator)
    indices = taken if isinstance(taken, list | tuple) else [taken]
    if record.writer is not None and all(isinstance(each, Integral) for each in indices):
        record.writer.add({"indices": zlib.crc32(str([*map(int, indices)]).encode())})
    return taken


def _start_program(original: Any, popen: Any, /, args: Any, *rest: Any, **kwargs: Any) -> None:
    if record.writer is not None:
        record.writer.name_next_program()
        if files.VARIABLE in (kwargs.get("env") or ()):
            kwargs["env"] = {**kwargs["env"], files.VARIABLE: os.environ[files.VARIABLE]}
    is_one_string = isinstance(args, str | bytes | os.PathLike)
    args = args if is_one_string else list(args)
    original(popen, args, *rest, **kwargs)
    words = os.fsdecode(args).split() if is_one_string else [*map(os.fsdecode, args)]
    if _escapes(words, os.environ if kwargs.get("env") is None else kwargs["env"]):
        record.uncovered(
            "the program started a Python that `fastnoise run` does not reach, which is traced only"
            " if it calls install(trace=...) itself"
        )


def _escapes(words: list[str], environment: Any) -> bool:
    """Whether the command starts a Python of the program's that will not install fastnoise."""
    if not (words and os.path.basename(words[0]).startswith("python")):
        return False
    if in_compiler() or any(each.startswith(os.path.dirname(torch.__file__)) for each in words):
        return False  # One of Inductor's helpers.
    has_path = sitecustomize.FOLDER in str(environment.get("PYTHONPATH", "")).split(os.pathsep)
    is_reached = has_path and sitecustomize.VARIABLE in environment
    return not is_reached or sitecustomize.skips_this_file(words[1:])


def _exit(original: Any, status: Any = None, /) -> None:
    """Launchers and `multiprocessing` catch a program's exception, and then call this."""
    if record.writer is not None and threading.current_thread() is threading.main_thread():
        record.writer.has_failed = status not in (None, 0)
    original(status)


def _exit_at_once(original: Any, /, status: int) -> None:
    """A forked process ends here. So does a hung one, by its watchdog, which must not wait."""
    try:
        if record.writer is not None and (record.writer.is_child or not status):
            record.writer.has_failed = status != 0
            record.writer.close()
    finally:
        original(status)
