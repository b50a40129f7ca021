"""The states of NumPy's and Python's global generators, which fastnoise does not replace."""

import array
import random
import zlib
from typing import Any

import numpy as np

# Both are Mersenne Twisters. Seeding one from an array or from the system makes this its first
# word, and the word stays until the generator is used.
_AFTER_SEEDING = 2**31


def checksums() -> dict[str, int]:
    state: Any = np.random.get_state(legacy=False)
    parts = (
        part.astype("<u8").tobytes() if isinstance(part, np.ndarray) else str(part).encode()
        for part in state["state"].values()
    )
    python = array.array("I", random.getstate()[1])
    return {"numpy": zlib.crc32(b"".join(parts)), "python": zlib.crc32(python)}


def used() -> list[str]:
    """Those that may have given a value since they were last seeded."""
    is_fresh = {"numpy": _numpy_is_fresh(), "python": random.getstate()[1][0] == _AFTER_SEEDING}
    return [name for name in is_fresh if not is_fresh[name]]


def _numpy_is_fresh() -> bool:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return False
    first, second = map(int, state["state"]["key"][:2])
    if first == _AFTER_SEEDING and state["state"]["pos"] == 623:  # Where NumPy starts it unseeded.
        return True
    return second == (1812433253 * (first ^ first >> 30) + 1) % 2**32  # How it expands an integer.
