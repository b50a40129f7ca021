"""Where a draw gets its key: seed=, generator=, or torch's CPU generator."""

import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _checks
from ._cursor import key_table
from ._generator import Generator, take_at_replay, take_each
from ._stream import END
from ._torch.devices import capturing

# (seed, stream, offset), or a table of them (see key_table) on any device.
Key = tuple[int, int, int] | Tensor
Generators = Generator | Sequence[Generator] | None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.generator: Generator | None = None  # The default, inside fastnoise.patch(generator).
        self.words = bytearray(16)  # The last default key.
        self.redraw: Callable[[], object] = self._first_draw

    def _first_draw(self) -> None:
        with torch.inference_mode(False):
            tensor = torch.frombuffer(self.words, dtype=torch.int64)
        self.redraw = functools.partial(tensor.random_, -(2**63), None)
        self.redraw()


per_thread = _PerThread()


def default_key() -> tuple[int, int, int]:
    per_thread.redraw()
    seed, stream = struct.unpack("QQ", per_thread.words)
    return seed, stream, 0


class Source(NamedTuple):
    """Checked key arguments. Nothing moves until `take`."""

    generators: Sequence[Generator] = ()
    by_row: bool = False
    seed: int | None = None
    offset: int = 0

    def take(self, count: int, devices: set[torch.device]) -> Key:
        """The key of a draw that uses `count` positions (in each row, if by row)."""
        if self.seed is not None:
            _checks.window(self.offset, count)
            return self.seed, 0, self.offset
        if any(map(capturing, devices)):
            if not self.generators:
                raise RuntimeError(
                    "a draw with no generator takes its key on the host, so each replay of this"
                    " graph would repeat the noise; pass generator=fastnoise.Generator(seed)"
                )
            if len(devices) > 1:
                raise RuntimeError("a captured draw cannot span devices; draw on each separately")
            return take_at_replay(self.generators, count, *devices)
        if self.by_row:
            return key_table(take_each(self.generators, count))
        return self.generators[0]._take(count) if self.generators else default_key()


def source(generator: Any, seed: Any, offset: Any) -> Source:
    offset = _checks.integer("offset", offset, 0, END)
    if seed is not None:
        if generator is not None:
            raise ValueError("give seed= or generator=, not both")
        return Source(seed=_checks.word("seed", seed), offset=offset)
    if offset:
        raise ValueError(f"offset={offset} needs seed=; to move a Generator, set its offset")
    if generator is None:
        if per_thread.generator is None:
            return Source()
        if not torch.compiler.is_dynamo_compiling():
            check_patch_is_recomputed()
        return Source((per_thread.generator,))
    by_row = isinstance(generator, list | tuple)
    generators = tuple(generator) if by_row else (generator,)
    for each in generators:
        if isinstance(each, torch.Generator):
            raise TypeError(
                "generator is a torch.Generator; pass fastnoise.Generator(seed), or seed=, instead"
            )
        if not isinstance(each, Generator):
            raise TypeError(
                f"generator must be a fastnoise.Generator or a list of them; got {each!r}"
            )
    return Source(generators, by_row)


def check_patch_is_recomputed() -> None:
    """A recomputation could not tell: to it, this would be a draw with the default key."""
    from . import _patch  # Which builds on this module.

    if _patch.would_be_recomputed():
        raise RuntimeError(
            "activation checkpointing would recompute this draw without the generator of"
            " fastnoise.patch, so the gradients would be wrong; use fastnoise.checkpoint"
        )
