"""A stand-in CUDA driver that enforces cuda.h's rules and runs kernels in the interpreter.

It departs from the real one in two ways: a launch finishes before it returns, so that a kernel's
fault is that call's result; and a fault does not poison the context.

kernels.py joins it to the GPUs that torch sees. Tests also use it alone, on the CPU's memory, for
other GPU models and to inject failures.
"""

import ctypes
import functools
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from . import shim
from .ptx.errors import (
    AccessError,
    DeviceAssertionError,
    LaunchError,
    MisalignedError,
    PtxError,
    SimError,
)
from .ptx.memory import Memory, round_up
from .ptx.module import MAX_THREADS, Kernel, Module
from .shim import Result

# Without cuKernelSetAttribute, no block gets more than this, static and dynamic together.
MAX_SHARED_BYTES = 48 * 1024
# NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD mean a stream of the current context.
DEFAULT_STREAMS = (0, 1, 2)
# The fields of Limits, from this capability up.
_MULTIPROCESSORS = {
    (5, 0): (2048, 32, 64, 48),
    (6, 1): (2048, 32, 96, 48),
    (7, 5): (1024, 16, 64, 64),
    (8, 0): (2048, 32, 164, 163),
    (8, 6): (1536, 16, 100, 99),
    (9, 0): (2048, 32, 228, 227),
    (12, 0): (1536, 24, 100, 99),
}
_FAULTS = {MisalignedError: Result.MISALIGNED_ADDRESS, AccessError: Result.ILLEGAL_ADDRESS}
_FAULTS[DeviceAssertionError] = Result.ASSERT
_ERROR_NAMES = {code: ctypes.create_string_buffer(code.full_name.encode()) for code in Result}
_ELF_HEADER_BYTES = 64
# Unique across drivers, and too wide to survive being passed as a C int.
_handles = itertools.count(0x5EED_0000_0000, 16)


class DriverError(Exception):
    def __init__(self, code: Result, reason: str):
        super().__init__(f"{code.full_name}: {reason}")
        self.code = code


def require(condition, code: Result, reason: str) -> None:
    if not condition:
        raise DriverError(code, reason)


def _give(out, value) -> None:
    require(out, Result.INVALID_VALUE, "the result pointer is NULL")
    out[0] = value


class Limits(NamedTuple):
    """What one multiprocessor holds, and the most shared memory that one block may ask for."""

    threads: int
    blocks: int
    kib: int
    block_kib: int


@dataclass(eq=False)
class Device:
    index: int
    capability: tuple[int, int]
    sm_count: int
    memory: Memory = field(default_factory=Memory)
    context: int = field(default_factory=_handles.__next__)  # The primary one.
    resident_blocks: int = 32  # Lower it to stand for a kernel that needs many registers.

    @property
    def limits(self) -> Limits:
        generation = max(cc for cc in _MULTIPROCESSORS if cc <= self.capability)
        return Limits(*_MULTIPROCESSORS[generation])


class Context(NamedTuple):
    handle: int
    device: Device


@dataclass
class _Entry:
    """A kernel of a library, which belongs to no context."""

    kernel: Kernel
    target: str
    is_cubin: bool
    shared_limits: dict[Device, int] = field(default_factory=dict)

    def check(self, device: Device) -> None:
        require(
            _suits(self.target, self.is_cubin, device.capability),
            Result.NO_BINARY_FOR_GPU if self.is_cubin else Result.INVALID_PTX,
            f"{self.target} code does not run on capability {device.capability}",
        )
        _check_resources(self.kernel, device.capability)

    def fits(self, device: Device, dynamic_bytes: int) -> bool:
        total = self.kernel.static_shared_bytes + dynamic_bytes
        return total <= self.shared_limits.get(device, MAX_SHARED_BYTES)


class Launch(NamedTuple):
    device: int
    stream: int
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    context: int


class _PerThread(threading.local):
    def __init__(self):
        self.contexts: list[Context] = []


class StandInDriver:
    """`devices` lists ((major, minor), multiprocessor count). Load the library from `path`.

    `decode` turns PTX into a Module.
    """

    def __init__(self, devices: Sequence[tuple[tuple[int, int], int]], decode=Module):
        self._decode = decode
        self.devices = [Device(i, tuple(cc), count) for i, (cc, count) in enumerate(devices)]
        self.launches: list[Launch] = []
        self.errors: list[BaseException] = []  # Why each call failed, injected failures aside.
        self._initialised = False
        self._thread = _PerThread()
        self._objects: dict[int, tuple[str, Context | None, object]] = {}
        self._contexts: dict[int, Context] = {}  # Those that may be pushed.
        self._cubins: dict[bytes, str] = {}
        self._failures: dict[str, int] = {}

    @functools.cached_property
    def path(self) -> str:
        return shim.export(self._dispatch)

    def register(self, cubin: bytes, ptx_text: str) -> None:
        """Say which PTX to run in place of a cubin."""
        self._cubins[bytes(cubin)] = ptx_text

    def create_context(self, device: int) -> int:
        """A context beside the primary one, as a green context is."""
        return self._retain(next(_handles), self.devices[device]).handle

    def create_stream(self, device: int, context: int = 0) -> int:
        owner = self.devices[device]
        return self._create("stream", None, Context(context or owner.context, owner))

    def set_device(self, device: int) -> None:
        """Do what cudaSetDevice does: initialise, and replace this thread's current context."""
        self._initialised, chosen = True, self.devices[device]
        self._thread.contexts[-1:] = [self._retain(chosen.context, chosen)]

    @property
    def context_stack(self) -> list[int]:
        """The devices whose contexts this thread has pushed, with the current one last."""
        return [context.device.index for context in self._thread.contexts]

    def fail_next(self, entry_point: str, code: int) -> None:
        if entry_point not in shim.SIGNATURES:
            raise ValueError(f"{entry_point} is not one of {list(shim.SIGNATURES)}")
        self._failures[entry_point] = code

    def check(self) -> None:
        """Raise the first recorded error, if there is one, and forget them all."""
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]

    def _dispatch(self, name: str, *args) -> int:
        # ctypes would print an exception and return an arbitrary code.
        try:
            if (code := self._failures.pop(name, None)) is not None:
                return int(code)
            ready = self._initialised or name in ("cuInit", "cuGetErrorName")
            require(ready, Result.NOT_INITIALIZED, f"{name} came before cuInit")
            getattr(self, f"_{name}")(*args)
        except BaseException as error:
            self.errors.append(error)
            if isinstance(error, SimError):
                return _FAULTS.get(type(error), Result.LAUNCH_FAILED)
            return error.code if isinstance(error, DriverError) else Result.UNKNOWN
        return Result.SUCCESS

    def _device(self, ordinal: int) -> Device:
        require(0 <= ordinal < len(self.devices), Result.INVALID_DEVICE, f"no device {ordinal}")
        return self.devices[ordinal]

    def _retain(self, handle: int, device: Device) -> Context:
        return self._contexts.setdefault(handle, Context(handle, device))

    def _current(self) -> Context:
        require(self._thread.contexts, Result.INVALID_CONTEXT, "this thread has no context")
        return self._thread.contexts[-1]

    def _context_of(self, stream: int) -> Context:
        return self._current() if stream in DEFAULT_STREAMS else self._find("stream", stream)

    def _submit(self, stream: int, device: Device, launch: Callable[[], None]) -> None:
        launch()

    def _create(self, kind: str, owner: Context | None, value) -> int:
        handle = next(_handles)
        self._objects[handle] = (kind, owner, value)
        return handle

    def _find(self, kind: str, handle: int, context: Context | None = None):
        found, owner, value = self._objects.get(handle, (None, None, None))
        require(found == kind, Result.INVALID_HANDLE, f"{handle} is not a {kind}")
        require(context in (None, owner), Result.INVALID_HANDLE, f"another context's {kind}")
        return value

    def _entry(self, handle: int, context: Context | None = None) -> _Entry:
        """A CUkernel serves any context, and a CUfunction only the one that it was made in."""
        if self._objects.get(handle, [None])[0] == "function":
            return self._find("function", handle, context)
        return self._find("kernel", handle)

    def _cuInit(self, flags):
        require(flags == 0, Result.INVALID_VALUE, "the flags must be 0")
        require(self.devices, Result.NO_DEVICE, "there are no devices")
        self._initialised = True

    def _cuGetErrorName(self, code, out):
        name = _ERROR_NAMES.get(code)
        _give(out, name and ctypes.addressof(name))
        require(name, Result.INVALID_VALUE, f"{code} is not a known code")

    def _cuDeviceGet(self, out, ordinal):
        _give(out, self._device(ordinal).index)

    def _cuDeviceGetAttribute(self, out, attribute, ordinal):
        device = self._device(ordinal)
        values = {16: device.sm_count, 75: device.capability[0], 76: device.capability[1]}
        require(attribute in values, Result.INVALID_VALUE, f"attribute {attribute} is unknown")
        _give(out, values[attribute])

    def _cuDevicePrimaryCtxRetain(self, out, ordinal):
        device = self._device(ordinal)
        _give(out, self._retain(device.context, device).handle)

    def _cuCtxGetCurrent(self, out):
        _give(out, self._current().handle if self._thread.contexts else None)

    def _cuCtxGetDevice(self, out):
        _give(out, self._current().device.index)

    def _cuCtxPushCurrent_v2(self, context):
        require(context, Result.INVALID_VALUE, "the context is NULL")
        require(context in self._contexts, Result.INVALID_CONTEXT, f"{context:#x} is not retained")
        self._thread.contexts.append(self._contexts[context])

    def _cuCtxPopCurrent_v2(self, out):
        context = self._current().handle
        self._thread.contexts.pop()
        if out:
            out[0] = context

    def _ptx_of_cubin(self, image: int) -> str:
        # An image comes with no length. Its header fixes that, so compare the header first.
        header = ctypes.string_at(image, _ELF_HEADER_BYTES)
        for cubin, ptx in list(self._cubins.items()):
            if cubin.startswith(header) and ctypes.string_at(image, len(cubin)) == cubin:
                return ptx
        raise DriverError(Result.INVALID_IMAGE, "this cubin was not registered")

    def _cuLibraryLoadData(self, out, image, *options):
        """As in CUDA's lazy mode, the code meets a device only when a context first needs it."""
        require(image, Result.INVALID_VALUE, "the image is NULL")
        require(not any(options), Result.INVALID_VALUE, "no option is modelled")
        text = ctypes.string_at(image)
        is_cubin = text.startswith(b"\x7fELF")
        require(is_cubin or b".version" in text, Result.INVALID_IMAGE, "neither cubin nor PTX")
        try:
            module = self._decode(self._ptx_of_cubin(image) if is_cubin else text.decode())
        except PtxError as error:
            raise DriverError(Result.INVALID_PTX, str(error)) from error
        _give(out, self._create("library", None, (module, is_cubin)))

    def _cuLibraryGetKernel(self, out, library, name):
        module, is_cubin = self._find("library", library)
        kernels = module.kernels
        require(name, Result.INVALID_VALUE, "the name is NULL")
        require(name.decode() in kernels, Result.NOT_FOUND, f"{name} is not in {list(kernels)}")
        entry = _Entry(kernels[name.decode()], module.target, is_cubin)
        _give(out, self._create("kernel", None, entry))

    def _cuKernelGetFunction(self, out, kernel):
        context, entry = self._current(), self._find("kernel", kernel)
        entry.check(context.device)
        _give(out, self._create("function", context, entry))

    def _cuKernelSetAttribute(self, attribute, value, kernel, ordinal):
        device, entry = self._device(ordinal), self._entry(kernel)
        require(attribute == 8, Result.INVALID_VALUE, f"attribute {attribute} is unknown")
        total = entry.kernel.static_shared_bytes + value
        require(total <= device.limits.block_kib * 1024, Result.INVALID_VALUE, f"{total} bytes")
        entry.shared_limits[device] = total

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared):
        """Registers are not counted: only the assembler knows how many a kernel uses."""
        context = self._current()
        entry, limits = self._find("function", function, context), context.device.limits
        require(threads > 0, Result.INVALID_VALUE, "the block size must be positive")
        fits = threads <= MAX_THREADS and entry.fits(context.device, shared)
        by_memory = limits.kib * 1024 // (shared + entry.kernel.static_shared_bytes or 1)
        blocks = min(limits.blocks, limits.threads // round_up(threads, 32), by_memory)
        _give(out, min(blocks, context.device.resident_blocks) if fits else 0)

    def _cuLaunchKernel(self, handle, gx, gy, gz, bx, by, bz, shared, stream, params, extra):
        context = self._context_of(stream := stream or 0)
        entry = self._entry(handle, context)
        kernel, device = entry.kernel, context.device
        entry.check(device)
        require(not extra, Result.INVALID_VALUE, "only the kernelParams form is modelled")
        try:
            grid, block = kernel.check_shape((gx, gy, gz), (bx, by, bz))
        except LaunchError as error:
            raise DriverError(Result.INVALID_VALUE, str(error)) from error
        require(entry.fits(device, shared), Result.INVALID_VALUE, f"{shared} shared bytes")
        args = []
        for i, param in enumerate(kernel.params):
            require(params and params[i], Result.INVALID_VALUE, f"parameter {i} is missing")
            args.append(ctypes.string_at(params[i], param.size))

        def run():
            where = device.index, stream, kernel.name, grid, block, context.handle
            self.launches.append(Launch(*where))
            kernel.launch(device.memory, grid, block, args, shared)

        self._submit(stream, device, run)


def _suits(target: str, is_cubin: bool, capability: tuple[int, int]) -> bool:
    """PTX runs on anything later, a cubin within its major version, and sm_90a only on itself."""
    major, minor, suffix = re.fullmatch(r"sm_(\d+)(\d)([af]?)", target).groups()
    built_for = (int(major), int(minor))
    if suffix == "a":
        return built_for == capability
    return built_for <= capability and (built_for[0] == capability[0] or not (is_cubin or suffix))


def _check_resources(kernel: Kernel, capability: tuple[int, int]) -> None:
    size = 0
    for param in kernel.params:
        size = round_up(size, param.alignment) + param.size
    limit = 32764 if capability >= (7, 0) else 4096
    require(size <= limit, Result.INVALID_PTX, f"{kernel.name} has {size} bytes of parameters")
    shared = kernel.static_shared_bytes
    require(shared <= MAX_SHARED_BYTES, Result.INVALID_PTX, f"{shared} bytes of shared memory")
