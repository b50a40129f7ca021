"""`diff` compares runs that use per_sample whatever their batches, padding and ranks."""

import json
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import fastnoise
from fastnoise._trace.compare import compare
from tests import targets
from tests.trace.test_record import assert_agree, draws, records


def model(x, weights):
    x = functional.dropout(x, 0.25) + torch.randn_like(x) + torch.rand((), device=x.device)
    x = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25)
    return x.sum() + weights.multinomial(8, True).sum() + fastnoise.gamma(weights).sum()


def train(rank=0, ranks=1, size=4, steps=range(3), forward=model, device="cpu", **changes):
    """Each step has 4 samples. A change is a function of the step, the ids and the usual value."""
    torch.manual_seed(changes.get("start", 0) + rank), torch.nn.Linear(2, 2)
    for step in steps:
        for ids in DataLoader(range(4 * step + rank, 4 * step + 4, ranks), size):
            given = {"ids": ids, "seed": 7, "step": step, "weights": ids[:, None] + torch.ones(3)}
            for name in given.keys() & changes.keys():
                given[name] = changes[name](step, ids, given[name])
            weights = given.pop("weights").to(device)
            x = torch.ones(len(ids), 2 + int(ids.max()), 4, device=device, requires_grad=True)
            changes.get("outside", int)()
            with fastnoise.per_sample(**given):
                loss = forward(x, weights)
            loss.backward()


def test_the_format(traced):
    def program():
        with fastnoise.per_sample([5, -6], seed=2**64 - 1, step=3):
            torch.rand(()), torch.poisson(torch.zeros(2, 2))

    _, block, shared, poisson, *_ = records(traced(program))
    assert block == {"block": {"seed": 2**64 - 1, "step": 3, "ids": [5, -6]}}
    assert [(each["in_block"], each["key"]) for each in (shared, poisson)] == [(0, []), (1, [])]
    assert poisson["outcomes"] == [3971697493] * 2


def test_any_split_has_the_same_noise(traced, on_ranks, diff):
    def recomputed(*given):
        return checkpoint(model, *given, use_reentrant=False)

    whole = traced(train)
    assert diff(whole, traced(train))[2]["samples"] is None  # Equal splits go draw by draw.
    for other in (traced(train, 0, 1, 1), traced(train, 0, 1, 3, range(3), recomputed)):
        status, text, report = diff(whole, other)
        assert (status, report["samples"]) == (0, {"count": 12, "steps": [0, 2]})
        assert text.startswith("All 12 samples of steps 0 to 2 have the same noise.\nThe runs")
        assert report["uncovered"] == report["warnings"] == []
    status, _, report = diff(on_ranks(2, train, size=1), whole)
    assert (status, report["samples"]["count"], report["warnings"]) == (0, 12, [])
    assert ["outside per_sample" in each for each in report["uncovered"]] == [True]  # Rank 1's.


def late(change):
    return lambda step, ids, value: change(ids, value) if step else value


@pytest.mark.parametrize(
    ("changes", "cause", "sample", "number"),
    [
        ({"ids": late(lambda ids, _: ids + 90 * (ids == 6))}, "ids", 6, 0),
        ({"ids": late(lambda ids, _: ids - 4)}, "ids", 0, 0),
        ({"steps": range(1)}, "ids", 4, 0),
        ({"seed": late(lambda _, seed: seed + 1)}, "seed", 4, 0),
        ({"step": late(lambda _, step: step + 5)}, "step", 4, 0),
        (
            {"weights": late(lambda ids, w: w + (ids == 6)[:, None] * torch.eye(3)[0] * 99)},
            "outcomes",
            6,
            4,
        ),
        ({"weights": late(lambda ids, w: w * (1 + (ids == 6)[:, None]))}, "parameters", 6, 5),
    ],
)
def test_the_first_sample_that_differs(traced, diff, changes, cause, sample, number):
    runs = [traced(train), traced(lambda: train(size=2, **changes))]
    for _ in runs:
        status, text, report = diff(*runs)
        found = report["difference"]
        assert (status, found["cause"]) == (1, cause)
        assert f"in the sample with id {sample} at step 1," in text
        assert {each["in_block"] for each in found["records"] if each} == {number}
        runs.reverse()


@pytest.mark.parametrize(
    ("draw", "cause", "number"),
    [
        (lambda x: (torch.rand_like(x), functional.dropout(x)), "extra", 1),
        (lambda x: None, "extra", 1),
        (lambda x: functional.dropout(x, 0.1), "numbers", 1),
        (lambda x: functional.dropout(x[:, 0]), "shape", 1),
        (lambda x: torch.rand_like(x), "draw", 1),
    ],
)
def test_another_sequence_of_draws(traced, diff, draw, cause, number):
    def program(batches, draw):
        for ids in batches:
            x = torch.ones(len(ids), 2, 2)
            with fastnoise.per_sample(ids, seed=0, step=0):
                torch.randn_like(x), (draw if 2 in ids else functional.dropout)(x)
                [x.exponential_(), torch.poisson(x * 0)]

    runs = traced(program, [[1, 2]], functional.dropout), traced(program, [[1], [2]], draw)
    found = diff(*runs)[2]["difference"]
    assert (found["cause"], found["records"][0]["in_block"]) == (cause, number)
    assert found["records"][0]["sample"] == {"id": 2, "seed": 0, "step": 0}


def test_other_outcomes_name_their_sample_in_equal_splits_too(traced, diff):
    weights = late(lambda ids, w: w * (1 + (ids == 6)[:, None]))
    assert "id 6 at step 1" in diff(traced(train), traced(lambda: train(weights=weights)))[1]


def test_what_cannot_be_compared_by_sample_is_reported(traced, diff):
    def program(batches, draw):
        for ids in batches:
            with fastnoise.per_sample(ids, seed=0, step=0):
                draw(torch.ones(len(ids), max(ids)))

    for first, second, message in [
        (torch.poisson, torch.poisson, "padded to another size"),
        (torch.rand_like, lambda x: torch.rand_like(x.double()), "another dtype"),
        (lambda x: torch.normal(x[:, :1]), lambda x: torch.normal(x[:, :1] * 2), "another mean"),
    ]:
        runs = traced(program, [[1, 2]], first), traced(program, [[1], [2]], second)
        status, text, report = diff(*runs)
        assert (status, len(report["uncovered"]), message in text) == (0, 1, True)


def test_draws_outside_blocks(traced, diff):
    def verdict(size, ours=int, theirs=None, **changes):
        first = traced(lambda: train(outside=ours))
        status, text, report = diff(
            first, traced(lambda: train(size=size, outside=theirs or ours, **changes))
        )
        return report["difference"]["cause"] if status else "only" in text

    assert verdict(2, start=1) == "seed"  # Other initial weights.
    assert verdict(2, start=1, seed=late(lambda *_: 0)) == "seed"
    assert verdict(2, lambda: torch.rand(2), lambda: torch.rand(1)) == "shape"
    assert verdict(2, lambda: fastnoise.rand(2, seed=1)) is False  # More often, but the same.
    assert verdict(2, int, lambda: fastnoise.rand(2, seed=1)) is True
    assert verdict(4, int, lambda: fastnoise.rand(2, seed=1)) == "extra"  # No split explains it.
    assert verdict(2, np.random.rand) is True


def test_a_resume_on_other_ranks(traced, on_ranks, diff):
    whole = on_ranks(2, train)

    def verdict(**changes):
        resumed = traced(lambda: train(**{"steps": range(1, 3), "start": 5} | changes))
        assert "pass --resumed" in diff(whole, resumed)[1]
        status, _, report = diff("--resumed", whole, resumed)
        return report["difference"]["cause"] if status else (report["samples"], report["uncovered"])

    assert verdict() == ({"count": 8, "steps": [1, 2]}, [])
    assert verdict(ids=lambda step, ids, _: ids - 4) == "ids"
    assert verdict(step=lambda step, *_: step - 1) == "ids"
    assert verdict(steps=range(2)) == verdict(steps=range(1, 2)) == "ids"


def test_a_generator_that_was_not_restored_beside_blocks(traced, diff):
    def run(steps):
        return traced(lambda: train(size=1, steps=steps, outside=lambda: torch.rand(2)))

    assert diff("--resumed", run(range(3)), run(range(1, 3)))[2]["difference"]["cause"] == "seed"


def test_a_killed_rank_ends_the_comparison_at_its_last_whole_step(traced, on_ranks, diff):
    killed = on_ranks(2, train)
    lines = (file := killed / "rank1.jsonl").read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:-4]))
    status, text, _ = diff(traced(train), killed)
    assert (status, "agree over 8 samples of steps 0 to 1, and then" in text) == (3, True)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_blocks_in_workers_count_as_far_as_their_batches_were_taken(traced, diff):
    def program(size, workers, seed=0):
        def collate(ids):
            with fastnoise.per_sample(ids, seed=seed, step=0):
                return torch.rand(len(ids), 2)

        options = {"multiprocessing_context": "fork"} if workers else {}
        batches = iter(
            DataLoader(range(99), size, collate_fn=collate, num_workers=workers, **options)
        )
        [next(batches) for _ in range(6 // size)]

    status, _, report = diff(plain := traced(program, 3, 0), traced(program, 2, 2))
    assert (status, report["samples"]["count"], report["uncovered"]) == (0, 6, [])
    assert diff(plain, traced(program, 2, 2, 1))[2]["difference"]["cause"] == "seed"


def test_threads_that_take_turns(traced, diff):
    def request(ids, wait=int):
        with fastnoise.per_sample(ids, seed=0, step=0):
            [(torch.rand(len(ids), 2), wait()) for _ in range(5)]

    def server():
        wait = threading.Barrier(2).wait
        (thread := threading.Thread(target=request, args=([1], wait))).start()
        request([2], wait), thread.join()

    status, text, _ = diff(traced(request, [1, 2]), traced(server))
    assert (status, text.startswith("All 2 samples of step 0 have the same noise.")) == (0, True)


def test_another_batch_dim_and_flattened_rows(traced, diff):
    def program(batches, scale=1):
        for ids in map(torch.tensor, batches):
            rates = 9.0 * ids * scale ** (ids == 2)
            with fastnoise.per_sample(ids, seed=0, step=0, batch_dim=1, flattened=True):
                torch.poisson(rates.repeat_interleave(2).expand(3, -1))

    whole = traced(program, [[1, 2, 3]])
    status, _, report = diff(whole, traced(program, [[3], [2, 1]]))
    assert (status, report["uncovered"]) == (0, [])
    assert "id 2 at step 0" in diff(whole, traced(program, [[3], [2, 1]], 5))[1]


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_code_equals_eager(traced, device, compiler):
    def program(forward, device):
        for step in range(3):
            with fastnoise.per_sample([3, step], seed=0, step=step):
                forward(torch.ones(2, 3, 4, device=device), torch.ones(2, 3, device=device))

    options = {"mode": "reduce-overhead"} if (device.type, compiler) == ("cuda", "inductor") else {}
    compiled = torch.compile(model, backend=compiler, fullgraph=True, **options)
    assert_agree(traced(program, model, "cpu"), second := traced(program, compiled, device), 18)
    assert [each["in_block"] for each in draws(second)] == [*range(6)] * 3


@pytest.mark.gpu
def test_a_cuda_graph_records_each_replays_ids_and_nothing_waits(traced):
    def program(device, is_graphed):
        numbers, x = torch.arange(4, device=device), torch.ones(2, 3, 4, device=device)

        def step():
            with fastnoise.per_sample(numbers[:2], seed=numbers[2], step=numbers[3]):
                model(x, x[:, 0])
            numbers.add_(1)

        step()
        if is_graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        with targets.no_host_sync():
            [graph.replay() if is_graphed else step() for _ in range(2)]

    want = traced(program, "cpu", False)
    for is_graphed in (False, True):
        assert_agree(want, got := traced(program, "cuda", is_graphed), 18)
        assert [each for each in records(got) if "block" in each][-1]["block"]["ids"] == [2, 3]


def test_a_draw_that_does_not_fit_its_block_is_damage(traced):
    good, bad = traced(train), traced(train, 0, 1, 2)
    header, *rest = (each for each in records(bad) if "checksum" not in each)
    short = [each | {"outcomes": [1]} if "outcomes" in each else each for each in rest]
    for lines in (short, [next(each for each in rest if "in_block" in each), *rest]):
        (bad / "main.jsonl").write_text("".join(json.dumps(x) + "\n" for x in (header, *lines)))
        with pytest.raises(ValueError, match="does not fit its block"):
            compare([good, bad])


def test_pythons_memory_does_not_grow_with_the_samples(traced):
    def program(size):
        for start in range(0, 20_000, size):
            with fastnoise.per_sample(range(start, start + size), seed=0, step=0):
                torch.rand(size)

    runs = [traced(program, 100), traced(program, 200)]
    tracemalloc.start()
    found, peak = compare(runs), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.samples["count"], peak < 2**20) == (20_000, True)
