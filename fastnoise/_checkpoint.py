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
    # Default keys are repeated whatever torch is told: the CPU's from this state, a GPU's by tape.
    unsaved = not (kwargs.get("preserve_rng_state", True) or is_dynamo_compiling())
    state = torch.get_rng_state() if unsaved else None

    def run(*args: Any, **kwargs: Any) -> T:
        # Asked here, since a checkpoint that Dynamo fails to trace is run eagerly instead.
        if is_dynamo_compiling():
            return function(*args, **kwargs)  # The graph keeps its keys; see _torch/compilers.py.
        if not (replay := bool(first)):
            first.extend(([], per_thread.generator, _patch.carried(function)))
        # Backward may run after a patch has ended, or on another thread.
        entries, default, patched = first
        outer, per_thread.generator = per_thread.generator, default
        now = torch.get_rng_state() if replay and state is not None else None
        try:
            if now is not None and state is not None:
                torch.set_rng_state(state)
            result: T = tape.call(lambda: patched(*args, **kwargs), entries, replay, not unsaved)
            return result
        finally:
            per_thread.generator = outer
            if now is not None:
                torch.set_rng_state(now)

    result: T = torch.utils.checkpoint.checkpoint(run, *args, **{"use_reentrant": False, **kwargs})
    return result
