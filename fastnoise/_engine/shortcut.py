"""Sets up csrc/python/call.h, which does the commonest draws with no Python in between.

Whatever is unusual or wrong it declines, having changed nothing, and leaves to fill.py.
"""

from typing import Any

import torch

from .. import _C, _backends
from .._backends.job import DTYPES, SMALL
from .._keys import default, tape
from .._keys.generator import Generator
from .._keys.source import TAKEN
from .._torch import devices, shortcut

# In the order of kTypes in csrc/python/torch.h.
_DTYPES = (*DTYPES, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def _capturing(index: int) -> bool:
    """Nothing can capture the default stream, which is quicker to ask about."""
    return bool(devices.raw_stream(index)) and devices.capturing(torch.device("cuda", index))


def configure(**replaced: Any) -> None:
    if objects := shortcut.objects():
        objects |= {
            "Generator": Generator,
            "taken": TAKEN,
            "dtypes": _DTYPES,
            "small": SMALL,
            "capturing": _capturing,
            "forced": _backends.forced.get,
            "chosen": _backends.chosen,
            "cpu_paths": _backends.cpu_paths,
            "per_thread": default.per_thread,
            "from_torch": default.from_torch,
            "unchecked": default.unchecked,
            "tapes": tape.running,
        }
        _C.configure(objects | replaced)


configure()
