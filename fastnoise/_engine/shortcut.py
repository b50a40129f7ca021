"""Sets up the shortcut (csrc/python/call.h), which does most eager draws with no Python in between.

Whatever is unusual or wrong it declines, having changed nothing, and leaves to fill.py.
"""

from typing import Any, NamedTuple

import torch

from .. import _C, _backends
from .._backends.job import SMALL, TYPES
from .._keys import default, tape
from .._keys.generator import Generator
from .._keys.source import TAKEN, Key, on_device, source
from .._torch import shortcut
from .._torch.tracing import uncompiled
from .._trace.record import tracers


class Way(NamedTuple):
    """What the shortcut can use of this torch. Each makes small draws quicker."""

    dlpack: bool = False  # Without it the shortcut declines everything.
    exports: bool = False
    twister: bool = False


@uncompiled
def _take(generator: Any, seed: Any, offset: Any, count: int, index: int) -> Key:
    """The shortcut calls this for any key that it cannot take by itself."""
    device = torch.device("cpu") if index < 0 else torch.device("cuda", index)
    return on_device(source(generator, seed, offset).take(count, {device}), device)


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
        "taken": TAKEN,
        "take": _take,
        "default_keys": default.DEFAULT_KEYS,
        "hidden_keys": default.HIDDEN_KEYS,
        "per_thread": default.per_thread,
        "observers": default.observers,
        "tapes": tape.running,
        "tracers": tracers,
    }
    return Way(*_C.configure(objects | replaced))


WAY = configure()
