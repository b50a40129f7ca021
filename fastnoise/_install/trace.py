"""Turns the trace on, for as long as `install` lasts."""

import contextlib
import weakref
from typing import Any

import torch
from torch.cuda import CUDAGraph

from .._backends.capture import capture_id
from .._engine import notes
from .._torch import graphs
from .._torch.tracing import uncompiled
from .._torch.wrappers import replace
from .._trace import record
from . import trace_processes

# For each graph, CUDA's number for its capture and the draws to record at each replay.
_graphs: "weakref.WeakKeyDictionary[CUDAGraph, tuple[int, list[record.Draw]]]"
_graphs = weakref.WeakKeyDictionary()


def start(undo: contextlib.ExitStack, folder: str) -> None:
    trace_processes.watch(undo)
    record.start(folder)
    undo.callback(record.stop)
    graphs.keep_apart(undo, " trace")
    record.tracers.append(uncompiled(notes.after_shortcut))
    undo.callback(record.tracers.clear)
    replace(undo, torch.export.ExportedProgram, "module", _exported_module)
    if torch.version.cuda is not None:  # Telling captures apart needs NVIDIA's driver.
        undo.callback(_graphs.clear)
        for name, wrapper in ("capture_begin", _begin), ("capture_end", _end), ("replay", _replay):
            replace(undo, CUDAGraph, name, wrapper)


def _exported_module(original: Any, program: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An exported graph has no operators that write lines."""
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    if any(str(node.target).startswith("fastnoise.") for m in modules for node in m.graph.nodes):
        record.uncovered("an exported program has draws of fastnoise's own, which are not recorded")
    return original(program, *args, **kwargs)


def _begin(original: Any, graph: CUDAGraph, /, *args: Any, **kwargs: Any) -> None:
    if record.writer is not None:
        record.writer.flush()  # Querying an event later would invalidate the capture.
    original(graph, *args, **kwargs)
    number = capture_id(torch.device("cuda", torch.cuda.current_device()))[0]
    _graphs[graph] = number, record.captured.setdefault(number, [])


def _end(original: Any, graph: CUDAGraph) -> None:
    if graph in _graphs:
        record.captured.pop(_graphs[graph][0], None)
    original(graph)


def _replay(original: Any, graph: CUDAGraph) -> None:
    original(graph)
    if graph not in _graphs:
        return record.uncovered("a CUDA graph was captured before the trace began, and may draw")
    record.after_replay(_graphs[graph][1])
