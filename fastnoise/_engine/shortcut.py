"""Sets up the shortcut (csrc/python/call.h), which does most eager draws with no Python in between.

Whatever is unusual or wrong it declines, having changed nothing, and leaves to fill.py.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C, _backends
from .._backends.job import SMALL, TYPES
from .._keys import default, tape, torch_cpu
from .._keys.generator import Generator
from .._keys.numbering import Numbering, fits, numbering
from .._keys.source import TORCH_DEFAULT, Key, Keys, Source, on_device, source
from .._keys.threads import block_checks, open_blocks, per_thread
from .._torch import shortcut
from .._torch.tracing import uncompiled
from .._trace.record import tracers


class Way(NamedTuple):
    """What the shortcut can use of this torch. Each makes small draws quicker."""

    dlpack: bool = False  # Without it the shortcut declines everything.
    exports: bool = False
    twister: bool = False


# An entry for each call of torch.svd_lowrank that is running. Meanwhile `install`'s kernels in C
# leave their draws to Python, for the sake of _install/stored.py.
low_rank_calls: list[None] = []


def attempt(
    target: Any, operation: Any, arguments: tuple[Any, ...], keys: Keys, *, new: bool
) -> Any:
    """As `fill.fill`, but it returns None where that would go on in Python."""
    formula = kept = None
    return _C.shortcut(target, operation, arguments, keys, new, formula, kept)


@uncompiled
def _take(keys: Keys, count: int, index: int) -> Key:
    """The shortcut calls this for any key that it cannot take by itself."""
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    return on_device(source(keys).take(count, [device]), device)


@uncompiled
def _numbering(keys: Source, tensor: Tensor) -> Numbering | None:
    """The shortcut calls this for per_sample's tables of keys. With None, it declines the draw."""
    return None if tensor.is_complex() else _numbering_if_it_fits(tensor.shape, keys.leading())


@functools.lru_cache
def _numbering_if_it_fits(shape: torch.Size, leading: tuple[int, ...]) -> Numbering | None:
    return numbering(shape, leading) if fits(shape, leading) else None


def configure(**replaced: Any) -> Way:
    if (objects := shortcut.objects()) is None:
        return Way()
    objects |= {
        "types": TYPES,
        "small": SMALL,
        "forced": _backends.forced.get,
        "chosen": _backends.chosen,
        "chosen_paths": _backends.chosen_paths,
        "Generator": Generator,
        "Source": Source,
        "torch_default": TORCH_DEFAULT,
        "take": _take,
        "numbering": _numbering,
        "take_from_cpu": uncompiled(torch_cpu.take),
        "default": vars(default),
        "ready_gpus": default.ready,
        "per_thread": per_thread,
        "open_blocks": open_blocks,
        "block_checks": block_checks,
        "observers": torch_cpu.observers,
        "low_rank_calls": low_rank_calls,
        "tapes": tape.running,
        "tracers": tracers,
    }
    return Way(*_C.configure(objects | replaced))


WAY = configure()
