"""Ranks that repeat each other's noise, and jobs that restart."""

import os

import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader

import fastnoise
from fastnoise._trace import ranks


def dropout():
    functional.dropout(torch.ones(3))


def in_a_block(ids):
    with fastnoise.per_sample(ids, seed=0, step=0):
        torch.rand(len(ids)), torch.rand(())


def loading(step):
    torch.randn(3)  # Initial weights, which are not yet a Parameter.
    for _ in range(2):
        [step() for _ in DataLoader(range(2), shuffle=True)]


@pytest.mark.parametrize(
    ("program", "warning"),
    [
        (lambda rank: dropout(), f"the same key at {__file__}:15"),
        (lambda rank: torch.randn(3), "the same key"),
        (lambda rank: loading(dropout), f"the same key at {__file__}:15"),
        (lambda rank: rank and (torch.manual_seed(1), dropout()), "rank1 and rank2 drew"),
        (lambda rank: in_a_block([0, 1]), "the same id, seed and step"),
        (lambda rank: (torch.manual_seed(rank), dropout()), None),
        (lambda rank: loading(int), None),
        (lambda rank: in_a_block([rank]), None),
    ],
)
def test_equal_keys_on_two_ranks_are_a_warning(on_ranks, diff, program, warning):
    job = on_ranks(3, lambda rank, _: (torch.nn.Linear(2, 2), program(rank)))
    status, text, report = diff(job, job)
    assert (status, len(report["warnings"])) == (0, warning is not None)
    assert (warning or "are the same") in text


def test_a_long_run_is_sampled_to_its_end(on_ranks, diff, monkeypatch):
    def program(rank, _):
        for seed in (1 + rank, 0):
            torch.manual_seed(seed), [dropout() for _ in range(300)]

    monkeypatch.setattr(ranks, "_MOST_KEYS", 64)
    assert len(diff(job := on_ranks(2, program), job)[2]["warnings"]) == 1


def test_each_attempt_has_a_folder(tmp_path, monkeypatch):
    def start(rank, restarts=0):
        monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        fastnoise.install(trace=tmp_path / "try{attempt}"), dropout(), fastnoise.uninstall()

    start(0)  # Rank 1 dies before it has a file.
    start(1, 1), start(0, 1)
    start(0), start(1, 2)  # torchrun counts only the failures of its own node.
    found = {folder.name: sorted(os.listdir(folder)) for folder in tmp_path.iterdir()}
    both = ["rank0.jsonl", "rank1.jsonl"]
    assert found == {"try1": both[:1], "try2": both, "try3": both}
