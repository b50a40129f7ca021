"""What Generators gave a checkpointed function, kept so that its recomputation gets the same.

Results are kept, rather than Generators rewound, because other threads may be drawing from them.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from .._torch.checkpoints import backward_pass, recomputation, replayed

T = TypeVar("T")
Entries = list[tuple[Hashable, Any]]

# Only while there is one of these, or during a backward pass, need a draw come this way.
running: set["_Run"] = set()


class _Run:
    """One call of a checkpointed function."""

    def __init__(self, entries: Entries, replay: bool) -> None:
        self.entries, self.backward_pass = entries, backward_pass()
        self.rest = iter(entries) if replay else None
        self.outer = _per_thread.run


class _PerThread(threading.local):
    run: _Run | None = None


_per_thread = _PerThread()


def call(function: Callable[[], T], entries: Entries, replay: bool) -> T:
    """Calls `function`, and either adds to `entries` or reads them back."""
    run = _per_thread.run = _Run(entries, replay)
    running.add(run)
    try:
        return replayed(function) if replay else function()
    finally:
        running.remove(run)
        _per_thread.run = run.outer


def taped(request: Hashable, action: Callable[[], T], moves: Any = None) -> T:
    """`action()`, or in a replay what it returned at first. `moves` lists what it draws from."""
    run = _per_thread.run
    recording = []
    while run is not None and run.rest is None:
        recording.append(run)
        run = run.outer
    # Inside a replay, only a backward pass that began there can be recomputing something else.
    found = moves and not (run and run.backward_pass == backward_pass()) and recomputation()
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
