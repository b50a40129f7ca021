"""The whole steps that `make gpu-check` times do the same work in each of their ways."""

import pytest
import torch

import fastnoise
from benchmarks import gpu_steps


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
