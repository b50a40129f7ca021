"""A data order that nothing else in the program can disturb."""

import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any, SupportsIndex

import torch
from torch.utils.data import Sampler

from . import _checks
from ._backends import use_backend
from ._keys.generator import Generator
from ._operations.permutation import randperm

__all__ = ["RandomSampler"]

_VERSION = 1
_LABEL = "fastnoise.data.RandomSampler"  # Part of the order's definition, so it never changes.
_LARGEST = 2**63 - 1


class RandomSampler(Sampler[int]):
    """Shuffles `data_source` in an order that depends on (seed, epoch, length) alone.

    Each pass takes the next epoch, from 0, when its first index is read. With `num_replicas`, every
    rank makes the same order and takes its share as `DistributedSampler` does: the order is padded
    with its own beginning until it divides evenly, or with `drop_last` is cut.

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
        self._next = 0, 0  # The epoch and position at which the next pass begins.
        self._open: tuple[int, int] | None = None  # The same for a pass that is partly read.
        self._chosen: int | None = None  # From set_epoch, until a pass takes it.
        self._chosen_before_load: int | None = None
        self._delayed_by: int | None = None  # The epoch of a resumed pass that went before _chosen.

    def __len__(self) -> int:
        padding = 0 if self.drop_last else self.num_replicas - 1
        return (len(self.data_source) + padding) // self.num_replicas

    def __iter__(self) -> Iterator[int]:
        self._open = None
        return _Pass(self)

    def set_epoch(self, epoch: SupportsIndex) -> None:
        """Chooses the next pass's epoch. Naming the epoch of a loaded state keeps its position."""
        epoch = _checks.integer("epoch", epoch, 0, _LARGEST)
        if self._delayed_by is not None and self._chosen not in (None, epoch):
            warnings.warn(
                f"epoch {self._chosen} was skipped: the pass after set_epoch({self._chosen}) only"
                f" finished epoch {self._delayed_by} of the loaded state. To resume from a state"
                f" saved inside the loop over batches, begin with set_epoch({self._delayed_by})",
                RuntimeWarning,
                stacklevel=2,
            )
        if epoch != self._next[0]:
            self._next = epoch, 0
        self._chosen, self._delayed_by = epoch, None

    def state_dict(self) -> dict[str, int]:
        """Plain integers, the same on every rank, which every later release reads.

        They count the indices handed out, and workers fetch ahead of the training loop: in the
        middle of an epoch, save a `StatefulDataLoader`'s state instead, which includes this one.
        """
        place = self._open if self._open and self._chosen is None else self._next
        return self._state(*place)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass goes on from where `state` was saved."""
        self._next = self._place(state)
        self._chosen_before_load, self._chosen, self._open = self._chosen, None, None

    def __getstate__(self) -> dict[str, Any]:
        state = {"data_source": self.data_source, "rank": self.rank, **self._state(*self._next)}
        own = vars(RandomSampler((), seed=0))
        extra = {name: value for name, value in vars(self).items() if name not in own}
        return state | {"extra": extra} if extra else state  # A subclass's attributes.

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # Not load_state_dict: a dataset that refers to its sampler has no length yet.
        _checks.state(state, _VERSION)
        setup = {name: state[name] for name in ("seed", "num_replicas", "rank", "drop_last")}
        RandomSampler.__init__(self, state["data_source"], **setup)
        self._next = state["epoch"], state["position"]
        vars(self).update(state.get("extra", {}))

    def _state(self, epoch: int, position: int) -> dict[str, int]:
        return {
            "version": _VERSION,
            "seed": self.seed,
            "length": len(self.data_source),
            "num_replicas": self.num_replicas,
            "drop_last": self.drop_last,
            "epoch": epoch,
            "position": position,
        }

    def _place(self, state: Mapping[str, int]) -> tuple[int, int]:
        """The epoch and position in a state, if it is this sampler's."""
        own = self._state(0, 0)
        _checks.state(state, _VERSION, own)
        for name in ("seed", "length", "num_replicas", "drop_last"):
            if state[name] != own[name]:
                raise ValueError(
                    f"the state has {name}={state[name]!r} but this sampler has {own[name]!r}, so"
                    " their orders differ; build it as before, or call set_epoch instead of loading"
                )
        return (
            _checks.integer("the state's epoch", state["epoch"], 0, _LARGEST),
            _checks.integer("the state's position", state["position"], 0, len(self)),
        )

    def _indices(self, epoch: int) -> Any:
        """This rank's share of an epoch, as a NumPy array."""
        length, step = len(self.data_source), self.num_replicas
        with use_backend("cpu"):
            generator = Generator(self.seed).child(_LABEL, epoch)
            order = randperm(length, generator=generator, device="cpu")
        share = torch.arange(len(self), device="cpu").mul_(step).add_(self.rank)
        return order[share.remainder_(length)].numpy()


class _Pass(Iterator[int]):
    """One pass. It has a state of its own because StatefulDataLoader restores even a finished pass,
    and that one must not run on into the next epoch.

    It takes its epoch at the first index. Loaders make iterators that they never read, so creation
    is too early; and whether the last index is read depends on workers and on `drop_last`.
    """

    def __init__(self, sampler: RandomSampler) -> None:
        self._sampler = sampler
        self._epoch: int | None = None
        self._position = 0
        self._indices: Any = None

    def __next__(self) -> int:
        sampler = self._sampler
        if self._epoch is None:
            self._epoch, self._position = sampler._next
            sampler._next, sampler._chosen = (self._epoch + 1, 0), None
        if self._indices is None:
            self._indices = sampler._indices(self._epoch)
        left = len(self._indices) - self._position
        if left <= 0:
            raise StopIteration
        self._position += 1
        sampler._open = (self._epoch, self._position) if left > 1 else None
        index: int = self._indices.item(self._position - 1)
        return index

    def state_dict(self) -> dict[str, int]:
        sampler = self._sampler
        if self._epoch is not None:
            return sampler._state(self._epoch, self._position)
        if sampler._next == (0, 0) and sampler._chosen is None:
            return {}  # Training has not begun, so set_epoch may yet choose this pass's epoch.
        return sampler._state(*sampler._next)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        sampler = self._sampler
        if state:
            self._epoch, self._position = place = sampler._place(state)
            self._indices = None
            if sampler._next == place:
                sampler._next, sampler._open = (self._epoch + 1, 0), place
        # The loader holds a state back until it is iterated, so what reached the sampler before
        # the state is a set_epoch that the program called after loading.
        chosen, sampler._chosen_before_load = sampler._chosen_before_load, None
        if chosen is not None and chosen != self._epoch:
            sampler.set_epoch(chosen)
            sampler._delayed_by = self._epoch
