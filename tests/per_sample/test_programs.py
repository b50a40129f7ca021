"""Unedited models, and the recipes of docs/guides."""

import copy
import functools
import itertools
import runpy

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fastnoise
from tests.test_docs import ROOT, blocks

transformers = pytest.importorskip("transformers")
STEPS = 4
DATA = [(i, fastnoise.randint(1, 50, (3 + i * 7 % 9,), seed=i)) for i in range(8 * STEPS)]
close = functools.partial(torch.testing.assert_close, rtol=2e-5, atol=2e-6, check_device=False)


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32}
    ends = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ends))


def padded(items):
    ids, rows = zip(*items, strict=True)
    return torch.tensor(ids), pad_sequence(rows, batch_first=True)


def train(size, device="cpu", steps=STEPS, state=None):
    """Each step takes 8 items in all, in batches of `size`. Returns the losses and a checkpoint."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = gpt2().to(device).train()
    model.gradient_checkpointing_enable()
    sampler = fastnoise.data.RandomSampler(DATA, seed=1, num_replicas=ranks, rank=rank)
    losses = state["losses"] if state else []
    if state:
        model.load_state_dict(state["model"]), sampler.load_state_dict(state["sampler"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    batches = iter(DataLoader(DATA, size, sampler=sampler, collate_fn=padded))
    for step in range(len(losses), steps):
        total = torch.zeros((), device=device)
        for ids, tokens in itertools.islice(batches, 8 // size // ranks):
            tokens = tokens.to(device)
            labels = tokens.masked_fill(tokens == 0, -100)
            with fastnoise.per_sample(ids, seed=2, step=step):
                result = wrapped(
                    tokens, attention_mask=tokens != 0, labels=labels, num_items_in_batch=50
                )
            (result.loss * ranks).backward()
            total += result.loss.detach()
        if ranks > 1:
            dist.all_reduce(total)
        losses.append(total.item())
        optimizer.step(), optimizer.zero_grad()
    return {"losses": losses, "model": model.state_dict(), "sampler": sampler.state_dict()}


def assert_trained_alike(got, want):
    close([got["losses"], got["model"]], [want["losses"], want["model"]])


def test_gpt2_trains_alike_in_one_batch_and_in_four(device):
    want = train(8)
    assert_trained_alike(train(8, device), want)
    assert_trained_alike(train(2, device), want)


def on_a_rank(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    runs = [copy.deepcopy(train(4, steps=steps)) for steps in (STEPS, 2)]
    torch.save(runs, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_and_on_two_ranks_and_when_those_stop_and_one_goes_on(tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (tmp_path,), nprocs=2)
    (whole, stopped), want = torch.load(tmp_path / "0.pt"), train(8)
    assert_trained_alike(whole, want)
    assert_trained_alike(train(8, state=stopped), want)


@pytest.fixture
def recipes(tmp_path):
    pytest.importorskip("lightning")
    guides = (
        blocks(ROOT / f"docs/guides/{name}.md", "python") for name in ("serving", "batch_size")
    )
    (page := tmp_path / "page.py").write_text("\n".join(itertools.chain(*guides)))
    found = runpy.run_path(str(page))
    fastnoise.install(strict=True)
    return found


def test_a_requests_tokens_do_not_depend_on_the_others(recipes, device):
    def tokens(seeds, device):
        prompts = [DATA[seed][1] for seed in seeds]
        batch = pad_sequence(prompts, batch_first=True, padding_side="left").to(device)
        given = {"input_ids": batch, "attention_mask": batch != 0}
        return recipes["complete"](gpt2().eval().to(device), seeds, **given)[:, -8:].tolist()

    together = tokens([3, 4, 5], "cpu")
    assert tokens([5], device) + tokens([9, 3], device)[1:] == [together[2], together[0]]
    assert len({tuple(each) for each in together}) == 3


def test_the_trainers_recipe(recipes, tmp_path):
    data = [{"id": i, "input_ids": row[:3], "labels": row[:3]} for i, row in DATA]

    def trained(size):
        options = {"use_cpu": True, "optim": "sgd", "learning_rate": 0.3, "report_to": []}
        options |= {"gradient_accumulation_steps": 8 // size, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(tmp_path, size, max_steps=3, **options)
        trainer = recipes["Trainer"](gpt2(), arguments, train_dataset=data)
        trainer.train()
        return trainer.model.state_dict()

    close(trained(2), trained(8))


def test_lightnings_recipe(recipes):
    from benchmarks.installed import quiet_trainer

    def trained(size):
        module = recipes["Module"]()
        module.model = copy.deepcopy(recipes["model"])
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
        trainer = quiet_trainer(
            torch.device("cpu"), max_epochs=2, accumulate_grad_batches=4 // size
        )
        trainer.fit(module, DataLoader(recipes["data"], size))
        return module.state_dict()

    close(trained(1), trained(4))
