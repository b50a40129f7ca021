"""The CPU back end: csrc/cpu, on the instruction set asked for."""

import functools

import torch

from .. import _C
from .._stream import exponential32, exponential64, table32, table64
from .job import Job, Kernel


def tables() -> bytes:
    return b"".join(read().tobytes() for read in (table32, table64, exponential32, exponential64))


_C.set_tables(tables())
PATHS = _C.cpu_paths()


@functools.cache
def load(path: str = PATHS[0]) -> Kernel:
    """One kernel serves every variant."""
    if path not in PATHS:
        raise RuntimeError(f"this CPU cannot run {path}; it can run {', '.join(PATHS)}")
    index = PATHS.index(path)

    def kernel(job: Job, seed: int, stream: int, offset: int, keys: int) -> None:
        _C.cpu_fill(index, torch.get_num_threads(), job, seed, stream, offset, keys)

    return kernel
