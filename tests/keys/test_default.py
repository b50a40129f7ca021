"""The key of a draw that is given none, when it comes from torch's CPU generator."""

import functools
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastnoise
from fastnoise._keys.torch_cpu import next_words
from tests import gpu_keys


@pytest.fixture(params=["no install", "match_cpu"])
def _from_the_cpu(request):
    if request.param == "match_cpu":
        fastnoise.install(match_cpu=True)
    yield
    fastnoise.uninstall()


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_gpus_own_seed_is_mixed_into_the_stream(each_way, is_compiled):
    def draw():
        return fastnoise.randn(9, device="cuda")

    draw = torch.compile(draw, backend="aot_eager", fullgraph=True) if is_compiled else draw
    torch.manual_seed(0)
    seed, stream = torch.empty(2, dtype=torch.int64).random_(-(2**63), None).tolist()
    for gpu_seed in (0, 100, 0, 2**40, 2**63):
        torch.manual_seed(0), torch.cuda.manual_seed(gpu_seed), torch.rand(5, device="cuda")
        offset = torch.cuda.default_generators[0].get_offset()
        mixed = stream % 2**64 ^ (gpu_keys.word(gpu_seed, 0, 0) if gpu_seed else 0)
        want = fastnoise.randn(9, generator=fastnoise.Generator(seed, stream=mixed))
        assert torch.equal(draw().cpu(), want)
        assert torch.cuda.default_generators[0].get_offset() == offset


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("start", "is_mixed"),
    [
        ("import fastnoise", False),
        ("torch.cuda.init(); import fastnoise", False),
        ("torch.cuda.manual_seed(2**40); import fastnoise", True),
        ("torch.cuda.manual_seed(7); torch.cuda.init(); import fastnoise", True),
    ],
)
def test_the_seed_that_torch_makes_up_is_not(start, is_mixed):
    code = f"""if True:
        import torch; {start}
        def draw(device):
            torch.default_generator.manual_seed(0)
            return fastnoise.randn(4, device=device).tolist()
        print(draw("cuda") == draw("cuda") == draw("cpu"))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{not is_mixed}\n"


def beside(sizes):
    """Each call has another thread take the next of these numbers of words. A key is two."""

    def disturb():
        arguments = torch.default_generator, next(sizes)
        (thread := threading.Thread(target=next_words, args=arguments)).start()
        thread.join()

    sizes = iter(sizes)
    return disturb


def has_the_right_gradient(function, device, **options):
    x = torch.ones(64, device=device, requires_grad=True)
    (y := checkpoint(function, x, **options)).sum().backward()
    return torch.allclose(x.grad, y)


@pytest.mark.usefixtures("_from_the_cpu")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("sizes", [(1, 2, 0, 0), (0, 0, 1, 2), (2, 2, 0, 0)], ids=str)
def test_a_checkpoint_beside_a_thread_that_draws(device, each_way, reentrant, sizes):
    def function(x):
        for _ in range(2):
            disturb()
            x = fastnoise.dropout(x) * fastnoise.rand_like(x)
        return x

    disturb = beside(sizes)
    assert has_the_right_gradient(function, device, use_reentrant=reentrant)


@pytest.mark.usefixtures("_from_the_cpu")
def test_it_raises_where_the_keys_could_be_matched_in_two_ways(device):
    def function(x):
        disturb()
        return x * fastnoise.rand_like(x) * fastnoise.rand_like(x)

    def disturb():
        (thread := threading.Thread(target=fastnoise.rand, args=[next(sizes)])).start()
        thread.join()

    sizes = iter([0, 1])
    with pytest.raises(RuntimeError, match="key of a later draw"):
        has_the_right_gradient(function, device, use_reentrant=False)


@pytest.mark.usefixtures("_from_the_cpu")
def test_a_draw_that_only_fills_a_cache_is_passed_over(device):
    @functools.cache
    def table():
        with torch.random.fork_rng([]):
            return fastnoise.rand(3, device=device).sum()

    def function(x):
        return x * table() * fastnoise.rand_like(x)

    assert has_the_right_gradient(function, device, use_reentrant=False)
