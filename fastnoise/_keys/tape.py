"""What Generators gave a checkpointed function, kept so that its recomputation gets the same.

The *tape* of a call of fastnoise.checkpoint lists each request to a Generator, and its result. A
*replay* is a recomputation that reads those back. Rewinding the Generators instead would disturb
other threads that draw from them. Other recomputations have no tape, so a draw in one raises.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn, TypeVar

from .._torch import checkpoints
from .._torch.checkpoints import backward_pass, recomputation, replayed

T = TypeVar("T")
Entries = list[tuple[Hashable, Any]]

# The checkpointed functions that any thread is in. While there is none, and outside a backward
# pass, the shortcut takes keys without this file.
running: set["_Run"] = set()


class _Run:
    """One call of a checkpointed function."""

    def __init__(self, entries: Entries, replay: bool, restores: bool) -> None:
        self.entries, self.backward_pass, self.restores = entries, backward_pass(), restores
        self.rest = iter(entries) if replay else None
        self.outer = _per_thread.run


class _PerThread(threading.local):
    run: _Run | None = None


_per_thread = _PerThread()


def call(function: Callable[[], T], entries: Entries, replay: bool, restores: bool) -> T:
    """Calls `function`, and either adds to `entries` or reads them back.

    `restores` says whether torch puts the GPUs' generators back for the recomputation.
    """
    run = _per_thread.run = _Run(entries, replay, restores)
    running.add(run)
    try:
        return replayed(function) if replay else function()
    finally:
        running.remove(run)
        _per_thread.run = run.outer


def taped(request: Hashable, action: Callable[[], T], moves: Any = None) -> T:
    """`action()`, or in a replay what it returned at first. `moves` lists its Generators."""
    run = _per_thread.run
    recording = []
    while run is not None and run.rest is None:
        recording.append(run)
        run = run.outer
    # A draw in a backward pass may be an unknown recomputation, unless this replay accounts for it.
    if moves and backward_pass() not in (-1, run and run.backward_pass):
        _check_draw(moves)
    result: T = action() if run is None or run.rest is None else _next(run.rest, request)
    for run in recording:
        run.entries.append((request, result))
    return result


def unless_restored(take: Callable[[], T]) -> T:
    """Takes a key from a GPU's default generator. It is taped unless torch will put that back."""
    run = _per_thread.run
    while run is not None and run.restores:
        run = run.outer
    return take() if run is None else taped("a GPU's key", take)


def _next(entries: Iterator[tuple[Hashable, Any]], request: Hashable) -> Any:
    first, result = next(entries, ("nothing more", None))
    if first != request:
        raise RuntimeError(
            f"a checkpointed function asked its Generators for {first} at first, but for {request}"
            " when recomputed; fastnoise needs it to make the same draws each time"
        )
    return result


def noted(generator: object, request: Hashable, action: Callable[[], T]) -> T:
    """Like `taped`, but under anyone's checkpoint. That is too slow to look for in a plain draw.

    A generator that the function makes for itself is a new one each time, and so has no notes.
    """

    def replay() -> T:
        found = recomputation()
        if found is None or (kept := checkpoints.notes(found.owner).get(id(generator))) is None:
            return action()
        _, entries, readers = kept
        result: T = _next(readers.setdefault(found.name, iter(entries)), request)
        return result

    result = taped(request, replay) if running or backward_pass() != -1 else action()
    for owner, is_checkpoint in checkpoints.unfinished():
        if is_checkpoint:
            kept = checkpoints.notes(owner).setdefault(id(generator), (generator, [], {}))
            kept[1].append((request, result))
    return result


def moved(generator: Any, forwards: bool) -> None:
    """Call it when the program sets a Generator. Code that rewinds one may then draw from it."""
    if (here := checkpoints.place()) is None or generator._trusted_in == here or recomputation():
        return
    if forwards and checkpoints.runs_forward_again():
        _refuse()
    generator._trusted_in = here


def _check_draw(generators: Any) -> None:
    """Raises if a draw in a backward pass is meant to repeat one of the forward pass."""
    here = checkpoints.place()
    if not (doubtful := [g for g in generators if g._trusted_in != here]):
        return
    if recomputation():
        raise RuntimeError(
            "activation checkpointing is recomputing a draw from a fastnoise.Generator, which has"
            " moved on, so the gradients would be wrong; use fastnoise.checkpoint, or draw from a"
            " generator.child(...) made inside the function"
        )
    # One that has not drawn since it was made or set may be a copy that forward kept for this.
    if any(g._has_drawn() for g in doubtful) and checkpoints.runs_forward_again():
        _refuse()
    for g in doubtful:
        g._trusted_in = here


def _refuse() -> NoReturn:
    raise RuntimeError(
        "this backward pass runs a forward pass again, but its fastnoise.Generator has moved on, so"
        " the gradients would be wrong; draw with no generator, or from a generator.child(...) made"
        " inside the recomputed function, or set the Generator's offset first"
    )
