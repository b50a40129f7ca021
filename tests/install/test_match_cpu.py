"""With match_cpu=True a GPU's own generator has no effect, so setting only that one is an error."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("matching")]


def draw():
    return torch.rand(1, device="cuda")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: torch.cuda.manual_seed(1), "seed 1, which only a GPU"),
        (lambda: (torch.cuda.manual_seed_all(1), torch.rand(1)), "seed 1, which only a GPU"),
        (lambda: torch.cuda.manual_seed(0), "seed 0, which only a GPU"),
        (lambda: torch.cuda.set_rng_state(torch.cuda.get_rng_state()), "only a GPU's state"),
        (lambda: torch.cuda.set_rng_state_all(torch.cuda.get_rng_state_all()), "only a GPU's"),
    ],
)
def test_the_next_draw_on_a_gpu_raises_and_takes_no_key(each_way, mistake, words):
    torch.manual_seed(0), draw(), draw(), mistake()
    state = torch.get_rng_state()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=words):
            draw()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(0), draw()


def test_setting_both_or_only_the_cpus_is_no_mistake():
    cpu, gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    seeds = lambda: torch.manual_seed(-3), lambda: torch.cuda.manual_seed(-3)
    by_hand = lambda: torch.default_generator.manual_seed(-3), seeds[1]
    states = lambda: torch.set_rng_state(cpu), lambda: torch.cuda.set_rng_state(gpu)
    for steps in (
        *(seeds, seeds[::-1], by_hand, by_hand[::-1], states, states[::-1], seeds + states),
        [torch.seed],
        [seeds[0], lambda: torch.rand(1), seeds[1]],
        [seeds[0], lambda: torch.default_generator.manual_seed(7)],
        states[:1],
    ):
        for step in steps:
            step()
        draw()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        draw()
    x = draw().requires_grad_()
    checkpoint(lambda x: x * draw(), x, use_reentrant=False).backward()
    draw()


def test_the_watched_functions_can_be_pickled():
    for function in (torch.set_rng_state, torch.random.set_rng_state, torch.cuda.manual_seed):
        assert pickle.loads(pickle.dumps(function)) is function
