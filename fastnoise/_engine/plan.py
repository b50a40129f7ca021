"""From tensors to jobs. Whatever can fail does so while a plan is made, before any key is taken."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _C, _backends
from .._backends.job import DTYPES, SMALL, TRAITS, Dim, Job, Kernel, Variant, views
from .._keys.source import Key
from .._torch.devices import capturing
from .._torch.tensors import in_memory
from .operation import Operation, Scalars

Shape = tuple[int, ...]


class Window(NamedTuple):
    """A non-empty tensor in plain memory, and its place in the stream."""

    tensor: Tensor
    start: int  # The first element's position, counted from the key's offset.
    # For a shard, the whole tensor's row-major strides, in elements. None means its own.
    strides: Sequence[int] | None = None
    row: int = 0  # With a generator for each row, the first row's.
    sigma: Tensor | None = None  # These two broadcast to the tensor.
    mean: Tensor | None = None  # Or the input.


def positions(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.dtype.is_complex else 1)


class Plan:
    """With `by_row`, dimension 0 chooses the key instead of moving the position."""

    def __init__(
        self, operation: Operation, scalars: Scalars, windows: Sequence[Window], by_row: bool
    ) -> None:
        involved = (each for window in windows for each in (window.tensor, *window[4:]))
        for each in {id(each): each for each in involved if each is not None}.values():
            if not in_memory(each):
                raise TypeError(f"a {type(each).__name__} is not plain memory; fill a plain tensor")
            address_of(each)
        self._operation, self._scalars, self._by_row = operation, scalars, by_row
        self._steps: list[tuple[Kernel, Job, torch.device] | Callable[[Key], None]] = []
        self._tensors = [window.tensor for window in windows]
        # What the jobs point to, by the parameter's id, the dtype and the device.
        self._parameters: dict[tuple[int, torch.dtype, torch.device], tuple[Tensor, Tensor]] = {}
        extents = sorted(map(_extent, self._tensors))
        self._starts = [start for start, _ in extents]
        self._ends = list(itertools.accumulate((end for _, end in extents), max))  # So far.
        # Tensors that share memory go one after another, as separate calls would.
        in_turn = any(end > start for start, end in zip(self._starts[1:], self._ends, strict=False))
        batches: dict[tuple[torch.device, torch.dtype, int], list[Window]] = {}
        for turn, window in enumerate(windows):
            tensor = window.tensor
            batches.setdefault((tensor.device, tensor.dtype, turn * in_turn), []).append(window)
        for (device, dtype, _), batch in batches.items():
            self._add_batch(device, dtype, batch)

    def run(self, key: Key) -> None:
        tables: dict[torch.device, Tensor] = {}
        for step in self._steps:
            if not isinstance(step, tuple):
                step(key)
                continue
            kernel, job, device = step
            if isinstance(key, tuple):
                kernel(job, *key, 0)
                continue
            if device not in tables:
                upload = key.is_cpu and device.type == "cuda"  # Pinned, so that nothing waits.
                tables[device] = (key.pin_memory() if upload else key).to(device, None, upload)
            kernel(job, 0, 0, 0, tables[device].data_ptr())
        torch.autograd.graph.increment_version(self._tensors)

    def _add_batch(self, device: torch.device, dtype: torch.dtype, batch: list[Window]) -> None:
        op, by_row, parts = self._operation.code, self._by_row, 2 if dtype.is_complex else 1
        traits = TRAITS[op]
        code = traits.dtype_code(dtype.to_real() if parts == 2 else dtype)
        values = self._operation.constants(self._scalars, dtype)
        first = batch[0].tensor
        lone = len(batch) == 1 and not first.is_cpu and first.numel() * parts < SMALL
        kernels: dict[bool, Kernel | None] = {}
        spans: list[int] = []
        for window in batch:
            tensor, start, strides, row, sigma, mean = window
            plain = strides is None and sigma is None
            if mean is not None:
                alone = traits.input and traits.dense and len(self._tensors) == 1
                plain &= alone and _lies_alike(mean, tensor)
            strided = lone or by_row or not plain or not tensor.is_contiguous()
            if strided not in kernels:
                kernels[strided] = _kernel(device, Variant(op, code, strided))
            if (kernel := kernels[strided]) is None:
                self._add_staged(window, torch.device("cpu"))
            elif tensor.is_neg() or (parts == 2 and tensor.is_conj()):
                self._add_staged(window, device)
            elif not strided and mean is None:
                spans += tensor.data_ptr(), start, tensor.numel() * parts
            else:
                address = tensor.data_ptr()
                scales, scale_layout = self._parameter(sigma, tensor, traits.working[code])
                shifts, shift_layout = self._parameter(mean, tensor, traits.shift_type[code])
                if not strided:
                    job = Job(op, code, values, (address, start, tensor.numel()), shifts=shifts)
                    self._steps.append((kernel, job, device))
                    continue
                layout = tensor.shape, tensor.stride(), strides and tuple(strides)
                for v in _views(op, code, parts, by_row, *layout, scale_layout, shift_layout):
                    span = address + v.spans[0], start + v.spans[1], v.spans[2]
                    rest = scales + v.scales, shifts + v.shifts, row * by_row + v.row
                    job = Job(op, code, values, span, v.dims, v.run, *rest)
                    self._steps.append((kernel, job, device))
        if dense := spans and kernels[False]:
            self._steps.append((dense, Job(op, code, values, tuple(spans)), device))

    def _parameter(
        self, given: Tensor | None, tensor: Tensor, dtype: int
    ) -> tuple[int, tuple[Shape, Shape]]:
        """The address, shape and strides of its values."""
        if given is None:
            return 0, ((), ())
        key = id(given), DTYPES[dtype], tensor.device
        alone = self._operation.has_input and len(self._tensors) == 1
        if alone and given.dtype == key[1] and _is_same(given, tensor):  # In place.
            return given.data_ptr(), (given.shape, given.stride())
        if key not in self._parameters:
            self._parameters[key] = given, self._readable(given, *key[1:])
        value = self._parameters[key][1]
        return value.data_ptr(), (value.shape, value.stride())

    def _readable(self, value: Tensor, real: torch.dtype, device: torch.device) -> Tensor:
        """As `real`, on the device, and in memory that the draw does not write."""
        if value.dtype == torch.float64 != real and value.is_cpu:
            value = _C.exactly(_narrowed, (value,))
        elif value.dtype != real or value.is_neg():
            value = value.detach().resolve_neg().to(real)
        if value.device != device:  # A 0-d CPU tensor. A copy would make the host wait.
            return torch.full((), value.item(), dtype=real, device=device)
        low, high = _extent(value)
        before = bisect.bisect_left(self._starts, high)
        return value.detach().clone() if before and self._ends[before - 1] > low else value

    def _add_staged(self, window: Window, device: torch.device) -> None:
        """Fills a temporary on `device`, and copies it."""
        tensor, operation = window.tensor, self._operation
        if device != tensor.device and capturing(tensor.device):
            raise RuntimeError(
                "this draw would run on the CPU, which a graph cannot capture; see"
                " `python -m fastnoise info` for why no GPU back end is in use"
            )
        staging = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        sigma, mean = (p if p is None else p.detach().to(device, copy=True) for p in window[4:])
        inner = window._replace(tensor=staging, sigma=sigma, mean=mean)
        plan = Plan(operation, self._scalars, [inner], self._by_row)

        @torch.no_grad()
        def step(key: Key) -> None:
            if operation.reads_output:
                staging.copy_(tensor)
            plan.run(key)
            tensor.detach().copy_(staging)

        self._steps.append(step)


@functools.lru_cache(maxsize=1024)
def _views(
    op: int,
    dtype: int,
    parts: int,
    by_row: bool,
    shape: Shape,
    strides: Shape,
    whole_strides: Shape | None,
    *parameters: tuple[Shape, Shape],
) -> list[Job]:
    """The jobs of a view, as if it and its parameters were at address 0 and position 0."""
    dims = [Dim(parts, 1, 1)]
    for d in range(-len(shape), 0):
        step = whole_strides[d] if whole_strides else math.prod(shape[d:]) // shape[d]
        position, key = (0, 1) if by_row and d == -len(shape) else (step * parts, 0)
        moves = (
            steps[d] if -d <= len(sizes) and sizes[d] > 1 else 0 for sizes, steps in parameters
        )
        dims.append(Dim(shape[d], strides[d] * parts, position, key, *moves))
    return list(views(Job(op, dtype, (), (0, 0)), dims))


def _lies_alike(value: Tensor, tensor: Tensor) -> bool:
    """Whether a span of `tensor` can have this input as it stands."""
    if _is_same(value, tensor):
        return True
    apart = value.data_ptr() - tensor.data_ptr()
    return _is_like(value, tensor) and apart % 16 == 0 and abs(apart) >= tensor.nbytes


def _is_same(value: Tensor, tensor: Tensor) -> bool:
    return value.data_ptr() == tensor.data_ptr() and _is_like(value, tensor)


def _is_like(a: Tensor, b: Tensor) -> bool:
    layouts = ((t.shape, t.stride(), t.dtype, t.device, t.is_neg()) for t in (a, b))
    return next(layouts) == next(layouts)


def _narrowed(value: Tensor) -> Tensor:
    """On this thread alone, since torch's own may flush subnormals."""
    try:
        with np.errstate(over="raise", under="ignore"):
            return torch.from_numpy(value.numpy(force=True).astype(np.float32))
    except FloatingPointError:
        raise ValueError("sigma or mean is beyond the range of float32; use float64") from None


def _kernel(device: torch.device, variant: Variant) -> Kernel | None:
    """None if the device has to be filled by way of the CPU."""
    name, kernel = _backends.choose(device, variant)
    return None if name.startswith("cpu") and device.type != "cpu" else kernel


def address_of(tensor: Tensor) -> int:
    """Raises unless a kernel can safely reach all of its elements."""
    (address, end), size, storage = _extent(tensor), tensor.element_size(), tensor.untyped_storage()
    skipped = tensor.storage_offset() * size
    if address == skipped or skipped + end - address > storage.nbytes():
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} has no memory behind some of its elements"
            f" (was its storage freed or resized? It holds {storage.nbytes()} bytes); allocate it"
        )
    if address % size and not tensor.is_cpu:
        raise ValueError("on a GPU a tensor must be aligned to its elements; clone it first")
    return address


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The addresses that a tensor lies between."""
    address = tensor.data_ptr()
    if tensor.is_contiguous():
        return address, address + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return address, address + (last + 1) * tensor.element_size()
