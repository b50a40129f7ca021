"""patch: a mode under which torch's own random fills draw from fastnoise. See docs/patch.md."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .. import replay
from .._keys.generator import Generator
from .._torch import checkpoints, modes
from . import calls, redraws
from .mode import Default, Mode, innermost, on_host
from .strict import Strict

F = TypeVar("F", bound=Callable[..., Any])


class patch:
    """Inside it, torch's normal and uniform draws, `randperm` and `nn.init` use fastnoise.

    A context manager and a decorator, for the current thread. Calls that pass no generator draw
    from `generator`: a `fastnoise.Generator` or `fastnoise.replay.Generator`, by default that of
    the enclosing patch, or else a key from torch's generator. With `strict`, random operations
    that are not covered, such as dropout, raise.

    >>> with fastnoise.patch(fastnoise.Generator(12345)):
    ...     torch.randn(2)
    tensor([ 0.9162, -0.8944])
    """

    __module__ = "fastnoise"

    def __init__(self, generator: Default = None, *, strict: bool = False) -> None:
        if not isinstance(generator, Generator | replay.Generator | None):
            bare = callable(generator)
            raise TypeError(
                f"generator must be a fastnoise.Generator or a fastnoise.replay.Generator; got"
                f" {generator!r}. "
                + ("Write @fastnoise.patch()" if bare else "Pass fastnoise.Generator(seed)")
            )
        if not isinstance(strict, bool):
            raise TypeError(f"strict must be True or False; got {strict!r}")
        self._generator, self._strict = generator, strict

    @on_host
    def __enter__(self) -> None:
        _tell_dynamo()
        mode = Mode.within(innermost(), self._generator)
        if self._strict:
            Strict().__enter__()
        mode.open()
        _open.append((self, threading.get_ident(), mode))

    @on_host
    def __exit__(self, *exception: object) -> None:
        # Generators and tasks leave their blocks in any order, and may do so on another thread.
        own = [block for block in _open.copy() if block[0] is self]
        here = [block for block in own if block[1] == threading.get_ident()]
        _open.remove(block := (here or own)[-1])
        if self._strict and here:
            modes.leave(Strict)
        block[2].close()

    def __call__(self, function: F) -> F:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"patch cannot decorate the async function {function.__name__}, as other tasks"
                " would be patched while it waits; use `with` round code that does not await"
            )
        return cast(F, modes.context_decorator(lambda: self, function))


# Kept here, so that one patch object can be re-entered, shared and pickled.
_open: list[tuple[patch, int, Mode]] = []


@functools.cache
def _tell_dynamo() -> None:
    """Otherwise they would be compiled to torch's own noise."""
    modes.show_dynamo(Mode, [f for f in calls.HANDLERS if inspect.isbuiltin(f)])


def carried(function: F) -> F:
    """For fastnoise.checkpoint: `function`, under the present patch whenever it is called."""
    if is_dynamo_compiling():
        return function
    if (mode := innermost()) is None:
        return cast(F, functools.partial(redraws.unpatched, function))
    return cast(F, functools.partial(checkpoints.hide_checkpoint, mode.call, function))
