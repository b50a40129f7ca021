"""A GPU's keys rest on what torch's own `random_` kernel does. `make gpu-check` asks this first."""

import pytest
import torch

import fastnoise
from tests import gpu_keys

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("is_captured", [False, True])]
STATES = [(0, 0), (12345, 4), (2**63 + 2**40 + 5, 2**34 + 8)]  # Seeds and offsets.


def results(draw, is_captured):
    """For each of STATES, what the draw gives from it, and how far the offset has moved."""
    if is_captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = draw()
    for seed, offset in STATES:
        generator = torch.cuda.default_generators[0].manual_seed(seed).set_offset(offset)
        out = graph.replay() or out if is_captured else draw()
        yield out.tolist(), generator.get_offset() - offset


def test_torchs_kernel_gives_the_words_of_a_key(is_captured):
    words = torch.empty(2, dtype=torch.int64, device="cuda")
    got = results(lambda: words.random_(-(2**63), None).view(torch.uint64), is_captured)
    assert list(got) == [([*gpu_keys.key(*state).values()], 4) for state in STATES]


def test_a_draw_under_install_has_that_key(is_captured, request):
    generators = (fastnoise.Generator(**gpu_keys.key(*state)) for state in STATES)
    want = [(fastnoise.randn(9, generator=each).tolist(), 4) for each in generators]
    x = torch.empty(9, device="cuda")
    request.addfinalizer(fastnoise.uninstall)
    fastnoise.install(strict=True)
    assert list(results(x.normal_, is_captured)) == want
