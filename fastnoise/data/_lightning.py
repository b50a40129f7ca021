"""Puts a sampler where Lightning's Trainer goes on from a checkpoint.

The Trainer starts its loader before it calls `set_epoch`. A loader with workers or with a saved
state reads the sampler at once, so that *early pass* has to find its epoch by itself. After a
checkpoint, the Trainer's number for the epoch can also be ahead of the data.
"""

from .._torch.loaders import Callers, Fit, Resume
from . import _refusals
from ._bookmark import Bookmark, Place
from ._refusals import refusal

_END = 2**63  # A position past the end of any epoch.


class LightningBookmark(Bookmark):
    """Acts as a plain Bookmark unless the Trainer is calling."""

    def __init__(self) -> None:
        super().__init__()
        # Nothing raises before set_epoch comes. Lightning would hide the error behind one of its
        # own, and a run that has reached its end already starts its loader too, but never trains.
        self._early_error: RuntimeError | None = None
        self._early_pass: tuple[Place, Callers] | None = None  # Kept until set_epoch comes.
        self._resume: Resume | None = None  # Kept from set_epoch until the pass begins.
        self._has_spare_epoch = False  # An empty epoch would not make max_epochs end the run early.

    def restore_pass(self, saved: Place | None, length: int, callers: Callers) -> Place | None:
        if saved is None or callers.resume is None:
            return super().restore_pass(saved, length, callers)
        try:
            if self._loaded_other_replicas and callers.resume.stage == "middle":
                _check_global_batch(callers.resume, saved, length, callers)
            self._check_replay(saved, callers)
        except RuntimeError as error:
            self._early_error = error
        self._requested_before_load, self._loaded_read_ahead = None, False
        return self._restore_early_pass(saved, length, callers.resume, callers)

    def plan_pass(self, callers: Callers) -> Place:
        if callers.resume:
            try:
                return self._plan_early_pass(callers.resume, callers)
            except RuntimeError as error:
                self._early_error = error
                return self.next
        place = super().plan_pass(callers)
        if self._resume:
            self._check_first_pass(self._resume, place, callers)
        return place

    def begin_pass(self, place: Place, callers: Callers) -> None:
        super().begin_pass(place, callers)
        self._resume = None
        if callers.lightning_starts_loader:
            self._early_pass = place, callers
        if callers.resume and not self._early_error:
            _note_epoch(place.epoch, callers.resume, callers.fit)

    def set_epoch(self, epoch: int, callers: Callers) -> None:
        if not callers.lightning_sets_epoch:
            super().set_epoch(epoch, callers)
            return
        resume, early_pass = callers.resume, self._early_pass
        error, self._early_error = self._early_error, None
        if resume and error:
            raise error
        if resume and resume.stage == "start" and 0 < resume.batches_done < callers.epoch_batches:
            raise refusal(_refusals.LONGER_EPOCH)
        self._has_spare_epoch = callers.fit.extra_epochs < callers.spare_epochs
        if resume and not callers.has_custom_state:
            if resume.drops_step:
                raise refusal(_refusals.LOST_BATCH)
            if early_pass:
                self._check_early_pass(resume, *early_pass)
        # An early pass that knew of the checkpoint has taken this epoch already.
        is_under_way = resume and early_pass and early_pass[1].resume
        if resume and not is_under_way:
            _note_epoch(self._resumed_epoch(resume, callers.fit), resume, callers.fit)
        if resume and callers.fit.extra_epochs > callers.spare_epochs:
            raise refusal(_refusals.LOST_EPOCH)

        self._early_pass = self._resume = None
        if is_under_way:
            return
        if resume or callers.completed_epochs is None:
            self._request(max(epoch - callers.fit.extra_epochs, 0))
        else:  # A resume in mid-epoch will have only this count to find the same order by.
            self._request(min(epoch, callers.completed_epochs))
        if callers.wrapper is not None:
            callers.wrapper.epoch = self.next.epoch
        if resume and resume.stage == "end":
            self.next = Place(self.next.epoch, _END)
        if not callers.has_custom_state:
            self._resume = resume

    def _resumed_epoch(self, resume: Resume, fit: Fit) -> int:
        """The sampler's number for Lightning's first epoch after a checkpoint."""
        if resume.stage == "start":
            return max(resume.data_epoch - fit.extra_epochs, 0)
        if resume.stage == "middle" and not self.next.is_epoch_start:
            return min(self.next.epoch, resume.epoch)  # The user has loaded a state.
        return resume.data_epoch

    def _plan_early_pass(self, resume: Resume, callers: Callers) -> Place:
        epoch, wrapper = self._resumed_epoch(resume, callers.fit), callers.wrapper
        if wrapper is None:
            return Place(epoch, _END) if resume.stage == "end" else self._start_of(epoch, callers)
        # A loader may read its wrapper twice. As in an unbroken run, the second pass counts on.
        if resume.stage == "start" and wrapper.epoch == epoch:
            return self.next
        wrapper.epoch = epoch  # Its own shuffle would be that of epoch 0.
        return Place(epoch)

    def _restore_early_pass(
        self, saved: Place, length: int, resume: Resume, callers: Callers
    ) -> Place | None:
        # A loader that replays batches has to do so in the saved epoch, which leaves it empty.
        if resume.stage == "start" and not callers.replays_batches:
            epoch = saved.epoch if saved.is_epoch_start else saved.epoch + 1
            _note_epoch(epoch, resume, callers.fit)
            self.next = Place(resume.epoch - callers.fit.extra_epochs)
            return None  # Lightning would take the finished pass for an empty epoch.

        if saved.is_epoch_start and not callers.replays_batches:
            # Lightning drops its pass when fit returns, so a later checkpoint has an unread one.
            saved = Place(max(saved.epoch - 1, 0), resume.batches_done * (callers.batch_size or 0))
            if resume.stage == "middle" and not 0 < saved.position < length:
                return None  # The position is unknown, so the check of the pass will raise.
        place = saved
        if resume.stage == "end" and not callers.replays_batches:
            place = Place(saved.epoch, _END)
        elif resume.mid_step:
            place = _before_last_batch(saved, callers) or saved
        _note_epoch(saved.epoch, resume, callers.fit)
        self._early_pass = saved, callers
        self.next, self.current = Place(saved.epoch + 1), place
        if callers.discards_pass:  # The loader starts another pass, in what is still this epoch.
            self.next, self.current = Place(saved.epoch, _END), None
        return place

    def _check_early_pass(self, resume: Resume, place: Place, callers: Callers) -> None:
        """`callers` began the pass, and `resume` is what Lightning's set_epoch has found since."""
        if resume.stage == "end" and not resume.reads_loader:
            return
        if callers.resume:
            self._check_first_pass(resume, place, callers)
        elif resume.stage != "start" or place.epoch != resume.epoch:
            raise refusal(_refusals.LIGHTNING_STARTED, started=place.epoch, requested=resume.epoch)

    def _check_first_pass(self, resume: Resume, place: Place, callers: Callers) -> None:
        """Raises unless the pass from `place` gives the batches that Lightning has yet to see."""
        if callers.wrapper is not None and resume.stage != "start":
            raise refusal(_refusals.WRAPPED)
        # A loader that reads indices as it restores, and not for its workers, is skipping them too.
        skips = callers.skips_batches or (callers.restoring and callers.holds_batches is None)
        if resume.stage == "start" and skips and not self._has_spare_epoch:
            raise refusal(_refusals.LOST_EPOCH)  # The loader skips as many batches as an epoch has.
        if resume.mid_step and not _before_last_batch(place, callers):
            raise refusal(_refusals.LOST_BATCH)
        skips |= callers.replays_batches
        if resume.stage == "middle" and place.is_epoch_start and not skips:
            raise refusal(_refusals.UNKNOWN_POSITION)


def _note_epoch(epoch: int, resume: Resume, fit: Fit) -> None:
    """Records that the data goes on in `epoch`, which Lightning calls `resume.epoch`."""
    # A short loader that Lightning repeats within an epoch gets ahead of Lightning's number.
    # That does not last: an unbroken run sets it back at the next epoch.
    fit.extra_epochs = max(fit.extra_epochs, resume.epoch - epoch)


def _before_last_batch(place: Place, callers: Callers) -> Place | None:
    """The place one batch earlier, if that is known."""
    size = callers.batch_size
    if not size or not place.position or place.position % size or callers.replays_batches:
        return None
    return place._replace(position=place.position - size)


def _check_global_batch(resume: Resume, saved: Place, length: int, callers: Callers) -> None:
    """Raises if the rest of the epoch does not fit Lightning's count, on a new number of replicas.

    Lightning ends the epoch after len(loader) batches, counting those before the checkpoint. So
    the global batch may become smaller, but not larger. Going back by a batch needs the same size.
    """
    if saved.position == length and not resume.mid_step:
        return
    # A short loader that Lightning repeats has read fewer batches than Lightning has counted.
    batches = min(callers.batches_read, resume.batches_done + resume.mid_step)
    counted = Place(saved.epoch, batches * (callers.batch_size or 0))
    if counted.is_epoch_start:
        raise refusal(_refusals.UNKNOWN_GLOBAL_BATCH)
    if saved < counted or (resume.mid_step and saved != counted):
        raise refusal(_refusals.OTHER_GLOBAL_BATCH)
