"""Tables of keys, as the kernels read them: rows of (seed, stream, offset) in an int64 tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _checks
from .._errors import RefusedTypeError, RefusedValueError
from .._stream import END
from .._torch.devices import assert_later, capturing, upload
from .._torch.tensors import is_dtensor


def key_table(keys: Sequence[tuple[int, int, int]]) -> Tensor:
    """On the CPU."""
    words = [[signed(word) for word in key] for key in keys]
    return torch.tensor(words, dtype=torch.int64, device="cpu")


def send(table: Tensor, words: Tensor) -> Tensor:
    """Copies `words` into a contiguous table. A GPU gets them with no wait, also in a capture."""
    if not words.is_cpu or table.is_cpu:
        return table.copy_(words)
    if not capturing(table.device):
        return upload(table, words)
    # A captured copy would read freed memory, so the words go by value.
    for word, value in zip(table.view(-1), words.flatten().tolist(), strict=True):
        word.fill_(value)
    return table


def signed(word: int) -> int:
    """The int64 with the same bits."""
    return (word + 2**63) % 2**64 - 2**63


def stays_a_tensor(name: str, value: Any, rows: int | None) -> bool:
    """Whether a seed or an offset is to be read by the device. Otherwise it is one integer."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        raise RefusedTypeError(
            f"{name} must be an integer, or for one {name} for each row an int64 tensor on the"
            f" draw's device; got a {type(value).__name__}, so pass torch.tensor({name},"
            " device=...)"
        )
    if not isinstance(value, Tensor):
        return False
    if value.numel() == 1:  # Reading it from a GPU would make the host wait.
        return value.is_cuda and value.dtype == torch.int64 and not is_dtensor(value)
    if value.dtype != torch.int64 or is_dtensor(value):
        raise RefusedTypeError(
            f"{name} must be an integer or a plain int64 tensor; got a {type(value).__name__} of"
            f" {value.dtype}"
        )
    if value.shape != (rows,):
        raise RefusedValueError(
            f"{name} must have one element for each row of dimension 0, as seed and offset both"
            f" must if they are tensors; got the shape {tuple(value.shape)}"
        )
    return True


def from_tensors(seed: Any, offset: Any, count: int, devices: Sequence[torch.device]) -> Tensor:
    """The keys that `seed=` and `offset=` give, where one or both are tensors."""
    device = devices[0]
    seed, offset = _here("seed", seed, devices), _here("offset", offset, devices)
    if not isinstance(offset, Tensor):
        _checks.window(_checks.integer("offset", offset, 0, END), count)
    elif offset.is_cpu:
        for each in offset.aminmax() if offset.numel() else ():
            _checks.window(_checks.integer("each offset", int(each), 0, END), count)
    else:
        fits = offset.clamp(0, min(END - count, END - 1)) == offset
        assert_later(fits.all(), "fastnoise: an offset is negative, or too near the stream's end")
    words = [
        each if isinstance(each, Tensor) else torch.full((), signed(each), device=device)
        for each in (seed, 0, offset)
    ]
    return torch.stack(torch.broadcast_tensors(*words), -1)


def _here(name: str, value: Any, devices: Sequence[torch.device]) -> Any:
    if not isinstance(value, Tensor):
        return value
    if all(device == value.device for device in devices):
        return value.reshape(()) if value.numel() == 1 else value
    if value.numel() == 1:
        return int(value)
    where = " and ".join(sorted(map(str, devices)))
    raise RefusedValueError(f"{name} is on {value.device}, but the draw is on {where}; move it")
