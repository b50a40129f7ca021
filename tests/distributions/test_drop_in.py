"""Other libraries build on torch's classes, and reach into them. Ours must bear the same."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastnoise
from fastnoise import Generator
from fastnoise.distributions import MultivariateNormal, Normal

FACTOR = "_unbroadcasted_scale_tril"
DENSE = torch.tensor([[2.0, 0.0], [-0.5, 1.0]])
FORMS = {
    "diagonal covariance": lambda: {"covariance_matrix": 4 * torch.eye(2)},
    "diagonal precision": lambda: {"precision_matrix": 4 * torch.eye(2)},
    "diagonal factor": lambda: {"scale_tril": 2 * torch.eye(2)},
    "learnt diagonal": lambda: {"covariance_matrix": torch.eye(2, requires_grad=True)},
    "dense": lambda: {"covariance_matrix": DENSE @ DENSE.T},
    "vector": lambda: {"scale_diag": torch.ones(2)},
}
scripted = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="the library needs TorchScript to be imported"
)
forms = pytest.mark.parametrize("form", FORMS)
factors = pytest.mark.parametrize(
    "factor", [3 * DENSE, 10 * torch.eye(2)], ids=["dense", "diagonal"]
)


def assert_follows(d, factor):
    theirs = torch.distributions.MultivariateNormal(d.loc, scale_tril=factor)
    other = MultivariateNormal(torch.ones(2), scale_diag=torch.full((2,), 0.5))
    z, x = fastnoise.randn(5, 2, seed=0), torch.tensor([1.0, -2.0])
    assert_close(d.sample((5,), generator=Generator(0)), d.loc + z @ factor.T)
    assert_close((d.log_prob(x), d.entropy()), (theirs.log_prob(x), theirs.entropy()))
    assert_close((d.variance, d.scale_diag), (theirs.variance, theirs.stddev))
    assert_close(*(torch.distributions.kl_divergence(p, other) for p in (d, theirs)))


@forms
@factors
@pytest.mark.parametrize("learnt", [False, True])
def test_a_replaced_factor_is_followed(form, factor, learnt):
    d, factor = MultivariateNormal(torch.zeros(2), **FORMS[form]()), factor.clone()
    setattr(d, FACTOR, factor.requires_grad_(learnt))
    for each in (d, d.expand(()), copy.copy(d)):
        assert_follows(each, factor)
    if learnt:
        (gradient,) = torch.autograd.grad(d.rsample(generator=Generator(0)).sum(), factor)
        assert_close(gradient, fastnoise.randn(2, seed=0).expand(2, 2))
    elif form != "learnt diagonal":
        assert_follows(pickle.loads(pickle.dumps(d)), factor)


class Prior(nn.Module, MultivariateNormal):
    def __init__(self, **form):
        super().__init__()
        MultivariateNormal.__init__(self, torch.zeros(2), **form)
        for name in ("loc", FACTOR):
            tensor = getattr(self, name).detach()
            delattr(self, name)
            self.register_buffer(name, tensor.clone() if name == "loc" else tensor)


@forms
@factors
def test_a_module_loads_and_converts_its_buffers(form, factor):
    prior, plain = Prior(**FORMS[form]()), MultivariateNormal(torch.zeros(2), **FORMS[form]())
    assert torch.equal(*(d.sample(generator=Generator(0)) for d in (prior, plain)))
    prior.load_state_dict({"loc": torch.ones(2), FACTOR: factor})
    assert_follows(prior, factor)
    if form != "learnt diagonal":  # torch cannot copy a tensor that has a gradient function.
        assert_follows(copy.deepcopy(prior), factor)
    assert prior.double().sample().dtype == torch.float64


def test_a_module_holds_a_factor_that_is_a_parameter_under_torchs_name():
    class Learnt(nn.Module, MultivariateNormal):
        pass

    d, factor = Learnt(), nn.Parameter(DENSE.clone())
    MultivariateNormal.__init__(d, torch.zeros(2), scale_tril=factor)
    assert list(d.state_dict()) == [FACTOR]
    assert_follows(d, factor)


@pytest.mark.parametrize("form", ["diagonal covariance", "dense"])
@scripted
def test_beneath_gpytorchs_priors(form):
    priors = pytest.importorskip("gpytorch.priors")

    class Multivariate(priors.MultivariateNormalPrior, MultivariateNormal):
        pass

    class Univariate(priors.NormalPrior, Normal):
        pass

    prior = Multivariate(torch.zeros(2), **FORMS[form]())
    assert_follows(prior, torch.linalg.cholesky(*FORMS[form]().values()))
    prior.load_state_dict({"loc": torch.ones(2), FACTOR: 3 * DENSE})
    assert_follows(prior, 3 * DENSE)
    x = Univariate(1.0, 2.0).sample((3,), generator=Generator(0))
    assert torch.equal(x, fastnoise.normal_(torch.empty(3), 2.0, mean=1.0, seed=0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["covariance_matrix", "precision_matrix"])
def test_a_dense_matrix_in_16_bits(dtype, name):
    matrix, loc = DENSE @ DENSE.T, torch.zeros(2)
    wide, narrow = (
        MultivariateNormal(loc.to(each), **{name: matrix.to(each)}).sample(
            (9,), generator=Generator(0)
        )
        for each in (torch.float32, dtype)
    )
    assert_close(narrow, wide.to(dtype), atol=0.05, rtol=0.02)


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("loc_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("factor_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("factor", [DENSE, torch.eye(2)], ids=["dense", "diagonal"])
def test_the_dtype_under_autocast_is_that_of_the_parameters(loc_dtype, factor_dtype, factor):
    factor = factor.to(factor_dtype, copy=True).requires_grad_()
    d = MultivariateNormal(torch.zeros(2, dtype=loc_dtype), scale_tril=factor)
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = {draw((n,)).dtype for n in (1, 2**19) for draw in (d.sample, d.rsample)}
    assert dtypes == {torch.promote_types(loc_dtype, factor_dtype)}


@scripted
def test_normal_in_a_pyro_model():
    pyro = pytest.importorskip("pyro")

    class PyroNormal(Normal, pyro.distributions.torch_distribution.TorchDistributionMixin):
        pass

    data = torch.tensor([1.5, 2.0, 2.5, 2.0])

    def model():
        mean = pyro.sample("mean", PyroNormal(0.0, 10.0))
        with pyro.plate("data", len(data)):
            pyro.sample("x", PyroNormal(mean, 1.0), obs=data)

    def guide(g):
        loc, log_scale = (pyro.param(name, torch.zeros(())) for name in ("loc", "log_scale"))
        return pyro.sample("mean", PyroNormal(loc, log_scale.exp(), generator=g))

    pyro.clear_param_store()
    assert torch.equal(guide(Generator(5)), fastnoise.randn((), seed=5))
    g, state, optimizer = Generator(0), torch.get_rng_state(), pyro.optim.Adam({"lr": 0.03})
    svi = pyro.infer.SVI(model, lambda: guide(g), optimizer, pyro.infer.Trace_ELBO())
    for _ in range(300):
        svi.step()
    # The posterior has mean 1.995 and deviation 0.499.
    assert abs(pyro.param("loc") - 2) < 0.3
    assert abs(pyro.param("log_scale").exp() - 0.5) < 0.2
    assert g.offset == 300
    assert torch.equal(torch.get_rng_state(), state)
