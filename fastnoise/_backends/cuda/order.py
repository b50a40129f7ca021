"""Sorts a permutation's keys with csrc/cuda/order.cu."""

import struct
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p

import torch
from torch import Tensor

from ..._torch.devices import raw_stream
from . import driver, nvrtc

Sort = Callable[[Tensor], Tensor]
_THREADS = 256


def load(device: torch.device) -> Sort:
    sort = load_with(driver.installed(), nvrtc.installed().build, raw_stream, device.index)

    def on_device(keys: Tensor) -> Tensor:
        with torch.cuda.device(device):  # torch's own work then makes the right context current.
            return sort(keys)

    return on_device


def load_with(
    api: driver.Driver,
    build: Callable[[str, dict[str, str], int], nvrtc.Program],
    current_stream: Callable[[int], int],
    index: int,
) -> Sort:
    arch = api.arch(api.get(c_int, "cuDeviceGet", index))
    library = api.library(build('#include "order.cu"', nvrtc.headers(), arch).image)
    link, rank = (api.kernel(library, name) for name in ("fastnoise_link", "fastnoise_rank"))

    def sort(keys: Tensor) -> Tensor:
        size, bits = len(keys), max(len(keys) - 1, 1).bit_length()
        heads, counts = keys.new_zeros((2, 2**bits), dtype=torch.int32).unbind()
        links, order = keys.new_empty(size, dtype=torch.int32), torch.empty_like(keys)
        addresses = (each.data_ptr() for each in (keys, heads, counts, links, order))
        params = (c_char_p * 1)(struct.pack("7Q", *addresses, size, 64 - bits))
        shape, stream = (-(-size // _THREADS), 1, 1, _THREADS, 1, 1, 0), current_stream(index)
        api.call("cuLaunchKernel", link, *shape, c_void_p(stream), params, None)
        counts.cumsum_(0)
        api.call("cuLaunchKernel", rank, *shape, c_void_p(stream), params, None)
        return order

    return sort
