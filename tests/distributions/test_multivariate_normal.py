"""What is particular to MultivariateNormal: noticing a diagonal, and what follows from it."""

import math

import mpmath
import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastnoise
from fastnoise import Generator
from fastnoise.distributions import MultivariateNormal, _diagonal
from tests import targets
from tests.distributions.test_drop_in import scripted

NAMES = ["covariance_matrix", "precision_matrix", "scale_tril"]
LAYOUTS = {
    "contiguous": lambda m: m,
    "transposed": lambda m: m.mT.contiguous().mT,
    "sliced": lambda m: torch.nn.functional.pad(m, (1, 2), value=7)[..., 1:-2],
    "expanded": lambda m: m.expand(3, *m.shape),
    "negative zeros": lambda m: torch.where(m == 0, -0.0, m),
}


@pytest.fixture(autouse=True)
def _validation(monkeypatch):
    """The first torch.compile in a process turns the default off."""
    monkeypatch.setattr(td.Distribution, "_validate_args", True)


class LargestAllocation(TorchDispatchMode):
    """In bytes. An operation's result is new unless it shares an argument's storage."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        old, new = (
            [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
            for tree in ((args, kwargs), result)
        )
        for storage in new:
            if storage.data_ptr() not in [each.data_ptr() for each in old]:
                self.size = max(self.size, storage.nbytes())
        return result


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n", [1, 2, 3])
def test_every_element_is_looked_at(layout, n, device, monkeypatch):
    monkeypatch.setattr(_diagonal, "_CHUNK", 4)
    eye = torch.eye(n, device=device).repeat(2, 1, 1)
    assert _diagonal.only(LAYOUTS[layout](eye))
    for index in (eye == 0).nonzero().tolist():
        # The highest byte of -2**-125 is 0x81, and of 2**-126 0x80, like that of a negative zero.
        for value in (1.0, -(2.0**-125), 2.0**-126, math.nan):
            matrix = eye.clone()
            matrix[tuple(index)] = value
            assert not _diagonal.only(LAYOUTS[layout](matrix))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*NAMES, "scale_diag"])
def test_a_diagonal_needs_no_square_temporary(name, layout, device):
    n = 512
    loc = torch.zeros(n, device=device, requires_grad=True)
    value = LAYOUTS[layout](torch.eye(n, device=device) * 4)
    value = value.diagonal(dim1=-2, dim2=-1) if name == "scale_diag" else value
    with LargestAllocation() as largest:
        d = MultivariateNormal(loc, **{name: value})
        for each in (d, d.expand((1, *d.batch_shape))):
            each.log_prob(each.rsample((5,))).sum().backward()
            each.sample(), each.entropy(), each.stddev, td.kl_divergence(each, d), repr(each)
    assert 0 < largest.size < n * n // 4  # A sixteenth of the matrix.


@pytest.mark.parametrize("batch", [(), (2,), (2, 1)])
def test_a_dense_factor_is_not_copied_for_each_sample(batch, device):
    tril = (torch.ones(*batch, 64, 64, device=device) / 64).tril()
    loc = torch.zeros(2, 2, 64, device=device)
    d = MultivariateNormal(loc, scale_tril=tril.requires_grad_(), generator=Generator(0))
    with LargestAllocation() as largest:
        x = d.rsample((100,))
        x.sum().backward()
    assert largest.size == x.nbytes
    z = fastnoise.randn(x.shape, seed=0, device=device)
    assert_close(x, (tril @ z[..., None])[..., 0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", NAMES[:2])
def test_roots_are_correctly_rounded(name, dtype, device):
    values = fastnoise.uniform_(torch.empty(1000, dtype=dtype), 0.01, 100.0, seed=1)
    with mpmath.workprec(53):
        roots = [mpmath.sqrt(value) for value in values.tolist()]
        roots = [float(1 / root if name == "precision_matrix" else root) for root in roots]
    scale = torch.tensor(roots, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)
    expected = fastnoise.normal_(torch.empty(100, 10, dtype=dtype), scale.view(100, 10), seed=2)
    loc, matrix = torch.zeros(10, dtype=dtype), values.view(100, 10).diag_embed()
    d = MultivariateNormal(loc, **{name: matrix}, device=device)
    assert torch.equal(d.sample(generator=Generator(2)).cpu(), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("where", [(1, 1), (2, 0)])
@pytest.mark.parametrize("name", NAMES)
def test_a_matrix_changed_in_place_acts_as_in_torch(name, where, requires_grad, device):
    loc, matrix = torch.zeros(3, device=device), torch.eye(3, device=device)
    matrix.requires_grad_(requires_grad)
    ours, theirs = (
        cls(loc, **{name: matrix}) for cls in (MultivariateNormal, td.MultivariateNormal)
    )
    wide = ours.expand(())
    matrix.data[where] = 0.5  # Leaves the version counter alone.
    z = fastnoise.randn(4, 3, seed=0, device=device)
    for d in (ours, wide):
        for method in (d.sample, d.rsample):
            assert_close(method((4,), generator=Generator(0)), z @ theirs.scale_tril.T)
        with torch.no_grad():
            assert_close(d.log_prob(z), theirs.log_prob(z))
            assert_close((d.entropy(), d.variance), (theirs.entropy(), theirs.variance))


def test_scale_diag_changed_in_place():
    scale, other = torch.ones(2), td.MultivariateNormal(torch.zeros(2), 4 * torch.eye(2))
    d = MultivariateNormal(torch.zeros(2), scale_diag=scale)
    assert td.kl_divergence(d, other) > 0.5
    scale.mul_(2)
    assert td.kl_divergence(d, other) == 0
    assert torch.equal(d.sample(generator=Generator(0)), 2 * fastnoise.randn(2, seed=0))
    assert repr(d) == "MultivariateNormal(loc: torch.Size([2]), scale_diag: torch.Size([2]))"


@pytest.mark.parametrize("cls", [td.MultivariateNormal, MultivariateNormal])
def test_bad_arguments(cls):
    loc, eye = torch.zeros(2), torch.eye(2)
    for args in ((loc,), (loc, eye, eye)):
        with pytest.raises(ValueError, match="Exactly one of"):
            cls(*args)
    with pytest.raises(ValueError, match="at least one-dimensional"):
        cls(loc[0], eye)
    with pytest.raises(ValueError, match="at least two-dimensional"):
        cls(loc, loc)
    with pytest.raises(torch.linalg.LinAlgError):
        cls(loc, -eye, validate_args=False)
    with pytest.raises(ValueError, match="different event shapes"):
        td.kl_divergence(cls(loc, eye), cls(loc[:1], eye[:1, :1]))


def test_parameters_that_do_not_fit():
    loc = torch.zeros(2)
    with pytest.raises(ValueError, match=r"end in \(2, 2\).*got \(3, 3\)"):
        MultivariateNormal(loc, torch.eye(3))
    with pytest.raises(ValueError, match=r"end in \(2,\).*got \(1,\)"):
        MultivariateNormal(loc, scale_diag=torch.ones(1))
    with pytest.raises(TypeError, match="scale_diag must be a tensor; got float"):
        MultivariateNormal(loc, scale_diag=1.0)
    with pytest.raises(ValueError, match="pass device="):
        MultivariateNormal(loc, torch.eye(2, device="meta"))


@pytest.mark.gpu
def test_scale_diag_needs_no_host_sync():
    scale = torch.ones(8, device="cuda", requires_grad=True)

    def work():
        d = MultivariateNormal(scale, scale_diag=scale, validate_args=False)
        return d.log_prob(d.rsample((4,)))

    work()  # The first use of a kernel checks it.
    with targets.no_host_sync():
        assert work().is_cuda


def test_scale_diag_can_be_read_back():
    scale = torch.tensor([1.0, 2.0])
    for given in ({"scale_diag": scale}, {"scale_tril": scale.diag()}):
        d = fastnoise.distributions.MultivariateNormal(torch.zeros(3, 2), **given)
        assert torch.equal(d.scale_diag, scale.expand(3, 2))


@pytest.mark.parametrize("name", ["covariance_matrix", "precision_matrix", "scale_tril"])
@scripted
def test_a_diagonal_matrix_beneath_a_gpytorch_prior(name):
    priors = pytest.importorskip("gpytorch.priors")
    ours = fastnoise.distributions.MultivariateNormal

    class Prior(priors.Prior, ours):
        def __init__(self, **options):
            torch.nn.Module.__init__(self)
            ours.__init__(self, torch.zeros(2), **{name: 4 * torch.eye(2)}, **options)

    want = ours(torch.zeros(2), **{name: 4 * torch.eye(2)}, generator=fastnoise.Generator(1))
    assert torch.equal(Prior(generator=fastnoise.Generator(1)).sample((4,)), want.sample((4,)))
