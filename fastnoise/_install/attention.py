"""torch's attention under `install`."""

import contextlib
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from .._errors import Refusal
from .._keys.source import TORCH_DEFAULT, source
from .._keys.threads import batch_along, per_thread
from .._operations import attention
from .._operations.attention.plain import Inputs, Options
from .._torch import dispatcher, tracing
from .._torch.dispatcher import Kernel
from .._torch.tensors import in_memory, is_dtensor, is_stand_in, under_context_parallel
from . import fused, notices
from .settings import settings

FUSED = (
    "dropout inside torch's fused attention depends on the device. fastnoise's attention takes its"
    " place in calls of torch.nn.functional.scaled_dot_product_attention on plain tensors and"
    " DTensors, outside context_parallel and compiled subgraphs, unless install has"
    ' attention="torch". Otherwise run it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or'
    " set the attention's dropout to 0"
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
    if query.is_cpu and per_thread.batch is None and _suits_torch_on_cpu(inputs, causal):
        return original()

    def is_fused() -> bool:
        return dispatcher.fuses_attention(*inputs, p, causal, scale=scale, enable_gqa=enable_gqa)

    is_ours = 0 < p <= 1 and settings.attention == "fastnoise" and not tracing.exporting()
    is_ours = is_ours and not fused.is_left_to_the_compiler()
    if is_ours and (tracing.transformed() or all(map(_is_taken, inputs.tensors()))):
        options, keys = Options(p, causal, scale), source(TORCH_DEFAULT)
        drop = functools.partial(torch.dropout, p=p, train=True)
        with contextlib.suppress(Refusal):
            return attention.attend(inputs, options, enable_gqa, keys, drop, is_fused)
    if tracing.exporting() or not is_fused():
        with batch_along(0):
            return original()  # It calls torch's dropout, which is ours.
    notices.not_reproduced(FUSED)
    with fused.seeded_from_a_key(query):
        out = original()
    if settings.match_cpu:
        torch.rand(1, device=query.device)  # It takes the key that the CPU's attention takes.
    return out


def _is_taken(tensor: Tensor) -> bool:
    """Under context_parallel, only torch's own kernels know how the sequence is laid out."""
    if is_dtensor(tensor):
        return not under_context_parallel()
    return in_memory(tensor) or is_stand_in(tensor)


def _suits_torch_on_cpu(inputs: Inputs, causal: bool) -> bool:
    """There torch's attention calls our dropout. It is quicker for few scores."""
    query, key, _, mask = inputs
    if tracing.transformed() or (causal and mask is not None) or query.is_nested or key.is_nested:
        return True
    if min(query.dim(), key.dim()) < 2:
        return True
    batch = itertools.zip_longest(query.shape[-3::-1], key.shape[-3::-1], fillvalue=1)
    heads = math.prod(torch.sym_max(*sizes) for sizes in batch)
    return attention.is_small(heads * query.shape[-2] * key.shape[-2])
