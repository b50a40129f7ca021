"""torch's layers that hide their batch from a draw's shape."""

import contextlib
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from ..._keys.threads import batch_along, per_thread
from ..._torch import graphs
from ..._torch.wrappers import replace
from .. import recurrent


def watch(undo: contextlib.ExitStack) -> None:
    replace(undo, functional, "multi_head_attention_forward", _attention)
    graphs.keep_whole(undo, functional.multi_head_attention_forward)
    replace(undo, torch.nn.RNNBase, "__call__", _recurrent)


def _attention(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """When it returns its weights, it drops from a tensor of shape (batch * heads, L, S)."""
    with batch_along(0, heads=args[4] if len(args) > 4 else kwargs["num_heads"]):
        return original(*args, **kwargs)


def _recurrent(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A packed batch is sorted by length, and torch's operator is not told how."""
    input = args[0] if args else kwargs.get("input")
    if per_thread.batch is None or not isinstance(input, PackedSequence):
        return original(layer, *args, **kwargs)
    token = recurrent.packed.set(input)
    try:
        return original(layer, *args, **kwargs)
    finally:
        recurrent.packed.reset(token)
