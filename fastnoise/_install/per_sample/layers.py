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
    for layer in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
        replace(undo, layer, "forward", _recurrent)


def _attention(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """When it returns its weights, it drops from a tensor of shape (batch * heads, L, S)."""
    with batch_along(0, flattened=True):
        return original(*args, **kwargs)


def _recurrent(original: Any, layer: Any, /, input: Any, hx: Any = None) -> Any:
    """A packed batch is sorted by length, and torch's operator is not told how."""
    if per_thread.batch is None or not isinstance(input, PackedSequence):
        return original(layer, input, hx)
    token = recurrent.packed.set(input)
    try:
        return original(layer, input, hx)
    finally:
        recurrent.packed.reset(token)
