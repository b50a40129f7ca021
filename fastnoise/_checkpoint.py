"""Activation checkpointing that covers Generators."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack

from . import _tape
from ._keys import per_thread

T = TypeVar("T")


def checkpoint(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """`torch.utils.checkpoint.checkpoint`, where the recomputation also repeats Generators' draws.

    Each Generator ends where it would with no checkpoint. The keywords are torch's, but
    `use_reentrant` is False unless it is given.

    >>> g = fastnoise.Generator(12345)
    >>> x = torch.ones(2, requires_grad=True)
    >>> fastnoise.checkpoint(lambda x: x * fastnoise.randn(2, generator=g), x).sum().backward()
    >>> x.grad, g.offset
    (tensor([ 0.9162, -0.8944]), 2)
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {type(function).__name__}")
    first: list[Any] = []

    def run(*args: Any, **kwargs: Any) -> T:
        # Asked here, since a checkpoint that Dynamo fails to trace is run eagerly instead.
        if is_dynamo_compiling():
            return function(*args, **kwargs)  # The graph keeps its keys; see _ops.py.
        if not (replay := bool(first)):
            first.extend(([], per_thread.generator, _patches()))
        entries, default, patches = first
        with contextlib.ExitStack() as stack:  # Backward runs outside any fastnoise.patch.
            stack.callback(setattr, per_thread, "generator", per_thread.generator)
            per_thread.generator = default
            for mode in patches if patches != _patches() else ():
                stack.enter_context(mode)
            return _tape.call(lambda: function(*args, **kwargs), entries, replay)

    result: T = torch.utils.checkpoint.checkpoint(run, *args, **{"use_reentrant": False, **kwargs})
    return result


def _patches() -> list[Any]:
    modes = _get_current_function_mode_stack()
    return [mode for mode in modes if type(mode).__module__.startswith("fastnoise.")]
