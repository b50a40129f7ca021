"""Launches a compiled kernel.

It goes round Triton's `kernel[grid](...)`, which is slower, needs tensors, and compiles again
whenever an integer's size or factors change.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from ..._torch.devices import device_switch

# (programs, the kernel's run-time arguments)
Launch = Callable[[int, tuple[Any, ...]], None]


def target_of(device: torch.device) -> GPUTarget:
    if device.type not in ("cuda", "xpu"):
        raise RuntimeError(f"{device} is not a GPU that Triton serves")
    driver = triton.runtime.driver.active
    with getattr(torch, device.type).device(device.index):
        if (served := driver.get_active_torch_device()) != device:
            raise RuntimeError(f"the installed Triton serves {served.type}, not {device.type}")
        return driver.get_current_target()


def launcher(device: torch.device, compiled: CompiledKernel) -> Launch:
    index, current_stream = device.index, triton.runtime.driver.active.get_current_stream
    with getattr(torch, device.type).device(index):
        run = compiled.run  # Loads the code on the current device.
    enter, leave = device_switch(device.type)
    constexprs = (None,) * len(compiled.src.constants)  # Triton's launcher counts them.

    def launch(programs: int, args: tuple[Any, ...]) -> None:
        previous = enter(index)
        try:
            # Naming `compiled` here keeps it alive; Triton unloads the code when it is collected.
            where = current_stream(index), compiled.function, compiled.packed_metadata
            run(programs, 1, 1, *where, None, None, None, *args, *constexprs)  # No hooks.
        finally:
            leave(previous)

    return launch
