"""Describes tensors to the planner (csrc/plan), and finds a kernel for each job that it returns.

Whatever can fail does so while a plan is made, before any key is taken.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from .. import _C, _backends
from .._backends import job as jobs
from .._backends.job import DTYPE_CODES, TRAITS, Job, Kernel, Variant
from .._errors import RefusedTypeError, RefusedValueError
from .._keys.numbering import Numbering, numbering
from .._keys.source import Key, on_device
from .._torch.devices import capturing
from .._torch.tensors import in_memory
from .operation import Operands, Operation, Scalars
from .tensors import check_memory

_OPERAND_IS_OVERWRITTEN = 1  # A Reason in csrc/plan/planner.h.
_CPU = torch.device("cpu")


class Window(NamedTuple):
    """A non-empty tensor in plain memory, and its place in the stream."""

    tensor: Tensor
    start: int  # The first element's position, counted from the key's offset.
    operands: Operands = ()  # They broadcast to the tensor.
    # None stands for row-major order, and with several keys for one for each index of dimension 0.
    numbering: Numbering | None = None
    row: int = 0  # With several keys, the first element's.

    def in_table(self, leading: Sequence[int]) -> "Window":
        """For a table of keys whose shape is (*leading, 3)."""
        if len(leading) < 2:
            return self
        return self._replace(numbering=numbering(self.tensor.shape, leading))


def positions(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.dtype.is_complex else 1)


class Plan:
    """With `by_row`, it is to be run with a table of several keys."""

    def __init__(
        self, operation: Operation, scalars: Scalars, windows: Sequence[Window], by_row: bool
    ) -> None:
        involved = (each for window in windows for each in (window.tensor, *window.operands))
        for each in {id(each): each for each in involved if each is not None}.values():
            if not in_memory(each):
                kind = type(each).__name__
                raise RefusedTypeError(f"a {kind} is not plain memory; fill a plain tensor")
            check_memory(each)
        self._operation, self._scalars, self._by_row = operation, scalars, by_row
        self._steps: list[Callable[[Key], None]] = []
        self._converted: dict[tuple[Any, ...], Tensor] = {}  # Operands that the jobs point to.
        self._keys: dict[torch.device, Key] = {}
        if self._add_jobs(windows):
            return
        # A tensor is a lazy negation or conjugate, or its device has no kernel. So each is planned
        # alone, through a temporary if need be, and reads copies that no other can write to.
        for window in windows:
            if len(windows) == 1 or not self._add_jobs([window], copy=True):
                self._add_staged(window)

    def run(self, key: Key) -> None:
        self._keys.clear()
        for step in self._steps:
            step(key)

    def _add_jobs(self, windows: Sequence[Window], copy: bool = False) -> bool:
        """False if no kernel can write to one of the windows where it lies."""
        if any(_is_lazy(window.tensor) for window in windows):
            return False
        dtypes = {window.tensor.dtype for window in windows}
        constants = {dtype: self._operation.constants(self._scalars, dtype) for dtype in dtypes}
        described = [self._describe(w, constants[w.tensor.dtype], copy) for w in windows]
        limits = jobs.SMALL, jobs.MAX_VIEW_ELEMENTS
        planned = _C.plan(self._operation.code, self._by_row, *limits, tuple(described))
        if planned == _OPERAND_IS_OVERWRITTEN and not copy:
            return self._add_jobs(windows, copy=True)
        if isinstance(planned, int):  # `fill` has checked this, but torch.ops.fastnoise has not.
            raise RefusedValueError("an operand does not fit the tensor, or its elements overlap")
        steps, choose = [], functools.cache(_kernel) if len(planned) > 1 else _kernel
        for index, job in planned:
            device = windows[index].tensor.device
            if (kernel := choose(device, Variant(job[0], job[1], bool(job[4])))) is None:
                return False
            steps.append(functools.partial(_launch, kernel, job, device, self._keys))
        self._steps += steps
        return True

    def _describe(self, window: Window, constants: Scalars, copy: bool) -> tuple[Any, ...]:
        tensor, operands, traits = window.tensor, [], TRAITS[self._operation.code]
        if self._operation.has_terms:
            constants = *self._place_terms(window.operands[-1], tensor.device), *constants[2:]
        for k, given in enumerate(window.operands[: len(traits.operand_codes)]):
            if given is not None:
                dtype = traits.operand_types(traits.dtype_code(tensor.dtype.to_real()))[k]
                if (name := (id(given), dtype, tensor.device, copy)) not in self._converted:
                    self._converted[name] = _converted(given, *name[1:])
            operands.append(None if given is None else _layout(self._converted[name]))
        return constants, _layout(tensor), window.start, window.row, window.numbering, *operands

    def _place_terms(self, table: Any, device: torch.device) -> tuple[int, int]:
        """The address of the table on that device, and its number of terms."""
        if (name := (id(table), device)) not in self._converted:
            if table.dtype != torch.int64 or table.shape[1:] != (2,) or not len(table):
                raise RefusedValueError(f"terms must be an int64 table, 2 wide; got {table.shape}")
            self._converted[name] = cast(Tensor, on_device(table.contiguous(), device))
        return self._converted[name].data_ptr(), table.shape[0] - 1

    def _add_staged(self, window: Window) -> None:
        """Fills a temporary, and copies it. Without a kernel for the device, that is on the CPU."""
        tensor, operation = window.tensor, self._operation
        device = tensor.device if _is_lazy(tensor) else _CPU
        if device != tensor.device and capturing(tensor.device):
            raise RuntimeError(
                "this draw would run on the CPU, which a graph cannot capture; see"
                " `python -m fastnoise info` for why no GPU back end is in use"
            )
        staging = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        operands = (p if p is None else p.detach().to(device, copy=True) for p in window.operands)
        inner = window._replace(tensor=staging, operands=tuple(operands))
        for operand, copy in zip(operation.operands, inner.operands, strict=True):
            if operand.asserts and copy is not None:  # The CPU's kernels leave that to the host.
                operand.check_values(copy)
        plan = Plan(operation, self._scalars, [inner], self._by_row)

        @torch.no_grad()
        def step(key: Key) -> None:
            if operation.reads_output:
                staging.copy_(tensor)
            plan.run(key)
            tensor.detach().copy_(staging)

        self._steps.append(step)


def _launch(kernel: Kernel, job: Job, device: torch.device, sent: dict[Any, Any], key: Key) -> None:
    """`sent` holds a table of keys on each device that has needed it."""
    if isinstance(key, tuple):
        return kernel(job, *key, 0)
    if device not in sent:
        sent[device] = on_device(key, device)
    kernel(job, 0, 0, 0, sent[device].data_ptr())


def _is_lazy(tensor: Tensor) -> bool:
    """Whether torch negates or conjugates its memory on reading it."""
    return tensor.is_neg() or tensor.is_conj()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    device = tensor.get_device()  # The CPU's is -1.
    return tensor.data_ptr(), DTYPE_CODES[tensor.dtype], device, tensor.shape, tensor.stride()


def _converted(operand: Tensor, dtype: torch.dtype, device: torch.device, copy: bool) -> Tensor:
    if operand.dtype == torch.float64 != dtype and operand.is_cpu:
        operand = _C.exactly(narrowed, (operand,))
    elif operand.dtype != dtype or operand.is_neg() or copy:
        operand = operand.detach().resolve_neg().to(dtype, copy=copy)
    if operand.device != device:  # A 0-d CPU tensor. A copy would make the host wait.
        return torch.full((), operand.item(), dtype=dtype, device=device)
    return operand


def narrowed(operand: Tensor) -> Tensor:
    """On this thread alone, since torch's own may flush subnormals."""
    try:
        with np.errstate(over="raise", under="ignore"):
            return torch.from_numpy(operand.numpy(force=True).astype(np.float32))
    except FloatingPointError:
        message = "sigma or mean is beyond the range of float32; use float64"
        raise RefusedValueError(message) from None


def _kernel(device: torch.device, variant: Variant) -> Kernel | None:
    """None if the device has to be filled by way of the CPU."""
    name, kernel = _backends.choose(device, variant)
    return None if name.startswith("cpu") and device.type != "cpu" else kernel
