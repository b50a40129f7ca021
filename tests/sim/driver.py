"""A stand-in CUDA driver that enforces cuda.h's rules and runs kernels in the interpreter.

It departs from the real one in two ways: a launch finishes before it returns, so that a kernel's
fault is that call's result; and a fault does not poison the context.
"""

import contextlib
import ctypes
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from . import shim
from .errors import AccessError, LaunchError, MisalignedError, PtxError, SimError
from .memory import Memory, round_up
from .module import MAX_THREADS, Kernel, Module
from .shim import Result

# Without cuFuncSetAttribute, no block gets more than this, static and dynamic together.
MAX_SHARED_BYTES = 48 * 1024
# NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD mean a stream of the current context.
DEFAULT_STREAMS = (0, 1, 2)
# Threads, blocks and KiB of shared memory on one multiprocessor, from this capability up.
_MULTIPROCESSORS = {
    (5, 0): (2048, 32, 64),
    (6, 1): (2048, 32, 96),
    (7, 5): (1024, 16, 64),
    (8, 0): (2048, 32, 164),
    (8, 6): (1536, 16, 100),
    (9, 0): (2048, 32, 228),
    (12, 0): (1536, 24, 100),
}
_FAULTS = {MisalignedError: Result.MISALIGNED_ADDRESS, AccessError: Result.ILLEGAL_ADDRESS}
_ERROR_NAMES = {code: ctypes.create_string_buffer(code.full_name.encode()) for code in Result}
_ELF_HEADER_BYTES = 64
# Unique across drivers, and too wide to survive being passed as a C int.
_handles = itertools.count(0x5EED_0000_0000, 16)


class DriverError(Exception):
    def __init__(self, code: Result, reason: str):
        super().__init__(f"{code.full_name}: {reason}")
        self.code = code


def _require(condition, code: Result, reason: str) -> None:
    if not condition:
        raise DriverError(code, reason)


def _give(out, value) -> None:
    _require(out, Result.INVALID_VALUE, "the result pointer is NULL")
    out[0] = value


@dataclass(eq=False)
class Device:
    """A device, which also stands for its primary context."""

    index: int
    capability: tuple[int, int]
    sm_count: int
    memory: Memory = field(default_factory=Memory)
    context: int = field(default_factory=_handles.__next__)
    retained: bool = False


class Launch(NamedTuple):
    device: int
    stream: int
    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


@dataclass
class Graph:
    """Captured launches, each with a copy of its parameter bytes."""

    nodes: list[Callable[[], None]] = field(default_factory=list)

    def replay(self) -> None:
        for node in self.nodes:
            node()


class _PerThread(threading.local):
    def __init__(self):
        self.contexts: list[Device] = []


class StandInDriver:
    """`devices` lists ((major, minor), multiprocessor count). Load the library from `path`."""

    def __init__(self, devices: Sequence[tuple[tuple[int, int], int]]):
        self.devices = [Device(i, tuple(cc), count) for i, (cc, count) in enumerate(devices)]
        self.launches: list[Launch] = []
        self.errors: list[BaseException] = []  # Why each call failed, injected failures aside.
        self._initialised = False
        self._thread = _PerThread()
        self._objects: dict[int, tuple[str, Device, object]] = {}
        self._cubins: dict[bytes, str] = {}
        self._failures: dict[str, int] = {}
        self._captures: dict[int, Graph] = {}
        self.path = shim.export(self._dispatch)

    def register(self, cubin: bytes, ptx_text: str) -> None:
        """Say which PTX to run in place of a cubin."""
        self._cubins[bytes(cubin)] = ptx_text

    def create_stream(self, device: int) -> int:
        return self._create("stream", self.devices[device], None)

    def set_device(self, device: int) -> None:
        """Do what cudaSetDevice does: initialise, and replace this thread's current context."""
        self._initialised = self.devices[device].retained = True
        self._thread.contexts[-1:] = [self.devices[device]]

    @property
    def context_stack(self) -> list[int]:
        """The devices whose contexts this thread has pushed, with the current one last."""
        return [device.index for device in self._thread.contexts]

    def fail_next(self, entry_point: str, code: int) -> None:
        if entry_point not in shim.SIGNATURES:
            raise ValueError(f"{entry_point} is not one of {list(shim.SIGNATURES)}")
        self._failures[entry_point] = code

    @contextlib.contextmanager
    def capture(self, stream: int) -> Iterator[Graph]:
        """Record the launches on a created stream instead of running them."""
        self._find("stream", stream)
        self._captures[stream] = Graph()
        try:
            yield self._captures[stream]
        finally:
            del self._captures[stream]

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
            _require(ready, Result.NOT_INITIALIZED, f"{name} came before cuInit")
            getattr(self, f"_{name}")(*args)
        except BaseException as error:
            self.errors.append(error)
            if isinstance(error, SimError):
                return _FAULTS.get(type(error), Result.LAUNCH_FAILED)
            return error.code if isinstance(error, DriverError) else Result.UNKNOWN
        return Result.SUCCESS

    def _device(self, ordinal: int) -> Device:
        _require(0 <= ordinal < len(self.devices), Result.INVALID_DEVICE, f"no device {ordinal}")
        return self.devices[ordinal]

    def _current(self) -> Device:
        _require(self._thread.contexts, Result.INVALID_CONTEXT, "this thread has no context")
        return self._thread.contexts[-1]

    def _create(self, kind: str, device: Device, value) -> int:
        handle = next(_handles)
        self._objects[handle] = (kind, device, value)
        return handle

    def _find(self, kind: str, handle: int, device: Device | None = None):
        found, owner, value = self._objects.get(handle, (None, None, None))
        _require(found == kind, Result.INVALID_HANDLE, f"{handle} is not a {kind}")
        _require(device in (None, owner), Result.INVALID_HANDLE, f"another context's {kind}")
        return value

    def _cuInit(self, flags):
        _require(flags == 0, Result.INVALID_VALUE, "the flags must be 0")
        _require(self.devices, Result.NO_DEVICE, "there are no devices")
        self._initialised = True

    def _cuGetErrorName(self, code, out):
        name = _ERROR_NAMES.get(code)
        _give(out, name and ctypes.addressof(name))
        _require(name, Result.INVALID_VALUE, f"{code} is not a known code")

    def _cuDeviceGet(self, out, ordinal):
        _give(out, self._device(ordinal).index)

    def _cuDeviceGetAttribute(self, out, attribute, ordinal):
        device = self._device(ordinal)
        values = {16: device.sm_count, 75: device.capability[0], 76: device.capability[1]}
        _require(attribute in values, Result.INVALID_VALUE, f"attribute {attribute} is unknown")
        _give(out, values[attribute])

    def _cuDevicePrimaryCtxRetain(self, out, ordinal):
        device = self._device(ordinal)
        _give(out, device.context)
        device.retained = True

    def _cuCtxGetCurrent(self, out):
        _give(out, self._current().context if self._thread.contexts else None)

    def _cuCtxPushCurrent_v2(self, context):
        _require(context, Result.INVALID_VALUE, "the context is NULL")
        matches = [d for d in self.devices if d.context == context and d.retained]
        _require(matches, Result.INVALID_CONTEXT, f"{context:#x} is not a retained context")
        self._thread.contexts.extend(matches)

    def _cuCtxPopCurrent_v2(self, out):
        context = self._current().context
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

    def _cuModuleLoadData(self, out, image):
        device = self._current()
        _require(image, Result.INVALID_VALUE, "the image is NULL")
        text = ctypes.string_at(image)
        is_cubin = text.startswith(b"\x7fELF")
        _require(is_cubin or b".version" in text, Result.INVALID_IMAGE, "neither cubin nor PTX")
        try:
            module = Module(self._ptx_of_cubin(image) if is_cubin else text.decode())
        except PtxError as error:
            raise DriverError(Result.INVALID_PTX, str(error)) from error
        _require(
            _suits(module.target, is_cubin, device.capability),
            Result.NO_BINARY_FOR_GPU if is_cubin else Result.INVALID_PTX,
            f"{module.target} code does not run on capability {device.capability}",
        )
        for kernel in module.kernels.values():
            _check_resources(kernel, device.capability)
        _give(out, self._create("module", device, module))

    def _cuModuleGetFunction(self, out, module, name):
        device = self._current()
        kernels = self._find("module", module, device).kernels
        _require(name, Result.INVALID_VALUE, "the name is NULL")
        _require(name.decode() in kernels, Result.NOT_FOUND, f"{name} is not in {list(kernels)}")
        _give(out, self._create("function", device, kernels[name.decode()]))

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, out, function, threads, shared):
        """Registers are not counted: only the assembler knows how many a kernel uses."""
        device = self._current()
        shared += self._find("function", function, device).static_shared_bytes
        _require(threads > 0, Result.INVALID_VALUE, "the block size must be positive")
        generation = max(cc for cc in _MULTIPROCESSORS if cc <= device.capability)
        most_threads, most_blocks, kib = _MULTIPROCESSORS[generation]
        fits = threads <= MAX_THREADS and shared <= MAX_SHARED_BYTES
        blocks = min(
            most_blocks, most_threads // round_up(threads, 32), kib * 1024 // (shared or 1)
        )
        _give(out, blocks if fits else 0)

    def _cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, params, extra):
        device, stream = self._current(), stream or 0
        kernel = self._find("function", function, device)
        if stream not in DEFAULT_STREAMS:
            self._find("stream", stream, device)
        _require(not extra, Result.INVALID_VALUE, "only the kernelParams form is modelled")
        try:
            grid, block = kernel.check_shape((gx, gy, gz), (bx, by, bz))
        except LaunchError as error:
            raise DriverError(Result.INVALID_VALUE, str(error)) from error
        total = kernel.static_shared_bytes + shared
        _require(total <= MAX_SHARED_BYTES, Result.INVALID_VALUE, f"{total} bytes of shared memory")
        args = []
        for i, param in enumerate(kernel.params):
            _require(params and params[i], Result.INVALID_VALUE, f"parameter {i} is missing")
            args.append(ctypes.string_at(params[i], param.size))

        def run():
            self.launches.append(Launch(device.index, stream, kernel.name, grid, block))
            kernel.launch(device.memory, grid, block, args, shared)

        if stream in self._captures:
            self._captures[stream].nodes.append(run)
        else:
            run()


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
    _require(size <= limit, Result.INVALID_PTX, f"{kernel.name} has {size} bytes of parameters")
    shared = kernel.static_shared_bytes
    _require(shared <= MAX_SHARED_BYTES, Result.INVALID_PTX, f"{shared} bytes of shared memory")
