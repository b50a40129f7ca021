"""Chooses the back end for a device, and falls back when one cannot be trusted.

A back end is a function `load(device, variant)` that returns a Kernel (see job.py) or raises.
"""

import atexit
import contextlib
import contextvars
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import set_multithreading_enabled

from .._torch.stack import warn
from . import cpu, cuda, guard, sampler
from .capture import outside_capture, waiting_allowed
from .cuda import sampler as cuda_sampler
from .job import AttentionVariant, Kernel, Variant

NAMES = ("auto", "cuda", "triton", "cpu", "cpu-avx512", "cpu-avx2", "cpu-neon", "cpu-portable")


def _load_triton(device: torch.device, variant: Variant) -> Kernel:
    from . import triton  # Slow to import, and often absent.

    return triton.load(device, variant)


def _load_attention(device: torch.device, variant: AttentionVariant) -> Any:
    if (found := torch.cuda.get_device_capability(device)) < (8, 0):  # Such as a T4 or a V100.
        raise RuntimeError("it needs compute capability 8.0, and this GPU has {}.{}".format(*found))
    from .triton import attention

    return attention.load(device, variant)


LOADERS = {"cuda": cuda.load, "triton": _load_triton}
SAMPLER_LOADERS: dict[str, Callable[..., sampler.Sampler]] = {"cuda": cuda_sampler.load}


def _valid(name: str, what: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{what} must be one of {', '.join(NAMES)}; got {name!r}")
    return name


_DEFAULT = _valid(os.environ.get("FASTNOISE_BACKEND") or "auto", "FASTNOISE_BACKEND")
forced = contextvars.ContextVar("forced", default=_DEFAULT)
failures: dict[tuple[str, torch.device], str] = {}
_kernels: dict[tuple[str, torch.device, Any], Any] = {}  # By name, device and variant.
atexit.register(_kernels.clear)  # Any later, Triton could not unload its kernels, and would say so.
# What `choose` has answered, by the forced name. The shortcut (csrc/python/call.h) runs nothing
# else. For a GPU these are kernels by their `number`, and for the CPU the index of a path.
chosen: dict[str, dict[int, Kernel]] = {}
chosen_paths: dict[str, int] = {}
_loading = threading.RLock()
# No fault of a back end's: memory is short, or another thread is capturing a graph. The driver,
# NVRTC, Triton and torch each raise these as plain RuntimeErrors, so only the words tell.
_PASSING = re.compile("out.of.memory|stream.(is.)?captur", re.IGNORECASE)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Forces the back end `name` in this thread, and in the backward passes that it starts.

    If the back end cannot run, draws raise instead of falling back. "cuda" and "triton" apply to
    GPU tensors. "cpu" fills every tensor on the CPU and copies; "cpu-avx512", "cpu-avx2",
    "cpu-neon" and "cpu-portable" also choose the instruction set. "auto" is the default, unless the
    variable FASTNOISE_BACKEND names another. The bits are the same from all of them.

    >>> with fastnoise.use_backend("cpu-portable"):
    ...     fastnoise.randn(2, seed=12345)
    tensor([ 0.9162, -0.8944])
    """
    token = forced.set(_valid(name, "the back end"))
    try:
        # Autograd's thread for a GPU would see the default, so backward stays on this thread.
        with contextlib.nullcontext() if name == _DEFAULT else set_multithreading_enabled(False):
            yield
    finally:
        forced.reset(token)


def candidates(device: torch.device) -> tuple[str, ...]:
    """The back ends that can write to a device's memory, best first, apart from the CPU's."""
    if device.type == "cuda" and not torch.version.hip:
        return ("cuda", "triton")
    return ("triton",) if device.type in ("cuda", "xpu") else ()


def choose(device: torch.device, variant: Variant) -> tuple[str, Kernel]:
    """A back end's name and its checked kernel. One named "cpu..." needs the CPU's memory."""
    name = forced.get()
    if name == "auto":
        for candidate in candidates(device):
            warned = (candidate, device) in failures
            if kernel := _checked(candidate, device, variant):
                return candidate, kernel
            if not warned:
                warn(f"{_refusal(candidate, device)}. Falling back; the values stay the same.")
    elif name in LOADERS and (device.type != "cpu" or candidates(device)):
        if kernel := _checked(name, device, variant):
            return name, kernel
        raise RuntimeError(f"{_refusal(name, device)}. It was forced, so there is no fallback.")
    elif name in LOADERS and not _any_gpu():
        raise RuntimeError(f"the {name} back end was forced, but torch sees no GPU")
    path = name[4:] if name.startswith("cpu-") else cpu.PATHS[0]
    kernel = cpu.load(path)
    if device.type == "cpu":
        chosen_paths[name] = cpu.PATHS.index(path)
    return f"cpu-{path}", kernel


def sampler_for(device: torch.device, dtype: torch.dtype) -> sampler.Sampler | None:
    """Kernels for the whole of multinomial, if the back end in use has them."""
    if forced.get() not in ("auto", "cuda") or ("cuda", device) in failures:
        return None
    if (key := ("cuda", device, dtype)) not in _kernels and "cuda" in candidates(device):
        is_loaded = _loaded(key, SAMPLER_LOADERS["cuda"], sampler.check)
        if not is_loaded and forced.get() == "auto":
            warn(f"{_refusal('cuda', device)}. Falling back; the values stay the same.")
    return _kernels.get(key)


def attention_for(device: torch.device, variant: AttentionVariant, check: Any) -> Any:
    """Flash attention kernels that have passed `check`, if the device and the back end have any."""
    if forced.get().startswith("cpu") or ("attention", device) in failures:
        return None
    key = "attention", device, variant
    if key not in _kernels and not _loaded(key, _load_attention, check):
        warn(
            f"fastnoise cannot use its flash attention on {device}:"
            f" {failures['attention', device]}. The slower chunks take over, with the same mask."
        )
    return _kernels.get(key)


@functools.cache
def _any_gpu() -> bool:
    """Unlike `is_available`, counting leaves CUDA uninitialised, so the process can still fork."""
    return torch.accelerator.device_count() > 0


def _refusal(name: str, device: torch.device) -> str:
    return f"fastnoise cannot use its {name} back end on {device}: {failures[name, device]}"


def _checked(name: str, device: torch.device, variant: Variant) -> Kernel | None:
    if not _loaded(key := (name, device, variant), LOADERS[name], guard.check):
        return None
    kernel: Kernel = _kernels[key]
    if device.type != "xpu":  # The shortcut reads only the CPU's and CUDA's tensors.
        chosen.setdefault(forced.get(), {})[number(device, variant)] = kernel
    return kernel


def _loaded(key: tuple[str, torch.device, Any], load: Any, check: Any) -> bool:
    """Puts checked code in `_kernels`. One lasting failure rules a back end out on that device."""
    name, device, variant = key
    if key not in _kernels and (name, device) not in failures:
        cpu.load()  # The check compares with it, and its fault would be none of this back end's.
        with _loading, waiting_allowed(device), outside_capture(device):
            try:
                if key not in _kernels:
                    check(code := load(device, variant), device, variant)
                    _kernels[key] = code
            except (torch.OutOfMemoryError, MemoryError, RecursionError):
                raise
            except Exception as error:
                if _PASSING.search(str(error)):
                    message = f"fastnoise could not load a kernel on {device} just now: {error}"
                    raise RuntimeError(f"{message}. The next draw will try again.") from error
                failures[name, device] = f"{type(error).__name__}: {error}"
                chosen.clear()
    return (name, device) not in failures


def number(device: torch.device, variant: Variant) -> int:
    index = 0 if device.type == "cpu" else device.index + 1
    return index << 16 | variant.op << 8 | variant.dtype << 1 | variant.strided
