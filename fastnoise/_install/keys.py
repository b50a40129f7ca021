"""Which key one of torch's draws gets."""

import functools
import struct
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._C import key_is_plain
from .._keys import tape
from .._keys.default import per_thread
from .._keys.generator import lock
from .._patch.keys import _take, next_call
from .._torch import dispatcher
from .._torch.checkpoints import backward_pass
from .._torch.tensors import over
from .._torch.tracing import eager
from . import seeding


class _Direct(threading.local):
    @functools.cached_property
    def redraw(self) -> Callable[[], object]:
        """`per_thread.redraw`, without the detour through our own kernel of `random_`."""
        random_ = dispatcher.on_cpu(getattr(torch.ops.aten.random_, "from"))
        return functools.partial(random_, over(per_thread.words), -(2**63), None)


_direct = _Direct()


def keyed(
    draw: Callable[..., Any], args: Any, kwargs: Any, generator: torch.Generator | None = None
) -> Any:
    """Calls `draw`, whose default key comes from `generator`, or else from torch's own."""
    if generator is not None:
        source: Callable[[], object] = functools.partial(_redraw_from, generator)
    elif key_is_plain():
        return draw(*args, **kwargs)
    else:
        source = _checked_redraw if seeding.events else _direct.redraw
    thread = per_thread.__dict__
    block, outer = thread["generator"], thread["override"]
    # A call that `patch` does not cover must not move its block's generator.
    thread["generator"], thread["override"] = None, source
    try:
        return draw(*args, **kwargs)
    finally:
        thread["generator"], thread["override"] = block, outer


def _checked_redraw() -> None:
    seeding.check()
    _direct.redraw()


def _redraw_from(generator: torch.Generator) -> None:
    if tape.running or backward_pass() != -1 or not eager():  # A checkpoint may want the key again.
        with next_call(generator) as own:
            key = own.seed, own.stream
    else:
        with lock:
            key = _take(generator)
    struct.pack_into("QQ", per_thread.words, 0, *key)
