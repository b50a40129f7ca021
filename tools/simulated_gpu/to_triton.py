"""Tells the driver which PTX to interpret in place of the machine code that Triton loads."""

from pathlib import Path
from typing import Any


def attach(triton: Any) -> None:
    triton.knobs.runtime.kernel_load_start_hook.add(_register)


def _register(module: Any, function: Any, name: str, files: dict[str, str], digest: str) -> None:
    from .kernels import driver  # It imports torch, which may be what is importing Triton.

    paths = {Path(path).suffix: Path(path) for path in files.values()}
    driver.register(paths[".cubin"].read_bytes(), paths[".ptx"].read_text("utf-8"))
