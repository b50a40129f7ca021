"""The preloaded library (csrc/device.cpp), which holds the GPUs' memory and streams."""

import ctypes
import sys
import traceback
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_long, c_size_t, c_void_p

from .shim import Result

_Run, _Visit = ctypes.CFUNCTYPE(c_int, c_long), ctypes.CFUNCTYPE(None, c_size_t, c_size_t)
_SIGNATURES = {  # The result, and then the parameters.
    "devices": [c_int],
    "arch": [c_int],
    "launches": [c_long],
    "waits": [c_long],
    "count_launch": [None],
    "to_host": [c_size_t],
    "device_of": [c_int, c_void_p],
    "device_of_stream": [c_int, c_void_p],
    "hold": [None, c_void_p],
    "defers": [c_bool, c_void_p],
    "submit": [None, c_void_p, _Run, c_long],
    "wait_for_autograd": [None],
    "each_allocation": [None, c_int, _Visit],
    "set_handler": [None, c_char_p, c_void_p],
}

library = ctypes.CDLL("libcuda.so.1")
for _name, (_result, *_parameters) in _SIGNATURES.items():
    _function = getattr(library, f"simulated_{_name}")
    _function.restype, _function.argtypes = _result, _parameters

TO_HOST: int = library.simulated_to_host()  # From a device address to the bytes behind it.
_deferred: list[Callable[[], object]] = []  # Kept for good, since a graph may be replayed.


@_Run
def _run_deferred(index: int) -> int:
    try:
        _deferred[index]()
    except BaseException:  # No exception can pass through the library.
        print("simulated GPU:", traceback.format_exc(), file=sys.stderr)
        return Result.LAUNCH_FAILED
    return Result.SUCCESS


def submit(stream: int, work: Callable[[], object]) -> None:
    """Does `work` now, unless the stream is being captured or is held."""
    if library.simulated_defers(stream):
        _deferred.append(work)
        library.simulated_submit(stream, _run_deferred, len(_deferred) - 1)
    else:
        work()


def allocations(device: int) -> dict[int, int]:
    """The size of each of cudaMalloc's live results, by its address."""
    found: dict[int, int] = {}
    library.simulated_each_allocation(device, _Visit(found.__setitem__))
    return found
