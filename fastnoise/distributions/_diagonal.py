"""Notices a batch of square matrices that is diagonal, with no temporary of its size."""

import numpy as np
import torch
from torch import Tensor

from .. import _C, _checks
from .._backends.job import working_type
from .._torch.devices import capturing
from .._torch.tracing import traced, transformed

_CHUNK = 2**21  # Elements. On a GPU, count_nonzero makes temporaries of nine bytes for each.


def only(matrix: Tensor) -> bool:
    """Whether all is zero off the diagonal. False, too, where the values cannot be looked at."""
    if not _readable(matrix):
        return False
    matrix, n = matrix.detach(), matrix.shape[-1]
    matrix = matrix[tuple(slice(None if step else 1) for step in matrix.stride()[:-2])]
    if matrix.stride(-1) != 1:
        matrix = matrix.mT
    if n > 1 and matrix.stride()[-2:] == (n, 1) and not matrix.is_neg():
        # In memory, n elements lie between each diagonal element and the next.
        between = matrix.flatten(-2)[..., 1:].unflatten(-1, (n - 1, n + 1))[..., :n]
        highest = int(between.view(torch.uint8).amax())
        if highest != 0x80:  # Which may be the sign of a zero.
            return highest == 0
    rows = max(1, _CHUNK * n // matrix.numel())
    count = sum(part.count_nonzero() for part in matrix.split(rows, -2))
    return bool(count == matrix.diagonal(dim1=-2, dim2=-1).count_nonzero())


def positive(matrix: Tensor) -> bool:
    """As `only`, with a diagonal that is positive and finite."""
    if not only(matrix):
        return False
    diagonal = matrix.detach().diagonal(dim1=-2, dim2=-1)
    return bool(((diagonal > 0) & diagonal.isfinite()).all())


def deviations(matrix: Tensor, invert: bool) -> Tensor:
    """The square roots of the diagonal, or their reciprocals, with the same bits on any device."""
    real = working_type(matrix.dtype)
    values = matrix.detach().diagonal(dim1=-2, dim2=-1).to(real).numpy(force=True)

    def compute() -> Tensor:
        # NumPy's sqrt and division are correctly rounded, and torch's are not everywhere.
        roots = np.sqrt(values.astype(np.float64))
        return torch.from_numpy((1 / roots if invert else roots).astype(values.dtype))

    return _C.exactly(compute, ()).to(matrix.dtype).to(matrix.device)


def _readable(matrix: Tensor) -> bool:
    """A trace or a capture must not bake in an answer that holds only for today's values."""
    if traced() or transformed():
        return False
    return (
        type(matrix) in (Tensor, torch.nn.Parameter)
        and matrix.dtype in _checks.REAL
        and matrix.layout == torch.strided
        and matrix.numel() > 0
        and not (matrix.is_meta or capturing(matrix.device))
    )
