"""add_normal_sum_, and add_normal_ with a tensor alpha or a rounding seed."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import fastnoise
from fastnoise import Generator, add_normal_, add_normal_sum_
from fastnoise._cli import answers
from fastnoise._operations.sums import MOST_SEEDS
from tests import targets
from tests.operations.test_draws import refused
from tests.oracle import assert_same_bits, expected_in_part_4, expected_normal_sum

SEEDS, ALPHAS = [3, -1, 2**40], [0.5, -0.25, 0.125]


def ones(*shape, device="cpu"):
    return torch.ones(shape, dtype=torch.bfloat16, device=device)


def test_the_reference_gives_the_known_answers():
    cases = list(answers.known_answers(4))
    assert len(cases) == 22
    for case, answer in cases:
        assert answers.hex_words(expected_in_part_4(case, (len(answer),))) == answer, case


@pytest.mark.usefixtures("each_way")
def test_any_sequence_or_tensor_gives_the_same_sum(device):
    want = expected_normal_sum(ones(50), SEEDS, ALPHAS, 0, 7)
    seeds, alphas = torch.tensor(SEEDS, device=device), torch.tensor(ALPHAS, device=device)
    for given in [
        (tuple(SEEDS), np.array(ALPHAS, np.float32)),
        (np.array(SEEDS), alphas.bfloat16()),
        (seeds.repeat_interleave(2)[::2], list(alphas)),
        (seeds.cpu(), alphas.double().cpu()),
    ]:
        assert_same_bits(add_normal_sum_(ones(50, device=device), *given, rounding_seed=7), want)
    (got,) = add_normal_sum_(iter([ones(50, device=device)]), SEEDS, ALPHAS, rounding_seed=7)
    assert_same_bits(got, want)


def test_one_term_is_an_add_and_none_changes_nothing(device):
    x = fastnoise.randn(999, seed=1, device=device)
    assert_same_bits(add_normal_sum_(x.clone(), [], []), x)
    want = add_normal_(x.clone(), alpha=0.3, seed=2, offset=5)
    assert_same_bits(add_normal_sum_(x, [2], [0.3], offset=5), want)


def test_a_module_means_the_weights_that_perturbed_changes():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[0].bias.requires_grad_(False)
    model[2].weight = model[1].weight
    with fastnoise.perturbed(model, alpha=0.1, seed=4, offset=1):
        want = [p.clone() for p in model.parameters()]
    assert add_normal_sum_(model, [4], [0.1], offset=1) is model
    for p, noisy in zip(model.parameters(), want, strict=True):
        assert_same_bits(p, noisy)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_terms_far_below_a_step_of_the_dtype_add_up(dtype):
    """Each term is below float32's step at 1, and 2^16 of them make half of bfloat16's."""
    x, count = torch.ones(2000, dtype=dtype), 2**16
    add_normal_sum_(x, [1] * count, [2.0**-24] * count, rounding_seed=1)
    exact = fastnoise.randn(2000, seed=1) * 2**-8
    applied = (x.float() - 1) @ exact / (exact @ exact)
    assert applied.item() == pytest.approx(1, abs=0.06 if dtype == torch.bfloat16 else 0.001)


def test_rounding_is_unrelated_to_noise_from_the_same_seed():
    x = add_normal_(ones(10**5) * 1.5, 2**-9, seed=1, rounding_seed=1).float() - 1.5
    z = fastnoise.randn(10**5, seed=1)
    for side in (z > 0, z < 0, z.abs() > 1):
        assert (x - z * 2**-9)[side].mean().abs() < 2**-14


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize(
    ("error", "text", "seeds", "alphas"),
    [
        (ValueError, "2 seeds and 1 alphas", [1, 2], [1.0]),
        (ValueError, "up to 1048576", range(MOST_SEEDS + 1), [1.0]),
        (ValueError, "up to 1048576", range(10**18), range(10**18)),
        (ValueError, "finite", [1, 2], [1.0, math.nan]),
        (ValueError, "finite.*inf", [1, 2], torch.tensor([1.0, math.inf])),
        (ValueError, "finite", [1], torch.tensor([math.nan])),
        (ValueError, "range of torch.float32; got 1e", [1, 2], [1.0, 1e39]),
        (ValueError, "each of seeds", [2**64], [1.0]),
        (ValueError, "requires grad", [1], torch.ones(1, requires_grad=True)),
        (ValueError, "move it", [1], torch.ones(1, device="meta")),
        (TypeError, "each of seeds", [1.5], [1.0]),
        (TypeError, "int64", torch.ones(1), [1.0]),
        (TypeError, "real", [1], torch.ones(1, dtype=torch.complex64)),
        (TypeError, "sequence", 1, 1.0),
        (TypeError, "sequence", {1, 2}, [1.0, 2.0]),
        (TypeError, r"shape \(1, 1\)", [1], torch.ones(1, 1)),
        (TypeError, "only numbers", [1, 2], [1.0, torch.ones(())]),
    ],
)
def test_bad_terms(error, text, seeds, alphas):
    refused(error, text, lambda x, _: add_normal_sum_(x, seeds, alphas))


@pytest.mark.usefixtures("each_way")
def test_bad_targets_and_options():
    refused(ValueError, "rounding_seed", lambda x, _: add_normal_sum_([x, ones(2)], [1], [1.0]))
    refused(ValueError, "past 2", lambda x, _: add_normal_sum_(x, [1], [1.0], offset=2**63 - 1))
    for error, text, options in [
        (ValueError, "finite", {"alpha": torch.tensor(math.nan)}),
        (ValueError, "alpha . sigma", {"alpha": torch.tensor(1e30), "sigma": 1e30}),
        (ValueError, "no dimensions", {"alpha": torch.ones(3)}),
        (ValueError, "negative", {"sigma": -torch.ones(3), "rounding_seed": 1}),
        (ValueError, "negative", {"sigma": -1, "rounding_seed": 1}),
        (TypeError, "rounding_seed", {"rounding_seed": 0.5}),
    ]:
        refused(error, text, lambda x, g, o=options: add_normal_(x, generator=g, **o))


def update(x, seeds, alphas, step):
    add_normal_(x[0], 0.1, alpha=alphas[0], seed=step, rounding_seed=seeds[0])
    return add_normal_sum_(x, seeds, alphas, rounding_seed=step)


@pytest.mark.parametrize(("compiler", "as_tensors"), [("aot_eager", True), ("inductor", False)])
def test_new_numbers_compile_nothing(device, compiler, as_tensors):
    torch.compiler.reset()
    compiled = torch.compile(update, backend=compiler, fullgraph=True)
    got, want = ([ones(9, device=device), torch.ones(2, 3, device=device).t()] for _ in range(2))
    for step in range(2, 6):
        given = [2**62 + step, 5 * step], [0.1 * step, -0.3 / step]
        given = [torch.tensor(each, device=device) for each in given] if as_tensors else given
        with torch.compiler.set_stance("fail_on_recompile" if step > 3 else "default"):
            compiled(got, *given, step)
        update(want, *given, step)
        assert_same_bits(*(torch.cat([x.flatten() for x in each]) for each in (got, want)))


def test_a_compiled_draw_refuses_a_bad_alpha_before_its_generator_moves():
    torch.compiler.reset()
    add = torch.compile(add_normal_, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="finite"):
        add(x := torch.ones(3), alpha=torch.tensor(math.inf), generator=(g := Generator(1)))
    assert (g.offset, x.tolist()) == (0, [1, 1, 1])


def test_vmap_cannot_batch_an_alpha():
    with pytest.raises(RuntimeError, match="vmap cannot batch an alpha"):
        torch.vmap(lambda x: add_normal_(x.clone(), alpha=x[0], seed=1))(torch.ones(2, 3))


@pytest.mark.gpu
def test_the_host_reads_no_tensor_and_a_graph_takes_new_numbers():
    x, want = [ones(99, device="cuda")], [ones(99)]
    given = [torch.tensor(each, device="cuda") for each in (SEEDS, ALPHAS, 0)]
    update([x[0].clone()], *given)
    with targets.no_host_sync():
        update(x, *given), update(x, SEEDS, ALPHAS, 8)
    update(want, SEEDS, ALPHAS, 0), update(want, SEEDS, ALPHAS, 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        update(x, *given), update(x, SEEDS, ALPHAS, 8)
    for _ in range(2):
        for each in given:
            each += 1
        graph.replay()
        update(want, *(each.tolist() for each in given)), update(want, SEEDS, ALPHAS, 8)
        assert_same_bits(x[0], want[0])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(8, 8), nn.Linear(8, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        logits = self.head(self.layer(self.embed(tokens))).float()
        return nn.functional.cross_entropy(logits.transpose(1, 2), (tokens + 1) % 8)


def transformer(dtype):
    with fastnoise.patch(Generator(0)):
        return Transformer().to(dtype)


TOKENS = fastnoise.randint(8, (4, 8), seed=0)


@torch.no_grad()
def slope(model, seed, tokens=TOKENS):
    losses = []
    for sign in (1, -1):
        with fastnoise.perturbed(model, 0.02, alpha=sign, seed=seed):
            losses.append(model(tokens))
    return (losses[0] - losses[1]) / 0.04


def trained(dtype, rate):
    model = transformer(dtype)
    with torch.no_grad():
        for step in range(200):
            alpha = -rate * slope(model, step)
            add_normal_(model.parameters(), alpha=alpha, seed=step, rounding_seed=step)
    return model


def assert_same_weights(a, b):
    assert_same_bits(*(nn.utils.parameters_to_vector(each.parameters()) for each in (a, b)))


def test_zeroth_order_steps_at_a_rate_of_0_change_no_bit():
    assert_same_weights(trained(torch.bfloat16, 0), transformer(torch.bfloat16))


def test_bfloat16_learns_about_as_float32_does():
    before = transformer(torch.float32)(TOKENS).item()
    half, single = (
        before - trained(d, 0.002)(TOKENS).item() for d in (torch.bfloat16, torch.float)
    )
    assert single > 0.3
    assert half == pytest.approx(single, rel=0.1)


def test_replicas_that_exchange_only_seeds_and_numbers_stay_equal(device):
    replicas = [first := transformer(torch.bfloat16), copy.deepcopy(first).to(device)]
    for step in range(5):
        seeds = [2 * step, 2 * step + 1]  # Each replica tries one, on its own data.
        shares = zip(replicas, seeds, (TOKENS[:2], TOKENS[2:].to(device)), strict=True)
        alphas = [-0.001 * slope(*share).item() for share in shares]
        for replica in replicas:
            add_normal_sum_(replica, seeds, alphas, rounding_seed=step)
    assert_same_weights(*replicas)
    assert not torch.equal(first.head.weight, transformer(torch.bfloat16).head.weight)
