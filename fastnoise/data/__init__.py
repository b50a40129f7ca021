"""A data order that nothing else in the program can disturb."""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sized
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Sampler

from .. import _checks
from .._backends import use_backend
from .._keys.generator import Generator
from .._operations.permutation import randperm
from .._torch import loaders
from . import _replicas
from ._bookmark import Place
from ._lightning import LightningBookmark

__all__ = ["RandomSampler"]

_VERSION = 1
_LABEL = "fastnoise.data.RandomSampler"  # Part of the order's definition, so it never changes.
_LARGEST = 2**63 - 1
_READ_AHEAD = "read_ahead"  # Only a state that cannot resume exactly has this key.
_REMAINDER = "remainder"  # Left out where it is 0, which keeps those states as 1.x wrote them.


class RandomSampler(Sampler[int]):
    """Shuffles `data_source` in an order that depends on `seed`, the epoch and the length alone.

    Each pass takes the next epoch, from 0, when its first index is read. With `num_replicas`, every
    `rank` makes the same order and takes its share as `DistributedSampler` does: the order is
    padded with its own beginning until it divides evenly, or with `drop_last` is cut.

    >>> sampler = fastnoise.data.RandomSampler(range(5), seed=0)
    >>> list(sampler), list(sampler)
    ([1, 2, 3, 4, 0], [1, 3, 0, 2, 4])
    """

    def __init__(
        self,
        data_source: Sized,
        *,
        seed: SupportsIndex,
        num_replicas: SupportsIndex = 1,
        rank: SupportsIndex = 0,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(data_source, Sized):
            raise TypeError(
                f"data_source must have a length; got {type(data_source).__name__}. For n items,"
                " pass range(n)"
            )
        if not isinstance(drop_last, bool):
            raise TypeError(f"drop_last must be True or False; got {drop_last!r}")
        self.data_source = data_source
        self.seed = _checks.word("seed", seed)
        self.num_replicas = _checks.integer("num_replicas", num_replicas, 1, _LARGEST)
        self.rank = _checks.integer("rank", rank, 0, self.num_replicas - 1)
        self.drop_last = drop_last
        self._bookmark = LightningBookmark()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes a sampler that divides the data among this job's ranks a DistributedSampler.

        Lightning and Fabric ask `isinstance`, and would divide any other sampler again.
        """
        num_replicas = vars(self).get("num_replicas", 1)  # Unpickling asks before it is set.
        cls: type = type(self)
        return _as_distributed(cls) if _replicas.are_in_this_job(num_replicas) else cls

    def __len__(self) -> int:
        return self._share_length(self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        self._bookmark.current = None
        return _Pass(self)

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Chooses the next pass's `epoch`. Naming that of a loaded state keeps its position."""
        epoch = _checks.integer("epoch", epoch, 0, _LARGEST)
        callers = loaders.read_stack(self)
        _replicas.check_shares(self.num_replicas, self.rank, callers)
        self._bookmark.set_epoch(epoch, callers)

    def state_dict(self) -> dict[str, int]:
        """Plain integers, the same on every rank, which every later release reads.

        They count the indices handed out, and workers fetch ahead of the training loop: in the
        middle of an epoch, save a `StatefulDataLoader`'s state instead, which includes this one.
        """
        state = self._state(self._bookmark.place())
        return state | {_READ_AHEAD: True} if self._bookmark.has_read_ahead() else state

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass goes on from where `state` was saved.

        `num_replicas` may have been another: the ranks then share out the rest of the epoch.
        """
        place = self._read_place(state)
        self._bookmark.load(place, _READ_AHEAD in state, state["num_replicas"] != self.num_replicas)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.__class__ is type(self) or type(self).__reduce__ is not object.__reduce__:
            return super().__reduce_ex__(protocol)
        # pickle's default refuses an object whose __class__ is not its type.
        return _blank, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {"data_source": self.data_source, "rank": self.rank}
        state |= self._state(self._bookmark.next)
        # The attributes that a subclass or the user has added are kept under "extra".
        own = vars(RandomSampler((), seed=0))
        extra = {name: value for name, value in vars(self).items() if name not in own}
        extra |= {name: getattr(self, name) for name in _slots(self) if hasattr(self, name)}
        return state | {"extra": extra} if extra else state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # load_state_dict would ask for the dataset's length, which a dataset that refers to its
        # sampler does not have yet.
        _checks.state(state, _VERSION)
        setup = {name: state[name] for name in ("seed", "num_replicas", "rank", "drop_last")}
        RandomSampler.__init__(self, state["data_source"], **setup)
        place = Place(state["epoch"], state["position"], state.get(_REMAINDER, 0))
        if place != Place(0):
            self._bookmark.load(place)
        slots = _slots(self)
        for name, value in state.get("extra", {}).items():
            if name in slots:
                setattr(self, name, value)
            else:
                vars(self)[name] = value

    def _state(self, place: Place) -> dict[str, int]:
        epoch, position, remainder = self._clamp(place)
        state = {
            "version": _VERSION,
            "seed": self.seed,
            "length": len(self.data_source),
            "num_replicas": self.num_replicas,
            "drop_last": self.drop_last,
            "epoch": epoch,
            "position": position,
        }
        return state | {_REMAINDER: remainder} if remainder else state

    def _read_place(self, state: Mapping[str, int]) -> Place:
        """The place in a state, for this num_replicas. Raises if it belongs to another order."""
        own = self._state(Place(0))
        _checks.state(state, _VERSION)
        required = {name: state[name] for name in state if name not in (_READ_AHEAD, _REMAINDER)}
        _checks.state(required, _VERSION, own)
        for name in ("seed", "length", "drop_last"):
            if state[name] != own[name]:
                raise ValueError(
                    f"the state has {name}={state[name]!r} but this sampler has {own[name]!r}, so"
                    " their orders differ; build it as before, or call set_epoch instead of loading"
                )

        def read(name: str, least: int, most: int) -> int:
            return _checks.integer(f"the state's {name}", state.get(name, 0), least, most)

        epoch, replicas = read("epoch", 0, _LARGEST), read("num_replicas", 1, _LARGEST)
        end = self._share_length(replicas)
        position, remainder = read("position", 0, end), read(_REMAINDER, 0, replicas - 1)
        if position and position == end:  # The items that drop_last has cut off stay cut off.
            return Place(epoch, len(self))
        return self._clamp(
            Place(epoch, *divmod(position * replicas + remainder, self.num_replicas))
        )

    def _clamp(self, place: Place) -> Place:
        """Gives every place from which no index is left one form: the position len(self)."""
        is_finished = place.position >= self._share_length(self.num_replicas, place.remainder)
        return Place(place.epoch, len(self)) if is_finished else place

    def _share_length(self, num_replicas: int, start: int = 0) -> int:
        """How many indices each rank gets of an order that is shared out from `start` on."""
        padding = 0 if self.drop_last else num_replicas - 1
        return max(len(self.data_source) - start + padding, 0) // num_replicas

    def _share(self, epoch: int, start: int) -> Any:
        """This rank's share of an epoch's order from `start` on, as a NumPy array."""
        length, step = len(self.data_source), self.num_replicas
        with use_backend("cpu"):
            generator = Generator(self.seed).child(_LABEL, epoch)
            order = randperm(length, generator=generator, device="cpu").numpy()
        order = order.astype(np.uint32 if length <= 2**32 else np.int64, copy=False)
        if step == 1 or not length:
            return order
        first, count = start + self.rank, self._share_length(step, start)
        share = order[first::step][:count]
        # The padding is one index at most. Concatenating copies, so the whole order can be freed.
        padding = [(first + len(share) * step) % length] * (count - len(share))
        return np.concatenate([share, order[padding]])

    def _reshuffle(self, indices: Any, global_batch: int, epoch: int, number: int) -> None:
        """Shuffles the global batches slot by slot, so that every process keeps its items."""
        generator = Generator(self.seed).child(_LABEL, epoch, number)
        with use_backend("cpu"):
            for slot in range(min(global_batch, len(indices))):
                column = indices[slot::global_batch]
                column[:] = column[randperm(len(column), generator=generator, device="cpu").numpy()]


@functools.cache
def _as_distributed(cls: type) -> type:
    """What `isinstance` sees: both a `cls` and a DistributedSampler. Calling it makes a `cls`."""
    if issubclass(cls, DistributedSampler):
        return cls
    members = {"__module__": cls.__module__, "__new__": lambda _, *a, **k: cls(*a, **k)}
    return type(cls.__name__, (cls, DistributedSampler), members)


def _blank(cls: type[RandomSampler]) -> RandomSampler:
    """A sampler for pickle to fill in. Saved pickles name this function, so it cannot be moved."""
    if not issubclass(cls, RandomSampler):
        raise TypeError(f"the pickle must hold a fastnoise.data.RandomSampler; got {cls}")
    return object.__new__(cls)


def _slots(sampler: RandomSampler) -> list[str]:
    return [name for name, _ in inspect.getmembers(type(sampler), inspect.ismemberdescriptor)]


torch.serialization.add_safe_globals([RandomSampler, _blank])


class _Pass(Iterator[int]):
    """The iterator of one pass. Saved pickles name this class and its attributes.

    It has a state of its own because StatefulDataLoader restores even a finished pass, which must
    not run on into the next epoch.

    It takes its epoch when its first index is read. Its creation would be too early, since loaders
    make iterators that they never read. Its last index would be unreliable, since whether that is
    read depends on workers and on `drop_last`.
    """

    _remainder = 0  # Pickles from 1.x lack it.
    # The length of _indices, which the last index frees. Pickles from release 1.0.0 lack it.
    _length: int | None = None

    def __init__(self, sampler: RandomSampler) -> None:
        self._sampler = sampler
        self._epoch: int | None = None
        self._position = 0
        self._indices: Any = None

    def __next__(self) -> int:
        length = self._begin() if self._length is None else self._length
        position = self._position
        if position >= length:
            raise StopIteration
        index: int = self._indices.item(position)
        self._position = position = position + 1
        if position < length:
            place = self._epoch, position, self._remainder
            self._sampler._bookmark.current = place  # type: ignore[assignment]
        else:
            self._sampler._bookmark.current = self._indices = None
        return index

    def _begin(self) -> int:
        """Makes the order before it takes the epoch, so that an error or interrupt takes none."""
        sampler, bookmark = self._sampler, self._sampler._bookmark
        if self._epoch is not None:  # A restored pass has its place already.
            self._indices = sampler._share(self._epoch, self._remainder)
            self._length = len(self._indices)
            return self._length
        callers = loaders.read_stack(sampler)
        _replicas.check_shares(sampler.num_replicas, sampler.rank, callers)
        place = bookmark.plan_pass(callers)
        indices = sampler._share(place.epoch, place.remainder)
        if number := bookmark.reshuffles(callers):
            sampler._reshuffle(indices, callers.global_batch, place.epoch, number)
        length = len(indices)
        if not callers.discards_pass:
            bookmark.begin_pass(place, callers)
        self._epoch, self._position, self._remainder = place
        self._indices, self._length = indices, length
        return length

    def state_dict(self) -> dict[str, int]:
        sampler = self._sampler
        if self._epoch is not None:
            return sampler._state(Place(self._epoch, self._position, self._remainder))
        if sampler._bookmark.is_untouched():
            return {}  # Training has not begun, so set_epoch may yet choose this pass's epoch.
        return sampler._state(sampler._bookmark.next)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        sampler = self._sampler
        saved = sampler._read_place(state) if state else None
        callers = loaders.read_stack(sampler)
        if place := sampler._bookmark.restore_pass(saved, len(sampler), callers):
            self._epoch, self._position, self._remainder = place
            self._indices = self._length = None
