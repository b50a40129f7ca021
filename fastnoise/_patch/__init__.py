"""patch: a mode under which torch's own random fills draw from fastnoise. See docs/patch.md."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from .. import replay
from .._keys.default import per_thread as defaults
from .._keys.generator import Generator
from .._torch import checkpoints, modes
from .._torch.tracing import end_graph, outside_graph
from . import calls
from .strict import Strict

F = TypeVar("F", bound=Callable[..., Any])
Default = Generator | replay.Generator | None
_on_host = outside_graph("fastnoise.patch works outside the graph; call fastnoise's own draws")


class patch:
    """Inside it, torch's normal and uniform draws, `randperm` and `nn.init` use fastnoise.

    A context manager and a decorator, for the current thread. Calls that pass no generator draw
    from `generator`: a `fastnoise.Generator` or `fastnoise.replay.Generator`, by default that of
    the enclosing patch, or else a key from torch's CPU generator. With `strict`, random operations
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

    @_on_host
    def __enter__(self) -> None:
        _tell_dynamo()
        block = _block(self._generator, self._strict)
        block.__enter__()
        _per_thread.blocks.append(block)

    @_on_host
    def __exit__(self, *exception: object) -> None:
        _per_thread.blocks.pop().__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"patch cannot decorate the async function {function.__name__}, as other tasks"
                " would be patched while it waits; use `with` round code that does not await"
            )
        return cast(F, modes.context_decorator(lambda: self, function))


class _PerThread(threading.local):
    """Open blocks are kept here, so that one patch object can be re-entered and shared."""

    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[None]] = []
        self.modes: list[_Mode] = []  # Unlike torch's own stack, whole inside an operator too.


_per_thread = _PerThread()


@contextlib.contextmanager
def _block(generator: Default, strict: bool) -> Iterator[None]:
    outer, before = _innermost(), defaults.generator
    if generator is None and outer is not None and outer.generator is not None:
        mode = _Mode(outer.generator, outer.checkpoints)
    else:
        mode = _Mode(generator, checkpoints.unfinished())
    if generator is not None:
        defaults.generator = generator if isinstance(generator, Generator) else None
    try:
        with _entered(mode), Strict() if strict else contextlib.nullcontext():
            yield
    finally:
        defaults.generator = before


@contextlib.contextmanager
def _entered(mode: "_Mode") -> Iterator[None]:
    _per_thread.modes.append(mode)
    defaults.checkpoints.append(mode.checkpoints)
    try:
        with mode:
            yield
    finally:
        _per_thread.modes.pop()
        defaults.checkpoints.pop()


@functools.cache
def _tell_dynamo() -> None:
    """Otherwise they would be compiled to torch's own noise."""
    modes.show_dynamo(_Mode, [f for f in calls.HANDLERS if inspect.isbuiltin(f)])


def _forget_generators() -> None:
    """In a forked child, such as a DataLoader worker, they would repeat its siblings' noise."""
    defaults.generator = None
    for mode in _per_thread.modes:
        mode.generator = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_generators)


def _innermost() -> "_Mode | None":
    return next(
        (mode for mode in reversed(modes.function_modes()) if isinstance(mode, _Mode)), None
    )


class _Mode(TorchFunctionMode):
    def __init__(self, generator: Default, checkpoints: int) -> None:
        self.generator = generator
        self.checkpoints = checkpoints  # Those round the block, which will enter it again.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if calls.handler(func, kwargs) is None:
            if is_dynamo_compiling() and func is torch.ops.higher_order.tag_activation_checkpoint:
                # Its body would be traced with this mode off, and get torch's noise.
                end_graph("fastnoise.patch runs a checkpoint eagerly")
            return func(*args, **kwargs)
        return _covered(self, func, args, kwargs)


@_on_host
def _covered(mode: _Mode, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if checkpoints.unfinished() > mode.checkpoints:
        raise RuntimeError(
            "activation checkpointing would recompute this draw outside fastnoise.patch, with other"
            " noise, so the gradients would be wrong; use fastnoise.checkpoint, or enter"
            " fastnoise.patch(generator.child(...)) inside the checkpointed function"
        )
    return calls.call(func, args, kwargs, mode.generator)


def carried(function: F) -> F:
    """For fastnoise.checkpoint: `function`, under the present patch whenever it is called."""
    if is_dynamo_compiling() or (mode := _innermost()) is None:
        return function
    return cast(F, functools.partial(checkpoints.carried, _call_under, mode, function))


def _call_under(mode: _Mode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _innermost() is mode:
        return function(*args, **kwargs)
    with _entered(_Mode(mode.generator, checkpoints.unfinished())):
        return function(*args, **kwargs)
