"""Warns where a program still counts on each GPU having a generator of its own.

It may set a GPU's without the CPU's. Programs set the two in either order, so that verdict waits
for the next key. Or it may draw on one thread while a checkpoint replays the draws of another.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._keys.default import observers
from .._torch.checkpoints import backward_pass
from . import notices
from .wrappers import replace

# Since the last key: a GPU's "seed", the CPU's "state" when a GPU was last set, and whether the
# "cpu" was restored. And for good, once a checkpoint has "replayed" a draw: the thread that was
# last "replaying", which is to restore the CPU's state in a backward pass.
events: dict[str, Any] = {}
_drawing: set[int] = set()  # The threads that have drawn since then, outside backward.
_SHARED = (
    "every thread takes its keys from torch's CPU generator, and several have drawn while"
    " activation checkpoints were in use. A checkpoint may then recompute with other noise, which"
    " makes its gradients wrong. Give the other threads a torch.Generator each, or use processes"
    " (DataLoader workers, DistributedDataParallel) in their place"
)


def check() -> None:
    """It observes the keys that are taken from torch's CPU generator, while there are `events`."""
    if (replaying := events.get("replaying")) is not None:
        _check_thread(replaying)
    seed, state, cpu = events.pop("seed", None), events.pop("state", None), events.pop("cpu", None)
    if not events:
        observers.discard(check)
    if cpu or state is None or not torch.equal(state, torch.get_rng_state()):
        return
    if seed is None:
        notices.warn_once(
            "every draw takes its key from torch's CPU generator, so restoring only a GPU's state"
            " (torch.cuda.set_rng_state) replays nothing; save and restore torch.get_rng_state()"
            " too, or use torch.random.fork_rng"
        )
    elif not torch.equal(torch.Generator("cpu").manual_seed(seed).get_state(), state):
        notices.warn_once(
            "every draw takes its key from torch's CPU generator, so a seed that is given only"
            " to a GPU (torch.cuda.manual_seed) has no effect; call torch.manual_seed"
        )


def _check_thread(replaying: int) -> None:
    if backward_pass() != -1:
        events["replayed"] = True
        if replaying != threading.get_ident():  # Each GPU has a thread for backward.
            notices.warn_once(_SHARED)
    elif "replayed" in events:
        _drawing.add(threading.get_ident())
    else:  # No noise is at stake, and watching makes small draws slower.
        events.pop("replaying", None)


def _gpu_seeded(seed: Any) -> None:
    events.update(seed=int(seed), state=torch.get_rng_state(), cpu=False)


def _gpu_seeded_afresh() -> None:
    _gpu_seeded(torch.Generator("cpu").seed())


def _gpu_restored(*_: Any, **__: Any) -> None:
    events.pop("seed", None)
    events["state"] = torch.get_rng_state()


def _cpu_restored(*_: Any, **__: Any) -> None:
    events["cpu"] = True
    if not torch.compiler.is_dynamo_compiling() and backward_pass() != -1:
        events["replaying"], shared = threading.get_ident(), len(_drawing) > 1
        _drawing.clear()
        if shared:
            notices.warn_once(_SHARED)


def _noting(note: Callable[..., None], original: Any, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    note(*args, **kwargs)
    observers.add(check)


def watch(undo: contextlib.ExitStack) -> None:
    undo.callback(observers.discard, check)
    undo.callback(events.clear)
    undo.callback(_drawing.clear)
    gpus = torch.cuda, torch.cuda.random, torch.xpu, torch.xpu.random, torch.mps
    for owners, name, note in (
        ((torch, torch.random), "set_rng_state", _cpu_restored),
        (gpus, "set_rng_state", _gpu_restored),
        (gpus, "manual_seed", _gpu_seeded),
        (gpus[:-1], "manual_seed_all", _gpu_seeded),
        (gpus, "seed", _gpu_seeded_afresh),
        (gpus[:-1], "seed_all", _gpu_seeded_afresh),
    ):
        for owner in owners:
            replace(undo, owner, name, functools.partial(_noting, note))
