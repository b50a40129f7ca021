"""Under `match_cpu=True`, gives each torch.cuda.CUDAGraph its keys (see _keys/captured.py).

It wraps the methods, since torch 2.11 has no hooks for a graph, and later releases swallow what a
hook raises.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch.cuda import CUDAGraph

from .._keys.captured import Capture
from .._torch.stack import is_called_by_torch
from .._torch.wrappers import replace

_captures: "weakref.WeakKeyDictionary[CUDAGraph, Capture]" = weakref.WeakKeyDictionary()
# Undoes `_WRAPPERS`. They outlast `uninstall` if a captured graph still needs its keys.
_lasting: list[contextlib.ExitStack] = []


def watch(undo: contextlib.ExitStack) -> None:
    if torch.version.cuda is None:  # Telling captures apart needs NVIDIA's driver.
        return
    if not _lasting:
        _lasting.append(lasting := contextlib.ExitStack())
        for name, wrapper in _WRAPPERS.items():
            replace(lasting, CUDAGraph, name, wrapper)
    undo.callback(_unwrap_if_unused)
    replace(undo, CUDAGraph, "capture_begin", _begin)


def has_draws(graph: CUDAGraph) -> bool:
    return graph in _captures and _captures[graph].has_draws()


def _unwrap_if_unused() -> None:
    if not _captures:
        _lasting.pop().close()


def _begin(original: Any, graph: CUDAGraph, /, *args: Any, **kwargs: Any) -> None:
    original(graph, *args, **kwargs)
    _captures[graph] = Capture()


def _end(original: Any, graph: CUDAGraph) -> None:
    try:
        original(graph)
    finally:
        if (capture := _captures.get(graph)) is not None:
            capture.end()
            if not capture.is_needed():
                del _captures[graph]


def _replay(original: Any, graph: CUDAGraph) -> None:
    if (capture := _captures.get(graph)) is not None:
        capture.refill()
    original(graph)


def _reset(original: Any, graph: CUDAGraph) -> None:
    original(graph)
    if (capture := _captures.pop(graph, None)) is not None:
        capture.end()


def _handle(original: Any, graph: CUDAGraph) -> Any:
    if has_draws(graph) and not is_called_by_torch():
        raise RuntimeError(
            "under fastnoise.install(match_cpu=True) this graph gets its keys from replay(), so a"
            " launch through CUDA's own handle would repeat the noise; call replay(), or leave out"
            " match_cpu"
        )
    return original(graph)


_WRAPPERS = {
    "capture_end": _end,
    "replay": _replay,
    "reset": _reset,
    "raw_cuda_graph": _handle,
    "raw_cuda_graph_exec": _handle,
}
