"""torch's dropout under `install`. Its kernel runs above autograd, and so need not store a mask."""

from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._backends.job import working_type
from .._C import is_eager_memory
from .._engine.multiply import again, multiply
from .._engine.tensors import is_dense
from .._errors import Refusal
from .._keys.source import TORCH_DEFAULT
from .._operations.dropout import DROPOUT
from .._operations.parameters import reduced
from .._torch import dispatcher, tracing
from .._torch.dispatcher import Kernel
from .._torch.tensors import in_memory, is_dtensor, is_stand_in, is_tracked
from . import dtensors


def kernel(operator: Any, original: Kernel) -> Kernel:
    inplace = bool(dispatcher.written(operator))

    def kernel(dispatch_keys: Any, input: Tensor, p: float, train: bool) -> Any:
        if not (train and 0 < p <= 1 and input.dtype in _checks.REAL):
            return original(dispatch_keys, input, p, train)
        is_unwatched = is_eager_memory(input)
        if not (is_unwatched or is_dense(input)):
            return original(dispatch_keys, input, p, train)
        has_memory = is_unwatched or (in_memory(input) and not input.is_meta)
        if is_unwatched or ((has_memory or is_dtensor(input)) and tracing.eager()):
            try:
                if not has_memory:
                    dtensors.before_draw(torch.ops.aten.native_dropout.default, input)
                return multiply(input, DROPOUT, (p,), TORCH_DEFAULT, inplace)
            except Refusal:
                return original(dispatch_keys, input, p, train)
        # A transform, a mode or a trace expects one of torch's operators.
        if tracing.transformed():  # vmap may scale the input itself, in the input's dtype.
            wide = input.to(working_type(input.dtype))
            try:
                result = torch.native_dropout(wide, p, True)[0].to(input.dtype)
            except RuntimeError as error:
                # Before it draws, native_dropout refuses a vmap whose randomness is "same" inside
                # one whose randomness is "different". torch's own dropout may still serve.
                if "different inplace randomness" not in str(error):
                    raise
                return original(dispatch_keys, input, p, train)
        elif has_memory and not tracing.traced() and is_tracked(input):
            result = _Watched.apply(input, p)
        elif has_memory or is_stand_in(input) or is_dtensor(input):
            result = torch.native_dropout(reduced(input), p, True)[0]
        else:
            return original(dispatch_keys, input, p, train)
        return input.copy_(result) if inplace else result

    return kernel


class _Watched(torch.autograd.Function):
    """Dropout under a mode that only watches, such as a FLOP counter or a selective checkpoint.

    It saves no tensor for backward, just as it does with no mode. A checkpoint may have the mode
    on in only one of its two passes, and fails unless both save the same.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, p: float) -> Tensor:
        result, mask = torch.native_dropout(input, p, True)
        ctx.p, ctx.kept = p, vars(mask).get("fastnoise_key")
        ctx.mask = None if ctx.kept else mask  # The mode may have made a mask of its own.
        return result

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        if ctx.kept:
            return again(tangent, DROPOUT, (ctx.p,), ctx.kept)
        return torch.mul(tangent, ctx.mask).mul(1 / (1 - ctx.p) if ctx.p < 1 else 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Watched.jvp(ctx, grad, None), None
