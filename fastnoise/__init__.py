"""Fast Gaussian noise for PyTorch, with the same bits on every GPU and CPU.

A seed names an endless array of random numbers, and a draw copies a window of it.
"""

from . import data, distributions, replay
from ._backends import use_backend
from ._checkpoint import checkpoint
from ._draws import (
    add_normal_,
    normal_,
    rand,
    randn,
    randn_like,
    randperm,
    trunc_normal_,
    uniform_,
)
from ._generator import Generator
from ._patch import patch
from .distributions import Normal

__version__ = "1.0.0"
__all__ = [
    "Generator",
    "Normal",
    "add_normal_",
    "checkpoint",
    "data",
    "distributions",
    "normal_",
    "patch",
    "rand",
    "randn",
    "randn_like",
    "randperm",
    "replay",
    "trunc_normal_",
    "uniform_",
    "use_backend",
]
