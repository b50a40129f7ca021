"""A key for each row: from tensors of seeds and offsets, and from lists that hold None."""

import pytest
import torch

import fastnoise
from fastnoise import Generator
from tests import targets
from tests.oracle import assert_same_bits

SEEDS, OFFSETS = [5, -1, 2**62, 5], [0, 7, 2**34 - 3, 2**40 + 1]


def dropout_and_its_gradient(x, **key):
    y = fastnoise.dropout(leaf := x.clone().requires_grad_(), 0.3, **key)
    return y.detach() + 8 * torch.autograd.grad(y, leaf, torch.ones_like(y))[0]


DRAWS = {
    "normal_": lambda x, **key: fastnoise.normal_(x.clone(), x, **key),
    "a list": lambda x, **key: torch.cat(fastnoise.add_normal_([x.clone(), x * 2], **key), -1),
    "complex": lambda x, **key: fastnoise.randn_like(x, dtype=torch.complex64, **key),
    "rand_like": fastnoise.rand_like,
    "trunc_normal_": lambda x, **key: fastnoise.trunc_normal_(x.clone(), **key),
    "exponential_": lambda x, **key: fastnoise.exponential_(x.clone(), **key),
    "bernoulli_": lambda x, **key: fastnoise.bernoulli_(x.clone(), x, **key),
    "randint_like": lambda x, **key: fastnoise.randint_like(x, 99, **key),
    "dropout": lambda x, **key: fastnoise.dropout(x, 0.3, **key),
    "one sample": lambda x, **key: fastnoise.multinomial(x, 1, **key),
    "a ranking": lambda x, **key: fastnoise.multinomial(x, 5, **key),
    "with replacement": lambda x, **key: fastnoise.multinomial(x, 5, True, **key),
}


def everything(x, **key):
    return [draw(x, **key) for draw in DRAWS.values()]


def inputs(device):
    return [fastnoise.rand(4, 21, seed=1, device=device), *map(torch.tensor, (SEEDS, OFFSETS))]


def assert_rows_are_separate_draws(got, draw, x, seeds, offsets):
    rows = zip(x.cpu(), seeds, offsets, strict=True)
    assert_same_bits(got, torch.stack([draw(row, seed=s, offset=o) for row, s, o in rows]))


@pytest.mark.parametrize("draw", [*DRAWS.values(), dropout_and_its_gradient], ids=[*DRAWS, "grad"])
def test_a_row_is_the_draw_with_its_seed_and_offset(device, draw, each_way):
    x, seeds, offsets = (each.to(device) for each in inputs(device))
    for seed, offset, want in [
        (seeds, offsets, (SEEDS, OFFSETS)),
        (seeds.repeat_interleave(2)[::2], 9, (SEEDS, [9] * 4)),
        (2**64 - 3, offsets, ([-3] * 4, OFFSETS)),
        (seeds[2], offsets, ([2**62] * 4, OFFSETS)),
        (seeds, torch.tensor([3]), (SEEDS, [3] * 4)),
    ]:
        assert_rows_are_separate_draws(draw(x, seed=seed, offset=offset), draw, x, *want)


def test_one_element_is_one_key_for_the_whole_tensor(device, each_way):
    x, seeds, offsets = (each.to(device) for each in inputs(device))
    for seed, offset in [(seeds[1], offsets[1:2]), (seeds[1:2, None], 7), (-1, offsets[1].int())]:
        for got, want in zip(
            everything(x, seed=seed, offset=offset), everything(x, seed=-1, offset=7), strict=True
        ):
            assert_same_bits(got, want)
        assert_same_bits(fastnoise.randperm(9, seed=seed), fastnoise.randperm(9, seed=-1))


def test_backward_has_the_keys_that_forward_had(device):
    x, seeds, _ = (each.to(device) for each in inputs(device))
    y = fastnoise.dropout(leaf := torch.ones_like(x).requires_grad_(), seed=seeds)
    seeds.zero_()
    assert_same_bits(torch.autograd.grad(y.sum(), leaf)[0], y.detach())


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        ({"seed": torch.arange(3)}, ValueError, "got 3 generators or seeds"),
        ({"seed": torch.arange(4), "offset": torch.arange(3)}, ValueError, "one element for each"),
        ({"seed": torch.arange(4).view(2, 2)}, ValueError, "one element for each"),
        ({"seed": torch.arange(4.0)}, TypeError, "int64"),
        ({"seed": torch.arange(4, device="meta")}, ValueError, "is on meta"),
        ({"offset": torch.arange(4)}, ValueError, "needs seed="),
        ({"seed": torch.arange(4), "generator": Generator(0)}, ValueError, "not both"),
        ({"seed": 1, "offset": torch.arange(4) - 1}, ValueError, "each offset must be from 0"),
        ({"seed": 1, "offset": torch.full((4,), 2**63 - 2)}, ValueError, "past 2"),
    ],
)
def test_bad_keys_write_nothing(key, error, words, each_way):
    x = torch.ones(4, 3)
    for draw in (fastnoise.normal_, lambda x, **key: fastnoise.multinomial(x, 1, **key)):
        with pytest.raises(error, match=words):
            draw(x, **key)
    assert (x.tolist(), x._version) == ([[1] * 3] * 4, 0)


def test_what_has_no_rows_takes_no_tensor_of_seeds():
    with pytest.raises(TypeError, match="one generator or seed"):
        fastnoise.randperm(4, seed=torch.arange(4))
    with pytest.raises(ValueError, match="one generator or seed"):
        fastnoise.multinomial(torch.ones(4), 1, seed=torch.arange(4))
    assert fastnoise.randn(0, 3, seed=torch.arange(0)).shape == (0, 3)


@pytest.mark.parametrize("how", ["aot_eager", "inductor", "export"])
def test_a_graph_serves_changing_keys(device, how):
    class Sampler(torch.nn.Module):
        def forward(self, x, seeds, offsets):
            return everything(x, seed=seeds, offset=offsets)

    given = [each.to(device) for each in inputs(device)]
    if how == "export":
        graph = torch.export.export(Sampler(), tuple(given)).module()
    else:
        graph = torch.compile(Sampler(), backend=how, fullgraph=True)
    for step in range(3):
        x, seeds, offsets = given[0], given[1].roll(step), given[2] + step
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = graph(x, seeds, offsets)
        for got, draw in zip(results, DRAWS.values(), strict=True):
            assert_rows_are_separate_draws(got, draw, x, seeds.tolist(), offsets.tolist())


def test_vmap_reads_consecutive_windows_of_each_rows_seed():
    x, seeds, offsets = inputs("cpu")
    draw = torch.vmap(
        lambda x: fastnoise.rand_like(x, seed=seeds, offset=offsets), randomness="different"
    )
    want = fastnoise.rand(4, 3, 21, seed=seeds, offset=offsets)
    assert_same_bits(draw(x.expand(3, 4, 21)), want.transpose(0, 1))


@pytest.mark.parametrize("backend", targets.KERNELS[:2], indirect=True)
@pytest.mark.parametrize("rows", [1, 4])
def test_a_captured_sampler_serves_changing_requests_and_never_waits(backend, rows):
    x, seeds, offsets = (each.to(backend)[:rows] for each in inputs(backend))
    everything(x, seed=seeds, offset=offsets)  # A kernel's first use waits for its check.
    with targets.no_host_sync():
        everything(x, seed=seeds, offset=offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = everything(x, seed=seeds, offset=offsets)
    for _ in range(2):
        seeds.add_(1), offsets.add_(21), graph.replay()
        for got, draw in zip(results, DRAWS.values(), strict=True):
            assert_rows_are_separate_draws(got, draw, x, seeds.tolist(), offsets.tolist())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("in_a_block", [False, True])
def test_a_row_with_none_draws_as_a_call_with_no_generator(device, compiled, in_a_block):
    def run(draw):
        torch.manual_seed(0)
        generators = [None, Generator(1), None, Generator(2)]
        with fastnoise.patch(Generator(3) if in_a_block else None):
            return draw(generators), fastnoise.randn(2), generators[1].offset

    def together(generators):
        return fastnoise.multinomial(x, 5, True, generator=generators)

    def one_by_one(generators):
        rows = zip(x, generators, strict=True)
        return torch.stack([fastnoise.multinomial(row, 5, True, generator=g) for row, g in rows])

    x = inputs(device)[0]
    together = torch.compile(together, backend="aot_eager") if compiled else together
    torch.testing.assert_close(run(together), run(one_by_one), rtol=0, atol=0)


@pytest.mark.parametrize(
    "key", [{"seed": [1, 2]}, {"seed": torch.arange(2).numpy()}, {"seed": 1, "offset": (1, 2)}]
)
def test_a_list_of_seeds_or_offsets_is_pointed_to_a_tensor(key):
    with pytest.raises(TypeError, match=r"pass torch\.tensor\("):
        fastnoise.randn(2, 3, **key)
