"""What the interpreter refuses."""


class SimError(Exception):
    """The kernel did something whose result a GPU leaves undefined."""


class PtxError(SimError):
    """The text is malformed, or uses an opcode, modifier or directive that is not modelled."""


class LaunchError(SimError):
    """The grid, block or arguments do not suit the kernel."""


class AccessError(SimError):
    """An access is out of bounds, or reads memory that holds no defined value."""


class MisalignedError(AccessError):
    """An address is not a multiple of the size of the access."""


class RaceError(AccessError):
    """The result would depend on which of two warps, or of two asynchronous steps, comes first."""


class SyncError(SimError):
    """Threads wait at a barrier or shuffle for others that never arrive."""


class DeviceAssertionError(SimError):
    """The kernel called __assertfail."""
