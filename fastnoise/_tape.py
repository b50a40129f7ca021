"""What Generators gave a checkpointed function, kept so that its recomputation gets the same.

Results are kept, rather than Generators rewound, because other threads may be drawing from them.
"""

import sys
import threading
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, TypeVar

import torch

T = TypeVar("T")
Entries = list[tuple[Hashable, Any]]

# Only while there is one of these, or during a backward pass, need a draw come this way.
running: set["_Run"] = set()


class _Run:
    """One call of a checkpointed function."""

    def __init__(self, entries: Entries, replay: bool, frame: FrameType) -> None:
        self.entries, self.frame = entries, frame
        self.rest = iter(entries) if replay else None
        self.outer = _per_thread.run


class _PerThread(threading.local):
    run: _Run | None = None


_per_thread = _PerThread()


def call(function: Callable[[], T], entries: Entries, replay: bool) -> T:
    """Calls `function`, and either adds to `entries` or reads them back."""
    run = _per_thread.run = _Run(entries, replay, sys._getframe())
    running.add(run)
    try:
        return function()
    finally:
        running.remove(run)
        _per_thread.run = run.outer
        del run  # It holds this frame.


def taped(request: Hashable, action: Callable[[], T], moves: Any = None) -> T:
    """`action()`, or in a replay what it returned at first. `moves` lists what it draws from."""
    run = _per_thread.run
    recording = []
    while run is not None and run.rest is None:
        recording.append(run)
        run = run.outer
    found = recomputation(until=run.frame if run else None) if moves and in_backward() else None
    if found and any(generator._made_in != found for generator in moves):
        raise RuntimeError(
            "activation checkpointing is recomputing a draw from a fastnoise.Generator, which has"
            " moved on, so the gradients would be wrong; use fastnoise.checkpoint, or draw from a"
            " generator.child(...) made inside the function"
        )
    result: T
    if run is None or run.rest is None:
        result = action()
    else:
        first, result = next(run.rest, ("nothing more", None))  # type: ignore[assignment]
        if first != request:
            raise RuntimeError(
                f"a checkpointed function asked its Generators for {first} at first, but for"
                f" {request} when recomputed; it must make the same draws each time"
            )
    for run in recording:
        run.entries.append((request, result))
    return result


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def recomputation(until: FrameType | None = None) -> tuple[int, int] | None:
    """Names the innermost recomputation on this thread's stack, if there is one.

    Autograd's own state cannot tell: a hook may have grad enabled, and a recomputation may not.
    """
    frame: FrameType | None = sys._getframe()
    called = None
    while frame is not None and frame is not until:
        code = frame.f_code
        if code.co_name == "backward":  # Reentrant: torch's, and the libraries' that follow it.
            found = "run_function" in code.co_names and called is not _BACKWARD
        else:
            found = code.co_name == "recompute_fn" and code.co_filename.endswith("checkpoint.py")
        if found:
            return torch._C._current_graph_task_id(), id(frame)
        called, frame = code, frame.f_back
    return None


_BACKWARD = torch.autograd.backward.__code__
