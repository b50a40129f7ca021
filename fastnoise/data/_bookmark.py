"""Where a sampler's next pass begins, between what the program says and what its loaders do."""

from collections.abc import Callable

import torch.distributed

from .._torch.loaders import Callers
from .._torch.stack import warn

Place = tuple[int, int]  # An epoch, and a position in this rank's share of it.
_END = 2**63  # A position past the last of any epoch.

_SHARDED_TWICE = (
    "num_replicas={} gives this process a share of the data, and the loader divides that share"
    " again, so most items are never seen. With this loader, leave out num_replicas and rank"
)
_OTHER_SHARE = (
    "(num_replicas, rank) is {}, but Lightning has {} for this process, so some items may be seen"
    " twice and others never. Make the sampler in train_dataloader, from the trainer's world_size"
    " and global_rank; if the difference is meant, pass use_distributed_sampler=False"
)
_WRAPPED = (
    "Lightning has wrapped the sampler in one of its own, which cannot resume, so the run repeats"
    " an earlier order. Pass num_replicas=world_size and rank=global_rank, so that Lightning leaves"
    " the sampler as it is"
)
_NO_POSITION = (
    "Lightning resumes in the middle of an epoch, but this loader begins the epoch again, so some"
    " items are seen twice and others not at all. Use torchdata's StatefulDataLoader"
)
_EMPTIED = (
    "Lightning resumes at the start of an epoch, but the loader will pass over batches as if it"
    " were still in the last one. Give StatefulDataLoader the sampler as sampler=, and leave its"
    " snapshot_every_n_steps at 1"
)
_INTERRUPTED = (
    "Lightning saved this checkpoint in the middle of a step, whose batch the loader had already"
    " given out, so that batch is lost. Resume from one that ModelCheckpoint saved"
)
_EPOCH_LOST = (
    "Lightning resumes from this checkpoint by counting an empty or unfinished epoch as a whole"
    " one, so max_epochs will end the run early. Limit the run by max_steps alone"
)
_NO_EPOCH = (
    "the loader resumes, but nothing has told the sampler in which epoch, so it takes the order of"
    " epoch 0. Call set_epoch(epoch) before each pass, and before skip_first_batches"
)
_READ_AHEAD = (
    "the loaded state was saved while the loader had fetched ahead of the loop, so the batches in"
    " between are lost. In the middle of an epoch, save a StatefulDataLoader's state and not the"
    " sampler's; with accelerate, call set_epoch and then skip_first_batches"
)
_TOO_LATE = (
    "accelerate's stateful loader started its workers on epoch {} when it was prepared, so epoch {}"
    " was chosen too late. Call the sampler's set_epoch before accelerator.prepare"
)
_REPEATED = (
    "the loader asks for the order of epoch {} for the third time, since it counts only passes that"
    " run to their end. Call set_epoch(epoch) before each pass"
)
_SKIPPED = (
    "epoch {0} was skipped: the pass after set_epoch({0}) only finished epoch {1} of the loaded"
    " state. To resume from a state saved inside the loop over batches, begin with set_epoch({1})"
)
_UNRECOGNISED = (
    "it does not recognise the loader of this release of {}, so it cannot check that the epoch is"
    " the one you meant, or that a resumed run goes on where it stopped. Upgrade fastnoise"
)


class Bookmark:
    """Each method warns before it moves the bookmark, since a warning may be an error."""

    def __init__(self) -> None:
        self.next: Place = 0, 0
        self.open: Place | None = None  # Where a pass that is partly read has got to.
        self._last: int | None = None  # The epoch of the latest pass.
        self._chosen: int | None = None  # From set_epoch, until a pass takes it.
        self._chosen_before_load: int | None = None
        self._delayed_by: int | None = None  # The epoch of a resumed pass that went before _chosen.
        self._placed = False  # The program has set `next`, by set_epoch or by loading a state.
        self._ever_placed = False
        self._loaded_ahead = False  # `next` comes from a state that was ahead of its loop.
        self._holds_batches: Callable[[], bool] | None = None
        self._count: int | None = None  # A loader's count of its passes, until a pass takes it.
        self._shift = 0  # The epoch, less the number that a loader or Lightning gives it.
        self._resuming = False  # That loader has a state of its own to resume from.
        self._repeats = 0  # How often in a row that count has stood still after more than a peek.
        self._peeked = False
        self._skipped = False  # The latest pass went through skip_first_batches.
        self._begun = False  # Lightning has resumed a pass, and has yet to name its epoch.
        self._warned: set[str] = set()

    def place(self) -> Place:
        """Where a resumed run should go on."""
        return self.open if self.open and self._chosen is None else self.next

    def is_ahead(self) -> bool:
        """Whether `place` counts indices that a loader has fetched but not yet delivered."""
        if self._placed or self._holds_batches is None:
            return self._loaded_ahead
        return self.open is not None or self._holds_batches()

    def is_untouched(self) -> bool:
        return self.next == (0, 0) and self._chosen is None

    def set_epoch(self, epoch: int, callers: Callers) -> None:
        self._check_recognised(callers)
        if callers.counts:
            self._follow_count(epoch, callers)
        elif callers.naming:
            self._follow_lightning(epoch, callers)
        else:
            self._choose(epoch)

    def load(self, place: Place, ahead: bool) -> None:
        self.next, self.open, self._loaded_ahead = place, None, ahead
        self._chosen_before_load, self._chosen = self._chosen, None
        self._placed = self._ever_placed = True

    def restore(self, place: Place | None, callers: Callers) -> Place | None:
        """A StatefulDataLoader restores its pass. Returns that pass's place, if it has one yet."""
        chosen, self._chosen_before_load = self._chosen_before_load, None
        self._loaded_ahead = False  # The loader's own state is exact.
        if place and (resume := callers.starting):
            if resume.interrupted:
                self._warn(_INTERRUPTED)
            elif resume.is_fresh and callers.replays:
                self._warn(_EMPTIED)
            # With max_steps, Lightning's number can gain an epoch on the data at each resume.
            epoch = place[0] + 1 if resume.is_fresh and place[1] else place[0]
            self._shift = min(epoch - resume.epoch, 0)
            if resume.idle_after is not None:
                place = epoch, _END
            elif resume.is_fresh:
                # Lightning has moved on, and would take the finished pass for an empty epoch.
                self.next = resume.epoch + self._shift, 0
                return None
            chosen, self._begun = None, True
        if place and self.next == place:
            self.next, self.open = (place[0] + 1, 0), place
        # The loader holds a state back until it is iterated, so what reached the sampler before
        # the state is a set_epoch that the program called after loading.
        epoch_of_pass = place[0] if place else None
        if chosen is not None and chosen != epoch_of_pass:
            self._choose(chosen)
            self._delayed_by = epoch_of_pass
        return place

    def propose(self, callers: Callers) -> Place:
        """Where the pass that `callers` begin to read starts. It moves nothing: `take` does."""
        self._check_recognised(callers)
        epoch = self.next[0]
        if resume := callers.starting:
            if resume.idle_after is not None and not callers.wrapped:
                return resume.idle_after, _END
            epoch = resume.epoch + self._shift
        elif callers.epoch and not self._placed and self._count is None:
            named = callers.epoch + self._shift
            epoch = named if callers.skips else max(epoch, named)
        place = self.next if epoch == self.next[0] else (epoch, 0)

        is_named = self._ever_placed or callers.names_epochs or callers.starting or callers.epoch
        if callers.wrapped and (callers.starting or callers.restoring):
            self._warn(_WRAPPED)
        elif callers.resumes and callers.wants_first:
            self._warn(_EMPTIED)
        elif (callers.resumes or self._resuming) and not is_named:
            self._warn(_NO_EPOCH)
        elif self._loaded_ahead and place == self.next:
            self._warn(_READ_AHEAD)
        elif self._repeats and self._is_repeat(place):
            self._warn(_REPEATED.format(epoch))
        return place

    def check_share(self, num_replicas: int, rank: int, callers: Callers) -> None:
        """Replicas that do not match the processes are separate jobs, and each has its own."""
        if num_replicas == 1:
            return
        if any(parts > 1 and num_replicas in (parts, world_size()) for parts in callers.parts):
            self._warn(_SHARDED_TWICE.format(num_replicas))
        if callers.share not in (None, (num_replicas, rank)) and not callers.wrapped:
            self._warn(_OTHER_SHARE.format((num_replicas, rank), callers.share))

    def take(self, place: Place, callers: Callers) -> None:
        """Begins a pass. There is no call after the first line, so no interrupt can divide it."""
        self._repeats = self._repeats + 1 if self._is_repeat(place) else 0
        if self._count is not None:
            self._shift = place[0] - self._count
        elif callers.starting and not callers.wrapped:
            self._shift, self._begun = place[0] - callers.starting.epoch, True
        self._last, self.next = place[0], (place[0] + 1, 0)
        self._chosen = self._count = None
        self._placed = self._loaded_ahead = self._resuming = False
        self._skipped = callers.skips
        self._holds_batches = callers.holds_batches

    def _choose(self, epoch: int) -> None:
        if self._delayed_by is not None and self._chosen not in (None, epoch):
            self._warn(_SKIPPED.format(self._chosen, self._delayed_by))
        self._turn_to(epoch)
        self._chosen, self._delayed_by = epoch, None
        self._placed = self._ever_placed = True

    def _follow_lightning(self, epoch: int, callers: Callers) -> None:
        resume, shift = callers.naming_after, self._shift
        idle_after = None if not resume or callers.wrapped or self._begun else resume.idle_after
        if idle_after is not None:
            shift = idle_after - epoch
        elif epoch + shift < 0:  # Another Trainer has begun from the start.
            shift = 0
        epoch += shift
        if resume and resume.midway and not callers.restores_loader:
            has_position = self.next[0] == epoch and self.next[1]
            if not has_position and _READ_AHEAD not in self._warned:
                self._warn(_NO_POSITION)
        if shift < 0 and callers.limits_epochs:
            self._warn(_EPOCH_LOST)
        self._shift = shift
        if idle_after is not None:
            self.next = idle_after, _END
        if not self._begun:
            self._choose(epoch)
        self._begun = False

    def _follow_count(self, count: int, callers: Callers) -> None:
        """Takes a loader's count of its passes as counting on from what the program last said."""
        self._resuming = callers.resumes
        self._peeked = self.open is not None and self.open[1] <= callers.peek
        if callers.begun and self._last is not None:
            if self._placed and self.next[0] != self._last:
                self._warn(_TOO_LATE.format(self._last, self.next[0]))
            self.next, self._shift = (self._last + 1, 0), self._last - count
            self._chosen, self._placed = None, False
            self._holds_batches = callers.holds_batches
            return
        # The loader from skip_first_batches is a copy, whose pass the original did not count.
        if self._skipped and not callers.skips:
            self._placed = True
        if not self._placed:
            self._turn_to(max(count + self._shift, 0))
        self._count = count

    def _check_recognised(self, callers: Callers) -> None:
        if callers.unrecognised:
            self._warn(_UNRECOGNISED.format(callers.unrecognised))

    def _is_repeat(self, place: Place) -> bool:
        is_counted = self._count is not None and not self._placed
        return is_counted and place[0] == self._last and not self._peeked

    def _turn_to(self, epoch: int) -> None:
        if epoch != self.next[0]:
            self.next, self._loaded_ahead = (epoch, 0), False

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            warn(f"fastnoise.data.RandomSampler: {message}")
            self._warned.add(message)


def world_size() -> int | None:
    in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if in_group else None
