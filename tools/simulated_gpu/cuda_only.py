"""CPU kernels for the operators that torch has only on a GPU: fused attention and recurrent cells.

csrc/operators.cpp calls them for their values. A result of None keeps what torch's host code made.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("simulated_gpu", "DEF")


def register() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_flash_attention_backward": _flash_backward,
        "_scaled_dot_product_efficient_attention": _efficient,
        "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
        "_thnn_fused_lstm_cell": _lstm,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
        "_thnn_fused_gru_cell": _gru,
        "_thnn_fused_gru_cell_backward": _gru_backward,
    }
    for name, kernel in kernels.items():
        schema = str(getattr(torch.ops.aten, name).default._schema).removeprefix("aten::")
        _library.impl(_library.define(schema), kernel, "CPU")


class _Attention:
    """In float32. Its dropout mask depends only on the shape, so backward finds it again."""

    def __init__(self, q, k, v, bias, dropout_p, is_causal, scale):
        self.groups, self.scale = q.shape[1] // k.shape[1], scale or q.shape[-1] ** -0.5
        self.q = q.float()
        self.k, self.v = (each.float().repeat_interleave(self.groups, 1) for each in (k, v))
        scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias)
        if is_causal:
            scores = scores + torch.full(scores.shape[-2:], -math.inf, device="cpu").triu(1)
        self.weights = scores.softmax(-1).nan_to_num()
        scrambled = torch.arange(scores.numel(), device="cpu").view(scores.shape) * 40503 % 65521
        self.kept = (scrambled >= dropout_p * 65521) / (1 - dropout_p)

    def output(self) -> Tensor:
        return self.weights * self.kept @ self.v

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Those of the query, the key, the value and the scores."""
        of_weights = grad.float() @ self.v.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_k = of_scores.mT @ self.q * self.scale
        of_v = (self.weights * self.kept).mT @ grad.float()
        of_k, of_v = (each.unflatten(1, (-1, self.groups)).sum(2) for each in (of_k, of_v))
        return of_scores @ self.k * self.scale, of_k, of_v, of_scores


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    output = _Attention(q, k, v, None, dropout_p, is_causal, scale).output()
    return output, None, None, None, q.shape[2], k.shape[2], None, None, None


def _flash_backward(grad, q, k, v, *saved, scale=None):
    dropout_p, is_causal = saved[6:8]
    return _Attention(q, k, v, None, dropout_p, is_causal, scale).gradients(grad)[:3]


def _efficient(q, k, v, bias, keeps_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    return _Attention(q, k, v, bias, dropout_p, is_causal, scale).output(), None, None, None


def _efficient_backward(
    grad, q, k, v, bias, output, sums, seed, offset, dropout_p, wanted, is_causal=False, scale=None
):
    gradients = _Attention(q, k, v, bias, dropout_p, is_causal, scale).gradients(grad)
    return tuple(each if want else None for each, want in zip(gradients, wanted, strict=True))


def _lstm(x, h, cell, x_bias=None, h_bias=None):
    i, f, g, o = (x + h + (0 if x_bias is None else x_bias + h_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _lstm_backward(of_h, of_cell, old_cell, cell, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    of_h, of_cell = (torch.zeros_like(cell) if each is None else each for each in (of_h, of_cell))
    of_cell = of_cell + of_h * o * (1 - cell.tanh() ** 2)
    parts = (
        of_cell * g * i * (1 - i),
        of_cell * old_cell * f * (1 - f),
        of_cell * i * (1 - g**2),
        of_h * cell.tanh() * o * (1 - o),
    )
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * f, of_gates.sum(0) if has_bias else None


def _gru(x, h, old, x_bias=None, h_bias=None):
    x, h = (x, h) if x_bias is None else (x + x_bias, h + h_bias)
    (xr, xz, xn), (hr, hz, hn) = x.chunk(3, 1), h.chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (old - n), torch.cat([r, z, n, old, hn], 1)


def _gru_backward(grad, saved, has_bias):
    r, z, n, old, hn = saved.chunk(5, 1)
    of_n = grad * (1 - z) * (1 - n**2)
    of_r, of_z = of_n * hn * r * (1 - r), grad * (old - n) * z * (1 - z)
    of_x, of_h = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return of_x, of_h, grad * z, *(each.sum(0) if has_bias else None for each in (of_x, of_h))
