"""The whole steps that `make gpu-check` times do the right work in each of their ways."""

import pytest
import torch

import fastnoise
from benchmarks import gpu_steps
from fastnoise import _backends


@pytest.mark.gpu
@pytest.mark.parametrize("program", gpu_steps.PROGRAMS)
def test_each_way_gives_the_eager_results(program, request):
    def results(way):
        torch.manual_seed(0)
        step = way(program, gpu_steps.TINY)
        torch.manual_seed(1)
        return [step().clone() for _ in range(3)], torch.get_rng_state()

    request.addfinalizer(fastnoise.uninstall)
    fastnoise.install(strict=True)
    want = results(gpu_steps.eager)
    assert not torch.equal(*want[0][:2])
    torch.testing.assert_close(results(gpu_steps.graphed), want, rtol=0, atol=0)
    # Inductor keeps more precision between operations, which may change a token.
    got = results(gpu_steps.compiled)
    assert torch.equal(got[1], want[1])
    if program is not gpu_steps.decoding:
        torch.testing.assert_close(got[0], want[0], rtol=0.02, atol=0)


@pytest.mark.gpu
def test_a_step_in_per_sample_has_noise_that_follows_the_samples(request):
    request.addfinalizer(fastnoise.uninstall)
    fastnoise.install(strict=True)
    model = gpu_steps.language_model(gpu_steps.TINY)
    tokens = torch.randint(gpu_steps.TINY.words, (3, 15), device="cuda")

    def step(ids, length, number=0):
        """The logits and the embedding's gradient, for sample 2's first tokens."""
        with fastnoise.per_sample(ids, seed=1, step=number):
            logits = model(tokens[ids, :length])[ids.index(2), :9].float()
            return logits.detach(), torch.autograd.grad(logits.square().sum(), model[0].weight)[0]

    def errors(got, want):
        return [((a - b).norm() / b.norm()).item() for a, b in zip(got, want, strict=True)]

    want = step([0, 1, 2], 15)
    assert max(errors(step([2], 9), want)) < 0.03
    assert min(errors(step([0, 1, 2], 15, number=1), want)) > 0.1
    assert not _backends.failures
