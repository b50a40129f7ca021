"""Whether per_sample's neighbouring ids, steps, seeds, draws and rows are unrelated."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

import fastnoise

from .independence import correlations
from .result import Result, scaled
from .sources import CHUNK


def drawn(*shape: int, ids: range = range(1), seed: int = 0, step: int = 0) -> torch.Tensor:
    with fastnoise.per_sample(ids, seed=seed, step=step):
        return torch.randn(len(ids), *shape)


def in_turn(rows: int, length: int, seed: int) -> torch.Tensor:
    with fastnoise.per_sample([0], seed=seed, step=0):
        return torch.cat([torch.randn(1, length) for _ in range(rows)])


def along(place: int) -> Callable[[int, int, int], torch.Tensor]:
    return lambda rows, length, seed: drawn(rows, *[1] * (place - 2), length, seed=seed)


# Each gives `rows` neighbours of `length` values. Its last argument chooses a fresh family.
FAMILIES: dict[str, Callable[[int, int, int], torch.Tensor]] = {
    "ids": lambda rows, length, k: drawn(length, ids=range(rows), seed=k),
    "steps": lambda rows, length, k: torch.cat(
        [drawn(length, seed=k, step=s) for s in range(rows)]
    ),
    "seeds": lambda rows, length, k: torch.cat(
        [drawn(length, seed=s, step=k) for s in range(rows)]
    ),
    "draws": in_turn,
    **{f"indices of dimension -{place}": along(place) for place in (2, 3, 4)},
}


def neighbours(name: str, count: int, many: int) -> Iterator[Result]:
    def family(rows: int, length: int, k: int) -> np.ndarray:
        return FAMILIES[name](rows, length, k).view(rows, length).numpy()

    blocks = (family(64, CHUNK, k) for k in range(count // CHUNK))
    yield from correlations(f"64 {name}", blocks)
    x = family(many, 4, 2**32)
    yield from correlations(f"openings of {name}", [np.stack([x[:-1].ravel(), x[1:].ravel()])])


def run(scale: float) -> Iterator[Result]:
    fastnoise.install()
    try:
        for name in FAMILIES:
            yield from neighbours(name, scaled(22, scale, CHUNK), scaled(16, scale, 2**10))
    finally:
        fastnoise.uninstall()
