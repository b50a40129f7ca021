"""What `torch.randn(..., device="cuda")` gave on a named GPU, anywhere. See docs/replay.md."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from .. import _C, _checks
from .._backends.cpu import check_replay
from .._engine import tensors
from .._engine.fill import fresh
from .._errors import RefusedTypeError, RefusedValueError
from .._keys import copies, tape
from .._keys.generator import lock
from .._operations.arguments import Device, Size, allocate
from .._torch.checkpoints import backward_pass, place
from .._torch.devices import capturing
from .._torch.tracing import eager, outside_graph, traced, transformed
from .._trace import record
from . import _gpus

__all__ = ["Generator"]

_VERSION = 1
_BLOCK = 256  # Threads in one of torch's CUDA blocks.
_LAUNCH_BYTES = 2**31  # torch halves a larger tensor until each part can be indexed in 32 bits.
_STAGED = 2**21  # About this many elements at a time are converted, or sent to another device.
_DIRECT = (torch.float32, torch.float64)  # What the kernel writes.
_OWN = {"_seed", "_gpu", "_offset", "_home", "_set_to", "_trusted_in"}
_on_host = outside_graph("replay draws on the host; draw outside the compiled function")


class Generator:
    """torch's CUDA generator after `torch.manual_seed(seed)`, on the card named by `gpu`.

    `gpu` is a name such as "T4", or `(sm_count, max_threads_per_sm)`. Values match the card's to
    about 1e-5, not to the bit.

    >>> fastnoise.replay.Generator(12345, gpu="T4").randn(3)
    tensor([ 0.5786, -0.5248, -0.2919])
    """

    _offset: int
    _set_to: int
    _trusted_in: tuple[int, int] | None = None  # A place in backward that may draw from it.

    @_on_host
    def __init__(self, seed: SupportsIndex, gpu: str | tuple[int, int]) -> None:
        check_replay()
        self._trusted_in = place()
        self._set(seed, gpu, 0)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def gpu(self) -> tuple[int, int]:
        """The card's (sm_count, max_threads_per_sm)."""
        return self._gpu

    @property
    def offset(self) -> int:
        """What `get_offset()` of torch's CUDA generator would return. It can be set."""
        return tape.noted(self, "an offset", lambda: self._offset)

    @offset.setter
    def offset(self, offset: SupportsIndex) -> None:
        self._move(lambda: self._set(self._seed, self._gpu, offset))

    @_on_host
    def randn(
        self,
        *size: Size,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> Tensor:
        """The card's next `torch.randn(*size, dtype=dtype)`, on `device`."""
        out = allocate(size, dtype, device)
        plain = type(out) is Tensor and out.is_cpu and out.dtype in _checks.REAL and eager()
        if not (plain and 0 < (count := out.numel()) <= _STAGED):
            return self._normal_(fresh(out), 1.0, 0.0)
        # One launch, with few enough values that the general path's checks would show.
        values = out if out.dtype in _DIRECT else torch.empty_like(out, dtype=torch.float32)
        wide = out.dtype is torch.float64
        grid, _, rounds = self._layout(count, wide)
        seed, block = self._take(rounds, count, out.dtype, sigma=1.0, mean=0.0)
        threads = torch.get_num_threads()
        _C.replay(0, threads, values.data_ptr(), count, seed, block, grid, 1.0, 0.0, wide)
        return out if values is out else out.copy_(values)

    def state_dict(self) -> dict[str, int]:
        """Plain integers, which every later release reads."""
        with lock:
            card = {"sm_count": self._gpu[0], "max_threads_per_sm": self._gpu[1]}
            return dict(version=_VERSION, seed=self._seed, offset=self.offset, **card)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Goes to the position in `state`, which `state_dict` gave."""
        self._move(lambda: self._load(state))

    def __getstate__(self) -> dict[str, Any]:
        return copies.with_attributes(self, Generator, _OWN)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        check_replay()
        self._load(copies.restore_attributes(self, state))

    def __repr__(self) -> str:
        return f"<fastnoise.replay.Generator seed={self.seed} gpu={self.gpu} offset={self._offset}>"

    def _has_drawn(self) -> bool:
        return self._offset != self._set_to

    def _move(self, action: Callable[[], None]) -> None:
        def move() -> None:
            seed, offset = self._seed, self._offset
            action()
            tape.moved(self, forwards=self._seed == seed and self._offset > offset)

        tape.noted(self, "a new state", move)

    def _load(self, state: Mapping[str, int]) -> None:
        names = "version", "seed", "offset", "sm_count", "max_threads_per_sm"
        _checks.state(state, _VERSION, names)
        self._set(state["seed"], (state["sm_count"], state["max_threads_per_sm"]), state["offset"])

    def _set(self, seed: Any, gpu: Any, offset: Any) -> None:
        offset = _checks.integer("offset", offset, 0, 2**64 - 1)
        if offset % 4:
            raise RefusedValueError(f"offset must be a multiple of 4, as in torch; got {offset}")
        state = _checks.word("seed", seed), _gpus.figures(gpu), offset
        with lock:
            self._seed, self._gpu, self._offset = state
            self._home, self._set_to = copies.home(), offset

    def _take(
        self, blocks: int, count: int, dtype: torch.dtype, **parameters: float
    ) -> tuple[int, int]:
        """Reserves Philox blocks for `count` values, and returns the seed and the first of them."""
        if self._home != copies.home():
            copies.refuse_inherited("a Generator made in the worker")
        if tape.running or backward_pass() != -1:
            taken = tape.taped(f"{blocks} replayed blocks", lambda: self._advance(blocks), [self])
        else:
            taken = self._advance(blocks)
        if record.tracers:
            key = taken[0], 0, 4 * taken[1]
            record.draw("replay", (count,), self._gpu, key, None, None, parameters, dtype)
        return taken

    def _advance(self, blocks: int) -> tuple[int, int]:
        with lock:
            offset, self._offset = self._offset, (self._offset + 4 * blocks) % 2**64
            return self._seed, offset // 4

    def _normal_(self, tensor: Tensor, sigma: float, mean: float) -> Tensor:
        """The card's `tensor.normal_(mean, sigma)`."""
        tensors.listed(tensor, _checks.FLOATING)
        tensors.writable(tensor)
        if tensor.is_meta or not tensor.numel():
            return tensor
        _require_eager(tensor)
        if tensor.is_complex():
            self._normal_(torch.view_as_real(tensor), sigma / math.sqrt(2), mean)
            return tensor
        if tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_neg()):
            self._fill(tensor, sigma, mean)
            torch.autograd.graph.increment_version(tensor)
            return tensor
        # torch walks a tensor in the order of its memory, not of its indices.
        view = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        last = sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
        if not view.is_contiguous() and (last + 1) * view.element_size() > _LAUNCH_BYTES:
            raise RefusedValueError(
                f"replay does not model a view with gaps that spans over 2**31 bytes (shape"
                f" {tuple(tensor.shape)}, strides {tensor.stride()}); fill a contiguous tensor"
            )
        values = torch.empty(view.shape, dtype=view.dtype, device=view.device)
        self._fill(values, sigma, mean)
        view.copy_(values)
        return tensor

    def _fill(self, out: Tensor, sigma: float, mean: float) -> None:
        """`out` is real and contiguous."""
        total, itemsize, wide = out.numel(), out.element_size(), out.dtype == torch.float64
        direct = out.is_cpu and out.dtype in _DIRECT and out.data_ptr() % itemsize == 0
        real = torch.float64 if wide else torch.float32
        parts = list(_halves(0, total, _LAUNCH_BYTES // itemsize))
        layouts = [self._layout(count, wide) for _, count in parts]
        # torch reserves blocks for the whole tensor before it splits it, and never uses them.
        skipped = self._layout(total, wide)[2] if len(parts) > 1 else 0
        blocks = skipped + sum(rounds for _, _, rounds in layouts)
        seed, block = self._take(blocks, total, out.dtype, sigma=sigma, mean=mean)
        block += skipped

        def launch(address: int, count: int, block: int, grid: int) -> None:
            threads = torch.get_num_threads()
            _C.replay(0, threads, address, count, seed, block, grid, sigma, mean, wide)

        for (start, count), (grid, per_round, rounds) in zip(parts, layouts, strict=True):
            if direct:
                launch(out.data_ptr() + start * itemsize, count, block, grid)
            else:
                step = per_round * max(_STAGED // per_round, 1)
                staging = torch.empty(min(step, count), dtype=real, device="cpu")
                for done in range(0, count, step):
                    size = min(step, count - done)
                    launch(staging.data_ptr(), size, block + done // per_round, grid)
                    out.view(-1)[start + done : start + done + size] = staging[:size]
            block += rounds

    def _layout(self, count: int, wide: bool) -> tuple[int, int, int]:
        """Threads, elements in a round (one Philox block from each thread), and rounds."""
        grid = _BLOCK * min(-(-count // _BLOCK), self._gpu[0] * (self._gpu[1] // _BLOCK))
        per_round = grid * (2 if wide else 4)
        return grid, per_round, -(-count // per_round)


torch.serialization.add_safe_globals([Generator])


def _halves(start: int, count: int, most: int) -> Iterator[tuple[int, int]]:
    if count <= most:
        yield start, count
    else:
        yield from _halves(start, count // 2, most)
        yield from _halves(start + count // 2, count - count // 2, most)


def _require_eager(tensor: Tensor) -> None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise RefusedTypeError(f"replay cannot fill a {type(tensor).__name__}; fill a plain tensor")
    if traced() or transformed() or capturing(tensor.device):
        raise RuntimeError(
            "replay draws on the host, so it cannot be traced, captured or run under torch.func;"
            " draw the noise first and pass it in"
        )
    tensors.check_memory(tensor)
