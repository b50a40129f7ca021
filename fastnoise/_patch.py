"""patch: a mode under which torch's own random fills draw from fastnoise. See docs/patch.md."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._contextlib import context_decorator

from . import _keys, _patch_calls, replay
from ._generator import Generator, outside_graph
from ._patch_strict import Strict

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
        return cast(F, context_decorator(lambda: self, function))


class _PerThread(threading.local):
    """Open blocks are kept here, so that one patch object can be re-entered and shared."""

    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[None]] = []
        self.modes: list[_Mode] = []  # Unlike torch's own stack, whole inside an operator too.


_per_thread = _PerThread()


@contextlib.contextmanager
def _block(generator: Default, strict: bool) -> Iterator[None]:
    outer, before = _innermost(), _keys.per_thread.generator
    if generator is None and outer is not None and outer.generator is not None:
        mode = _Mode(outer.generator, outer.checkpoints)
    else:
        mode = _Mode(generator, _plain_checkpoints())
    if generator is not None:
        _keys.per_thread.generator = generator if isinstance(generator, Generator) else None
    try:
        with _entered(mode), Strict() if strict else contextlib.nullcontext():  # type: ignore[no-untyped-call]
            yield
    finally:
        _keys.per_thread.generator = before


@contextlib.contextmanager
def _entered(mode: "_Mode") -> Iterator[None]:
    _per_thread.modes.append(mode)
    try:
        with mode:
            yield
    finally:
        _per_thread.modes.pop()


def would_be_recomputed() -> bool:
    """Whether a checkpoint begun inside the present block will run this code again outside it."""
    return bool(_per_thread.modes) and _plain_checkpoints() > _per_thread.modes[-1].checkpoints


@functools.cache
def _tell_dynamo() -> None:
    """torch.compile shows a mode only the functions on a list, which lacks most random ones.

    Unlisted, they would be compiled to torch's own noise. Dynamo is slow to import, so this adds
    them to the list that it will copy, and to its copy if it has one.
    """
    # Compiled as a frame of its own, a mode takes one attribute of a tensor for another.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(_Mode.__torch_function__.__code__, skip)
    functions: list[Any] = [f for f in _patch_calls.HANDLERS if inspect.isbuiltin(f)]
    torch.overrides.get_overridable_functions()[patch] = functions
    if (dynamo := sys.modules.get("torch._dynamo.variables.torch")) is not None:
        dynamo.get_overridable_functions().update(functions)


def _forget_generators() -> None:
    """In a forked child, such as a DataLoader worker, they would repeat its siblings' noise."""
    _keys.per_thread.generator = None
    for mode in _per_thread.modes:
        mode.generator = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_generators)


def _innermost() -> "_Mode | None":
    modes = reversed(_get_current_function_mode_stack())
    return next((mode for mode in modes if isinstance(mode, _Mode)), None)


class _Mode(TorchFunctionMode):
    def __init__(self, generator: Default, checkpoints: int) -> None:
        self.generator = generator
        self.checkpoints = checkpoints  # Those round the block, which will enter it again.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _patch_calls.handler(func, kwargs) is None:
            if is_dynamo_compiling() and func is torch.ops.higher_order.tag_activation_checkpoint:
                # Its body would be traced with this mode off, and get torch's noise.
                torch._dynamo.graph_break(msg="fastnoise.patch runs a checkpoint eagerly")
            return func(*args, **kwargs)
        return _covered(self, func, args, kwargs)


@_on_host
def _covered(mode: _Mode, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _plain_checkpoints() > mode.checkpoints:
        raise RuntimeError(
            "activation checkpointing would recompute this draw outside fastnoise.patch, with other"
            " noise, so the gradients would be wrong; use fastnoise.checkpoint, or enter"
            " fastnoise.patch(generator.child(...)) inside the checkpointed function"
        )
    return _patch_calls.call(func, args, kwargs, mode.generator)


def carried(function: F) -> F:
    """For fastnoise.checkpoint: `function`, under the present patch whenever it is called."""
    if is_dynamo_compiling() or (mode := _innermost()) is None:
        return function
    return cast(F, functools.partial(_call_under, mode, function))


def _call_under(mode: _Mode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _innermost() is mode:
        return function(*args, **kwargs)
    with _entered(_Mode(mode.generator, _plain_checkpoints())):
        return function(*args, **kwargs)


def _plain_checkpoints() -> int:
    """How many checkpoints now running their forward will recompute it without our mode.

    torch takes every mode off while one handles `backward`, which may also come after the block.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None and torch._C._is_fwd_grad_enabled():  # Off inside an autograd.Function.
        return 0
    count, seen, ours = 0, False, False
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code, recomputes = frame.f_code, None
        if code is _call_under.__code__:
            ours = True
        elif code.co_name == "forward" and "run_function" in code.co_varnames[:3]:
            # Reentrant: torch's, and the libraries' that follow it.
            context = frame.f_locals[code.co_varnames[0]]
            recomputes = any(getattr(context, "needs_input_grad", ()))
        elif code.co_name in ("checkpoint", "_checkpoint_impl") and "gen" in frame.f_locals:
            recomputes, seen = hooks is not None, True  # Non-reentrant. No hooks under no_grad.
        if recomputes is not None:
            count, ours = count + (recomputes and not ours), False
        frame = frame.f_back
    # One that works through module hooks leaves no frame.
    name = getattr(hooks[0], "__qualname__", "") if hooks else ""
    return count + (not seen and name.startswith("_checkpoint_hook"))
