"""Runs GPU code on a CPU, in a strict interpreter of PTX, and audits its float instructions."""

from .audit import audit_amdgcn, audit_ptx
from .errors import (
    AccessError,
    LaunchError,
    MisalignedError,
    PtxError,
    RaceError,
    SimError,
    SyncError,
)
from .memory import Memory
from .module import Kernel, Module, lasting_module, rounded

__all__ = [
    "AccessError",
    "Kernel",
    "LaunchError",
    "Memory",
    "MisalignedError",
    "Module",
    "PtxError",
    "RaceError",
    "SimError",
    "SyncError",
    "audit_amdgcn",
    "audit_ptx",
    "lasting_module",
    "rounded",
]
