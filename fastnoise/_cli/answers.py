"""Checks a device against the known answers, through the public functions."""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._checks import REAL
from .._keys.generator import Generator
from .._operations.normal import add_normal_, normal_
from .._operations.permutation import randperm
from .._operations.truncated import trunc_normal_
from .._operations.uniform import uniform_
from .._stream import FOLDER

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Case(NamedTuple):
    draw: str
    dtype: torch.dtype
    seed: int
    stream: int
    offset: int
    scalars: tuple[float, ...]

    def run(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """A 2-D shape is laid out by columns, which takes the strided kernels."""
        g = Generator(self.seed, stream=self.stream, offset=self.offset)
        out = torch.empty(shape[::-1], dtype=self.dtype, device=device).t()
        match self.draw, self.scalars:
            case "normal", (sigma, mean):
                return normal_(out, sigma, mean=mean, generator=g)
            case "add", (sigma, alpha, old):
                return add_normal_(out.fill_(old), sigma, alpha=alpha, generator=g)
            case "uniform", (low, high):
                return uniform_(out, low, high, generator=g)
            case "truncated", (sigma, mean, low, high):
                return trunc_normal_(out, sigma, mean=mean, low=low, high=high, generator=g)
            case "permutation", ():
                return randperm(out.numel(), device=device, generator=g)
        raise ValueError(f"not a known draw: {self}")


def lines(kind: str) -> list[tuple[list[str], list[str]]]:
    """The words before and after the colon, for each line of the file that starts with `kind`."""
    text = (FOLDER / "known_answers.txt").read_text("utf-8")
    pairs = (line.split(" : ") for line in text.splitlines() if line.startswith(f"{kind} "))
    return [(question.split()[1:], answer.split()) for question, answer in pairs]


def known_answers() -> Iterator[tuple[Case, list[str]]]:
    for (draw, dtype, seed, stream, offset, *scalars), answer in lines("draw"):
        key = int(seed), int(stream), int(offset)
        yield Case(draw, getattr(torch, dtype), *key, tuple(map(float, scalars))), answer


def little_endian(tensor: Tensor) -> bytes:
    tensor = tensor.cpu().contiguous().flatten()
    tensor = torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
    size = tensor.element_size()
    return bytes(tensor.view(_BITS[size]).numpy().astype(f"<i{size}").tobytes())


def hex_words(tensor: Tensor) -> list[str]:
    size = tensor.element_size() // (2 if tensor.is_complex() else 1)
    return little_endian(tensor)[::-1].hex(" ", size).split()[::-1]


def wrong_answers(device: torch.device) -> list[Case]:
    return [
        case
        for case, answer in known_answers()
        if hex_words(case.run((len(answer) // (1 + case.dtype.is_complex),), device)) != answer
    ]


_DRAWS = {
    "normal": (0.3, 0.1),
    "add": (0.3, -1.5, 0.75),
    "uniform": (-0.3, 1.1),
    "truncated": (0.3, 0.1, -0.2, 1.1),
}
_KEY = 0xFEDCBA9876543210, 0x0F1E2D3C4B5A6978
_EVEN, _ODD = 2**34 - 500_000, 2**34 - 500_001  # Offsets in and out of phase with the pointer.
# Frozen, so that a digest can be compared with any other release's.
LONG_DRAWS = [
    (Case(draw, dtype, *_KEY, offset, scalars), shape)
    for draw, scalars in _DRAWS.items()
    for dtype in sorted(REAL, key=str)
    for offset, shape in ((_EVEN, (2**20 + 5,)), (_ODD, (2**20 + 5,)), (_ODD, (301, 203)))
] + [
    (Case("permutation", torch.int64, *_KEY, offset, ()), (n,))
    for offset, n in ((_EVEN, 2**20 + 5), (_ODD, 2**20 + 5), (_ODD, 1001))
]


def digest(device: torch.device, tick: Callable[[], object] = lambda: None) -> str:
    """The SHA-256 of 37 million values, from every kernel."""
    total = hashlib.sha256()
    for case, shape in LONG_DRAWS:
        total.update(little_endian(case.run(shape, device)))
        tick()
    return total.hexdigest()


def expected_digest() -> str:
    return lines("digest")[0][1][0]
