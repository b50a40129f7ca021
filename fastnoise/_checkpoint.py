"""Activation checkpointing that covers Generators."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch.compiler import is_dynamo_compiling

from . import _patch
from ._keys import tape
from ._keys.threads import per_thread

T = TypeVar("T")


def checkpoint(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`torch.utils.checkpoint.checkpoint`, where the recomputation also repeats Generators' draws.

    It calls `function(*args)`, and each Generator ends where it would with no checkpoint. The
    keywords in `kwargs` are torch's, but `use_reentrant` is False unless it is given.

    >>> g = fastnoise.Generator(12345)
    >>> x = torch.ones(2, requires_grad=True)
    >>> fastnoise.checkpoint(lambda x: x * fastnoise.randn(2, generator=g), x).sum().backward()
    >>> x.grad, g.offset
    (tensor([ 0.9162, -0.8944]), 2)
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {type(function).__name__}")
    first: list[Any] = []
    # Default keys are repeated whatever torch is told. Only during a capture may torch be unable to
    # save its generators. Then the CPU's keys come from this state, and a GPU's from the tape.
    unsaved = False
    if not (kwargs.get("preserve_rng_state", True) or is_dynamo_compiling()):
        unsaved = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        kwargs["preserve_rng_state"] = not unsaved
    state = torch.get_rng_state() if unsaved else None

    def run(*args: Any, **kwargs: Any) -> T:
        # Asked here, since a checkpoint that Dynamo fails to trace is run eagerly instead.
        if is_dynamo_compiling():
            return function(*args, **kwargs)  # The graph keeps its keys; see _torch/compilers.py.
        if not (replay := bool(first)):
            patched, block = _patch.carried(function), per_thread.samples
            again = patched if block is None else block.resumed(patched)
            first.extend(([], per_thread.generator, patched, again))
        # Backward may run after a patch has ended, or on another thread.
        entries, default, patched, again = first
        call = again if replay else patched
        outer, per_thread.generator = per_thread.generator, default
        now = torch.get_rng_state() if replay and state is not None else None
        try:
            if now is not None and state is not None:
                torch.set_rng_state(state)
            result: T = tape.call(lambda: call(*args, **kwargs), entries, replay, not unsaved)
            return result
        finally:
            per_thread.generator = outer
            if now is not None:
                torch.set_rng_state(now)

    result: T = torch.utils.checkpoint.checkpoint(run, *args, **{"use_reentrant": False, **kwargs})
    return result
