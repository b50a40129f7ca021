"""Turns the trace on, for as long as `install` lasts."""

import contextlib
from typing import Any

from .._engine import notes
from .._torch import graphs, loaders
from .._torch.tracing import uncompiled
from .._trace import record
from .wrappers import replace


def start(undo: contextlib.ExitStack, folder: str) -> None:
    fetchers = loaders.fetchers()
    record.start(folder)
    undo.callback(record.stop)
    graphs.keep_apart(undo, " trace")
    record.tracers.append(uncompiled(notes.after_shortcut))
    undo.callback(record.tracers.clear)
    for fetcher in fetchers:
        replace(undo, fetcher, "fetch", _fetch)


def _fetch(original: Any, /, *args: Any) -> Any:
    batch = original(*args)
    if record.writer is not None:
        record.writer.end_batch()
    return batch
