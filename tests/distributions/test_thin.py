"""Gamma, Beta, Dirichlet, Poisson and Categorical."""

import pickle

import pytest
import torch

import fastnoise
from fastnoise import Generator, distributions
from fastnoise._checks import REAL
from tests.oracle import assert_same_bits

# For each class: its arguments, and its samples, given positive parameters.
CLASSES = {
    "Gamma": (lambda x: (x, 2.0), lambda x: fastnoise.gamma(x, seed=1) / 2),
    "Beta": (lambda x: (x, x + 1), lambda x: fastnoise.beta(x, x + 1, seed=1)),
    "Dirichlet": (lambda x: (x,), lambda x: fastnoise.dirichlet(x, seed=1)),
    "Poisson": (lambda x: (x,), lambda x: fastnoise.poisson(x, seed=1)),
    "Categorical": (
        lambda x: (x,),
        lambda x: fastnoise.multinomial((x / x.sum(-1, True)).view(-1, 3), 1, seed=1).view(
            x.shape[:-1]
        ),
    ),
}
each_class = pytest.mark.parametrize("name", CLASSES)


def made(name, x, module=distributions, **options):
    return getattr(module, name)(*CLASSES[name][0](x), **options)


@each_class
def test_it_samples_by_fastnoises_function_and_is_otherwise_torchs(name, device):
    x = torch.arange(1.0, 7, device=device).view(2, 3)
    ours, theirs = made(name, x, generator=Generator(1)), made(name, x, torch.distributions)
    assert_same_bits(sample := ours.sample(), CLASSES[name][1](x))
    assert_same_bits(made(name, x).sample(generator=Generator(1)), sample)
    assert ours.sample((4, 5)).shape == theirs.sample((4, 5)).shape
    assert ours.sample((0,)).shape == (0, *sample.shape)
    assert torch.equal(ours.log_prob(sample), theirs.log_prob(sample))
    assert torch.distributions.kl_divergence(ours, theirs).abs().max() < 1e-5


@each_class
def test_rsample_has_the_same_bits_and_a_gradient(name):
    x = torch.arange(1.0, 7).view(2, 3).requires_grad_()
    law = made(name, x)
    sample = law.sample(generator=Generator(1))
    assert (sample.requires_grad, law.has_rsample) == (
        False,
        name not in ("Poisson", "Categorical"),
    )
    if law.has_rsample:
        tracked = law.rsample(generator=Generator(1))
        assert torch.equal(tracked, sample)
        (want,) = torch.autograd.grad(tracked.square().sum(), x)
        assert want.all()
        g = Generator(1)
        functional = torch.func.functionalize(lambda x: made(name, x).rsample(generator=g))
        torch.testing.assert_close(torch.autograd.grad(functional(x).square().sum(), x)[0], want)


@each_class
def test_expand_shares_the_generator_and_pickle_copies_it(name):
    law = made(name, torch.arange(1.0, 7).view(2, 3), generator=Generator(1))
    wider = law.expand((4, *law.batch_shape))
    assert (type(wider), wider.generator) == (type(law), law.generator)
    saved = pickle.dumps(wider)
    assert b"_thin" not in saved
    assert_same_bits(pickle.loads(saved).sample(), wider.sample())


@each_class
def test_a_row_with_its_own_generator_does_not_depend_on_the_batch(name):
    x = torch.arange(1.0, 25).view(2, 4, 3)
    batch = made(name, x, generator=[Generator(5), Generator(6)]).sample()
    assert_same_bits(batch[1], made(name, x[1], generator=Generator(6)).sample())


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_gradients_change_no_bit_of_a_gamma_value_at_any_rate(dtype, device):
    info = torch.finfo(dtype)
    rates = torch.tensor([info.tiny, 0.003, 1, 77, info.max, torch.inf], dtype=dtype, device=device)
    concentrations = torch.logspace(-4, 4, 200, device=device).to(dtype)[:, None]
    law = distributions.Gamma(concentrations.requires_grad_(), rates.requires_grad_())
    assert_same_bits(
        law.rsample(generator=Generator(1)).detach(), law.sample(generator=Generator(1))
    )


def test_a_gamma_value_that_the_rate_makes_underflow_has_the_gradient_of_its_logarithm():
    concentration, rate = (torch.tensor(x, requires_grad=True) for x in (0.001, 100.0))
    sample = distributions.Gamma(concentration, rate, generator=Generator(1)).rsample((5000,))
    sample.log().mean().backward()
    assert (concentration.grad.item(), rate.grad.item()) == pytest.approx((1e6, -0.01), rel=0.02)


def test_a_small_rate_has_a_finite_gradient_in_float16():
    rate = torch.tensor(2**-8, dtype=torch.float16, requires_grad=True)
    sample = distributions.Gamma(rate.new_tensor(4), rate, generator=Generator(1)).rsample((4096,))
    (sample.float().mean() / 64).backward()
    assert rate.grad.item() == pytest.approx(-4 * 2**16 / 64, rel=0.04)
