"""Decides in which epoch, and where in it, each pass over a sampler begins.

In a plain loop a pass takes the epoch after the last one, unless the program has called `set_epoch`
or loaded a state. Two kinds of loader need more:

- torchdata's StatefulDataLoader restores a pass that was under way.
- The loaders of accelerate and Fabric call `set_epoch` with their own count of passes, which starts
  at 0 in each process. The count must not undo what the program has set or loaded.

accelerate counts only the passes that run to their end. The pass after an unfinished one needs a
new order, or a loop with `break` would never see most of the data. In one process it takes the next
epoch. With several, the others may not have made the unfinished pass, so it is a *restart*: the
epoch stays, and each process shuffles its own share of it again.
"""

from collections.abc import Callable
from typing import NamedTuple

from .._torch.loaders import Callers
from . import _refusals
from ._refusals import refusal


class Place(NamedTuple):
    epoch: int
    position: int = 0  # How many indices each rank has given out.
    # All ranks together have given out position * num_replicas + remainder. The remainder is less
    # than num_replicas, and is 0 unless the epoch began on another number of replicas.
    remainder: int = 0

    @property
    def is_epoch_start(self) -> bool:
        return not self.position and not self.remainder


class Bookmark:
    def __init__(self) -> None:
        self.next = Place(0)  # Where the next pass begins.
        # The Place of a pass that is partly read. A plain tuple, since each index updates it.
        self.current: tuple[int, int, int] | None = None
        self._last_epoch: int | None = None  # The epoch of the latest pass.
        # The sampler's epoch, minus the count that accelerate's or Fabric's loader has for it.
        self._epoch_offset = 0

        # What the program has said.
        self._requested: int | None = None  # The epoch from set_epoch, until a pass takes it.
        self._requested_before_load: int | None = None
        self._restored_epoch: int | None = None  # Of a restored pass that goes before _requested.
        self._next_is_set = False  # `next` comes from set_epoch or from a loaded state.
        self._was_ever_set = False
        self._loaded_other_replicas = False  # The latest state was saved with another num_replicas.

        # Loaders that fetch ahead of the loop.
        self._holds_batches: Callable[[], bool] | None = None
        self._loaded_read_ahead = False  # `next` comes from a state that was ahead of its loop.

        # The loaders of accelerate and Fabric.
        self._count: int | None = None  # The count that came for the pass that is about to begin.
        self._has_saved_state = False  # The loader resumes that pass from a state of its own.
        self._has_counted = False  # Such a loader has read a pass.
        self._count_at_peek: int | None = None  # The count at which a peek's epoch was used again.
        self._last_count: int | None = None  # The count that came for the latest pass.
        self._reshuffles = 0  # How often the shares of that pass had been shuffled again.

    def place(self) -> Place:
        """Where a resumed run should go on."""
        return Place(*self.current) if self.current and self._requested is None else self.next

    def has_read_ahead(self) -> bool:
        """Whether `place` counts indices that a loader has fetched but not yet delivered."""
        if self._next_is_set or self._holds_batches is None:
            return self._loaded_read_ahead
        return self.current is not None or self._holds_batches()

    def is_untouched(self) -> bool:
        return self.next == Place(0) and self._requested is None

    def set_epoch(self, epoch: int, callers: Callers) -> None:
        if callers.sends_count:
            self._follow_count(epoch, callers)
        else:
            self._request(epoch)

    def load(self, place: Place, read_ahead: bool = False, other_replicas: bool = False) -> None:
        """Takes the place from a sampler's state."""
        self.next, self.current, self._loaded_read_ahead = place, None, read_ahead
        self._requested_before_load, self._requested = self._requested, None
        self._next_is_set = self._was_ever_set = True
        self._loaded_other_replicas = other_replicas

    def restore_pass(self, saved: Place | None, length: int, callers: Callers) -> Place | None:
        """Takes the place from an iterator's state, which a loader restores after the sampler's.

        Returns where that iterator goes on, or None if it is to begin like a new one.
        """
        self._check_replay(saved, callers)
        # The loader holds its state back until it is iterated. So a set_epoch that the program
        # called after loading has reached the sampler before the state, and is applied again here.
        requested, self._requested_before_load = self._requested_before_load, None
        self._loaded_read_ahead = False  # The loader's own state is exact.
        if saved is None:
            if requested is not None:
                self._request(requested)
            return None
        if self.next == saved:
            self.next, self.current = Place(saved.epoch + 1), saved
        if requested is None or requested == saved.epoch:
            return saved
        if requested < saved.epoch and not callers.discards_pass:
            raise refusal(_refusals.EARLIER_EPOCH, requested=requested, saved=saved.epoch)
        self._request(requested)
        if callers.discards_pass:
            return saved
        if saved.position == length:  # Otherwise the loop's pass for `requested` would be empty.
            return None
        self._restored_epoch = saved.epoch
        return saved

    def plan_pass(self, callers: Callers) -> Place:
        """Where the pass that `callers` are about to read begins. `begin_pass` records that."""
        if callers.restoring and callers.wrapper is not None:
            raise refusal(_refusals.WRAPPED)
        knows_epoch = self._was_ever_set or callers.in_transformers or callers.accelerate_epoch
        if (callers.skips_batches or self._has_saved_state) and not knows_epoch:
            raise refusal(_refusals.UNKNOWN_EPOCH)
        if self._last_epoch is not None and self._is_restart(callers):
            return Place(self._last_epoch)
        if callers.accelerate_epoch is not None and self._count is None and not self._next_is_set:
            # The loader's set_epoch did not get through its batch samplers.
            earliest = 0 if callers.skips_batches else self.next.epoch
            return Place(max(callers.accelerate_epoch + self._epoch_offset, earliest))
        return self._start_of(self.next.epoch, callers)

    def reshuffles(self, callers: Callers) -> int:
        """Numbers the orders of an epoch's restarts. 0 stands for the epoch's own order."""
        follows_peek = self.next.epoch == self._last_epoch  # _follow_count has moved back.
        return self._reshuffles + (not follows_peek) if self._is_restart(callers) else 0

    def begin_pass(self, place: Place, callers: Callers) -> None:
        """No call follows the first line, so an interrupt cannot leave the update half done."""
        self.next, self._reshuffles = Place(place.epoch + 1), self.reshuffles(callers)
        if self._count is not None:
            self._epoch_offset = place.epoch - self._count
            if place.epoch == self._last_epoch and not self._next_is_set:
                self._count_at_peek = self._count
        self._last_epoch, self._last_count = place.epoch, self._count
        self._has_counted |= self._count is not None or callers.accelerate_epoch is not None
        self._requested = self._count = None
        self._next_is_set = self._loaded_read_ahead = self._has_saved_state = False
        self._holds_batches = callers.holds_batches

    def _is_restart(self, callers: Callers) -> bool:
        if not callers.global_batch or callers.skips_batches or self._next_is_set:
            return False
        is_unfinished = self._holds_batches is not None and self._holds_batches()
        return is_unfinished and self._count is not None and self._count == self._last_count

    def _start_of(self, epoch: int, callers: Callers) -> Place:
        """A loaded position counts, unless the loader skips to its place by itself."""
        keeps_position = epoch == self.next.epoch and not callers.skips_batches
        place = self.next if keeps_position else Place(epoch)
        if self._loaded_read_ahead and place == self.next:
            raise refusal(_refusals.READ_AHEAD)
        return place

    def _check_replay(self, saved: Place | None, callers: Callers) -> None:
        """The batches that a loader skips after its snapshot must be as large as they were."""
        if not self._loaded_other_replicas or not callers.replays_batches:
            return
        position = callers.batches_read * (callers.batch_size or 0)
        if not saved or not position or saved != Place(saved.epoch, position):
            raise refusal(_refusals.SKIPS_OTHER_ITEMS)

    def _request(self, epoch: int) -> None:
        if self._restored_epoch is not None and self._requested not in (None, epoch):
            values = {"requested": self._requested, "saved": self._restored_epoch}
            raise refusal(_refusals.SKIPPED_EPOCH, **values)
        self._move_to(epoch)
        self._requested, self._restored_epoch = epoch, None
        self._next_is_set = self._was_ever_set = True

    def _move_to(self, epoch: int) -> None:
        """A loaded position in that same epoch is kept."""
        if epoch != self.next.epoch:
            self.next, self._loaded_read_ahead = Place(epoch), False

    def _follow_count(self, count: int, callers: Callers) -> None:
        """Counts on from the epoch that the program last set or loaded."""
        last = self._last_epoch
        if callers.started_early and last is not None:
            if self._next_is_set and self.next != Place(last):
                raise refusal(_refusals.ACCELERATE_STARTED, started=last, requested=self.next.epoch)
            self._count = count
            self.begin_pass(Place(last), callers)
            return
        self._count, self._has_saved_state = count, callers.has_saved_state
        if self._next_is_set:
            return
        epoch = max(count + self._epoch_offset, 0)
        # accelerate counts only the passes that run to their end, and a new loader counts from 0.
        # Neither may repeat an order. But one peek at an epoch's first batch does not use it up.
        if self._has_counted and last is not None and epoch <= last:
            peeked = self.current is not None and self.current[1] <= callers.first_read
            if not peeked or epoch < last or count == self._count_at_peek:
                epoch = last + 1
        self._move_to(epoch)
