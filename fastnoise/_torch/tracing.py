"""Is this call run as it stands, or is torch tracing, transforming or watching it?

torch.compile follows these functions, so each first asks whether it is being compiled.
"""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .names import Missing, missing, needs, private

P = ParamSpec("P")
T = TypeVar("T")
_MODES = "torch._C:_get_dispatch_mode", "torch._C:_TorchDispatchModeKey"

dispatch_modes = private("torch._C:_len_torch_dispatch_stack", "every draw")  # How many are on.
# Whether this is inside vmap, grad or another of torch.func's transforms.
transformed = private("torch._C:_are_functorch_transforms_active", "every draw")
jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]

# Hides a function from Dynamo. The public way imports Dynamo at once, which takes a second.
_untraced = private("torch._compile:_disable_dynamo", "")
_untraced = torch.compiler.disable if isinstance(_untraced, Missing) else _untraced
_FRAMES = [
    f"torch._C._dynamo.eval_frame:{name}"
    for name in ("set_code_exec_strategy", "_FrameAction.SKIP", "_FrameExecStrategy")
]
_MARKS_CODE = not missing("", *_FRAMES)


def uncompiled(kernel: Callable[P, T]) -> Callable[P, T]:
    """Dynamo would compile an operator's kernel that runs between graphs, and whatever it calls."""
    if inspect.isbuiltin(kernel):
        return kernel
    if not _MARKS_CODE:
        return _untraced(kernel)  # type: ignore[no-any-return]  # This slows each call.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def eager() -> bool:
    """Whether nothing is tracing, transforming or watching torch's operations."""
    return not (is_dynamo_compiling() or dispatch_modes() or jit_tracing() or transformed())


@needs("draws under a mode", *_MODES, "torch._ops:_get_dispatch_mode_pre_dispatch")
def recording() -> Any:
    """The mode with which make_fx, or something built on it, is making a graph. Otherwise None."""
    key = torch._C._TorchDispatchModeKey.PROXY
    return torch._C._get_dispatch_mode(key) or torch._ops._get_dispatch_mode_pre_dispatch(key)


@needs("compiling during a backward pass", "torch._guards:TracingContext")
def in_compiler() -> bool:
    """Whether torch.compile is at work, in Dynamo or in a later stage."""
    return torch._guards.TracingContext.try_get() is not None


def records_wrappers() -> bool:
    """Whether a graph is being made of operations on whole DTensors, as by make_fx or export.

    torch.compile traces their shards instead.
    """
    return bool(recording()) and (exporting() or not in_compiler())


@needs("telling whether a call is traced", *_MODES)
def traced() -> bool:
    """Whether operations are being recorded or faked. A mode that only watches does not count."""
    if is_dynamo_compiling() or jit_tracing() or recording():
        return True
    keys = torch._C._TorchDispatchModeKey
    return any(map(torch._C._get_dispatch_mode, (keys.FAKE, keys.FUNCTIONAL)))


@needs("dropout under torch.func", "torch._C._functorch:get_interpreter_stack")
def allows_functions() -> bool:
    """Whether an autograd.Function with a forward derivative can run here."""
    if is_dynamo_compiling():
        return False
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return all(level.key().name != "Functionalize" for level in levels)


_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
# AOTAutograd's own functions for export set no flag, so under `install` graphs.py sets this one.
in_aot_export = contextvars.ContextVar("in_aot_export", default=False)


def exporting() -> bool:
    if not is_dynamo_compiling() and in_aot_export.get():
        return True
    # torch 2.11's Dynamo takes is_exporting() for True in any compilation, but does read its flag.
    compiler: Any = torch.compiler
    return bool(compiler._is_exporting_flag if _HAS_FLAG else compiler.is_exporting())


@needs("draws under a mode", "torch._subclasses.fake_tensor:maybe_get_fake_mode")
def fake_mode(tensors: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """The mode of the first fake tensor, if there is one."""
    modes = map(torch._subclasses.fake_tensor.maybe_get_fake_mode, tensors)
    return next(filter(None, modes), contextlib.nullcontext())


@needs("draws under a mode", "torch._C:_DisableTorchDispatch", "torch._C:_DisableFuncTorch")
@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """No dispatch mode or transform sees what is done inside."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


@needs("traced dropout", "torch._C:_AutoDispatchBelowAutograd")
def below_autograd() -> Any:
    """A context in which an operator's autograd kernel can call the operator itself."""
    return torch._C._AutoDispatchBelowAutograd()


def untransformed_apply(function: Any) -> Any:
    """An autograd.Function's `apply`, without the part in Python that serves torch.func."""
    base: Any = super(torch.autograd.Function, function)
    return base.apply


def is_surely(condition: Any) -> bool:
    """For a condition on sizes. If they depend on a tensor's values, it counts as false."""
    if not isinstance(condition, torch.SymBool):  # Under torch.jit.trace it is a tensor.
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It is slow to import.

    return guard_or_false(condition)


def end_graph(reason: str) -> None:
    """Call it only while torch.compile is tracing."""
    torch._dynamo.graph_break(msg=reason)


def outside_graph(reason: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes torch.compile end its graph, and run the function as it stands."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        hidden: Callable[P, T] = _untraced(function)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            if is_dynamo_compiling():
                torch._dynamo.graph_break(msg=reason)
                return hidden(*args, **kwargs)
            return function(*args, **kwargs)

        return wrapper

    return decorate
