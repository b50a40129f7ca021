"""Notices when a thread seeds or rewinds torch inside a block whose noise would ignore that.

Those are `per_sample` and `patch(generator)`. Their draws leave torch's generators where they were,
so a state that is put back looks unchanged. torch's functions are wrapped from the first such
block.
"""

import contextlib
import functools
import threading
import weakref
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._torch.checkpoints import backward_pass
from .._torch.tracing import in_compiler
from .._torch.wrappers import replace

_SAVED_AT = "fastnoise_saved_at"  # On a state's tensor: each watch's count of draws at that time.
_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_lock = threading.Lock()


class Watch:
    """For one block, on the thread that makes it."""

    def __init__(self) -> None:
        self._thread, self._backward_pass = threading.get_ident(), backward_pass()
        self._draws = self._draws_at_last_save = 0
        self._is_disturbed = False
        self._seeds = _seeds()  # Emptied if they may change for a reason that is not this block's.
        with _lock:
            _wrap()
            _watches.add(self)

    def allows_draw(self) -> bool:
        """Call it before each of the block's draws. A generator's own methods show in its seed."""
        self._draws += 1
        now = _seeds()
        return not self._is_disturbed and all(map(int.__eq__, self._seeds, now))

    def _is_here(self) -> bool:
        """A checkpoint's recomputation and a compiler restore torch's state for their own ends."""
        is_running = backward_pass() == self._backward_pass and not in_compiler()
        return is_running and self._thread == threading.get_ident()


def _seeds() -> list[int]:
    """Those of the CPU's generator and of each GPU's. During a capture torch may not tell those."""
    has_gpus = torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()
    generators = torch.default_generator, *(torch.cuda.default_generators if has_gpus else ())
    return [generator.initial_seed() for generator in generators]


def _all() -> list[Watch]:
    with _lock:
        return list(_watches)


def _get_state(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = original(*args, **kwargs)
    if not is_dynamo_compiling() and (here := [each for each in _all() if each._is_here()]):
        for watch in here:
            watch._draws_at_last_save = watch._draws
        vars(state)[_SAVED_AT] = {id(watch): watch._draws for watch in here}
    return state


def _set_state(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Putting a state back is harmless if the block has not drawn since it was saved."""
    given = (*args, *kwargs.values(), None)[0]
    for watch in () if is_dynamo_compiling() else _all():
        if watch._thread != threading.get_ident():
            watch._seeds = []
        elif not watch._is_here():
            continue
        elif isinstance(given, torch.Tensor):  # A copy of a state is taken for the latest.
            saved_at = getattr(given, _SAVED_AT, {}).get(id(watch), watch._draws_at_last_save)
            watch._is_disturbed |= saved_at != watch._draws
        else:
            watch._is_disturbed = True
    return original(*args, **kwargs)


@functools.cache
def _wrap() -> None:
    never_closed = contextlib.ExitStack()
    for module in (torch, torch.random, torch.cuda, torch.cuda.random):
        replace(never_closed, module, "get_rng_state", _get_state)
        replace(never_closed, module, "set_rng_state", _set_state)
    for name in ("manual_seed", "manual_seed_all"):  # torch.manual_seed calls the second.
        replace(never_closed, torch.cuda, name, _set_state)
