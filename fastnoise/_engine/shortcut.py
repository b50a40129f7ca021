"""Sets up csrc/python/shortcut.cpp, which does the commonest draws with no Python in between.

Whatever is unusual or wrong it declines, having changed nothing, and leaves to fill.py.
"""

from typing import Any

import torch

from .. import _C, _backends
from .._backends.job import DTYPES, SMALL
from .._keys import default, tape
from .._keys.generator import Generator
from .._torch import devices, shortcut

# As the generator, it says that the seed is a table of one key, and the offset counts from that's.
IN_TABLE = object()


def _capturing(index: int) -> bool:
    """Nothing can capture the default stream, which is quicker to ask about."""
    return bool(devices.raw_stream(index)) and devices.capturing(torch.device("cuda", index))


def configure(**replaced: Any) -> None:
    if objects := shortcut.objects():
        objects |= {
            "Generator": Generator,
            "in_table": IN_TABLE,
            "dtypes": DTYPES,
            "small": SMALL,
            "capturing": _capturing,
            "forced": _backends.forced.get,
            "chosen": _backends.chosen,
            "cpu_paths": _backends.cpu_paths,
            "per_thread": default.per_thread,
            "tapes": tape.running,
        }
        _C.configure(objects | replaced)


configure()
