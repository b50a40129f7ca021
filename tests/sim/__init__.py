"""Runs GPU code on a CPU: a strict PTX interpreter, a stand-in CUDA driver and a code audit."""

from .audit import audit_amdgcn, audit_ptx
from .driver import DriverError, Launch, StandInDriver
from .errors import AccessError, LaunchError, MisalignedError, PtxError, SimError, SyncError
from .memory import Memory
from .module import Kernel, Module, lasting_module
from .shim import Result

__all__ = [
    "AccessError",
    "DriverError",
    "Kernel",
    "Launch",
    "LaunchError",
    "Memory",
    "MisalignedError",
    "Module",
    "PtxError",
    "Result",
    "SimError",
    "StandInDriver",
    "SyncError",
    "audit_amdgcn",
    "audit_ptx",
    "lasting_module",
]
