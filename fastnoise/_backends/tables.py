"""Which of the stream's tables a GPU kernel reads."""

from typing import Any

import torch
from numpy.typing import NDArray

from .._stream import exponential32, exponential64, table32, table64
from .job import DTYPES, TRAITS, Variant

NONE, NORMAL, EXPONENTIAL = range(3)  # The values of Traits.table.
_READERS = {NORMAL: (table32, table64), EXPONENTIAL: (exponential32, exponential64)}


def real_type(variant: Variant) -> torch.dtype:
    """That of its table and its rounded constants."""
    return DTYPES[TRAITS[variant.op].working[variant.dtype]]


def coefficients(table: int, real: torch.dtype) -> NDArray[Any]:
    """With no table, one row that is never read, since a kernel cannot hold an empty array."""
    rows = _READERS[table or NORMAL][real == torch.float64]()
    return rows if table else rows[:1]
