"""What `patch` needs of torch's modes and operators."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch

from .names import needs, private
from .tracing import dispatch_modes

_FRAMES = "set_code_exec_strategy", "_FrameAction.SKIP", "_FrameExecStrategy"

DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode", "patch(strict=True)")
function_modes = private("torch.overrides:_get_current_function_mode_stack", "patch")
context_decorator = private("torch.utils._contextlib:context_decorator", "patch as a decorator")
# Of the default tensor type. It ignores torch.set_default_device.
default_device = private("torch._C:_get_default_device", "torch.normal under patch")
fan = private("torch.nn.init:_calculate_correct_fan", "kaiming_uniform_ under patch")

# It is False inside the forward of an autograd.Function, and in inference mode.
outside_function = private("torch._C:_is_fwd_grad_enabled", "patch")
subclasses_dispatch = private("torch._C:_is_torch_function_enabled", "patch")
push = private("torch._C:_push_on_torch_function_stack", "patch")
_pop = private("torch._C:_pop_torch_function_stack", "patch")
_STACK = "torch._C:_pop_torch_dispatch_stack", "torch._C:_push_on_torch_dispatch_stack"


def _restack(stack: Sequence[Any]) -> None:
    for _ in function_modes():
        _pop()
    for mode in stack:
        push(mode)


def remove(mode: Any) -> None:
    """Takes the newest entry of a function mode off this thread's stack, wherever it is."""
    stack = function_modes()
    for place in reversed(range(len(stack))):
        if stack[place] is mode:
            return _restack(stack[:place] + stack[place + 1 :])


@needs("patch(strict=True)", *_STACK, "torch._C:_get_dispatch_stack_at")
def leave(kind: type) -> None:
    """Leaves this thread's newest dispatch mode of a kind, wherever it is on the stack."""
    stack = list(map(torch._C._get_dispatch_stack_at, range(dispatch_modes())))
    for height, mode in enumerate(reversed(stack)):
        if isinstance(mode, kind):
            above = [torch._C._pop_torch_dispatch_stack(None) for _ in range(height)]
            mode.__exit__(None, None, None)  # type: ignore[attr-defined]
            for each in reversed(above):
                torch._C._push_on_torch_dispatch_stack(each)
            return


@contextlib.contextmanager
def beneath(mode: Any) -> Iterator[None]:
    """Puts a function mode under all the others, so that it is the last to see a call."""
    _restack([mode, *(stack := function_modes())])
    try:
        yield
    finally:
        _restack(stack)


def undispatched(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions, as it is when it does not offer itself to modes."""
    never = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    names = function.__globals__ | never
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@needs("patch(strict=True)", "torch._ops:HigherOrderOperator")
def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, torch._ops.HigherOrderOperator)


@needs("patch(strict=True)", "torch:ops.aten.randn.default._schema")
def describe(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The operator's name, and all its arguments by theirs."""
    given = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return operator._schema.name, given | dict(zip(given, args, strict=False)) | kwargs


@needs("patch", *(f"torch._C._dynamo.eval_frame:{name}" for name in _FRAMES))
def show_dynamo(mode: Any, functions: Sequence[Any]) -> None:
    """torch.compile shows a mode only the functions on a list, which lacks most random ones.

    Dynamo is slow to import, so this adds them to the list that it will copy, and to its copy if
    it has one.
    """
    # Compiled as a frame of its own, a mode takes one attribute of a tensor for another.
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(mode.__torch_function__.__code__, strategy)
    torch.overrides.get_overridable_functions()[mode] = list(functions)
    if (name := "torch._dynamo.variables.torch") in sys.modules:
        private(f"{name}:get_overridable_functions", "patch")().update(functions)
