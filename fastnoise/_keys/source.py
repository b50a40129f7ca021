"""A draw's key arguments, checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._backends.job import Key as Key
from .._errors import RefusedTypeError, RefusedValueError
from .._stream import END
from .._torch.devices import capturing, upload
from . import captured, tables
from .default import DEFAULT_KEYS, TorchKeys, check_block_is_recomputed, per_thread
from .generator import Generator, take_at_replay, take_each
from .tables import key_table

Generators = Generator | Sequence[Generator | None] | None
# As the generator, it says that the seed is a Key that has been taken already.
TAKEN = object()


class Source(NamedTuple):
    """Checked key arguments. Nothing moves until `take`."""

    generators: Sequence[Generator | None] = ()  # None is a row that takes a default key.
    by_row: bool = False
    seed: Any = None  # This and the offset are integers, or tensors that the host does not read.
    offset: Any = 0
    taken: Key | None = None
    provider: TorchKeys | None = None  # In place of DEFAULT_KEYS.

    def rows(self) -> int:
        """How many keys it gives at once."""
        if not self.by_row:
            return 1
        if self.seed is not None:
            return rows_of(None, self.seed, self.offset) or 0
        return len(self.generators if self.taken is None else self.taken)

    def has_tensors(self) -> bool:
        return isinstance(self.seed, Tensor) or isinstance(self.offset, Tensor)

    def is_shared(self) -> bool:
        """Whether the ranks that hold a DTensor must be given one rank's key."""
        is_default = self.seed is None and self.taken is None and not self.generators
        return (is_default and (self.provider or DEFAULT_KEYS).is_shared) or None in self.generators

    def take(self, count: int, devices: set[torch.device]) -> Key:
        """The key of a draw that uses `count` positions (in each row, if by row)."""
        if self.taken is not None:
            return self.taken
        if self.has_tensors():
            return tables.from_tensors(self.seed, self.offset, count, devices)
        if self.seed is not None:
            _checks.window(self.offset, count)
            return self.seed, 0, self.offset
        provider = self.provider or DEFAULT_KEYS
        if any(map(capturing, devices)):
            if len(devices) > 1:
                raise RuntimeError("a captured draw cannot span devices; draw on each separately")
            return self._take_at_replay(count, provider, *devices)
        if not self.by_row:
            generator = self.generators[0] if self.generators else None
            return provider.take() if generator is None else generator._take(count)
        keys = iter(take_each(self._own_generators(), count))
        return key_table([provider.take() if g is None else next(keys) for g in self.generators])

    def _own_generators(self) -> list[Generator]:
        return [each for each in self.generators if each is not None]

    def _take_at_replay(self, count: int, provider: TorchKeys, device: torch.device) -> Tensor:
        generators, own = self.generators or [None], self._own_generators()
        capture: Any = captured.current(provider, device) if None in generators else None
        keys = iter(take_at_replay(own, count, device) if own else ())
        rows = [capture.take(provider) if each is None else next(keys) for each in generators]
        return torch.stack(rows) if self.by_row else rows[0]


def rows_of(generator: Any, seed: Any, offset: Any) -> int | None:
    """How many keys these arguments hold, if they hold one for each row."""
    if isinstance(generator, (list, tuple)):
        return len(generator)
    for each in (seed, offset):
        if isinstance(each, Tensor) and each.dim() == 1 and each.shape[0] != 1:
            return each.shape[0]
    return None


def source(generator: Any, seed: Any, offset: Any) -> Source:
    if generator is TAKEN:
        return Source(by_row=isinstance(seed, Tensor) and seed.dim() > 1, taken=seed)
    if isinstance(generator, TorchKeys):
        return Source(provider=generator)
    rows = rows_of(None, seed, offset)
    if not tables.stays_a_tensor("offset", offset, rows):
        offset = _checks.integer("offset", offset, 0, END)
    if seed is not None:
        if generator is not None:
            raise RefusedValueError("give seed= or generator=, not both")
        seed = seed if tables.stays_a_tensor("seed", seed, rows) else _checks.word("seed", seed)
        return Source((), rows is not None, seed, offset)
    if rows is not None or offset:
        raise RefusedValueError(f"offset={offset} needs seed=; to move a Generator, set its offset")
    by_row = isinstance(generator, list | tuple)
    generators = tuple(generator) if by_row else (generator,)
    for each in generators:
        if isinstance(each, torch.Generator):
            raise RefusedTypeError(
                "generator is a torch.Generator; pass fastnoise.Generator(seed), or seed=, instead"
            )
        if not (each is None or isinstance(each, Generator)):
            raise RefusedTypeError(
                f"generator must be a fastnoise.Generator or a list of them; got {each!r}"
            )
    if any(each is None for each in generators) and per_thread.generator is not None:
        if not torch.compiler.is_dynamo_compiling():
            check_block_is_recomputed()
        generators = tuple(per_thread.generator if each is None else each for each in generators)
    return Source(generators, by_row) if by_row or generators[0] is not None else Source()


def on_device(key: Key, device: torch.device) -> Key:
    """The key as a kernel on `device` can read it."""
    if isinstance(key, tuple) or key.device == device:
        return key
    return upload(torch.empty_like(key, device=device), key) if key.is_cpu else key.to(device)
