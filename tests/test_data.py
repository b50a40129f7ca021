"""The sampler's order and resumption, and noise drawn in DataLoader workers."""

import copy
import io
import itertools
import multiprocessing
import pickle
import random
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import fastnoise
from fastnoise.data import RandomSampler

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*set_vital"),
]
N, SEED = 10, 12345
FORK = "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"


def order(epoch, length=N):
    """The definition in docs/stream.md."""
    generator = fastnoise.Generator(SEED).child("fastnoise.data.RandomSampler", epoch)
    return fastnoise.randperm(length, generator=generator).tolist()


def sampler(**options):
    return RandomSampler(range(N), seed=SEED, **options)


def loader(kind=DataLoader, workers=0, **options):
    options = {"batch_size": 3, **options}
    if workers:
        options.update(num_workers=workers, multiprocessing_context=FORK, timeout=120)
    return kind(range(N), sampler=sampler(), **options)


def flat(batches):
    return [index for batch in batches for index in torch.as_tensor(batch).view(-1).tolist()]


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def refused(message):
    return pytest.raises(RuntimeError, match=f"^fastnoise.data.RandomSampler: .*{message}")


@pytest.fixture
def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def test_the_order_is_frozen():
    s = sampler()
    assert list(s) == [9, 4, 1, 2, 7, 5, 0, 8, 3, 6] == order(0)
    assert list(s) == [5, 0, 3, 2, 8, 7, 6, 4, 1, 9] == order(1)
    s = RandomSampler(range(N), seed=2**64 - 1)
    s.set_epoch(2**40)
    assert list(s) == [9, 0, 2, 8, 4, 7, 5, 6, 3, 1]
    indices = list(RandomSampler(range(70001), seed=SEED))
    assert indices == order(0, 70001)
    assert {type(index) for index in indices} == {int}


@pytest.mark.parametrize("length", [1, 2**15, 2**15 + 1, 2**17 + 5])
def test_the_order_is_randperms(length):
    assert list(RandomSampler(range(length), seed=SEED)) == order(0, length)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("replicas", [1, 2])
def test_memory_for_each_item(replicas):
    def resident(field):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    length = 20_000_000  # Its arrays are too large for malloc to keep when they are freed.
    unfinished = iter(RandomSampler(range(length), seed=SEED, num_replicas=replicas))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    next(unfinished)
    assert 8 < (resident("VmHWM") - before) / length < 16
    assert (resident("VmRSS") - before) * replicas / length < 5


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("position", [0, 4])
def test_an_interrupt_or_error_takes_no_epoch(error, position, monkeypatch):
    def fail(*args, **kwargs):
        raise error

    s = sampler()
    s.load_state_dict(state := {**STATE, "position": position})
    iterator = iter(s)
    with monkeypatch.context() as broken:
        broken.setattr(fastnoise.data, "randperm", fail)
        for attempt in (iterator, iter(s)):
            with pytest.raises(error):
                next(attempt)
            assert s.state_dict() == iterator.state_dict() == state
    assert [list(iterator), list(s)] == [order(1)[position:], order(2)]


def test_a_refused_pass_takes_no_epoch():
    s = sampler()
    s.load_state_dict(state := {**STATE, "read_ahead": True})
    with refused("fetched ahead"):
        next(iter(s))
    assert s.state_dict() == state


def test_nothing_around_it_matters():
    s = sampler()
    torch.nn.Linear(3, 3)
    state = torch.get_rng_state()
    with torch.device("meta"):
        indices = list(s)
    assert indices == order(0)
    for epoch, backend in enumerate(["cuda", "triton"], start=1):
        with fastnoise.use_backend(backend):
            indices = list(s)
        assert indices == order(epoch)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_patch_does_not_matter():
    generator = fastnoise.Generator(1)
    with fastnoise.patch(generator):
        indices = list(sampler())
    assert (indices, generator.offset) == (order(0), 0)


def test_set_epoch_chooses_the_next_pass_only():
    s = sampler()
    unread = iter(s)
    s.set_epoch(7)
    assert next(unread) == order(7)[0]
    s.set_epoch(3)
    assert list(unread) == order(7)[1:]
    assert [list(s), list(s)] == [order(3), order(4)]
    s.set_epoch(4)
    assert list(s) == order(4)


def test_iterators_are_independent():
    s = sampler()
    iter(s)
    first, second = iter(s), iter(s)
    assert list(zip(first, second, strict=True)) == list(zip(order(0), order(1), strict=True))
    assert list(first) == []
    assert list(s) == order(2)


def test_the_length_is_read_for_each_pass():
    items = list(range(4))
    s = RandomSampler(items, seed=SEED)
    assert list(s) == order(0, 4)
    items.append(4)
    assert (len(s), list(s)) == (5, order(1, 5))


@pytest.mark.parametrize("drop_last", [False, True])
def test_replicas_share_the_order_as_torch_does(drop_last):
    for length, replicas in itertools.product([0, 1, 2, 7, 12], [1, 3, 4, 7]):
        whole = order(0, length)
        for rank in range(replicas):
            options = {"num_replicas": replicas, "rank": rank, "drop_last": drop_last}
            ours = RandomSampler(range(length), seed=SEED, **options)
            theirs = DistributedSampler(range(length), shuffle=False, **options)
            assert (len(ours), list(ours)) == (len(theirs), [whole[i] for i in theirs])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": None},
        {"drop_last": True},
        {"workers": 2, "drop_last": True},
        {"workers": 1, "batch_size": None, "persistent_workers": True},
    ],
    ids=str,
)
def test_each_pass_is_one_epoch_however_much_is_read(options):
    batches = loader(**options)
    kept, size = 9 if options.get("drop_last") else N, batches.batch_size or 1
    assert flat(batches) == order(0)[:kept]
    # Only with workers does this read the sampler to its end.
    assert flat(itertools.islice(batches, 2)) == order(1)[: 2 * size]
    assert flat(itertools.islice(batches, len(batches))) == order(2)[:kept]
    assert flat(batches) == order(3)[:kept]


@pytest.mark.parametrize("read", [0, 4, N])
@pytest.mark.parametrize("set_epoch", [False, True])
def test_the_sampler_alone_resumes(read, set_epoch):
    s, resumed = sampler(), sampler()
    s.set_epoch(5)
    assert list(itertools.islice(s, read)) == order(5)[:read]
    resumed.set_epoch(99)  # The state comes later, so it wins.
    resumed.load_state_dict(stored(s.state_dict()))
    assert resumed.state_dict() == s.state_dict()
    epoch, position = 5 + read // N, read % N
    if set_epoch:
        resumed.set_epoch(epoch)
    assert [list(resumed), list(resumed)] == [order(epoch)[position:], order(epoch + 1)]


def test_another_epoch_starts_from_its_beginning():
    s, resumed = sampler(), sampler()
    next(iter(s))
    resumed.load_state_dict(s.state_dict())
    resumed.set_epoch(3)
    assert list(resumed) == order(3)
    s.set_epoch(8)
    resumed.load_state_dict(s.state_dict())
    assert list(resumed) == order(8)


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_state_saved_while_workers_read_ahead_is_refused_when_it_is_used(is_stateful, request):
    batches = loader(request.getfixturevalue("stateful") if is_stateful else DataLoader, workers=1)
    saves = [stored(batches.sampler.state_dict()) for _ in batches]
    # From the second on, the sampler has given out its whole epoch.
    for state in saves[:-1]:
        resumed = sampler()
        resumed.load_state_dict(state)
        with refused("fetched ahead.*StatefulDataLoader"):
            next(iter(resumed))
        resumed.set_epoch(2)
        assert list(resumed) == order(2)
    assert saves[-1] == batches.sampler.state_dict() == {**STATE, "position": 0}


def test_one_state_serves_every_rank():
    first, second = sampler(num_replicas=2), sampler(num_replicas=2, rank=1)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert list(second) == order(0)[3::2]


def train(batches, epochs, first=0):
    """Yields (the loop to resume in, indices) wherever a state may be saved."""
    for loop in range(first, 3):
        if epochs:
            batches.sampler.set_epoch(epochs[loop])
        for batch in batches:
            yield loop, flat([batch])
        yield loop + 1, []


# Each option changes the way in which the loader makes, reads and restores iterators.
@pytest.mark.parametrize("epochs", [None, (4, 9, 2)], ids=["counted", "chosen"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 5},
        {"batch_size": None},
        {"drop_last": True},
        {"workers": 2, "batch_size": 5},
        {"workers": 1, "batch_size": 4, "drop_last": True, "persistent_workers": True},
        {"workers": 1, "batch_size": 4, "snapshot_every_n_steps": 2},
        {"workers": 1, "batch_size": 5, "snapshot_every_n_steps": 100},
    ],
    ids=str,
)
def test_a_stateful_loader_resumes_exactly(stateful, options, epochs):
    unbroken, seen, saves = loader(stateful, **options), [], []
    for loop, indices in train(unbroken, epochs):
        seen.append((loop, indices))
        saves.append(stored(unbroken.state_dict()))
    kept = N - N % unbroken.batch_size if unbroken.drop_last else N
    expected = [order(epoch)[:kept] for epoch in epochs or range(3)]
    assert flat(indices for _, indices in seen) == flat(expected)

    last = len(unbroken)
    # Workers are slow to start: mid-epoch, after the last batch and after the loop, in one epoch.
    stops = [last + 1, 2 * last, 2 * last + 1] if unbroken.num_workers else range(len(seen))
    for stop in stops:
        resumed = loader(stateful, **options)
        resumed.load_state_dict(saves[stop])
        assert list(train(resumed, epochs, seen[stop][0])) == seen[stop + 1 :], stop


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_loader_can_be_saved_again(stateful, workers):
    state, seen = loader(stateful, workers, batch_size=5).state_dict(), []
    for _ in range(5):  # The third finds only the end of the first epoch.
        batches = loader(stateful, workers, batch_size=5)
        batches.load_state_dict(state)
        seen += flat(itertools.islice(batches, 1))
        state = stored(batches.state_dict())
    assert seen == order(0) + order(1)


def test_set_epoch_after_a_state_saved_before_training(stateful):
    resumed = loader(stateful)
    resumed.load_state_dict(loader(stateful).state_dict())
    resumed.sampler.set_epoch(1)
    assert [flat(resumed), flat(resumed)] == [order(1), order(2)]


def test_an_abandoned_pass_is_not_resumed_once_another_is_made(stateful):
    batches, resumed = loader(stateful), loader(stateful)
    next(iter(batches))
    iter(batches)
    resumed.load_state_dict(batches.state_dict())
    assert flat(resumed) == order(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_hidden_from_a_stateful_loader_needs_its_epoch(stateful, workers):
    def start(state=None):
        s = sampler()
        batches = stateful(range(N), batch_sampler=BatchSampler(s, 3, False), num_workers=workers)
        batches.load_state_dict(state or {})
        return s, batches

    _, batches = start()
    list(batches)
    finished = stored(batches.state_dict())
    next(iter(batches))
    midway = stored(batches.state_dict())
    for state, position in [(finished, 0), (midway, 3)]:
        s, resumed = start(state)
        s.set_epoch(1)
        assert [flat(resumed), flat(resumed)] == [order(1)[position:], order(2)]
    with refused("in which epoch"):
        next(iter(start(midway)[1]))
    # The loader skips the first batch, so the sampler's own position must not skip it again.
    s, resumed = start(midway)
    s.load_state_dict({**STATE, "position": 3})
    assert flat(resumed) == order(1)[3:]


def test_a_batch_sampler_may_read_several_passes_in_one_of_its_own(stateful):
    def batches(s):
        while True:
            yield list(s)

    endless = stateful(range(N), batch_sampler=batches(sampler()))
    assert flat(itertools.islice(endless, 2)) == order(0) + order(1)


def resumed_after(stateful, epoch, batches):
    unbroken, resumed = loader(stateful), loader(stateful)
    unbroken.sampler.set_epoch(epoch)
    list(itertools.islice(unbroken, batches))
    resumed.load_state_dict(unbroken.state_dict())
    return resumed


def test_skipping_an_epoch_on_resuming_is_refused(stateful):
    resumed = resumed_after(stateful, 0, 1)
    resumed.sampler.set_epoch(1)
    assert flat(resumed) == order(0)[3:]
    with refused(r"epoch 1 would be skipped.*begin with set_epoch\(0\)"):
        resumed.sampler.set_epoch(2)
    assert flat(resumed) == order(1)


def test_the_epoch_after_one_saved_on_its_last_batch_begins_at_once(stateful):
    resumed = resumed_after(stateful, 0, 4)
    for epoch in (1, 2):
        resumed.sampler.set_epoch(epoch)
        assert flat(resumed) == order(epoch)


def test_going_back_from_a_saved_pass_is_refused(stateful):
    resumed = resumed_after(stateful, 3, 1)
    resumed.sampler.set_epoch(0)
    with refused(r"set_epoch\(0\) was called, but the loader resumes inside epoch 3"):
        iter(resumed)


def ranks(count, length, **options):
    return [
        RandomSampler(range(length), seed=SEED, num_replicas=count, rank=rank, **options)
        for rank in range(count)
    ]


def interleaved(shares):
    return [index for row in zip(*shares, strict=True) for index in row]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("kind", ["sampler", "iterator", "pickled iterator"])
def test_other_numbers_of_replicas_share_out_the_rest(kind, drop_last):
    choose = random.Random(0)
    for _ in range(150):
        length = choose.randint(5, 24)
        seen, state, is_last = [], None, False
        while not is_last:
            count = choose.randint(1, 5)
            samplers = ranks(count, length, drop_last=drop_last)
            passes = [iter(s) for s in samplers]
            holders = samplers if kind == "sampler" else passes
            if state:
                for holder in holders:
                    holder.load_state_dict(state)
            if kind == "pickled iterator":
                holders = passes = pickle.loads(pickle.dumps(passes))
            steps = choose.randint(0, 3)
            # It is saved only if more is left than any number of replicas would cut off.
            is_last = length - len(seen) - steps * count < 5
            seen += interleaved(itertools.islice(p, None if is_last else steps) for p in passes)
            state = stored(holders[0].state_dict())
            assert all(holder.state_dict() == state for holder in holders)
        assert seen == (2 * order(0, length))[: len(seen)]
        assert 0 <= (length - len(seen) if drop_last else len(seen) - length) < count
        # The epoch stays finished, also where fewer replicas would cut off less.
        resumed = RandomSampler(range(length), seed=SEED, drop_last=drop_last)
        holder = resumed if kind == "sampler" else iter(resumed)
        holder.load_state_dict(state)
        assert list(holder) == (order(1, length) if kind == "sampler" else [])


def test_the_state_of_an_epoch_that_began_on_other_replicas_is_frozen():
    s = sampler(num_replicas=3, rank=2)
    s.load_state_dict({**STATE, "num_replicas": 2, "position": 2})
    state = {**STATE, "num_replicas": 3, "position": 1, "remainder": 1}
    assert s.state_dict() == state
    assert list(copy.deepcopy(s)) == list(s) == [order(1)[6], order(1)[9]]
    assert s.state_dict() == {**STATE, "num_replicas": 3, "epoch": 2, "position": 0}
    assert list(s) == [*order(2)[2::3], order(2)[1]]
    s = sampler()
    s.load_state_dict(state)
    assert s.state_dict() == STATE


def loaders_of_ranks(stateful, count, state=None, global_batch=6, drop_last=False, **options):
    if options.get("num_workers"):
        options |= {"multiprocessing_context": FORK, "timeout": 120}
    loaders = [
        stateful(range(27), global_batch // count, sampler=s, drop_last=drop_last, **options)
        for s in ranks(count, 27, drop_last=drop_last)
    ]
    for batches in loaders:
        batches.load_state_dict(state or {})
    return loaders


def global_batches(loaders, steps=None):
    batches = zip(*(itertools.islice(each, steps) for each in loaders), strict=True)
    return [interleaved(part.tolist() for part in parts) for parts in batches]


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"num_workers": 1, "snapshot_every_n_steps": 2}], ids=str
)
def test_a_stateful_loader_keeps_its_global_batches_on_other_replicas(stateful, options):
    unbroken = loaders_of_ranks(stateful, 1, **options)
    expected = global_batches(unbroken) + global_batches(unbroken)
    seen, state = [], None
    for count, steps in [(2, 2), (3, 1), (1, None), (2, 3), (1, None)]:
        loaders = loaders_of_ranks(stateful, count, state, **options)
        seen += global_batches(loaders, steps)
        state = stored(loaders[-1].state_dict())
    assert seen == expected


def test_a_stateful_loader_resumes_with_another_global_batch(stateful):
    seen, state = [], None
    for count, size, steps in [(2, 4, 1), (3, 9, 1), (1, 5, None)]:
        loaders = loaders_of_ranks(stateful, count, state, size)
        seen += flat(global_batches(loaders, steps))
        state = stored(loaders[0].state_dict())
    assert seen == order(0, 27)


@pytest.mark.parametrize("steps", [1, 3])
def test_skipping_batches_of_another_size_is_refused(stateful, steps):
    options = {"num_workers": 1, "snapshot_every_n_steps": 2}
    first = loaders_of_ranks(stateful, 2, **options)[0]
    list(itertools.islice(first, steps))
    (resumed,) = loaders_of_ranks(stateful, 1, first.state_dict(), 3, **options)
    with refused("between two of the loader's snapshots"):
        iter(resumed)


STATE = {
    "version": 1,
    "seed": 12345,
    "length": 10,
    "num_replicas": 1,
    "drop_last": False,
    "epoch": 1,
    "position": 4,
}
PICKLE = (
    b"\x80\x02cfastnoise.data\nRandomSampler\nq\x00)\x81q\x01}q\x02(X\x0b\x00\x00\x00data_sourceq"
    b"\x03c__builtin__\nxrange\nq\x04K\x00K\nK\x01\x87q\x05Rq\x06X\x04\x00\x00\x00rankq\x07K\x00X"
    b"\x07\x00\x00\x00versionq\x08K\x01X\x04\x00\x00\x00seedq\tM90X\x06\x00\x00\x00lengthq\nK\nX"
    b"\x0c\x00\x00\x00num_replicasq\x0bK\x01X\t\x00\x00\x00drop_lastq\x0c\x89X\x05\x00\x00\x00epoch"
    b"q\rK\x01X\x08\x00\x00\x00positionq\x0eK\x00ub."
)


def test_what_release_one_stored_still_loads():
    s = sampler()
    s.load_state_dict(STATE)
    assert s.state_dict() == STATE
    assert list(s) == [8, 7, 6, 4, 1, 9]
    iterator = iter(sampler())
    iterator.load_state_dict(STATE)
    assert iterator.state_dict() == STATE
    assert list(iterator) == [8, 7, 6, 4, 1, 9]
    assert list(pickle.loads(PICKLE)) == order(1)


def test_a_copy_does_what_the_original_would():
    s = sampler(num_replicas=3, rank=2, drop_last=True)
    next(iter(s))
    assert b"fastnoise._" not in pickle.dumps(s)
    assert list(copy.deepcopy(s)) == list(s) == order(1)[2:9:3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade"),
        ({"seed": 1}, "seed=1 but this sampler has 12345"),
        ({"length": 11}, "length=11"),
        ({"num_replicas": 0}, "num_replicas must be from 1"),
        ({"num_replicas": 5}, "position must be from 0 to 2"),
        ({"remainder": 1}, "remainder must be from 0 to 0"),
        ({"drop_last": True}, "drop_last=True"),
        ({"position": 11}, "position must be from 0 to 10"),
        ({"epoch": -1}, "epoch must be from 0"),
        ({"offset": 0}, "must hold"),
    ],
)
def test_a_foreign_state_is_refused(change, message):
    s = sampler()
    with pytest.raises(ValueError, match=message):
        s.load_state_dict({**STATE, **change})
    assert list(s) == order(0)


def test_bad_arguments():
    for options, error, message in [
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"seed": 2**64}, ValueError, "seed must be from"),
        ({"num_replicas": 0}, ValueError, "num_replicas"),
        ({"num_replicas": 2, "rank": 2}, ValueError, "rank must be from 0 to 1; got 2"),
        ({"drop_last": "no"}, TypeError, "drop_last"),
        ({"data_source": 10}, TypeError, r"range\(n\)"),
    ]:
        with pytest.raises(error, match=message):
            RandomSampler(**{"data_source": range(N), "seed": 0, **options})
    with pytest.raises(TypeError, match="epoch must be an integer"):
        sampler().set_epoch(1.5)
    with pytest.raises(TypeError, match="state_dict"):
        sampler().load_state_dict(None)


class Noisy:
    """Each item draws in every way, so that one set of workers serves all the checks."""

    def __init__(self):
        self.root, self.own = fastnoise.Generator(SEED), None
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.own = self.own or self.root.child("made here")
        item = {
            "child": fastnoise.randn(3, generator=self.root.child(self.epoch, index)),
            "own": fastnoise.randn(3, generator=self.own),
            "default": fastnoise.randn(2**15, dtype=torch.float64)[-3:],
        }
        try:
            fastnoise.randn(3, generator=self.root)
        except RuntimeError as error:
            item["error"] = str(error)
        return item


def distinct(items, name):
    values = torch.cat([item[name] for item in items])
    return len(values.unique()) == len(values)


@pytest.mark.parametrize("method", sorted({FORK, "spawn"}))
def test_noise_in_workers(method):
    # This first pass also starts the thread pool, which a forked worker must not wait for.
    alone = list(DataLoader(Noisy(), batch_size=None))
    options = {"num_workers": 2, "multiprocessing_context": method, "timeout": 120}
    items = list(DataLoader(Noisy(), batch_size=None, **options))
    for item, expected in zip(items, alone, strict=True):
        assert torch.equal(item["child"], expected["child"])
        assert "error" not in expected
        assert "generator.child(epoch, index)" in item["error"]
    assert distinct(items, "child")
    assert distinct(items, "default")


@pytest.mark.parametrize("persistent", [False, True])
def test_epochs_do_not_repeat_each_other(persistent):
    dataset, items = Noisy(), []
    options = {"num_workers": 2, "multiprocessing_context": FORK, "timeout": 120}
    batches = DataLoader(dataset, batch_size=None, persistent_workers=persistent, **options)
    for epoch in range(2):
        dataset.epoch.fill_(epoch)
        items += batches
    assert distinct(items, "default")
    assert distinct(items, "child")


class Repeated(RandomSampler):
    __slots__ = ("slot", "unset")
    repeats = 1


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_keeps_a_subclass_and_its_attributes(clone, replicas):
    s = Repeated(range(N), seed=SEED, num_replicas=replicas)
    s.repeats, s.slot = 3, 4
    s.set_epoch(2)
    copied = clone(s)
    assert (type(copied), copied.repeats, copied.slot) == (Repeated, 3, 4)
    assert not hasattr(copied, "unset")
    assert list(copied) == list(s) == order(2)[::replicas]


@pytest.mark.parametrize("replicas", [1, 2])
def test_plain_torch_load_reads_a_sampler(replicas):
    s = RandomSampler(torch.zeros(N), seed=SEED, num_replicas=replicas)
    list(s)
    loaded = stored(s)
    assert (type(loaded), list(loaded)) == (RandomSampler, order(1)[::replicas])


def test_only_a_sampler_with_replicas_counts_as_distributed():
    assert not isinstance(sampler(), DistributedSampler)
    s = Repeated(range(N), seed=SEED, num_replicas=2)
    assert isinstance(s, DistributedSampler)
    assert s.__class__.__name__ == "Repeated"
    assert type(s.__class__(range(N), seed=SEED)) is Repeated
