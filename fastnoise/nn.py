"""Modules that draw with fastnoise."""

import torch
from torch import Tensor

from . import _checks
from ._keys.source import Generators
from ._operations.dropout import dropout

__all__ = ["Dropout"]


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout`, done by `fastnoise.dropout`.

    `p` and `inplace` are as in torch. Without a `generator`, each call takes its key from torch's
    generator. A generator is not part of the module's `state_dict`.

    >>> fastnoise.nn.Dropout(0.1)
    Dropout(p=0.1, inplace=False)
    """

    def __init__(
        self, p: float = 0.5, inplace: bool = False, *, generator: Generators = None
    ) -> None:
        super().__init__(_checks.probability(p), inplace)
        self.generator = generator

    def forward(self, input: Tensor) -> Tensor:
        """In training, drops elements of `input`."""
        return dropout(input, self.p, self.training, self.inplace, generator=self.generator)
