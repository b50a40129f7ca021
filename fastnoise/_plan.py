"""From tensors to jobs. Whatever can fail does so while a plan is made, before any key is taken."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _C, _backends
from ._backends.capture import capturing
from ._backends.job import ADD, DTYPE_CODES, SMALL, Dim, Job, Kernel, Variant, views, working_type
from ._constants import constants
from ._keys import Key


class Window(NamedTuple):
    """A non-empty tensor in plain memory, and its place in the stream."""

    tensor: Tensor
    start: int  # The first element's position, counted from the key's offset.
    # For a shard, the whole tensor's row-major strides, in elements. None means its own.
    strides: Sequence[int] | None = None
    row: int = 0  # With a generator for each row, the first row's.
    sigma: Tensor | None = None  # These two broadcast to the tensor.
    mean: Tensor | None = None


def positions(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.dtype.is_complex else 1)


class Plan:
    """With `by_row`, dimension 0 chooses the key instead of moving the position."""

    def __init__(
        self, op: int, scalars: tuple[float, ...], windows: Sequence[Window], by_row: bool
    ) -> None:
        self._op, self._scalars, self._by_row = op, scalars, by_row
        self._steps: list[Callable[[Key], None]] = []
        self._tables: dict[torch.device, Tensor] = {}
        self._windows = [_prepared(window, windows) for window in windows]  # Keeps memory alive.
        # Tensors that share memory go one after another, as separate calls would.
        in_turn = len(windows) > 1 and _any_overlap(windows)
        batches: dict[tuple[torch.device, torch.dtype, int], list[Window]] = {}
        for turn, window in enumerate(self._windows):
            tensor = window.tensor
            batches.setdefault((tensor.device, tensor.dtype, turn * in_turn), []).append(window)
        for (device, dtype, _), batch in batches.items():
            self._add_batch(device, dtype, batch)

    def run(self, key: Key) -> None:
        for step in self._steps:
            step(key)
        torch.autograd.graph.increment_version([window.tensor for window in self._windows])

    def _add_batch(self, device: torch.device, dtype: torch.dtype, batch: list[Window]) -> None:
        values = constants(self._op, self._scalars, dtype)
        blank = Job(
            self._op, DTYPE_CODES[dtype.to_real() if dtype.is_complex else dtype], values, ()
        )
        kernels = functools.cache(lambda strided: _kernel(device, Variant(*blank[:2], strided)))
        lone = len(batch) == 1 and device.type != "cpu" and positions(batch[0].tensor) < SMALL
        spans: list[int] = []
        for window in batch:
            tensor = window.tensor
            plain = window.strides is None and window.sigma is None and window.mean is None
            strided = lone or self._by_row or not plain or not tensor.is_contiguous()
            kernel = kernels(strided)
            if tensor.is_neg() or tensor.is_conj():
                self._add_staged(window, device)
            elif kernel is None:
                self._add_staged(window, torch.device("cpu"))
            elif strided:
                for job in self._views(blank, window):
                    self._steps.append(functools.partial(self._launch, kernel, job, device))
            else:
                spans += _address(tensor), window.start, positions(tensor)
        if spans:
            job = blank._replace(spans=tuple(spans))
            self._steps.append(functools.partial(self._launch, kernels(False), job, device))

    def _views(self, blank: Job, window: Window) -> Iterator[Job]:
        tensor, shape = window.tensor, window.tensor.shape
        parts = 2 if tensor.dtype.is_complex else 1
        strides = window.strides or [math.prod(shape[d + 1 :]) for d in range(len(shape))]
        scales, shifts = (
            (0,) * len(shape) if p is None else p.expand(shape).stride() for p in window[4:]
        )
        dims = [Dim(parts, 1, 1)]
        for d, out in enumerate(tensor.stride()):
            position, key = (0, 1) if self._by_row and d == 0 else (strides[d] * parts, 0)
            dims.append(Dim(shape[d], out * parts, position, key, scales[d], shifts[d]))
        job = blank._replace(
            spans=(_address(tensor), window.start),
            scales=0 if window.sigma is None else _address(window.sigma),
            shifts=0 if window.mean is None else _address(window.mean),
            row=window.row if self._by_row else 0,
        )
        return views(job, dims)

    def _add_staged(self, window: Window, device: torch.device) -> None:
        """Fills a temporary on `device`, and copies it."""
        tensor = window.tensor
        if device != tensor.device and capturing(tensor.device):
            raise RuntimeError(
                "this draw would run on the CPU, which a graph cannot capture; see"
                " `python -m fastnoise info` for why no GPU back end is in use"
            )
        staging = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        sigma, mean = (None if p is None else p.to(device) for p in window[4:])
        inner = window._replace(tensor=staging, sigma=sigma, mean=mean)
        plan = Plan(self._op, self._scalars, [inner], self._by_row)

        @torch.no_grad()
        def step(key: Key) -> None:
            if self._op == ADD:
                staging.copy_(tensor)
            plan.run(key)
            tensor.detach().copy_(staging)

        self._steps.append(step)

    def _launch(self, kernel: Kernel, job: Job, device: torch.device, key: Key) -> None:
        if not isinstance(key, Tensor):
            return kernel(job, *key, 0)
        if device not in self._tables:
            upload = key.is_cpu and device.type == "cuda"  # From pinned memory, so nothing waits.
            self._tables[device] = (key.pin_memory() if upload else key).to(
                device, non_blocking=upload
            )
        return kernel(job, 0, 0, 0, self._tables[device].data_ptr())


def _kernel(device: torch.device, variant: Variant) -> Kernel | None:
    """None if the device has to be filled by way of the CPU."""
    name, kernel = _backends.choose(device, variant)
    return None if name.startswith("cpu") and device.type != "cpu" else kernel


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if address == tensor.storage_offset() * tensor.element_size():
        raise ValueError("the tensor has no memory behind it (was its storage freed?); allocate it")
    if not tensor.is_cpu and address % min(tensor.element_size(), 8):
        raise ValueError("on a GPU a tensor must be aligned to its elements; clone it first")
    return address


def _prepared(window: Window, windows: Sequence[Window]) -> Window:
    """With parameters in the working type, on the tensor's device and in memory of their own."""
    if window.sigma is None and window.mean is None:
        return window
    device, real = window.tensor.device, working_type(window.tensor.dtype)

    def prepare(value: Tensor | None) -> Tensor | None:
        if value is None:
            return None
        value = _C.exactly(value.detach().resolve_neg().to, (real,))
        if value.device != device:  # A 0-d CPU tensor. A copy would make the host wait.
            return torch.full((), value.item(), dtype=real, device=device)
        low, high = _extent(value)
        shared = any(low < end and begin < high for begin, end in map(_extent, targets))
        return value.clone() if shared else value

    targets = [other.tensor for other in windows]
    return window._replace(sigma=prepare(window.sigma), mean=prepare(window.mean))


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The addresses that a tensor lies between."""
    address = tensor.data_ptr()
    if tensor.is_contiguous():
        return address, address + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return address, address + (last + 1) * tensor.element_size()


def _any_overlap(windows: Sequence[Window]) -> bool:
    extents = sorted([_extent(window.tensor) for window in windows])
    return any(a[1] > b[0] for a, b in itertools.pairwise(extents))
