"""What is particular to Normal: parameters that are numbers, and the edges of its gradient."""

import functools
import itertools
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastnoise
from fastnoise import Generator, Normal
from tests import targets

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def _validation(monkeypatch):
    """The first torch.compile in a process turns the default off."""
    monkeypatch.setattr(td.Distribution, "_validate_args", True)


def window(shape, mean, sigma, **options):
    return fastnoise.normal_(torch.empty(shape, **options), sigma, mean=mean, seed=4)


def draw(d, shape=(1000,), method="sample"):
    return getattr(d, method)(shape, generator=Generator(4))


def test_public_names():
    assert Normal is fastnoise.distributions.Normal
    assert issubclass(Normal, td.Normal)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_numbers_equal_a_fill_whether_or_not_they_were_read(dtype, method, device):
    options = {"dtype": dtype, "device": device}
    expected = window(1000, 0.3, 0.1, **options)
    d = Normal(0.3, 0.1, **options)
    assert torch.equal(draw(d, method=method), expected)
    assert_close((d.loc, d.scale), (torch.tensor(0.3, **options), torch.tensor(0.1, **options)))
    assert torch.equal(draw(d, method=method), expected)
    assert torch.equal(draw(d.expand((1000,)), (), method), expected)
    loc = torch.full((1000,), 0.25, **options, requires_grad=True)
    assert torch.equal(draw(Normal(loc, 0.1), (), method), window(1000, 0.25, 0.1, **options))
    assert torch.equal(draw(Normal(0.3, loc), (), method), window(1000, 0.3, 0.25, **options))


@pytest.mark.parametrize("kind", [int, np.float64, np.float32, np.int64, bool])
def test_other_kinds_of_number(kind):
    d = Normal(kind(0), kind(1))
    assert torch.equal(draw(d), window(1000, 0.0, 1.0))
    assert repr(d) == repr(td.Normal(0, 1))
    assert Normal(torch.zeros(2).double(), kind(1)).scale.dtype == torch.float64


@pytest.mark.parametrize(
    "shape", [(), [], [3], (2, 0), torch.Size([2, 3]), (np.int64(2),), (5000,)]
)
def test_sample_shapes(shape):
    assert torch.equal(draw(Normal(1.0, 2.0), shape), window(tuple(shape), 1.0, 2.0))


@pytest.mark.parametrize("library", [td, fastnoise])
class TestBoth:
    @pytest.mark.parametrize(
        "args", [(0, 0), (0.0, -1.0), (0.0, 1e-50), (math.nan, 1), (0, math.nan)]
    )
    def test_invalid_numbers(self, library, args, monkeypatch):
        with pytest.raises(ValueError, match="Expected parameter"):
            library.Normal(*args)
        expected = torch.tensor(args, dtype=torch.float32).unbind()
        d = library.Normal(*args, validate_args=False)
        assert_close((d.loc, d.scale), expected, equal_nan=True)
        monkeypatch.setattr(td.Distribution, "_validate_args", False)
        assert_close(library.Normal(*args).scale, expected[1], equal_nan=True)

    def test_extreme_numbers(self, library):
        assert library.Normal(0.0, 1e-30).sample((9,)).abs().max() < 1e-29
        assert library.Normal(-1e50, 1.0).loc == -math.inf
        assert library.Normal(2.0, 0.0, validate_args=False).sample() == 2

    def test_bad_arguments(self, library):
        with pytest.raises(ValueError, match="Input arguments"):
            library.Normal([0.0], 1.0)
        with pytest.raises(TypeError):
            library.Normal(0.0, 1.0).sample(3)

    def test_defaults_are_those_at_construction(self, library):
        torch.set_default_dtype(torch.float64)
        try:
            d = library.Normal(0.0, 1.0)
        finally:
            torch.set_default_dtype(torch.float32)
        with torch.device("meta"):
            meta = library.Normal(0.0, 1.0, validate_args=False)
            assert d.sample((2,)).is_cpu
        assert d.sample().dtype == d.loc.dtype == torch.float64
        assert meta.sample().is_meta
        assert meta.scale.is_meta

    def test_first_read_in_inference_mode(self, library):
        d, x = library.Normal(0.0, 2.0), torch.tensor(3.0, requires_grad=True)
        with torch.inference_mode():
            d.entropy()
        (x * d.scale).backward()
        assert x.grad == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.scale.fill_(4),
        lambda d: d.scale.data.fill_(4),
        lambda d: d.expand(()).scale.fill_(4),
        lambda d: setattr(d, "scale", torch.full_like(d.scale, 4)),
        lambda d: setattr(d, "scale", 4.0),
    ],
)
def test_a_changed_parameter_is_honoured(change, dtype, device):
    d = Normal(0.3, 0.1, device=device, dtype=dtype)
    change(d)
    assert torch.equal(draw(d), window(1000, 0.3, 4.0, device=device, dtype=dtype))


def test_a_number_can_start_to_require_grad():
    d = Normal(0.0, 2.0)
    d.scale.requires_grad_()
    draw(d, method="rsample").sum().backward()
    assert_close(d.scale.grad, window(1000, 0.0, 1.0).sum())


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradient_where_the_sample_has_lost_z(dtype, device):
    options, info = {"dtype": dtype, "device": device}, torch.finfo(dtype)
    loc = torch.tensor([info.max / 2, 1, math.inf, 0], **options, requires_grad=True)
    scale = torch.tensor([1, info.tiny, 1, 0], **options, requires_grad=True)
    d = Normal(loc, scale, validate_args=False)
    x = draw(d, (), "rsample")
    assert torch.equal(x, loc)
    x.backward(torch.ones_like(x))
    assert torch.equal(scale.grad, window(4, 0.0, 1.0, **options))
    assert torch.equal(loc.grad, torch.ones_like(loc))


def test_mixed_dtypes_promote_and_layout_does_not_matter(device):
    loc = window((2, 3, 4, 5), 0.0, 1.0, device=device).bfloat16()
    loc = loc.contiguous(memory_format=torch.channels_last)
    scale = torch.full((3, 1, 1), 0.3, device=device, requires_grad=True)
    expected = window(loc.shape, loc, 0.3, device=device)
    for method in ("sample", "rsample"):
        assert_close(draw(Normal(loc, scale), (), method), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("each_way")
def test_broadcasting(dtype, device):
    options = {"dtype": dtype, "device": device}
    pool = fastnoise.uniform_(torch.empty(2**10, **options), 0.5, 2.0, seed=0)
    box = pool[1:61].view(3, 4, 5)
    views = [pool[7], pool[3:13:2], box, box[:, :1], box[:1, :, :1], pool[:20].view(5, 4).T]
    # The last pair has more dimensions than a kernel takes.
    tangled = pool[:32].view(2, 1, 2, 1, 2, 1, 2, 1, 2), pool[32:48].view(2, 1, 2, 1, 2, 1, 2, 1)
    for loc, scale in [*itertools.product(views, views), tangled]:
        for shape in ((), (3, 1)):
            d = Normal(loc, scale.detach().requires_grad_())
            full = shape + d.batch_shape
            expected = window(full, loc, scale, **options)
            assert torch.equal(draw(d, shape), expected)
            x = draw(d, shape, "rsample")
            assert torch.equal(x, expected)
            z = window(full, 0.0, 1.0, **options)
            (gradient,) = torch.autograd.grad(x, d.scale, torch.ones_like(x))
            assert torch.equal(gradient, z.sum_to_size(d.batch_shape))


@pytest.mark.parametrize("shape", [(2,), (1, 3)])
@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_an_assigned_parameter_must_broadcast(shape, method):
    d = Normal(torch.zeros(3), 1.0, generator=Generator(0))
    d.scale = torch.ones(shape, requires_grad=True)
    with pytest.raises(ValueError, match="does not broadcast"):
        getattr(d, method)()
    assert d.generator.offset == 0


def test_fake_tensors():
    with FakeTensorMode():
        scale = torch.ones(3, requires_grad=True)
        d = Normal(0.0, scale, validate_args=False, generator=Generator(0))
        inside = d.rsample((2,))
    assert inside.shape == d.rsample((2,)).shape == d.sample((2,)).shape == (2, 3)
    assert d.generator.offset == 0


@pytest.mark.gpu
def test_a_captured_rsample_moves_on_at_each_replay():
    scale = torch.full((8,), 0.5, device="cuda", requires_grad=True)
    d = Normal(1.0, scale, generator=Generator(4))
    found = [d.rsample().detach()]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x = d.rsample().detach()
    for _ in range(2):
        graph.replay()
        found.append(x.clone())
    assert torch.equal(torch.stack(found), window((3, 8), 1.0, 0.5, device="cuda"))


def test_integer_tensors_are_refused_before_the_generator_moves():
    g = Generator(0)
    with pytest.raises(TypeError, match="torch.int64"):
        Normal(torch.tensor([0]), 1, generator=g).sample()
    assert g.offset == 0


def test_vmap():
    def sample(scale):
        return Normal(0.0, scale, validate_args=False).rsample((6,))

    scales = torch.tensor([1.0, 2.0, 4.0], requires_grad=True)
    same = torch.vmap(sample, randomness="same")(scales)
    assert torch.equal(same, same[0] * scales[:, None])
    different = torch.vmap(sample, randomness="different")(scales)
    z = different / scales[:, None]
    assert len(z.unique()) == 18
    assert_close(torch.autograd.grad(different.sum(), scales)[0], z.sum(1))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_with_numbers(backend, device):
    prior = Normal(0.5, 2.0, device=device)

    def step(scale):
        d = Normal(0.0, 0.1, device=device)
        first = d.sample((8,))
        d.loc.add_(1)
        return first, d.rsample((8,)), prior.sample((8,)), Normal(prior.loc, scale).rsample()

    td.Distribution.set_default_validate_args(False)  # As torch.compile does.
    torch.compiler.reset()
    found = []
    for function in (torch.compile(step, fullgraph=True, backend=backend), step):
        scale = torch.full((8,), 0.3, device=device, requires_grad=True)
        torch.manual_seed(0)
        samples = function(scale)
        found.append([*samples, *torch.autograd.grad(samples[-1].sum(), scale)])
    assert_close(*found, rtol=0, atol=0)


def test_numbers_make_no_tensors():
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Record():
        Normal(0.0, 0.1)
    assert seen == [torch.ops.aten.empty.memory_format]


@pytest.mark.gpu
def test_no_host_sync():
    def work():
        d = Normal(0.0, 0.1, device="cuda", dtype=torch.bfloat16)
        d.sample((64,))
        d.entropy()
        Normal(d.sample((64,)), 0.1, validate_args=False).rsample()
        return d.sample((64,))

    work()  # The first use of a kernel checks it.
    with targets.no_host_sync():
        assert work().is_cuda


@pytest.mark.gpu
def test_first_read_during_capture():
    d = Normal(3.0, 2.0, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        d.mean + d.stddev
    assert torch.equal(draw(d), window(1000, 3.0, 2.0, device="cuda"))


@pytest.mark.parametrize("way", ["eager", "inductor", "vmap", "grad", "make_fx"])
def test_a_parameter_that_is_first_read_in_a_trace_is_the_parameter(way):
    d = Normal(0.0, 1.0)

    def keep(x):
        held.append(d.loc)
        return (x + held[0]).sum()

    held, x = [], torch.ones(2)
    ways = {"vmap": torch.vmap, "grad": torch.func.grad, "make_fx": make_fx}
    ways.get(way, functools.partial(torch.compile, backend=way))(keep)(x)
    held[0].add_(100)
    assert torch.equal(draw(d), window(1000, 100.0, 1.0))


@pytest.mark.gpu
def test_a_parameter_outlasts_the_cuda_graph_that_first_read_it():
    def shift(d, x):
        return x + d.loc.add_(1)

    compiled, x = torch.compile(shift, mode="reduce-overhead"), torch.ones(2, device="cuda")
    normals = [Normal(4.0, 1.0, device="cuda") for _ in range(4)]
    for d in normals * 2:
        compiled(d, x)
    assert [d.loc.item() for d in normals] == [6] * 4


def test_stored_pickles():
    """Each holds Generator(12345), a mean of 1 and standard deviations of 0.5."""
    stored = pickle.loads((Path(__file__).parent / "distributions_v1.pickle").read_bytes())
    expected = fastnoise.normal_(torch.empty(2), 0.5, mean=1.0, seed=12345)
    assert len(stored) == 6
    for d in stored:
        assert_close(d.sample((2,) if d.batch_shape + d.event_shape == () else ()), expected)
        assert_close(d.entropy().mean() / d.event_shape.numel(), td.Normal(1.0, 0.5).entropy())


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 2.*upgrade"):
        Normal.__new__(Normal).__setstate__({"version": 2})


def test_rsample_under_a_selective_checkpoint_that_keeps_its_formula():
    from torch.utils import checkpoint

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addcmul.default])

    def function(scale):
        return fastnoise.Normal(torch.zeros(3), scale).rsample().square()

    scale = torch.ones(3, requires_grad=True)
    y = checkpoint.checkpoint(function, scale, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), scale)[0], 2 * y)
