"""What the loaders and trainers above a sampler are doing, read from the call stack.

They tell a sampler nothing but `set_epoch`, and some of them that too late or wrongly. Only plain
facts leave this file, and nothing of theirs is changed. Where a release of theirs has other names,
the library is reported as `unrecognised`.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from .names import needs, private
from .stack import frames

_LOADERS = {"DataLoaderShard", "DataLoaderDispatcher"}
# The other classes of accelerate's that iterate over a sampler or a loader.
_WRAPPERS = {"BatchSamplerShard", "SkipBatchSampler", "SkipDataLoader", "MpDeviceLoaderWrapper"}
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_FIT_LOOP = "lightning.pytorch.loops.fit_loop"


class Resume(NamedTuple):
    """Where Lightning's Trainer goes on from a checkpoint."""

    epoch: int  # What it will call the epoch in which it first reads the loader.
    midway: bool = False  # It counts some of that epoch's batches as done.
    idle_after: int | None = None  # It counts them all as done, as those of this epoch were.
    interrupted: bool = False  # It had taken a batch from the loader, and not trained on it.

    @property
    def is_fresh(self) -> bool:
        return not self.midway and self.idle_after is None


@dataclass
class Callers:
    """The facts about one call of a sampler. The defaults describe a plain loop."""

    # The epoch is only a loader's count of its own passes, which starts again in each process.
    counts: bool = False
    # The loader's workers began the pass before this call named its epoch.
    begun: bool = False
    # The loader resumes, by passing over the first batches or from a state of its own.
    resumes: bool = False
    # It comes from accelerate's `skip_first_batches`.
    skips: bool = False
    # The epoch that accelerate's loader has, which it fails to pass through some batch samplers.
    epoch: int = 0
    # How many indices accelerate's loader reads in order to deliver its first batch.
    peek: int = 0
    # A trainer is in charge, and names every epoch.
    names_epochs: bool = False
    # A StatefulDataLoader is loading its state.
    restoring: bool = False
    # The loader will throw this pass away unread.
    discards: bool = False
    # The loader will pass over some batches, to get from its last snapshot to its state.
    replays: bool = False
    # Into how many parts the loaders divide the indices among processes.
    parts: list[int] = field(default_factory=list)
    # Lightning has put a DistributedSampler of its own around the sampler.
    wrapped: bool = False
    # For a loader that fetches ahead: whether it now holds batches that the loop has not had.
    holds_batches: Callable[[], bool] | None = None
    # Lightning starts its loader, which it does before it names the epoch.
    starting: Resume | None = None
    # Lightning wants the first batch of an epoch.
    wants_first: bool = False
    # Lightning names an epoch.
    naming: bool = False
    # It is the first that it names after a checkpoint.
    naming_after: Resume | None = None
    # Lightning has saved and restored the loader's place.
    restores_loader: bool = False
    # Lightning will stop after a number of epochs.
    limits_epochs: bool = False
    # The (num_replicas, rank) with which Lightning would divide a sampler.
    share: tuple[int, int] | None = None
    # A library on the stack that lacks a name which is read here, so that some facts are missing.
    unrecognised: str | None = None


def read_stack() -> Callers:
    found = Callers()
    for (_, called, _), (module, function, frame) in itertools.pairwise(_frames()):
        try:
            if module.startswith("accelerate.") and "iter" in function:
                _accelerate(found, called, frame.f_locals["self"])
            elif module == _STATEFUL:
                _stateful_loader(found, function, frame.f_locals)
            elif module.startswith("lightning."):
                _lightning(found, (module, function), called, frame)
            elif (module, function) == ("torch.utils.data.dataloader", "_try_put_index"):
                found.holds_batches = _while_alive(
                    frame.f_locals["self"], lambda workers: workers._rcvd_idx < workers._send_idx
                )
            elif module == "transformers.trainer":
                found.names_epochs = True
        except (AttributeError, KeyError):
            found.unrecognised = module.partition(".")[0]
    return found


def _frames() -> Iterator[tuple[str, str, FrameType]]:
    """(module, function, frame), outwards. A sampler inside a dataset is not the loader's."""
    for frame in frames():
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("torch.utils.data._utils") or frame.f_code.co_name == "_worker_loop":
            return
        module = module.replace("pytorch_lightning", "lightning.pytorch")
        yield module.replace("lightning_fabric", "lightning.fabric"), frame.f_code.co_name, frame


def _while_alive(loader: Any, question: Callable[[Any], bool]) -> Callable[[], bool]:
    """A strong reference would keep the workers running."""
    question(loader)  # An unknown name must fail now, and not in the middle of saving.
    reference = weakref.ref(loader)
    return lambda: (alive := reference()) is not None and question(alive)


def _accelerate(found: Callers, called: str, owner: Any) -> None:
    """`owner` is an object of accelerate's that is being iterated over."""
    kinds = {kind.__name__ for kind in type(owner).__mro__}
    found.counts |= called == "set_epoch"
    if not kinds & (_LOADERS | _WRAPPERS):
        found.unrecognised = "accelerate"
    elif "BatchSamplerShard" in kinds:
        found.parts.append(owner.num_processes)
    elif kinds & _LOADERS:
        loader, found.epoch = owner.base_dataloader, owner.iteration
        found.holds_batches = _while_alive(owner, lambda owner: not owner.end_of_dataloader)
        if "DataLoaderDispatcher" in kinds:
            found.parts.append(owner.state.num_processes)
        for batches in (loader.batch_sampler, loader.sampler):
            if type(batches).__name__ == "SkipBatchSampler" and batches.skip_batches:
                found.resumes = found.skips = True
        if owner.use_stateful_dataloader:
            found.resumes |= loader.next_iter_state is not None
            found.begun = loader._initial_iter_for_state_dict and loader.num_workers > 0
        fetched = 2 + loader.num_workers * (loader.prefetch_factor or 0)
        if "DataLoaderShard" in kinds:  # A dispatcher's total_batch_size raises for most datasets.
            with contextlib.suppress(TypeError):  # A batch sampler need not have a size.
                found.peek = fetched * owner.total_batch_size


def _stateful_loader(found: Callers, function: str, local: dict[str, Any]) -> None:
    if function == "_next_index":
        reader = local["self"]
        if reader._sampler_iter_yielded and not hasattr(reader._sampler_iter, "load_state_dict"):
            found.resumes = True
    elif function == "__init__" and (state := local.get("next_iter_state")):
        found.restoring, found.discards = True, state["_iterator_finished"]
        found.replays = state.get("_steps_since_snapshot", 0) > 0  # Only workers take snapshots.


def _lightning(found: Callers, place: tuple[str, str], called: str, frame: FrameType) -> None:
    if place == ("lightning.fabric.wrappers", "__iter__"):
        found.counts = called == "_set_sampler_epoch"
    elif place == ("lightning.fabric.utilities.distributed", "__iter__"):
        found.wrapped = True
        found.parts.append(frame.f_locals["self"].num_replicas)
    elif place == ("lightning.fabric.utilities.distributed", "set_epoch"):
        found.wrapped = True
    elif place == (_FIT_LOOP, "setup_data") and called == "__iter__":
        found.starting = _resume(frame.f_locals["self"])
        found.wants_first = found.starting is not None and found.starting.is_fresh
    elif place == ("lightning.pytorch.loops.training_epoch_loop", "advance"):
        batches = frame.f_locals["self"].batch_progress.current
        found.wants_first = called == "__next__" and not batches.ready
    elif place == (_FIT_LOOP, "on_advance_start") and called == "_set_sampler_epoch":
        found.naming = True
        found.naming_after = _resume(frame.f_locals["self"])
        found.restores_loader = hasattr(frame.f_locals["dl"], "load_state_dict")
        trainer = frame.f_locals["self"].trainer
        found.limits_epochs = trainer.max_epochs not in (None, -1)
        share = trainer.distributed_sampler_kwargs
        if share and trainer._accelerator_connector.use_distributed_sampler:
            found.share = share["num_replicas"], share["rank"]


def _resume(loop: Any) -> Resume | None:
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not batches.total.ready or not (loop.restarting or loop.is_resuming):
        return None
    if not loop.restarting or not batches.current.ready:
        return Resume(epochs.processed)
    interrupted = batches.current.processed < batches.current.ready
    if interrupted or not batches.is_last_batch:
        return Resume(epochs.processed, midway=True, interrupted=interrupted)
    if batches.current.completed < batches.current.ready:  # Saved in on_train_batch_end.
        return Resume(max(epochs.started, epochs.processed))
    return Resume(epochs.processed, idle_after=epochs.started - 1)


_FETCHERS = [f"torch.utils.data._utils.fetch:_{kind}DatasetFetcher" for kind in ("Map", "Iterable")]


@needs("a trace", *_FETCHERS)
def fetchers() -> list[Any]:
    """The classes whose method `fetch` makes a DataLoader's batch, in a worker or not."""
    return [private(name, "a trace") for name in _FETCHERS]
