"""Warns when a GPU's generator, which no longer controls the draws, is set without the CPU's.

Programs set the two in either order, so the verdict waits for the next key.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from .._keys.default import unchecked
from . import notices

# Since the last key: a GPU's "seed", the CPU's "state" when a GPU was last set, and whether the
# "cpu" was restored.
events = unchecked


def check() -> None:
    """Call it before torch's CPU generator is used, if there are `events`."""
    happened = events.copy()
    events.clear()
    state = torch.get_rng_state()
    if "cpu" in happened or not torch.equal(state, happened.get("state", state)):
        return
    if "seed" in happened:
        seeded = torch.Generator("cpu").manual_seed(happened["seed"])
        if not torch.equal(seeded.get_state(), state):
            notices.warn_once(
                "every draw takes its key from torch's CPU generator, so a seed that is given only"
                " to a GPU (torch.cuda.manual_seed) has no effect; call torch.manual_seed"
            )
    elif happened:
        notices.warn_once(
            "every draw takes its key from torch's CPU generator, so restoring only a GPU's state"
            " (torch.cuda.set_rng_state) replays nothing; save and restore torch.get_rng_state()"
            " too, or use torch.random.fork_rng"
        )


def _gpu_seeded(seed: Any) -> None:
    events.clear()
    events.update(seed=int(seed), state=torch.get_rng_state())


def _gpu_restored(*_: Any, **__: Any) -> None:
    events.pop("seed", None)
    events["state"] = torch.get_rng_state()


def _cpu_restored(*_: Any, **__: Any) -> None:
    events["cpu"] = True


def replace(undo: contextlib.ExitStack, owner: Any, name: str, wrap: Callable[..., Any]) -> None:
    """Until `undo` closes, calls of `owner.name` go to `wrap(original, ...)`."""
    original = getattr(owner, name)
    current: list[Callable[..., Any]] = [original, functools.partial(wrap, original)]

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return current[-1](*args, **kwargs)

    def restore() -> None:
        current.pop()  # Whoever has imported or wrapped the wrapper keeps it.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)
    undo.callback(restore)


def _noting(note: Callable[..., None], original: Any, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    note(*args, **kwargs)


def watch(undo: contextlib.ExitStack) -> None:
    undo.callback(events.clear)
    gpus = torch.cuda, torch.cuda.random, torch.xpu, torch.xpu.random, torch.mps
    for owners, name, note in (
        ((torch, torch.random), "set_rng_state", _cpu_restored),
        (gpus, "set_rng_state", _gpu_restored),
        (gpus, "manual_seed", _gpu_seeded),
        (gpus[:-1], "manual_seed_all", _gpu_seeded),
    ):
        for owner in owners:
            replace(undo, owner, name, functools.partial(_noting, note))
