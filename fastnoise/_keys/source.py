"""Where a draw's key comes from, and the checks of the arguments that say so."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .. import _checks
from .._backends.job import Key as Key
from .._backends.job import Words
from .._errors import RefusedTypeError, RefusedValueError
from .._stream import END
from .._torch.devices import capturing, upload
from . import default, tables, torch_generator
from .generator import Generator, take_at_replay, take_each
from .numbering import table_for_samples
from .tables import key_table
from .threads import Batch, check_block_is_recomputed, current_batch, per_thread

Generators = Generator | Sequence[Generator | None] | None


class Kind(enum.IntEnum):
    """csrc/python/keys.h has the same list."""

    DEFAULT = 0  # One of fastnoise's functions was given no key.
    TORCH_DEFAULT = 1  # Under `install`, one of torch's operators was given no generator,
    TORCH_GENERATOR = 2  # or it was given one.
    PATCHED_GENERATOR = 3  # Under `patch`, one of torch's functions was given a torch.Generator.
    GENERATOR = 4  # A fastnoise.Generator, or a list with one for each row.
    SEED = 5
    TAKEN = 6  # The draw repeats another, whose key it is given.
    SAMPLES = 7  # Inside `per_sample`, in place of the two default kinds.


class Source(NamedTuple):
    """A kind, and the fields that it uses. Nothing moves until `take`."""

    kind: Kind
    generator: Any = None  # In a tuple of them, None is a row that takes a default key.
    seed: Any = None  # This and the offset are integers, or tensors that the host does not read.
    offset: Any = 0
    key: Any = None
    rows: int | None = None  # If each row of dimension 0 has a key of its own, their number.
    device: torch.device | None = None  # See `on_behalf_of`.
    batch: Batch | None = None  # For SAMPLES,
    shape: Any = None  # with the draw's shape once `fitted` has been told it.

    @property
    def by_row(self) -> bool:
        return self.rows is not None

    @property
    def key_count(self) -> int:
        return 1 if self.rows is None else self.rows

    def leading(self) -> tuple[int, ...]:
        """The shape of its table of keys, without the last dimension. See numbering.py."""
        if self.batch is not None and self.by_row:
            return table_for_samples(self.batch.first_in(self.shape))
        if isinstance(self.key, Tensor):
            return tuple(self.key.shape[:-1])
        return () if self.rows is None else (self.rows,)

    def needs_moving(self, shape: Sequence[int]) -> bool:
        """Whether the batch of a draw of this shape has yet to be moved to dimension 0."""
        if self.batch is None or self.shape is not None:
            return False
        return -len(shape) < self.batch.dim < len(shape) and self.batch.dim != 0

    def fitted(self, shape: Sequence[int], is_complex: bool = False) -> "Source":
        """For a draw of this shape. It raises unless a key for each row finds that many rows.

        Inside `per_sample`, the result is for a view of the tensor that has its batch first.
        """
        if self.batch is not None and self.shape is None:
            has_dim = -len(shape) <= self.batch.dim < len(shape)  # If not, `take` explains.
            rows = shape[self.batch.dim] if has_dim else None
            batch = self.batch._replace(parts=2) if is_complex else self.batch
            return Source(self.kind, rows=rows, batch=batch, shape=tuple(shape))
        if self.batch is None and self.by_row and tuple(shape[:1]) != (self.rows,):
            raise RefusedValueError(
                f"got {self.rows} generators or seeds for a tensor of shape {tuple(shape)}; give"
                " one for each row of dimension 0"
            )
        return self

    def with_batch_first(self) -> "Source":
        """For a draw whose batch is always its dimension 0, whatever the block says."""
        if self.batch is None:
            return self
        return Source(self.kind, batch=Batch(0, self.batch.flattened))

    def generators(self) -> Sequence[Generator | None]:
        if self.kind != Kind.GENERATOR:
            return ()
        return cast(
            Sequence[Generator | None], self.generator if self.by_row else (self.generator,)
        )

    def has_tensors(self) -> bool:
        return isinstance(self.seed, Tensor) or isinstance(self.offset, Tensor)

    def is_default(self) -> bool:
        """Whether a key comes from one of torch's default generators."""
        return self.kind in (Kind.DEFAULT, Kind.TORCH_DEFAULT) or any(
            each is None for each in self.generators()
        )

    def is_broadcast(self, device: torch.device) -> bool:
        """Whether the ranks that hold a DTensor must be given the first rank's key."""
        if self.kind == Kind.TORCH_GENERATOR:
            return not torch_generator.gives_gpu_keys(self.generator, patched=False)
        return self.is_default() and default.own_generator(device) is None

    def take(self, count: int, devices: Sequence[torch.device]) -> Key:
        """The key of a draw that uses `count` positions (in each row, if by row)."""
        kind, device = self.kind, self.device or keyed_device(devices)
        if kind == Kind.TAKEN:
            return cast(Key, self.key)
        if kind == Kind.SAMPLES:
            return take_for_samples(self.batch, self.shape, devices[0])
        if self.has_tensors():
            return tables.from_tensors(self.seed, self.offset, count, devices)
        if kind == Kind.SEED:
            _checks.window(self.offset, count)
            return self.seed, 0, self.offset
        if len(devices) > 1 and any(map(capturing, devices)):
            raise RuntimeError("a captured draw cannot span devices; draw on each separately")
        if kind in (Kind.DEFAULT, Kind.TORCH_DEFAULT):
            return default.take(device, count, for_torch=kind == Kind.TORCH_DEFAULT)
        if kind != Kind.GENERATOR:
            return torch_generator.take(self.generator, device, kind == Kind.PATCHED_GENERATOR)
        return self._take_from_generators(count, device)

    def _take_from_generators(self, count: int, device: torch.device) -> Key:
        generators, is_captured = self.generators(), capturing(device)
        own = [each for each in generators if each is not None]
        if is_captured:
            if len(own) < len(generators):
                default.check_capture(device)
            keys: Any = iter(take_at_replay(own, count, device) if own else ())
        else:
            keys = iter(take_each(own, count))
        rows: list[Any] = [
            default.take(device, count, for_torch=False) if each is None else next(keys)
            for each in generators
        ]
        if not self.by_row:
            return cast(Key, rows[0])
        return torch.stack(rows) if is_captured else key_table(rows)

    def peek(self, device: torch.device) -> Words:
        """For one of torch's operators: the key that an eager draw will probably take next."""
        if self.kind == Kind.TORCH_GENERATOR:
            return torch_generator.peek(self.generator)
        return default.peek(device)


# What a draw is handed: a Source, or a public function's (generator, seed, offset). Those are left
# unchecked for the shortcut to read, since making a Source would add a third to a small draw.
Keys = Source | tuple[Any, Any, Any]
DEFAULT, TORCH_DEFAULT = Source(Kind.DEFAULT), Source(Kind.TORCH_DEFAULT)
NO_NOISE = Source(Kind.SEED, seed=0)  # For a step that uses the kernels only for their arithmetic.


def take_for_samples(batch: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    if per_thread.samples is None:
        raise RuntimeError(
            "this graph was traced inside fastnoise.per_sample, so it can run only inside one"
        )
    return cast(Tensor, per_thread.samples.take(batch, shape, device))


def of_torch(generator: torch.Generator | None) -> Source:
    """For one of torch's operators under `install`."""
    return TORCH_DEFAULT if generator is None else Source(Kind.TORCH_GENERATOR, generator)


def taken(key: Key, start: int = 0) -> Source:
    """`start` counts from the key's offset."""
    rows = key.shape[0] if isinstance(key, Tensor) and key.dim() > 1 else None
    return Source(Kind.TAKEN, offset=start, key=key, rows=rows)


def of_generators(generators: Sequence[Generator | None], by_row: bool) -> Source:
    if by_row:
        return Source(Kind.GENERATOR, tuple(generators), rows=len(generators))
    return Source(Kind.GENERATOR, generators[0]) if generators and generators[0] else DEFAULT


def on_behalf_of(device: torch.device, keys: Keys) -> Source:
    """For a draw that the CPU makes for a device. A default key is still that device's."""
    return source(keys)._replace(device=device)


def keyed_device(devices: Sequence[torch.device]) -> torch.device:
    """The one whose default generator serves a draw into tensors on all of them."""
    if len(devices) == 1:
        return devices[0]
    return [*[device for device in devices if device.type != "cpu"], devices[0]][0]


def rows_of(keys: Keys) -> int | None:
    """How many keys there are, if there is one for each row."""
    if isinstance(keys, Source):
        return keys.rows
    generator, seed, offset = keys
    if isinstance(generator, (list, tuple)):
        return len(generator)
    for each in (seed, offset):
        if isinstance(each, Tensor) and each.dim() == 1 and each.shape[0] != 1:
            return each.shape[0]
    return None


def source(keys: Keys) -> Source:
    """Checks a public function's arguments, and looks for a block round the draw."""
    found = keys if isinstance(keys, Source) else _checked(*keys)
    if found.kind in (Kind.DEFAULT, Kind.TORCH_DEFAULT) and (batch := current_batch()) is not None:
        return Source(Kind.SAMPLES, batch=batch)
    return found


def _checked(generator: Any, seed: Any, offset: Any) -> Source:
    rows = rows_of((None, seed, offset))
    if not tables.stays_a_tensor("offset", offset, rows):
        offset = _checks.integer("offset", offset, 0, END)
    if seed is not None:
        if generator is not None:
            raise RefusedValueError("give seed= or generator=, not both")
        seed = seed if tables.stays_a_tensor("seed", seed, rows) else _checks.word("seed", seed)
        return Source(Kind.SEED, seed=seed, offset=offset, rows=rows)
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
    return of_generators(generators, by_row)


def on_device(key: Key, device: torch.device) -> Key:
    """The key as a kernel on `device` can read it."""
    if isinstance(key, tuple) or key.device == device:
        return key
    return upload(torch.empty_like(key, device=device), key) if key.is_cpu else key.to(device)
