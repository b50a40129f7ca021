"""One suite for torch's classes and ours, and then what only ours promise."""

import copy
import io
import math
import pickle
import pickletools

import pytest
import torch
from torch import distributions as td
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import fastnoise
from fastnoise import Generator
from fastnoise import distributions as fd

KINDS = [
    "Normal",
    "Normal with a number",
    *(f"{form} {name}" for form in ("dense", "diagonal") for name in ("cov", "prec", "tril")),
    "scale_diag",
]
KEYWORDS = {"cov": "covariance_matrix", "prec": "precision_matrix", "tril": "scale_tril"}
LOC = [[0.5, -1.0, 2.0], [0.0, 3.0, -0.25]]
SCALE = [0.7, 1.3, 0.2]
TRIL = [[0.7, 0.0, 0.0], [0.4, 1.3, 0.0], [-0.3, 0.5, 0.9]]

kinds = pytest.mark.parametrize("kind", KINDS)
libraries = pytest.mark.parametrize("library", [td, fd], ids=["torch", "fastnoise"])


@pytest.fixture(autouse=True)
def _validation(monkeypatch):
    """The first torch.compile in a process turns the default off."""
    monkeypatch.setattr(td.Distribution, "_validate_args", True)


def factor(kind):
    if kind.startswith("dense"):
        return torch.tensor(TRIL, dtype=torch.float64)
    return torch.tensor([0.7] * 3 if "number" in kind else SCALE, dtype=torch.float64).diag()


def parameters(kind, device="cpu", dtype=torch.float64, requires_grad=False):
    tril = factor(kind)
    forms = {"cov": tril @ tril.T, "prec": torch.cholesky_inverse(tril), "tril": tril}
    values = torch.tensor(LOC), forms.get(kind.split()[-1], tril.diag())
    return [value.to(device, dtype).requires_grad_(requires_grad) for value in values]


def make(library, kind, loc, spread, **options):
    if kind.startswith("Normal"):
        return library.Normal(loc, 0.7 if "number" in kind else spread, **options)
    if kind != "scale_diag":
        return library.MultivariateNormal(loc, **{KEYWORDS[kind.split()[1]]: spread}, **options)
    if library is td:
        return td.MultivariateNormal(loc, scale_tril=spread.diag_embed(), **options)
    return fd.MultivariateNormal(loc, scale_diag=spread, **options)


@libraries
@kinds
class TestBoth:
    def test_scipy_accepts_the_samples_and_densities(self, library, kind, device):
        stats = pytest.importorskip("scipy.stats")
        d = make(library, kind, *parameters(kind, device))
        tril = factor(kind)
        judge = stats.multivariate_normal(LOC[1], (tril @ tril.T).numpy())
        torch.manual_seed(1)
        for x in (d.sample((4000,)), d.rsample((4000,))):
            assert (x.shape, x.dtype, x.device) == ((4000, 2, 3), torch.float64, device)
            white = ((x.cpu() - torch.tensor(LOC)) @ tril.inverse().T).flatten(1)
            assert min(stats.kstest(column, "norm").pvalue for column in white.T.numpy()) > 1e-5
            assert (white.T.cov() - torch.eye(6)).abs().max() < 0.1  # 4.5 standard errors.
        joint = td.Independent(d, 1) if kind.startswith("Normal") else d
        assert joint.log_prob(x)[:, 1].tolist() == pytest.approx(judge.logpdf(x[:, 1].cpu()))
        assert joint.entropy().tolist() == pytest.approx([judge.entropy()] * 2)

    def test_gradcheck(self, library, kind):
        point = torch.tensor([0.3, 0.1, -0.4], dtype=torch.float64)

        def outputs(loc, spread):
            if spread.dim() == 2:  # Finite differences must stay inside the constraint.
                spread = spread.tril() if "tril" in kind else (spread + spread.T) / 2
            d = make(library, kind, loc, spread)
            torch.manual_seed(0)
            return torch.cat(
                [x.flatten() for x in (d.rsample((2,)), d.log_prob(point), d.entropy())]
            )

        inputs = parameters(kind, requires_grad=True)
        assert gradcheck(outputs, inputs, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(outputs, inputs, fast_mode=True)

    def test_only_rsample_has_a_gradient(self, library, kind):
        d = make(library, kind, *parameters(kind, requires_grad=True))
        assert not d.sample().requires_grad
        d.rsample().mul_(2).sum().backward()  # The result may be changed in place.

    @pytest.mark.parametrize("shape", [(), [4], (0,), torch.Size([1, 2])])
    def test_shapes(self, library, kind, shape):
        d = make(library, kind, *parameters(kind))
        wide = d.expand((5, *d.batch_shape))
        assert type(wide) is type(d)
        assert d.sample(shape).shape == d.rsample(shape).shape == (*shape, 2, 3)
        assert wide.sample(shape).shape == (*shape, 5, 2, 3)
        assert wide.entropy().shape == wide.log_prob(d.mean).shape == wide.batch_shape
        assert wide.variance.shape == (5, 2, 3)

    def test_validate_args(self, library, kind):
        loc, spread = parameters(kind)
        with pytest.raises(ValueError, match="Expected parameter loc"):
            make(library, kind, loc * math.nan, spread)
        if "number" not in kind:
            for wrong in (-spread, spread * 0, spread * math.nan):
                with pytest.raises(ValueError, match="Expected parameter"):
                    make(library, kind, loc, wrong)
        for value in (loc * math.nan, torch.zeros(4)):
            with pytest.raises(ValueError, match="[Vv]alue"):
                make(library, kind, loc, spread).log_prob(value)
        lax = make(library, kind, loc * math.nan, spread, validate_args=False)
        assert lax.expand(lax.batch_shape).log_prob(loc * math.nan).isnan().all()

    def test_an_optimizer_moves_loc(self, library, kind, device):
        loc, spread = parameters(kind, device)
        d = make(library, kind, loc.requires_grad_(), spread)
        torch.manual_seed(0)
        before = d.rsample()
        before.sum().backward()
        torch.optim.SGD([loc], lr=3).step()
        torch.manual_seed(0)
        assert_close(d.sample(), before.detach() - 3)

    def test_subclass(self, library, kind):
        base = type(make(library, kind, *parameters(kind)))

        class Plain(base):
            pass

        class Custom(base):
            def __init__(self, *args):
                super().__init__(*args)

        args = (0.0, 1.0) if base.__name__ == "Normal" else (torch.zeros(2), torch.eye(2))
        assert type(Plain(*args).expand((3,))) is Plain
        assert repr(Plain(*args)).startswith("Plain(loc: ")
        with pytest.raises(NotImplementedError, match="expand"):
            Custom(*args).expand((3,))
        new = base.expand(Custom(*args), (3,), Custom.__new__(Custom))
        assert len(new.sample()) == 3


@kinds
def test_methods_and_their_gradients_equal_torchs(kind, device, monkeypatch):
    """Gradients with respect to a diagonal matrix are not zero off the diagonal."""
    z = fastnoise.randn(4, 2, 3, seed=5, dtype=torch.float64, device=device)
    for module in (td.normal, td.multivariate_normal):
        monkeypatch.setattr(module, "_standard_normal", lambda *args, **kwargs: z)

    def results(library, requires_grad, **options):
        inputs = parameters(kind, device, requires_grad=requires_grad)
        d = make(library, kind, *inputs, **options)
        loc, spread = parameters(kind, device)
        others = [make(each, kind, loc + 1, spread * 2) for each in (td, library)]
        found = [d.rsample((4,)), d.log_prob(z), d.entropy(), d.mean, d.variance, d.stddev]
        found += [td.kl_divergence(*pair) for q in others for pair in ((d, q), (q, d))]
        found += [getattr(d, name) for name in d.arg_constraints]
        for value in [value for value in found if value.requires_grad]:
            loss = value.sin().sum()
            found += torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)
        return found

    for requires_grad in (False, True):
        assert_close(results(fd, requires_grad, generator=Generator(5)), results(td, requires_grad))


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_repr_equals_torchs(kind):
    assert repr(make(fd, kind, *parameters(kind))) == repr(make(td, kind, *parameters(kind)))


@kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rsample_equals_sample_and_moves_the_generator_once(kind, dtype, device):
    found = []
    for method in ("sample", "rsample"):
        for requires_grad in (False, True):
            g = Generator(3, offset=5)
            inputs = parameters(kind, device, dtype, requires_grad)
            found.append(getattr(make(fd, kind, *inputs, generator=g), method)((50,)))
            assert g.offset == 5 + 300
    assert all(torch.equal(x, found[0]) for x in found)
    if not kind.startswith("dense"):
        inputs = [p.detach().cpu() for p in inputs]
        on_cpu = make(fd, kind, *inputs).sample((50,), generator=Generator(3, offset=5))
        assert torch.equal(found[0].cpu(), on_cpu)


@kinds
@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_where_the_key_comes_from(kind, method, device):
    own = Generator(1)
    inputs = parameters(kind, device, requires_grad=True)
    draw = getattr(make(fd, kind, *inputs, generator=own), method)
    state = torch.get_rng_state()
    rows = draw((2, 4), generator=[Generator(7), Generator(1)])
    assert own.offset == 0
    assert_close(rows[1], draw((4,)), rtol=0, atol=1e-14 if "dense" in kind else 0)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ValueError, match="1 generators"):
        draw((2,), generator=[own])
    assert own.offset == 24

    torch.manual_seed(0)
    fastnoise.randn(1)
    after_one_draw = torch.get_rng_state()
    torch.manual_seed(0)
    getattr(make(fd, kind, *inputs), method)()
    assert torch.equal(torch.get_rng_state(), after_one_draw)


@kinds
def test_copies_keep_the_generator(kind):
    d = make(fd, kind, *parameters(kind), generator=Generator(9, offset=3))
    wide = d.expand(d.batch_shape)
    assert wide.generator is d.generator
    copies = [copy.deepcopy(d), pickle.loads(pickle.dumps(d)), pickle.loads(pickle.dumps(wide))]
    expected = d.sample((2,))
    assert all(torch.equal(each.sample((2,)), expected) for each in copies)
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(d)) if isinstance(word, str)]
    assert {w for w in words if w.startswith("fastnoise")} == {
        "fastnoise",
        "fastnoise.distributions",
    }


@kinds
def test_func_transforms(kind):
    def loss(loc, spread):
        return make(fd, kind, loc, spread, generator=Generator(2)).rsample((3,)).sin().sum()

    inputs = parameters(kind, requires_grad=True)
    expected = torch.autograd.grad(loss(*inputs), inputs, materialize_grads=True)
    assert_close(torch.func.grad(loss, (0, 1))(*parameters(kind)), expected)
    primals = tuple(parameters(kind))
    _, slope = torch.func.jvp(loss, primals, primals)
    assert_close(slope, sum((g * p).sum() for g, p in zip(expected, primals, strict=True)))


@kinds
def test_compiles_whole(kind, device):
    def step(loc, spread):
        d = make(fd, kind, loc, spread)
        return d.rsample((3,)), d.sample((2,))

    td.Distribution.set_default_validate_args(False)  # As torch.compile does.
    torch.compiler.reset()
    found = []
    for function in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        inputs = parameters(kind, device, requires_grad=True)
        torch.manual_seed(0)
        x, y = function(*inputs)
        found.append([x, y, *torch.autograd.grad(x.sin().sum(), inputs, materialize_grads=True)])
    # A trace cannot look inside a matrix, so it takes the dense product.
    atol = 1e-13 if " " in kind and "Normal" not in kind else 0
    assert_close(found[0][:2], found[1][:2], rtol=0, atol=atol)
    assert_close(found[0][2:], found[1][2:])


@pytest.mark.filterwarnings("ignore")  # Both tools are deprecated, and warn freely.
@pytest.mark.parametrize("tool", ["jit.trace", "onnx.export"])
@pytest.mark.parametrize("kind", ["Normal", "Normal with a number", "scale_diag"])
def test_a_trace_raises_instead_of_freezing_the_noise(kind, tool):
    class Model(torch.nn.Module):
        def forward(self, loc, spread):
            return make(fd, kind, loc, spread, generator=g).rsample()

    if tool == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    g, inputs = Generator(0), tuple(parameters(kind))
    trace = {
        "jit.trace": lambda: torch.jit.trace(Model(), inputs),
        "onnx.export": lambda: torch.onnx.export(Model(), inputs, io.BytesIO(), dynamo=False),
    }[tool]
    with pytest.raises(RuntimeError, match="pass the noise in as an input"):
        trace()
    assert g.offset == 0


@kinds
def test_wrappers_equal_torchs(kind):
    def wrapped(library):
        d = make(library, kind, *parameters(kind))
        joint = td.Independent(d, 1) if kind.startswith("Normal") else d
        return [
            td.Independent(joint, 1),
            td.TransformedDistribution(d, td.AffineTransform(1.0, 2.0)),
            td.MixtureSameFamily(td.Categorical(torch.ones(2)), joint),
        ]

    for ours, theirs in zip(wrapped(fd), wrapped(td), strict=True):
        x = ours.sample((5,))
        assert x.shape == theirs.sample((5,)).shape
        assert_close(ours.log_prob(x), theirs.log_prob(x))


@kinds
def test_device_and_dtype_convert_tensors(kind, device):
    inputs = parameters(kind, requires_grad=True)
    x = make(fd, kind, *inputs, device=device, dtype=torch.float32).rsample()
    assert (x.device, x.dtype) == (device, torch.float32)
    assert torch.equal(torch.autograd.grad(x.sum(), inputs[0])[0], torch.ones(2, 3).double())


@kinds
def test_meta_tensors_move_no_generator(kind):
    g = Generator(0)
    inputs = parameters(kind, "meta", requires_grad=True)
    x = make(fd, kind, *inputs, validate_args=False, generator=g).rsample((4,))
    assert (x.is_meta, x.shape, x.requires_grad, g.offset) == (True, (4, 2, 3), True, 0)


@kinds
def test_bad_options(kind):
    with pytest.raises(TypeError, match="torch.Generator"):
        make(fd, kind, *parameters(kind), generator=torch.Generator())
    with pytest.raises(TypeError, match="dtype must be"):
        make(fd, kind, *parameters(kind), dtype=torch.int64)
