"""multinomial's CUDA kernels (csrc/cuda/sampler.cu): who takes which weights, and the launches."""

import functools
import struct
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _C
from ..._torch.devices import raw_stream
from ..job import DTYPE_CODES, Key
from ..sampler import race_variant
from . import driver, nvrtc
from .tuning import Tuning

_MOST_THREADS, _USUAL_THREADS = 512, 256  # In a block.
_LEAST_PART, _MOST_PARTS = 4096, 64  # The weights in a part, and the parts of a row.
_FEW_SAMPLES = 8  # Up to this many, a row in one part needs one launch and no scratch.
_NAMES = "check", "race", "sums", "search"
_PARAMS = struct.Struct("14Q")  # A SamplerParams.


class _Launch(NamedTuple):
    kernel: str
    teams: int
    team: int  # The threads in each.
    phase: int = 0


def source(dtype: torch.dtype) -> str:
    tuning = Tuning(threads=_MOST_THREADS)
    return nvrtc.source(race_variant(dtype), tuning, "sampler", weight=DTYPE_CODES[dtype])


def load(device: torch.device, dtype: torch.dtype) -> "CudaSampler":
    def compile(arch: int) -> nvrtc.Program:
        return nvrtc.installed().build(source(dtype), nvrtc.headers(), arch)

    return CudaSampler(driver.installed(), compile, raw_stream, device.index)


class CudaSampler:
    """A Sampler for one dtype and one GPU."""

    def __init__(
        self,
        api: driver.Driver,
        compile: Callable[[int], nvrtc.Program],
        current_stream: Callable[[int], int],
        index: int,
    ) -> None:
        device = api.get(c_int, "cuDeviceGet", index)
        context = api.get(c_void_p, "cuDevicePrimaryCtxRetain", device)
        self._api, self._stream = api, functools.partial(current_stream, index)
        self._processors = api.attribute(device, driver.MULTIPROCESSOR_COUNT)
        with api.current(context):
            library = api.library(compile(api.arch(device)).image)
            kernels = {name: api.kernel(library, f"fastnoise_{name}") for name in _NAMES}
            for kernel in kernels.values():  # This loads its code now, and not during a capture.
                api.get(c_void_p, "cuKernelGetFunction", kernel)
        self._launchers = {
            name: api.launcher(device, context, 0, 0, kernel.value or 0)
            for name, kernel in kernels.items()
        }

    def check(self, weights: Tensor, needed: int) -> None:
        n = weights.shape[-1]
        rows = weights.numel() // n
        params = 0, 0, 0, 0, rows, weights.data_ptr(), rows, n, 0, needed, 0, 1
        self._launch(params, "check", rows, _team(n))

    def prepare(self, weights: Tensor, out: Tensor) -> Callable[[Key], None]:
        n, count = weights.shape[-1], out.shape[-1]
        rows = weights.numel() // n
        parts, words, launches = _plan(rows, n, count, self._processors)
        scratch = out.new_empty(words) if words else None

        def run(key: Key) -> None:
            if isinstance(key, tuple):
                keys = *key, 0, rows
            else:
                keys = 0, 0, 0, key.data_ptr(), 3 * rows // key.numel()
            spare = 0 if scratch is None else scratch.data_ptr()
            params = *keys, weights.data_ptr(), rows, n, out.data_ptr(), count, spare, parts
            for launch in launches:
                self._launch(params, *launch)

        return run

    def _launch(
        self, params: tuple[int, ...], name: str, teams: int, team: int, phase: int = 0
    ) -> None:
        threads = team if team > 32 else _USUAL_THREADS
        blocks, packed = -(-teams * team // threads), _PARAMS.pack(*params, team, phase)
        if result := _C.cuda_launch(self._launchers[name], self._stream(), blocks, threads, packed):
            self._api.check("cuLaunchKernel", result)


@functools.lru_cache(maxsize=256)
def _plan(rows: int, n: int, count: int, processors: int) -> tuple[int, int, list[_Launch]]:
    """The parts of a row, the words of scratch, and the launches.

    A few long rows are cut into parts, to fill the GPU.
    """
    parts = max(min(n // _LEAST_PART, 4 * processors // rows, _MOST_PARTS), 1)
    teams, team = rows * parts, _team(-(-n // parts))
    if parts == 1 and count <= _FEW_SAMPLES:
        return 1, 0, [_Launch("race" if count == 1 else "sums", teams, team)]
    if count == 1:
        return parts, 2 * teams, [_Launch("race", teams, team), _Launch("race", rows, 32, phase=1)]
    sums = [_Launch("sums", teams, team, phase) for phase in range(1 if parts == 1 else 3)]
    return parts, rows * (n + 3 * parts), [*sums, _Launch("search", rows * count, 1)]


def _team(weights: int) -> int:
    """A power of two that gives each thread about eight weights."""
    return min(1 << ((weights - 1) // 8).bit_length(), _MOST_THREADS)
