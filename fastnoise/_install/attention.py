"""torch's attention under `install`."""

import contextlib
import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._errors import Refusal
from .._keys.source import TORCH_DEFAULT
from .._operations import attention
from .._operations.attention.plain import Inputs, Options
from .._torch import dispatcher, tracing
from .._torch.dispatcher import Kernel
from .._torch.tensors import in_memory, is_stand_in
from . import fused, notices
from .settings import settings

FUSED = (
    "dropout inside torch's fused attention depends on the device. fastnoise's attention takes its"
    " place in calls of torch.nn.functional.scaled_dot_product_attention on plain tensors, unless"
    ' install has attention="torch". Otherwise run it under'
    " torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or set the attention's dropout to 0"
)


def kernel(operator: Any, original: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 6 or not args[5]:  # There is no dropout. The dispatch keys come first.
            return original(*args, **kwargs)
        return _with_dropout(functools.partial(original, *args, **kwargs), *args[1:], **kwargs)

    return kernel


def _with_dropout(
    original: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    inputs = Inputs(query, key, value, mask)
    if query.is_cpu and _suits_torch_on_cpu(inputs, causal):
        return original()
    is_ours = 0 < p <= 1 and settings.attention == "fastnoise" and not tracing.exporting()
    if is_ours and (
        tracing.transformed() or all(in_memory(x) or is_stand_in(x) for x in inputs.tensors())
    ):
        with contextlib.suppress(Refusal):
            options, drop = (
                Options(p, causal, scale),
                functools.partial(torch.dropout, p=p, train=True),
            )
            return attention.attend(inputs, options, enable_gqa, TORCH_DEFAULT, drop)
    arguments = *inputs, p, causal
    if tracing.exporting() or not dispatcher.fuses_attention(
        *arguments, scale=scale, enable_gqa=enable_gqa
    ):
        return original()  # It calls torch's dropout, which is ours.
    notices.not_reproduced(FUSED)
    with fused.seeded_from_a_key(query):
        out = original()
    if settings.match_cpu:
        torch.rand(1, device=query.device)  # It takes the key that the CPU's attention takes.
    return out


def _suits_torch_on_cpu(inputs: Inputs, causal: bool) -> bool:
    """There torch's attention calls our dropout. It is quicker for few scores."""
    query, key, _, mask = inputs
    if tracing.transformed() or (causal and mask is not None) or query.is_nested or key.is_nested:
        return True
    return min(query.dim(), key.dim()) < 2 or attention.is_small(
        math.prod(query.shape[:-1]) * key.shape[-2]
    )
