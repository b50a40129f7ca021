"""What the loaders and trainers that call a sampler are doing, read from the call stack.

These libraries tell a sampler nothing but `set_epoch`, and some call it too late or with the wrong
number. If a release of theirs lacks a name that is read here, the facts that depend on it keep
their defaults, which describe a plain loop.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple

from torch.utils.data import DistributedSampler

from .names import needs, private
from .stack import frames

_TORCH_LOADER = "torch.utils.data.dataloader"
_STATEFUL_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
_FIT_LOOP = "lightning.pytorch.loops.fit_loop"
_WRAPPER = "lightning.fabric.utilities.distributed"


class Resume(NamedTuple):
    """Where Lightning's Trainer goes on from a checkpoint."""

    # Lightning's number for the first epoch that it runs.
    epoch: int
    # "start": that epoch is a new one. "middle": it is the rest of an unfinished one. "end": it
    # must have no batches, because Lightning first goes through a finished one again.
    stage: Literal["start", "middle", "end"]
    # How many epochs with data came before it. `epoch` can count empty and unfinished ones too.
    data_epoch: int
    # The count of trained batches that Lightning takes over from the checkpoint's epoch.
    batches_done: int = 0
    # The checkpoint was saved during a step, whose batch the loader had given out already.
    mid_step: bool = False
    # That step was the epoch's last, which Lightning does not run again.
    drops_step: bool = False
    # At the stage "end", Lightning is sure to read the loader all the same, so that must be empty.
    reads_loader: bool = False


@dataclass
class Fit:
    """What the samplers of one run of Lightning's Trainer share, as it may replace them."""

    # How many empty or unfinished epochs the Trainer is known to have counted as whole ones.
    extra_epochs: int = 0


# For each of Lightning's fit loops, its runs by the path of the checkpoint that they began from.
_fits: weakref.WeakKeyDictionary[Any, dict[str, Fit]] = weakref.WeakKeyDictionary()


@dataclass
class Callers:
    """The facts about one call of a sampler."""

    # The loader, accelerate's or Fabric's, calls set_epoch with its own count of passes.
    sends_count: bool = False
    # The loader resumes by reading the pass from its start and throwing the first batches away.
    skips_batches: bool = False
    # Among how many processes the loader divides the sampler's indices.
    divides_among: int = 1
    # For a loader that fetches ahead: tells whether it holds batches that the loop has not had.
    holds_batches: Callable[[], bool] | None = None
    # The caller is transformers' Trainer, which always tells its loader the epoch.
    in_transformers: bool = False

    # The epoch of accelerate's loader, whose set_epoch does not get through every batch sampler.
    accelerate_epoch: int | None = None
    # How many indices accelerate's loader reads before it delivers its first batch.
    first_read: int = 0
    # How many indices make one batch for every process, if each reads the whole order by itself.
    global_batch: int = 0
    # accelerate's loader has a saved state to resume from.
    has_saved_state: bool = False
    # Its workers began this pass when the loader was prepared.
    started_early: bool = False

    # A StatefulDataLoader is loading its state.
    restoring: bool = False
    # The saved pass had ended, so the loader will drop the restored pass and start another.
    discards_pass: bool = False
    # The saved sampler is from an earlier snapshot, so the loader will skip the batches since then.
    replays_batches: bool = False
    # The restoring loader's batch size, if it cuts the sampler's indices straight into batches.
    batch_size: int | None = None
    # How many batches of the pass that loader had read when the sampler was saved.
    batches_read: int = 0

    # Lightning starts its loader. It does so before it calls set_epoch for its first epoch.
    lightning_starts_loader: bool = False
    # Lightning calls set_epoch.
    lightning_sets_epoch: bool = False
    # Set in both of those calls, if the epoch is the first after a checkpoint.
    resume: Resume | None = None
    # Set in both of those calls.
    fit: Fit = field(default_factory=Fit)
    # The loader saves and restores its place by code of the user's own.
    has_custom_state: bool = False
    # Lightning's count of completed epochs, if its StatefulDataLoader cannot save the sampler.
    completed_epochs: int | None = None
    # How many batches Lightning now runs in an epoch, or 0 if it does not know.
    epoch_batches: int = 0
    # How many epochs Lightning can count in vain before max_epochs cuts the run short.
    spare_epochs: float = math.inf
    # Lightning is in charge of dividing the data among several processes.
    lightning_divides: bool = False
    # The sampler that Lightning or Fabric has put around this one, to shuffle and divide it.
    wrapper: DistributedSampler[int] | None = None


def read_stack(sampler: object) -> Callers:
    found = Callers()
    for (_, callee, _), (module, function, frame) in itertools.pairwise(_frames()):
        with contextlib.suppress(AttributeError, KeyError):
            if module.startswith("accelerate.") and "iter" in function:
                found.sends_count |= callee == "set_epoch"
                _read_accelerate(found, frame.f_locals["self"])
            elif module in (_TORCH_LOADER, _STATEFUL_LOADER) and function == "_try_put_index":
                found.holds_batches = _weak_query(
                    frame.f_locals["self"], lambda workers: workers._rcvd_idx < workers._send_idx
                )
            elif module == _STATEFUL_LOADER:
                _read_torchdata(found, function, frame.f_locals, sampler)
            elif module.startswith("lightning."):
                _read_lightning(found, (module, function), callee, frame)
            elif module == "transformers.trainer":
                found.in_transformers = True
    return found


def _frames() -> Iterator[tuple[str, str, FrameType]]:
    """(module, function, frame) for each caller, from the innermost.

    It stops at a loader's call of its dataset: a sampler inside a dataset is not that loader's.
    """
    for frame in frames():
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("torch.utils.data._utils") or frame.f_code.co_name == "_worker_loop":
            return
        module = module.replace("pytorch_lightning", "lightning.pytorch")
        yield module.replace("lightning_fabric", "lightning.fabric"), frame.f_code.co_name, frame


def _weak_query(loader: Any, query: Callable[[Any], bool]) -> Callable[[], bool]:
    """Binds `query` to `loader` without keeping the loader, and so its workers, alive."""
    query(loader)  # A missing attribute must show now, and not while a checkpoint is being saved.
    reference = weakref.ref(loader)
    return lambda: (alive := reference()) is not None and query(alive)


def _read_accelerate(found: Callers, iterated: Any) -> None:
    classes = {base.__name__ for base in type(iterated).__mro__}
    if "BatchSamplerShard" in classes:
        found.divides_among *= iterated.num_processes
    if not classes & {"DataLoaderShard", "DataLoaderDispatcher"}:
        return
    dispatches = "DataLoaderDispatcher" in classes
    if dispatches:
        found.divides_among *= iterated.state.num_processes
    loader, found.accelerate_epoch = iterated.base_dataloader, iterated.iteration
    found.holds_batches = _weak_query(iterated, lambda alive: not alive.end_of_dataloader)
    for batches in (loader.batch_sampler, loader.sampler):
        if type(batches).__name__ == "SkipBatchSampler" and batches.skip_batches:
            found.skips_batches = True
    if iterated.use_stateful_dataloader:
        found.has_saved_state = loader.next_iter_state is not None
        found.started_early = loader._initial_iter_for_state_dict and loader.num_workers > 0
    # accelerate stays one batch ahead of the loop, and the workers are ahead of accelerate.
    fetched = 2 + loader.num_workers * (loader.prefetch_factor or 0)
    with contextlib.suppress(TypeError):  # A batch sampler's size can be None.
        if dispatches:  # Its total_batch_size raises for most datasets.
            found.first_read = fetched * loader.batch_sampler.batch_size * found.divides_among
        else:
            found.first_read = fetched * iterated.total_batch_size
            found.global_batch = iterated.total_batch_size if found.divides_among > 1 else 0


def _read_torchdata(found: Callers, function: str, local: dict[str, Any], sampler: object) -> None:
    if function == "_next_index":
        iterator = local["self"]
        if iterator._sampler_iter_yielded and isinstance(iterator._sampler_iter, itertools.islice):
            found.skips_batches = True
    elif function == "__init__" and (state := local.get("next_iter_state")):
        found.restoring, found.discards_pass = True, state["_iterator_finished"]
        found.replays_batches = state.get("_steps_since_snapshot", 0) > 0
        snapshot = state.get("_snapshot")  # Only a loader with workers takes snapshots.
        found.batches_read = snapshot["_snapshot_step"] if snapshot else state["_num_yielded"]
        batches = local["loader"].batch_sampler
        if batches is None and local["loader"].sampler is sampler:
            found.batch_size = 1
        elif _is_from_torchdata(batches) and batches.sampler is sampler:
            found.batch_size = batches.batch_size


def _is_from_torchdata(batch_sampler: object) -> bool:
    return type(batch_sampler).__module__.startswith("torchdata.")


def _read_lightning(found: Callers, caller: tuple[str, str], callee: str, frame: FrameType) -> None:
    if caller == ("lightning.fabric.wrappers", "__iter__"):
        found.sends_count = callee == "_set_sampler_epoch"
    elif caller in ((_WRAPPER, "__iter__"), (_WRAPPER, "set_epoch")):
        found.wrapper = wrapper = frame.f_locals["self"]
        found.divides_among *= wrapper.num_replicas
    elif caller == (_FIT_LOOP, "setup_data") and callee == "__iter__":
        loop = frame.f_locals["self"]
        found.resume, found.fit = _read_progress(loop), _current_fit(loop)
        found.lightning_starts_loader = True
    elif caller == (_FIT_LOOP, "on_advance_start") and callee == "_set_sampler_epoch":
        loop, loader = frame.f_locals["self"], frame.f_locals["dl"]
        found.resume, found.fit = _read_progress(loop), _current_fit(loop)
        found.lightning_sets_epoch = True
        is_torchdata = any(base.__module__ == _STATEFUL_LOADER for base in type(loader).__mro__)
        found.has_custom_state = hasattr(loader, "load_state_dict") and not is_torchdata
        batches = loader.batch_sampler if is_torchdata else None
        if batches is not None and not _is_from_torchdata(batches):
            found.completed_epochs = loop.epoch_progress.current.completed
        if loop.trainer.num_training_batches != math.inf:
            found.epoch_batches = loop.trainer.num_training_batches
            found.spare_epochs = _spare_epochs(loop.trainer)
        if loop.trainer.distributed_sampler_kwargs:
            found.lightning_divides = loop.trainer._accelerator_connector.use_distributed_sampler


def _current_fit(loop: Any) -> Fit:
    return _fits.setdefault(loop, {}).setdefault(str(loop.trainer.ckpt_path), Fit())


def _read_progress(loop: Any) -> Resume | None:
    """Where Lightning's fit loop resumes, or None if it does not."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not batches.total.ready or not (loop.restarting or loop.is_resuming):
        return None
    epoch, count, is_last = epochs.processed, batches.current, batches.is_last_batch
    completed = min(epochs.completed, epoch)  # A resume can count an epoch twice.
    mid_step = count.processed < count.ready
    at_batch_end = count.completed < count.processed == count.started  # In on_train_batch_end.
    if at_batch_end and is_last:
        # Lightning moves on, unless an earlier resume has upset its counters. Then it begins the
        # finished epoch again, and is given no batches for it.
        is_in_epoch = epochs.started - 1 == epoch == epochs.completed or loop.restarted_mid_epoch
        total = batches.total
        if is_in_epoch and total.ready == total.processed == total.completed + 1:
            return Resume(epochs.started, "start", epochs.started, count.processed)
        return Resume(epoch, "end", completed, reads_loader=True)
    if not count.ready or not (loop.restarting or at_batch_end or mid_step):
        return Resume(epoch, "start", epoch)
    # `completed` leaves out the checkpoint's epoch only if it was saved before that epoch's end.
    is_before_end = at_batch_end or mid_step or completed < epoch
    # A resume from an epoch's last batch leaves `started` one short for good. After that, only the
    # count of batches shows that a checkpoint is from the validation at the end of `epoch`.
    is_before_end |= is_last and batches.total.completed == (epoch + 1) * count.completed
    data_epoch = completed if is_before_end else max(epochs.started, epoch) - 1
    if is_last and not mid_step:
        return Resume(epoch, "end", data_epoch, reads_loader=not loop.trainer.enable_validation)
    return Resume(epoch, "middle", data_epoch, count.processed, mid_step, mid_step and is_last)


def _spare_epochs(trainer: Any) -> float:
    if trainer.max_epochs in (None, -1):
        return math.inf
    if trainer.max_steps == -1:
        return 0
    steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    return max(int(trainer.max_epochs) - math.ceil(trainer.max_steps / steps_per_epoch), 0)


_FETCHERS = [f"torch.utils.data._utils.fetch:_{kind}DatasetFetcher" for kind in ("Map", "Iterable")]


@needs("a trace", *_FETCHERS)
def fetchers() -> list[Any]:
    """The classes whose method `fetch` makes a DataLoader's batch, in a worker or not."""
    return [private(name, "a trace") for name in _FETCHERS]
