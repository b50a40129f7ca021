"""Runs the kernels that Triton and fastnoise load, on the simulated GPUs' memory."""

import re
import sys
import threading
from collections.abc import Callable

import torch

from . import native, shim
from .driver import Context, Device, Result, StandInDriver, require
from .ptx import Module, lasting_module, rounded
from .ptx.memory import Region


class _Driver(StandInDriver):
    """The preloaded library keeps the contexts and streams, which torch's runtime calls share."""

    def __init__(self) -> None:
        # The library answers for the devices' attributes, and knows which devices are visible.
        device = divmod(native.library.simulated_arch(), 10), 0
        super().__init__([device] * native.library.simulated_devices(), _decode)
        self._initialised = True
        self._running = threading.RLock()

    def _current(self) -> Context:
        return self._context_of(0)

    def _context_of(self, stream: int) -> Context:
        index = native.library.simulated_device_of_stream(stream)
        require(index >= 0, Result.INVALID_CONTEXT, "this thread has no context")
        return Context(self.devices[index].context, self.devices[index])

    def _submit(self, stream: int, device: Device, launch: Callable[[], None]) -> None:
        deferred = native.library.simulated_defers(stream)

        def run() -> None:
            with self._running:
                ranges = _reachable(device.index, deferred)
                device.memory.regions = [Region(at, size, native.TO_HOST) for at, size in ranges]
                launch()

        native.submit(stream, run)

    def _dispatch(self, name: str, *args: object) -> int:
        """The caller gets only a code, so the reason is printed."""
        result = super()._dispatch(name, *args)
        while self.errors:
            print(f"simulated GPU: {name}: {self.errors.pop()!r}", file=sys.stderr)
        return result


def _decode(ptx: str) -> Module:
    """No kernel for noise may use approximate instructions. Attention and Inductor's may."""
    is_noise = re.search(r"\.entry fastnoise_(?!attention)", ptx)
    return lasting_module(ptx if is_noise else rounded(ptx))


def _reachable(device: int, deferred: bool) -> list[tuple[int, int]]:
    """The (address, size) of each range that a kernel may touch: the storages of live tensors.

    A kernel that runs later may rightly use memory that torch has freed since the launch, so it may
    touch all that torch's allocator holds.
    """
    ranges = native.allocations(device)
    for segment in [] if deferred else torch.cuda.memory_snapshot():
        if ranges.pop(segment["address"], None):
            live = (block for block in segment["blocks"] if block["state"] != "inactive")
            ranges |= {block["address"]: block["requested_size"] for block in live}
    return [(address, size) for address, size in ranges.items() if size]


driver = _Driver()
for _name, _handler in shim.callbacks(driver._dispatch).items():
    native.library.simulated_set_handler(_name.encode(), _handler)
