"""The recipes in docs/data.md, and the sampler under the real libraries' loaders."""

import functools
import gc
import itertools
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

import fastnoise
from fastnoise.data import RandomSampler
from tests.test_data import FORK, flat, refused, stored
from tests.test_docs import ROOT, blocks

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore", "error:fastnoise")
page = {}
exec("\n".join(blocks(ROOT / "docs/data.md", "py")), page)
recipes = SimpleNamespace(**page)

N, EPOCHS = 14, 3
ITEMS = [{"item": index} for index in range(N)]
PLAIN, BUSY = {"batch_size": 4}, {"batch_size": 4, "drop_last": True, "num_workers": 1}
loaders = pytest.mark.parametrize("options", [PLAIN, BUSY], ids=["plain", "drop_last, workers"])


def order(epoch):
    sampler = RandomSampler(ITEMS, seed=recipes.SEED)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.fixture(autouse=True)
def leave_no_trace():
    environment = dict(os.environ)
    gc.freeze()  # The libraries collect garbage at every start, which takes most of a short run.
    with torch.random.fork_rng(devices=[]):
        yield
    gc.unfreeze()
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(autouse=True, scope="module")
def installed():
    fastnoise.install()
    yield
    fastnoise.uninstall()


class Model(torch.nn.Module):
    """Draws by fastnoise's function, by torch's and in dropout. Notes what it is given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))
        self.batches, self.noise = [], []

    def forward(self, item):
        zeros = torch.zeros(len(item), 8)
        noise = fastnoise.randn_like(zeros), torch.randn_like(zeros)
        self.batches.append(item.tolist())
        self.noise += [each[0, 0].item() for each in noise]
        x = torch.nn.functional.dropout(item[:, None] + sum(noise))
        return {"loss": (x * self.weight).sin().mean()}


# Each of these trains a new Model, saves after every step, and resumes from `step` if it is given.


def with_transformers(folder, options, step=None, accumulate=1, kind=recipes.Trainer):
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=options["batch_size"],
        gradient_accumulation_steps=accumulate,
        dataloader_drop_last=options.get("drop_last", False),
        dataloader_num_workers=options.get("num_workers", 0),
        save_strategy="no" if step else "steps",
        save_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = kind(model := Model(), arguments, train_dataset=ITEMS)
    trainer.train(resume_from_checkpoint=step and f"{folder}/checkpoint-{step}")
    return model


class Save(lightning.Callback):
    """At every hook in which Lightning's own ModelCheckpoint saves."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"{self.folder}/{trainer.global_step}")

    def on_validation_end(self, trainer, _):
        trainer.save_checkpoint(f"{self.folder}/{trainer.global_step} validated")

    def on_train_epoch_end(self, trainer, _):
        trainer.save_checkpoint(f"{self.folder}/{trainer.global_step} ended")


def with_lightning(folder, options, step=None, module=recipes.Module, save=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"max_epochs": EPOCHS, "num_sanity_val_steps": 0, **quiet, **settings}
    if torch.distributed.is_initialized():
        settings |= {"devices": 2, "strategy": "ddp"}
    callbacks = [Save(folder)] if save or not step else []
    trainer = lightning.Trainer(
        accelerator="cpu", enable_checkpointing=False, callbacks=callbacks, **settings
    )
    trainer.fit(module(model := Model(), ITEMS, **options), ckpt_path=step and f"{folder}/{step}")
    if callbacks:
        trainer.save_checkpoint(f"{folder}/{trainer.global_step} returned")
    return model


def with_accelerate(folder, options, step=None):
    saving = {"folder": folder, "save_every": 1000 if step else 1}
    accelerator, resume = accelerate.Accelerator(cpu=True), step and f"{folder}/{step}"
    recipes.train(
        accelerator, model := Model(), ITEMS, epochs=EPOCHS, resume=resume, **saving, **options
    )
    accelerator.wait_for_everyone()
    return model


RECIPES = [with_transformers, with_lightning, with_accelerate]


def assert_goes_on(resumed, unbroken, batches_done):
    assert resumed.batches == unbroken.batches[batches_done:]
    assert resumed.noise == unbroken.noise[2 * batches_done :]
    assert torch.equal(resumed.weight, unbroken.weight)


def assert_resumes(run, folder, options, stops=((0, 1), (1, 0), (1, 1), (2, 0))):
    """A stop is a number of whole epochs, and of batches after those."""
    unbroken = run(folder, options)
    length = len(unbroken.batches) // EPOCHS
    assert len(set(unbroken.noise)) == len(unbroken.noise)
    for epochs, batches in stops:
        step = epochs * length + batches
        assert_goes_on(run(folder, options, step), unbroken, step)
    return unbroken


@loaders
@pytest.mark.parametrize("run", RECIPES)
def test_a_recipe_resumes_exactly(run, options, tmp_path):
    unbroken = assert_resumes(run, tmp_path, options)
    kept = N - N % 4 if options.get("drop_last") else N
    assert flat(unbroken.batches) == flat(order(epoch)[:kept] for epoch in range(EPOCHS))


@pytest.mark.parametrize(
    ("run", "setting", "step", "batches_done"),
    [
        (with_transformers, {"accumulate": 2}, 3, 6),
        (with_lightning, {"accumulate_grad_batches": 2}, "4 ended", 8),
    ],
)
def test_a_recipe_accumulates_gradients(run, setting, step, batches_done, tmp_path):
    unbroken = run(tmp_path, PLAIN, **setting)
    assert len(set(unbroken.noise)) == len(unbroken.noise)
    assert_goes_on(run(tmp_path, PLAIN, step, **setting), unbroken, batches_done)


def test_transformers_resumes_exactly_with_no_recipe(tmp_path):
    run = functools.partial(with_transformers, kind=transformers.Trainer)
    assert_resumes(run, tmp_path, PLAIN, [(1, 0), (1, 1)])


# Lightning


def module_with(make_loader):
    class Module(recipes.Module):
        def train_dataloader(self):
            return make_loader(RandomSampler(ITEMS, seed=recipes.SEED), **self.options)

    return Module


def loader_of(kind):
    return module_with(lambda sampler, **options: kind(ITEMS, sampler=sampler, **options))


class Validated(recipes.Module):
    def val_dataloader(self):
        return DataLoader([0])

    def validation_step(self, batch):
        pass


@loaders
def test_lightning_resumes_from_every_hook(options, tmp_path):
    limit = {} if options is BUSY else {"max_epochs": -1, "max_steps": 9}
    settings = {"module": Validated, "val_check_interval": 1, "limit_train_batches": 3, **limit}
    unbroken = with_lightning(tmp_path, options, **settings)
    for step, hook in [(3, " ended"), (4, " validated"), (6, " validated"), (6, "")]:
        resumed = with_lightning(tmp_path, options, f"{step}{hook}", **settings)
        assert_goes_on(resumed, unbroken, step)


@loaders
def test_lightning_goes_on_from_runs_that_max_steps_stopped(options, tmp_path):
    """Lightning counts the unfinished epoch as done, and still finishes it under the next name."""
    unbroken = with_lightning(tmp_path / "whole", options, max_epochs=-1, max_steps=14)
    with_lightning(tmp_path, options, max_epochs=-1, max_steps=2)
    second = with_lightning(tmp_path, options, "2 ended", save=True, max_epochs=-1, max_steps=12)
    assert second.batches == unbroken.batches[2:12]
    for step, name in [
        (7, "7"),
        (12, "12"),
        (12, "12 ended"),
        (2, "2 returned"),
        (12, "12 returned"),
    ]:
        resumed = with_lightning(tmp_path, options, name, max_epochs=-1, max_steps=14)
        assert_goes_on(resumed, unbroken, step)


@loaders
def test_lightning_with_a_plain_loader(options, tmp_path):
    """Its workers begin to read before Lightning names the epoch."""
    plain, length = loader_of(DataLoader), 3 if options is BUSY else 4
    unbroken = with_lightning(tmp_path, options, module=plain)
    for hook, limit in [("", {}), (" ended", {}), (" ended", by_steps(EPOCHS * length))]:
        resumed = with_lightning(tmp_path, options, f"{length}{hook}", plain, **limit)
        assert_goes_on(resumed, unbroken, length)
    with refused("middle of an epoch.*StatefulDataLoader"):
        with_lightning(tmp_path, options, length + 1, plain)
    # A run that has reached its end already loses nothing.
    assert not with_lightning(tmp_path, options, length + 1, plain, max_steps=length + 1).batches

    def placed(marks, sampler, **options):  # The way out that the error names.
        sampler.load_state_dict(sampler.state_dict() | {"epoch": 1, "position": 4} | marks)
        return DataLoader(ITEMS, sampler=sampler, **options)

    resumed = with_lightning(
        tmp_path, options, length + 1, module_with(functools.partial(placed, {}))
    )
    assert_goes_on(resumed, unbroken, length + 1)
    with refused("fetched ahead"):
        ahead = module_with(functools.partial(placed, {"read_ahead": True}))
        with_lightning(tmp_path, options, length + 1, ahead)


def test_lightning_refuses_a_checkpoint_without_the_loaders_state(tmp_path):
    with_lightning(tmp_path, PLAIN, module=loader_of(DataLoader), max_steps=1)
    with refused("has not restored the loader's place"):
        with_lightning(tmp_path, PLAIN, 1)


def test_lightning_refuses_a_loader_that_it_started_before_reading_the_checkpoint(tmp_path):
    class Estimating(recipes.Module):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    unbroken = with_lightning(tmp_path, PLAIN, module=Estimating)
    assert_goes_on(with_lightning(tmp_path, PLAIN, "4 ended", Estimating), unbroken, 4)
    for options, step in [(PLAIN, 5), ({**PLAIN, "num_workers": 1}, "4 ended")]:
        with refused("estimated_stepping_batches"):
            with_lightning(tmp_path, options, step, Estimating)


def by_steps(steps, **settings):
    return {"max_epochs": -1, "max_steps": steps, **settings}


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("name", ["4 ended", "4 returned"])
def test_lightning_goes_on_with_a_new_sampler_for_each_epoch(kind, name, tmp_path):
    settings = {"module": loader_of(kind), "reload_dataloaders_every_n_epochs": 1}
    with_lightning(tmp_path, PLAIN, **by_steps(4, **settings))
    resumed = with_lightning(tmp_path, PLAIN, name, **by_steps(12, **settings))
    assert flat(resumed.batches) == order(1) + order(2)


def test_lightning_repeats_no_order_at_a_plain_loaders_second_resume(tmp_path):
    module = type("Module", (loader_of(DataLoader), Validated), {})
    with_lightning(tmp_path, PLAIN, module=module, **by_steps(4))
    with_lightning(tmp_path, PLAIN, 4, module, save=True, **by_steps(12))
    for name in ("12", "12 validated", "12 ended", "12 returned"):
        resumed = with_lightning(tmp_path, PLAIN, name, module, **by_steps(16))
        assert flat(resumed.batches) == order(3), name


@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_epochs": -1, "max_steps": 16}], ids=str)
def test_lightning_resumes_again_after_resuming_from_a_last_batch(limit, tmp_path):
    """From then on, Lightning's counters no longer show that an epoch is under way."""
    unbroken = with_lightning(tmp_path, PLAIN, **limit)
    with_lightning(tmp_path, PLAIN, 4, save=True, **limit)
    assert_goes_on(with_lightning(tmp_path, PLAIN, 8, save=True, **limit), unbroken, 8)
    assert_goes_on(with_lightning(tmp_path, PLAIN, 12, **limit), unbroken, 12)
    if "max_steps" in limit:
        assert_goes_on(with_lightning(tmp_path, PLAIN, 5, **limit), unbroken, 5)
    else:
        with refused("set max_steps"):
            with_lightning(tmp_path, PLAIN, 5, **limit)


def test_lightning_with_a_loader_that_passes_over_batches(tmp_path):
    hidden = module_with(
        lambda sampler: StatefulDataLoader(ITEMS, batch_sampler=BatchSampler(sampler, 4, False))
    )
    unbroken = with_lightning(tmp_path, {}, module=hidden)
    assert_goes_on(with_lightning(tmp_path, {}, 5, hidden), unbroken, 5)
    with refused("max_steps alone"):  # The loader skips all of epoch 1.
        with_lightning(tmp_path, {}, 4, hidden)
    assert flat(with_lightning(tmp_path, {}, 4, hidden, **by_steps(8)).batches) == order(2)
    with_lightning(tmp_path, {}, module=hidden, max_steps=1)
    resumed = with_lightning(tmp_path, {}, "1 ended", hidden, max_epochs=-1, max_steps=12)
    assert_goes_on(resumed, unbroken, 1)
    # A second resume finds the order of the epoch that the first has left unfinished.
    with_lightning(tmp_path, {}, module=hidden, max_steps=4)
    second = with_lightning(tmp_path, {}, "4 returned", hidden, save=True, **by_steps(8))
    assert with_lightning(tmp_path, {}, 5, hidden, **by_steps(8)).batches == second.batches[1:]

    options = {**BUSY, "snapshot_every_n_steps": 2}
    unbroken = with_lightning(tmp_path, options, max_steps=4)
    with refused("max_steps alone"):
        with_lightning(tmp_path, options, 3)
    assert_goes_on(with_lightning(tmp_path, options, 3, **by_steps(4)), unbroken, 3)
    assert_goes_on(with_lightning(tmp_path, options, "3 ended", max_steps=4), unbroken, 3)


def test_lightning_resumes_a_shorter_loader_that_starts_again_within_an_epoch(tmp_path):
    class Module(recipes.Module):
        def train_dataloader(self):
            longer = StatefulDataLoader(range(4), sampler=RandomSampler(range(4), seed=0))
            return [super().train_dataloader(), longer]

        def training_step(self, batches):
            return super().training_step(batches[0])

    unbroken = with_lightning(tmp_path, BUSY, module=Module)
    for step in (4, 5):
        assert_goes_on(with_lightning(tmp_path, BUSY, step, Module), unbroken, step)


def test_lightning_gets_the_batch_of_an_interrupted_step_again(tmp_path):
    class Interrupted(recipes.Module):
        def training_step(self, batch):
            self.trainer.save_checkpoint(tmp_path / f"{self.global_step} interrupted")
            return super().training_step(batch)

    unbroken = with_lightning(tmp_path, BUSY, module=Interrupted)
    for step in (3, 4):
        resumed = with_lightning(tmp_path, BUSY, f"{step} interrupted", save=True)
        assert_goes_on(resumed, unbroken, step)
    assert_goes_on(with_lightning(tmp_path, BUSY, 6), unbroken, 6)
    with refused("middle of a step"):  # Lightning does not run an epoch's last step again.
        with_lightning(tmp_path, BUSY, "5 interrupted")


def test_lightning_is_refused_only_if_max_epochs_would_end_the_run_early(tmp_path):
    unbroken = with_lightning(tmp_path, PLAIN, max_steps=8)
    assert_goes_on(with_lightning(tmp_path, PLAIN, "4 ended", max_steps=8), unbroken, 4)
    with refused("max_steps alone"):
        with_lightning(tmp_path, PLAIN, "4 ended", max_steps=9)


def test_lightning_resumes_on_other_replicas_unless_its_count_would_lose_items(tmp_path):
    def run(step, replicas, size, **settings):
        """Trains as the first of several ranks."""
        sampler = RandomSampler(ITEMS, seed=recipes.SEED, num_replicas=replicas)
        module = module_with(lambda _: StatefulDataLoader(ITEMS, size, sampler=sampler))
        settings |= {"max_epochs": -1, "max_steps": settings.get("max_steps", 6)}
        return flat(with_lightning(tmp_path, {}, step, module, **settings).batches)

    run(None, 2, 3, max_steps=3)
    assert run(1, 3, 2) == [*order(0)[6::3], *order(1)[::3]]
    assert run(3, 1, 6) == order(1)
    assert run(2, 1, 2, max_steps=10) == order(0)[12:] + order(1)  # A smaller global batch.
    with refused("old count of batches"):
        run(1, 3, 3)
    with refused("an epoch now has more batches"):
        run(3, 1, 3)
    run(None, 2, 3, max_steps=1)
    with refused("does not show how many items"):
        run("1 returned", 1, 6)


def test_fabric_counts_on_from_a_loaded_state():
    def start():
        loader = StatefulDataLoader(range(N), 4, sampler=RandomSampler(ITEMS, seed=0))
        return loader, lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)

    loader, unbroken = start()
    assert flat(unbroken) == order(0)
    next(iter(unbroken))
    state = stored(loader.state_dict())
    loader, resumed = start()
    loader.load_state_dict(state)
    assert [flat(resumed), flat(resumed)] == [order(1)[4:], order(2)]


# accelerate


def prepared(kind=DataLoader, stateful=False, workers=0, **options):
    sampler = RandomSampler(ITEMS, seed=0, **options.pop("replicas", {}))
    context = {"num_workers": workers, "multiprocessing_context": FORK} if workers else {}
    accelerate.PartialState(cpu=True)
    return sampler, accelerate.data_loader.prepare_data_loader(
        kind(range(N), 4, sampler=sampler, **context), use_stateful_dataloader=stateful, **options
    )


def test_accelerate_keeps_its_own_count_in_a_run_that_never_resumes():
    _, loader = prepared()
    next(iter(loader))
    assert [flat(loader), flat(loader)] == [order(0), order(1)]
    loader.set_epoch(7)
    assert [flat(loader), flat(loader)] == [order(7), order(8)]


def test_accelerate_counts_on_from_a_registered_sampler(tmp_path):
    def start():
        accelerator, (sampler, loader) = accelerate.Accelerator(cpu=True), prepared()
        accelerator.register_for_checkpointing(sampler)
        return accelerator, loader

    accelerator, unbroken = start()
    list(unbroken)
    for step, _ in enumerate(unbroken, start=1):
        accelerator.save_state(tmp_path / str(step))
    for step in (1, 2, 3, 4):  # At 3 the sampler has given out its whole epoch, but the loop not.
        accelerator, resumed = start()
        accelerator.load_state(tmp_path / str(step))
        if step < 4:
            with refused("fetched ahead"):
                next(iter(resumed))
            resumed.set_epoch(1)
            assert flat(accelerate.skip_first_batches(resumed, step)) == order(1)[4 * step :]
    next(iter(resumed))
    assert [flat(resumed), flat(resumed)] == [order(2), order(3)]


@pytest.mark.parametrize("library", ["accelerate", "Fabric"])
@pytest.mark.parametrize("first", [0, 1])
def test_the_samplers_set_epoch_wins_over_the_loaders_count(library, first):
    """A loop from 0 keeps the orders of release 1.0.0, which followed the count."""
    sampler, loader = prepared()
    if library == "Fabric":
        loader = DataLoader(range(N), 4, sampler=sampler)
        loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    for epoch in (first, first + 1, 5):
        sampler.set_epoch(epoch)
        assert flat(loader) == order(epoch)
    assert flat(loader) == order(6)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("named", ["before", "after"])
def test_skip_first_batches_is_one_epoch(processes, named):
    """With two processes, set_epoch on the new loader does not reach the sampler."""
    options = {"num_processes": processes, "process_index": 0}
    _, unbroken = prepared(**options)
    epochs = [[batch.tolist() for batch in unbroken] for _ in range(4)]
    _, loader = prepared(**options)
    if named == "before":
        loader.set_epoch(1)
    rest = accelerate.skip_first_batches(loader, 1)
    if named == "after":
        rest.set_epoch(1)
    assert flat(rest) == flat(epochs[1][1:])
    assert [flat(loader), flat(loader)] == [flat(epochs[2]), flat(epochs[3])]


def test_accelerates_epoch_reaches_a_sampler_that_yields_batches():
    batches = BatchSampler(RandomSampler(ITEMS, seed=0), 7, False)
    accelerate.PartialState(cpu=True)
    loader = accelerate.data_loader.prepare_data_loader(
        DataLoader(torch.arange(N), None, sampler=batches), num_processes=2, process_index=0
    )
    loader.set_epoch(3)
    assert [flat(loader), flat(loader)] == [order(3)[:7], order(4)[:7]]


def test_skip_first_batches_without_an_epoch_is_refused():
    with refused("nothing has told the sampler in which epoch"):
        next(iter(accelerate.skip_first_batches(prepared()[1], 1)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_accelerates_stateful_loader(kind, workers):
    """Given a plain DataLoader, it hides the sampler inside torch's BatchSampler."""
    _, unbroken = prepared(kind, True, workers)
    saves = [stored(unbroken.state_dict()) for _ in range(2) for _ in unbroken]
    for step, named in itertools.product([5, 8], [False, True]):
        _, resumed = prepared(kind, True, workers)
        resumed.load_state_dict(saves[step - 1])
        if named:
            resumed.set_epoch(step // 4)
        if named or kind is StatefulDataLoader:
            expected = [order(step // 4)[4 * (step % 4) :], order(step // 4 + 1)]
            assert [flat(resumed), flat(resumed)] == expected, (step, named)
        else:
            with refused("nothing has told the sampler in which epoch"):
                next(iter(resumed))


def test_an_epoch_chosen_after_the_workers_began_is_refused():
    _, loader = prepared(stateful=True, workers=1)
    loader.set_epoch(3)
    with refused("on epoch 0 .* epoch 3 was chosen too late"):
        next(iter(loader))


def two_ranks(length, **options):
    accelerate.PartialState(cpu=True)
    return [
        accelerate.data_loader.prepare_data_loader(
            DataLoader(range(length), 2, sampler=RandomSampler(range(length), seed=0)),
            num_processes=2,
            process_index=rank,
            **options,
        )
        for rank in range(2)
    ]


@pytest.mark.parametrize("options", [{}, {"split_batches": True}, {"even_batches": False}], ids=str)
@pytest.mark.parametrize("looks", [[1], [3], [1, 1], [5, 1, 8]], ids=str)
@pytest.mark.parametrize("length", [61, 64])
def test_looks_by_one_of_accelerates_processes_lose_nothing(length, looks, options):
    (first, second), (undisturbed, _) = two_ranks(length, **options), two_ranks(length, **options)
    for batches in looks:
        list(itertools.islice(first, batches))
    seen, expected = flat(first), flat(undisturbed)
    assert set(seen + flat(second)) == set(range(length))
    assert len(seen) == len(expected)
    assert (seen == expected) == (looks == [1])
    seen = []
    for batch in first:  # Looks in the middle of an epoch change nothing.
        seen += batch.tolist()
        if len(seen) in (4, 8):
            list(itertools.islice(first, 3))
    assert [seen, flat(first)] == [flat(undisturbed), flat(undisturbed)]


def test_accelerates_processes_see_everything_in_passes_that_they_leave_early():
    ranks = two_ranks(30)
    passes = [flat(flat(itertools.islice(each, 3)) for each in ranks) for _ in range(20)]
    assert {len(set(items)) for items in passes} == {12}
    assert len({frozenset(items) for items in passes}) == 20
    assert set(flat(passes)) == set(range(30))


def test_skip_first_batches_finishes_a_pass_that_was_left_early():
    (loader, _), (unbroken, _) = two_ranks(30), two_ranks(30)
    loader.set_epoch(0)
    seen = flat(itertools.islice(loader, 3)) + flat(accelerate.skip_first_batches(loader, 3))
    assert [seen, flat(loader)] == [flat(unbroken), flat(unbroken)]


@pytest.mark.parametrize("options", [{}, {"dispatch_batches": True, "put_on_device": True}])
def test_a_pass_that_leaves_accelerates_loop_early_is_an_epoch(options):
    _, loader = prepared(**options)
    for epoch, batches in [(0, 1), (0, 2), (1, 2), (2, 4), (3, 2)]:  # The first is only a peek.
        assert flat(itertools.islice(loader, batches)) == order(epoch)[: 4 * batches]
    _, loader = prepared(**options)
    assert [flat([next(iter(loader))]) for _ in range(4)] == [order(e)[:4] for e in (0, 0, 1, 2)]


def test_a_newly_prepared_loader_repeats_no_order():
    loader = DataLoader(range(N), 4, sampler=RandomSampler(ITEMS, seed=0))
    list(loader)  # Training begins at epoch 0 all the same.
    passes = [flat(accelerate.Accelerator(cpu=True).prepare(loader)) for _ in range(3)]
    assert passes == [order(0), order(1), order(2)]


@pytest.mark.parametrize("split_batches", [False, True])
def test_dividing_twice_is_refused(split_batches):
    options = {"process_index": 1, "split_batches": split_batches}
    for processes in (2, 4):
        replicas = {"num_replicas": 2, "rank": 1}
        _, loader = prepared(replicas=replicas, num_processes=processes, **options)
        with refused("leave out num_replicas and rank"):
            next(iter(loader))
    options["num_processes"] = 2
    # One of three separate jobs, each with two processes.
    _, loader = prepared(replicas={"num_replicas": 3, "rank": 1}, **options)
    assert set(flat(loader)) < set(order(0)[1::3])


def test_a_sampler_inside_a_dataset_is_not_the_loaders():
    class Dataset(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return next(iter(RandomSampler(ITEMS, seed=0)))

    accelerate.PartialState(cpu=True)
    loader = accelerate.data_loader.prepare_data_loader(DataLoader(Dataset()))
    loader.set_epoch(3)
    assert flat(accelerate.skip_first_batches(loader, 1)) == order(0)[:1]


# Two processes


def from_both_ranks(value):
    values = [None, None]
    torch.distributed.all_gather_object(values, value)
    return values


def assert_sees_everything(model):
    first, second = from_both_ranks(model.batches)
    length = len(first) // EPOCHS
    for start in range(0, len(first), length):
        seen = flat(first[start : start + length] + second[start : start + length])
        assert set(seen) == set(range(N))


def one_rank(rank, folder, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    store = torch.distributed.FileStore(f"{folder}/store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "fastnoise")
    fastnoise.install()
    for run in RECIPES:
        unbroken = assert_resumes(run, Path(folder, run.__name__), PLAIN, [(0, 1), (1, 1)])
        assert_sees_everything(unbroken)
        if run is not with_transformers:  # It gives every rank the same seed.
            assert not set.intersection(*map(set, from_both_ranks(unbroken.noise)))
        assert_resumes(run, Path(folder, run.__name__, "busy"), {**BUSY, "batch_size": 3}, [(2, 0)])

    # Lightning itself divides a sampler that has no replicas.
    wrapped = loader_of(DataLoader)
    unbroken = with_lightning(folder, PLAIN, module=wrapped)
    assert_sees_everything(unbroken)
    assert len(flat(unbroken.batches)) == EPOCHS * N // 2
    assert_goes_on(with_lightning(folder, PLAIN, "2 ended", wrapped), unbroken, 2)
    workers = {**PLAIN, "num_workers": 1}
    assert_goes_on(with_lightning(folder, workers, "2 ended", wrapped), unbroken, 2)
    # With max_steps and no validation, Lightning would train on one more batch of a finished epoch.
    for options, step in [(PLAIN, 3), (PLAIN, "2 ended"), (workers, "2 ended")]:
        with refused("pass num_replicas"):
            with_lightning(folder, options, step, wrapped, **by_steps(6))
    validated = type("Module", (wrapped, Validated), {})
    with_lightning(folder, workers, module=validated, max_epochs=1)
    resumed = with_lightning(folder, workers, "2 ended", validated, **by_steps(6))
    assert_goes_on(resumed, unbroken, 2)
    wrapped = loader_of(StatefulDataLoader)
    unbroken = with_lightning(folder, workers, module=wrapped)
    assert_goes_on(with_lightning(folder, workers, "2 ended", wrapped), unbroken, 2)
    with refused("max_steps alone"):  # The loader skips all of epoch 1.
        with_lightning(folder, workers, 2, wrapped)
    assert (
        with_lightning(folder, workers, 2, wrapped, **by_steps(4)).batches == unbroken.batches[4:]
    )

    def with_replicas(num_replicas, rank):
        sampler = RandomSampler(ITEMS, seed=0, num_replicas=num_replicas, rank=rank)
        module = module_with(lambda _: DataLoader(ITEMS, sampler=sampler))
        return flat(with_lightning(folder, {}, module=module, max_epochs=1).batches)

    assert with_replicas(2, 1 - rank) == order(0)[1 - rank :: 2]
    with refused(r"processes have rank=\[0, 0\]"):
        with_replicas(2, 0)
    with refused("divides that share again"):
        with_replicas(7, rank)
    # One of seven separate jobs, whose share Lightning still divides.
    assert sorted(flat(from_both_ranks(with_replicas(7, 3)))) == sorted(order(0)[3::7])

    _, loader = prepared()
    if rank == 0:
        list(itertools.islice(loader, 2))
    for _ in range(2):
        assert set(flat(from_both_ranks(flat(loader)))) == set(range(N))

    replicas = {"num_replicas": 2, "rank": rank}
    for dispatch in (False, True):
        _, loader = prepared(replicas=replicas, dispatch_batches=dispatch, put_on_device=True)
        with refused("leave out num_replicas"):
            next(iter(loader))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and the loopback's name")
def test_two_processes(tmp_path):
    """A new interpreter imports the libraries once, and forks both ranks."""
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = str(ROOT / "tools")
    command = [sys.executable, "-m", "tests.test_trainers", tmp_path]
    subprocess.run(command, check=True, timeout=300, cwd=ROOT, env=os.environ | environment)
    # Each recipe goes on in one process from where two have stopped, with the same global batch.
    for run in RECIPES:
        resumed = run(tmp_path / run.__name__, {"batch_size": 8}, 3)
        assert resumed.batches == [order(1)[8:], order(2)[:8], order(2)[8:]], run


if __name__ == "__main__":
    gc.freeze()
    # The ranks meet through a file. The libraries want a port named, but never open it.
    torch.multiprocessing.start_processes(one_rank, (sys.argv[1], "1"), 2, start_method="fork")


@pytest.mark.parametrize("change", ["class", "attribute"])
def test_a_loader_that_accelerate_has_changed_keeps_the_epoch(change, monkeypatch, request):
    sampler = RandomSampler(ITEMS, seed=recipes.SEED)
    loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(ITEMS, 4, sampler=sampler))
    if change == "class":
        request.addfinalizer(
            functools.partial(setattr, type(loader), "__name__", "DataLoaderShard")
        )
        type(loader).__name__ = "Renamed"
    else:
        monkeypatch.setattr(type(loader), "total_batch_size", property(lambda _: _.renamed))
    sampler.set_epoch(5)
    assert [flat(batch["item"] for batch in loader) for _ in range(2)] == [order(5), order(6)]
