"""The CPU back end: csrc/cpu, on the instruction set asked for."""

import functools

import torch

from .. import _C
from .._stream import exponential32, exponential64, table32, table64
from . import selfcheck
from .job import Job, Kernel


def tables() -> bytes:
    return b"".join(read().tobytes() for read in (table32, table64, exponential32, exponential64))


_C.set_tables(tables())
PATHS = _C.cpu_paths()
_WAY_OUT = "reinstall fastnoise from a wheel or with another compiler"


def load(path: str = PATHS[0]) -> Kernel:
    """One kernel serves every variant. It raises unless the path gives the known answers."""
    return _checked(path)


@functools.cache
def _checked(path: str) -> Kernel:
    if path not in PATHS:
        raise RuntimeError(f"this CPU cannot run {path}; it can run {', '.join(PATHS)}")
    index = PATHS.index(path)

    def kernel(job: Job, seed: int, stream: int, offset: int, keys: int) -> None:
        _C.cpu_fill(index, torch.get_num_threads(), job, seed, stream, offset, keys)

    if wrong := selfcheck.wrong_operations(kernel):
        others = " or ".join(f"cpu-{other}" for other in PATHS if other != path)
        raise RuntimeError(
            f"fastnoise refuses its cpu-{path} back end, which gives wrong values for"
            f" {', '.join(wrong)} on this machine; {_WAY_OUT}"
            + (others and f", or set FASTNOISE_BACKEND to {others}")
        )
    return kernel


@functools.cache
def check_replay() -> None:
    """Replay has code of its own, and always takes the widest path."""
    if not selfcheck.replay_is_right(0):
        raise RuntimeError(
            f"fastnoise.replay's {PATHS[0]} code gives wrong values on this machine; {_WAY_OUT}"
        )
