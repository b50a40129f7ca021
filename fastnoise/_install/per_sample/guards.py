"""Refuses what would silently escape a per_sample block."""

import contextlib
import sys
from typing import Any

import torch
from torch.cuda import CUDAGraph

from ..._backends.capture import capture_id
from ..._keys.threads import per_thread
from ..._torch.wrappers import replace
from .. import cuda_graphs
from .block import captures_with_draws

_HAS_DRAWS = "fastnoise_draws_per_sample"  # On a CUDA graph.


def watch(undo: contextlib.ExitStack) -> None:
    replace(undo, sys.modules["torch.nn.parallel.data_parallel"], "parallel_apply", _in_threads)
    replace(undo, CUDAGraph, "capture_end", _capture_end)
    replace(undo, CUDAGraph, "replay", _replay)


def _in_threads(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if per_thread.samples is not None:
        raise RuntimeError(
            "DataParallel splits the batch among threads, which fastnoise.per_sample does not"
            " follow; use DistributedDataParallel, or enter the block inside the module's forward"
        )
    return original(*args, **kwargs)


def _capture_end(original: Any, graph: CUDAGraph) -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    number = capture_id(device)[0] if captures_with_draws else None
    vars(graph)[_HAS_DRAWS] = number in captures_with_draws
    captures_with_draws.difference_update([number])
    original(graph)


def _replay(original: Any, graph: CUDAGraph) -> None:
    """A graph keeps the keys of its capture. One with default keys moves the GPU's generator."""
    if per_thread.samples is None:
        original(graph)
        return
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    offset = generator.get_offset()
    if not (draws := vars(graph).get(_HAS_DRAWS) or cuda_graphs.has_draws(graph)):
        original(graph)
    if draws or generator.get_offset() != offset:
        raise RuntimeError(
            "a CUDA graph that draws was replayed inside fastnoise.per_sample, which cannot change"
            " its noise; enter the block during the capture, with ids and step as tensors on the"
            " GPU, and replay outside any block after writing to those"
        )
