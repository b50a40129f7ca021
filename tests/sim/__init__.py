"""Runs GPU code on a CPU: a strict PTX interpreter, a stand-in CUDA driver and a code audit."""

from .errors import AccessError, LaunchError, MisalignedError, PtxError, SimError, SyncError
from .memory import Memory
from .module import Kernel, Module

__all__ = [
    "AccessError",
    "Kernel",
    "LaunchError",
    "Memory",
    "MisalignedError",
    "Module",
    "PtxError",
    "SimError",
    "SyncError",
]
