"""The programs for what `install` gives inside torch's layers, and for the keys of its fallback.

Importing it adds them to those of programs.py, whose rules hold here too.
"""

import contextlib

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

import fastnoise

from .programs import REAL, position_of_torch, program, ramp


@contextlib.contextmanager
def installed():
    fastnoise.install(strict=True)
    try:
        yield
    finally:
        fastnoise.uninstall()


def attention_mask(*batch, key_heads=None, dtype=torch.float32, **options):
    """Every score is 0 and the values are the identity, so the output is 0 where one is dropped."""
    key_batch = batch if key_heads is None else (*batch[:-1], key_heads)
    query, key = torch.zeros(*batch, 5, 8, dtype=dtype), torch.zeros(*key_batch, 7, 8, dtype=dtype)
    value = torch.eye(7, dtype=dtype).repeat(*key_batch, 1, 1)
    return functional.scaled_dot_product_attention(query, key, value, dropout_p=0.3, **options) != 0


@program
def installed_attention():
    with installed():
        for dtype in REAL:
            yield attention_mask(2, 3, dtype=dtype), position_of_torch()
        yield attention_mask(2, 3, is_causal=True), position_of_torch()
        yield attention_mask(2, 3, attn_mask=ramp(5, 7) < 1.5), position_of_torch()
        yield attention_mask(2, 3, attn_mask=-ramp(2, 1, 1, 7)), position_of_torch()
        yield attention_mask(2, 4, key_heads=2, enable_gqa=True), position_of_torch()
        yield attention_mask(3), attention_mask(2, 2, 3), position_of_torch()


def transparent_lstm(**options):
    """Its output is 0 exactly where the dropout between its two layers has dropped an element."""
    with torch.device("meta"):
        lstm = torch.nn.LSTM(4, 4, 2, dropout=0.3, **options)
    for name, parameter in lstm.to_empty(device="cpu").requires_grad_(False).named_parameters():
        _, forget, cell, _ = parameter.zero_().chunk(4)
        if name.startswith("bias_ih"):
            forget.fill_(-1e4)
            cell.fill_("l0" in name)
        elif name.startswith("weight_ih_l1"):
            cell[:, 4 * name.endswith("reverse") :][:, :4] = torch.eye(4)
    return lstm


@program
def installed_lstm():
    x = ramp(5, 3, 4)
    with installed():
        for options in ({}, {"batch_first": True}, {"bidirectional": True}):
            for dtype in (torch.float32, torch.float64):
                output = transparent_lstm(**options).to(dtype)(x.to(dtype))[0]
                yield output != 0, position_of_torch()
        packed = pack_padded_sequence(x, [2, 5, 4], enforce_sorted=False)
        yield transparent_lstm()(packed)[0].data != 0, position_of_torch()


@program
def each_fallback_takes_one_key():
    """Their values are not frozen. The draws that follow them are."""
    draws = [
        lambda x, **key: torch._standard_gamma(x, **key),
        lambda x, **key: torch._sample_dirichlet(x, **key),
        lambda x, **key: torch.poisson(x, **key),
        lambda x, **key: torch.binomial(x * 8, x / 4, **key),
        lambda x, **key: x.cauchy_(**key),
        lambda x, **key: x.geometric_(0.3, **key),
        lambda x, **key: x.log_normal_(**key),
        lambda x, **key: x.uniform_(1, 1, **key),
    ]
    with installed():
        for key in ({}, {"generator": torch.Generator().manual_seed(2**40 + 3)}):
            for draw in draws:
                for x in (ramp(1), ramp(30, 40)):
                    draw(x, **key)
                    yield torch.rand(3, **key)
