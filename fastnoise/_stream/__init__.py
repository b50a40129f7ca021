"""Stream version 1: its constants and tables. docs/stream.md is the specification."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

VERSION = 1
END = 2**63  # One past the last position.
FOLDER = Path(__file__).parent


def table32() -> NDArray[np.float32]:
    """321 rows of four coefficients, the constant term first."""
    return np.fromfile(FOLDER / "table32.bin", "<f4").astype(np.float32).reshape(321, 4)


def table64() -> NDArray[np.float64]:
    """513 rows of nine coefficients, the constant term first."""
    return np.fromfile(FOLDER / "table64.bin", "<f8").astype(np.float64).reshape(513, 9)


def exponential32() -> NDArray[np.float32]:
    """The exponential's rows, laid out as table32's: 321 for t > 0, then 321 for t < 0."""
    return np.fromfile(FOLDER / "exponential32.bin", "<f4").astype(np.float32).reshape(642, 4)


def exponential64() -> NDArray[np.float64]:
    """The exponential's rows, laid out as table64's: 513 for t > 0, then 513 for t < 0."""
    return np.fromfile(FOLDER / "exponential64.bin", "<f8").astype(np.float64).reshape(1026, 9)
