"""Under `match_cpu=True`, refuses a GPU's draw after the program has set only a GPU's generator.

That has no effect on the draw. Programs set the CPU's generator before or after a GPU's, so the
verdict waits for the draw.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from .._keys import default
from .._torch.seeds import last_seeding
from .._torch.wrappers import replace

_WAY_OUT = "or leave out match_cpu, so that each GPU uses its own generator"


class _Watcher:
    """Notes when a GPU's generator was set, and when a GPU last drew.

    A time is a value of `last_seeding()`. So a later torch.manual_seed, which seeds the CPU too,
    cancels both notes.
    """

    def __init__(self) -> None:
        self._seed: int | None = None  # The last that was given to a GPU. None after a state.
        self._gpu_set_at: object = None
        self._drew_at: object = None
        self._is_cpu_restored = False  # Since a GPU last drew.

    def gpu_seeded(self, seed: Any) -> None:
        self._seed, self._gpu_set_at = int(seed) % 2**64, last_seeding()

    def gpu_restored(self, *_: Any, **__: Any) -> None:
        self._seed, self._gpu_set_at = None, None if self._is_cpu_restored else last_seeding()

    def cpu_restored(self, *_: Any, **__: Any) -> None:
        self._gpu_set_at, self._is_cpu_restored = None, True

    def before_gpu_draw(self) -> None:
        now = last_seeding()
        if self._gpu_set_at == now and self._seed is None:
            raise RuntimeError(
                "under fastnoise.install(match_cpu=True) a GPU's keys come from the CPU's"
                " generator, so restoring only a GPU's state repeats nothing; call"
                f" torch.set_rng_state too, {_WAY_OUT}"
            )
        if self._gpu_set_at == now and not self._has_cpu_the_seed(self._drew_at == now):
            raise RuntimeError(
                "under fastnoise.install(match_cpu=True) a GPU's keys come from the CPU's"
                f" generator, so the seed {self._seed}, which only a GPU was given, has no effect;"
                f" call torch.manual_seed, {_WAY_OUT}"
            )
        self._gpu_set_at, self._drew_at, self._is_cpu_restored = None, now, False

    def _has_cpu_the_seed(self, must_be_fresh: bool) -> bool:
        """A GPU that gets the same seed again after it has drawn is meant to repeat its noise."""
        fresh = torch.Generator("cpu").manual_seed(torch.initial_seed()).get_state()
        is_fresh = torch.equal(fresh, torch.get_rng_state())
        return self._seed == torch.initial_seed() and (is_fresh or not must_be_fresh)


def _noting(note: Callable[..., None], original: Any, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    note(*args, **kwargs)
    default.ready.clear()


def watch(undo: contextlib.ExitStack) -> None:
    default.checks.append((watcher := _Watcher()).before_gpu_draw)
    undo.callback(default.checks.clear)
    for owner, name, note in (
        (torch, "set_rng_state", watcher.cpu_restored),
        (torch.random, "set_rng_state", watcher.cpu_restored),
        (torch.cuda, "set_rng_state", watcher.gpu_restored),
        (torch.cuda, "set_rng_state_all", watcher.gpu_restored),
        (torch.cuda, "manual_seed", watcher.gpu_seeded),
        (torch.cuda, "manual_seed_all", watcher.gpu_seeded),
    ):
        replace(undo, owner, name, functools.partial(_noting, note))
