"""A draw's key arguments, checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks
from .._errors import RefusedTypeError, RefusedValueError
from .._stream import END
from .._torch.devices import capturing, upload
from .cursor import key_table
from .default import DEFAULT_KEYS, TorchKeys, check_block_is_recomputed, per_thread
from .generator import Generator, take_at_replay, take_each

# (seed, stream, offset), or those words in an int64 tensor on any device. Such a table has the
# shape (3,), or with a key for each row (rows, 3).
Key = tuple[int, int, int] | Tensor
Generators = Generator | Sequence[Generator] | None
# As the generator, it says that the seed is a Key that has been taken already.
TAKEN = object()


class Source(NamedTuple):
    """Checked key arguments. Nothing moves until `take`."""

    generators: Sequence[Generator] = ()
    by_row: bool = False
    seed: int | None = None
    offset: int = 0
    taken: Key | None = None
    provider: TorchKeys | None = None  # In place of DEFAULT_KEYS.

    def rows(self) -> int:
        """How many keys it gives at once."""
        if not self.by_row:
            return 1
        return len(self.generators if self.taken is None else self.taken)

    def is_shared(self) -> bool:
        """Whether the ranks that hold a DTensor must be given one rank's key."""
        is_default = self.seed is None and self.taken is None and not self.generators
        return is_default and (self.provider or DEFAULT_KEYS).is_shared

    def take(self, count: int, devices: set[torch.device]) -> Key:
        """The key of a draw that uses `count` positions (in each row, if by row)."""
        if self.taken is not None:
            return self.taken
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
            table = take_at_replay(self.generators, count, *devices)
            return table if self.by_row else table[0]
        if self.by_row:
            return key_table(take_each(self.generators, count))
        if self.generators:
            return self.generators[0]._take(count)
        return (self.provider or DEFAULT_KEYS).take()


def source(generator: Any, seed: Any, offset: Any) -> Source:
    if generator is TAKEN:
        return Source(by_row=isinstance(seed, Tensor) and seed.dim() > 1, taken=seed)
    if isinstance(generator, TorchKeys):
        return Source(provider=generator)
    offset = _checks.integer("offset", offset, 0, END)
    if seed is not None:
        if generator is not None:
            raise RefusedValueError("give seed= or generator=, not both")
        return Source(seed=_checks.word("seed", seed), offset=offset)
    if offset:
        raise RefusedValueError(f"offset={offset} needs seed=; to move a Generator, set its offset")
    if generator is None:
        if per_thread.generator is None:
            return Source()
        if not torch.compiler.is_dynamo_compiling():
            check_block_is_recomputed()
        return Source((per_thread.generator,))
    by_row = isinstance(generator, list | tuple)
    generators = tuple(generator) if by_row else (generator,)
    for each in generators:
        if isinstance(each, torch.Generator):
            raise RefusedTypeError(
                "generator is a torch.Generator; pass fastnoise.Generator(seed), or seed=, instead"
            )
        if not isinstance(each, Generator):
            raise RefusedTypeError(
                f"generator must be a fastnoise.Generator or a list of them; got {each!r}"
            )
    return Source(generators, by_row)


def on_device(key: Key, device: torch.device) -> Key:
    """The key as a kernel on `device` can read it."""
    if isinstance(key, tuple) or key.device == device:
        return key
    return upload(torch.empty_like(key, device=device), key) if key.is_cpu else key.to(device)
