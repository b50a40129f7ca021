"""What `patch` needs of torch's modes and operators."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from .names import needs, private

_FRAMES = "set_code_exec_strategy", "_FrameAction.SKIP", "_FrameExecStrategy"

DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode", "patch(strict=True)")
function_modes = private("torch.overrides:_get_current_function_mode_stack", "patch")
context_decorator = private("torch.utils._contextlib:context_decorator", "patch as a decorator")
# Of the default tensor type. It ignores torch.set_default_device.
default_device = private("torch._C:_get_default_device", "torch.normal under patch")
fan = private("torch.nn.init:_calculate_correct_fan", "kaiming_uniform_ under patch")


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
