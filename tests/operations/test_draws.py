"""What the public draws accept and refuse, and how they get on with autograd and odd tensors."""

import contextlib
import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import fastnoise
from fastnoise import Generator, add_normal_, normal_, randn, trunc_normal_, uniform_
from fastnoise._backends import job
from fastnoise._checks import REAL
from tests.engine.test_transforms import Watch
from tests.oracle import assert_same_bits

IN_PLACE = [normal_, add_normal_, uniform_, trunc_normal_]
pytestmark = pytest.mark.usefixtures("each_way")


def refused(error, text, call):
    """`call(x, g)` raises, and neither x, g nor torch's generator changes."""
    x, g, state = torch.ones(2, 3), Generator(0), torch.get_rng_state()
    for generator in (g, None):
        with pytest.raises(error, match=text):
            call(x, generator)
    assert torch.equal(x, torch.ones(2, 3))
    assert (g.offset, x._version) == (0, 0)
    assert torch.equal(torch.get_rng_state(), state)


def quantised():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)


def freed(skip=0, step=1, left=0, dtype=torch.float32):
    tensor = torch.ones(30, dtype=dtype)[skip::step]
    tensor.untyped_storage().resize_(left * dtype.itemsize)
    return tensor


BAD_TENSORS = {
    "integer": (TypeError, "int64", lambda: torch.ones(3, dtype=torch.int64)),
    "bool": (TypeError, "bool", lambda: torch.ones(3, dtype=torch.bool)),
    "float8": (TypeError, "float8", lambda: torch.empty(3, dtype=torch.float8_e5m2)),
    "quantised": (TypeError, "qint8", quantised),
    "coo": (TypeError, "dense", lambda: torch.eye(3).to_sparse()),
    "csr": (TypeError, "dense", lambda: torch.eye(3).to_sparse_csr()),
    "nested": (TypeError, "nested", lambda: torch.nested.nested_tensor([torch.ones(2)])),
    "array": (TypeError, "expected a tensor", lambda: np.ones(3)),
    "expanded": (ValueError, "share memory", lambda: torch.ones(1).expand(3)),
    "unfolded": (ValueError, "share memory", lambda: torch.ones(5).unfold(0, 3, 1)),
    "tangled": (ValueError, "share memory", lambda: torch.ones(99).as_strided((4, 3), (4, 6))),
    "leaf": (ValueError, "no_grad", lambda: torch.ones(3, requires_grad=True)),
    "leaf view": (ValueError, "no_grad", lambda: torch.ones(3, requires_grad=True)[1:]),
    "inference": (ValueError, "inference", torch.inference_mode()(lambda: torch.ones(3))),
    "freed": (ValueError, "no memory", freed),
    "freed view": (ValueError, "no memory", lambda: freed(10)),
    "shrunk": (ValueError, "storage", lambda: freed(left=29)),
    "shrunk view": (ValueError, "storage", lambda: freed(10, left=29)),
    "shrunk under its stride": (ValueError, "storage", lambda: freed(1, 14, left=29)),
    "unbound": (
        ValueError,
        "view",
        lambda: (torch.ones(2, 2, requires_grad=True) * 2).unbind()[0],
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("draw", IN_PLACE)
@pytest.mark.parametrize("name", BAD_TENSORS)
def test_bad_tensors_alone_and_last_in_a_list(draw, name):
    error, text, make = BAD_TENSORS[name]
    refused(error, text, lambda x, g: draw(make(), generator=g))
    refused(error, text, lambda x, g: draw([x, make()], generator=g))


@pytest.mark.parametrize("draw", [normal_, add_normal_, trunc_normal_])
@pytest.mark.parametrize("sigma", [-1, -1e-30, math.nan, math.inf, 1e39, 10**400, np.float32(-1)])
def test_bad_sigma(draw, sigma):
    refused(ValueError, "sigma", lambda x, g: draw(x, sigma, generator=g))


@pytest.mark.parametrize(
    ("draw", "arguments", "error", "text"),
    [
        (normal_, {"sigma": "1"}, TypeError, "sigma"),
        (normal_, {"sigma": True}, TypeError, "sigma"),
        (normal_, {"mean": 1j}, TypeError, "mean"),
        (normal_, {"mean": math.nan}, ValueError, "mean"),
        (normal_, {"sigma": torch.tensor([1.0, -1, 1])}, ValueError, "negative"),
        (normal_, {"sigma": torch.tensor([1.0, math.nan, 1])}, ValueError, "finite"),
        (normal_, {"sigma": torch.ones(2)}, ValueError, "broadcast"),
        (normal_, {"mean": torch.ones(1, 2, 3)}, ValueError, "broadcast"),
        (normal_, {"mean": torch.ones(3, device="meta")}, ValueError, "move it"),
        (normal_, {"mean": torch.ones(3, requires_grad=True)}, ValueError, "rsample"),
        (normal_, {"offset": 3}, ValueError, "needs seed"),
        (add_normal_, {"alpha": math.inf}, ValueError, "alpha"),
        (add_normal_, {"sigma": 1e30, "alpha": 1e30}, ValueError, "alpha"),
        (uniform_, {"low": 1, "high": 1}, ValueError, "less than"),
        (uniform_, {"high": math.inf}, ValueError, "finite"),
        (uniform_, {"low": -3e38, "high": 3e38}, ValueError, "high - low"),
        (uniform_, {"low": 1 + 1e-9, "high": 1 + 2e-9}, ValueError, "no value"),
        (trunc_normal_, {"low": 2, "high": -2}, ValueError, "less than"),
        (trunc_normal_, {"low": math.nan}, ValueError, "low"),
        (trunc_normal_, {"low": 8, "high": 9}, ValueError, "tail"),
        (trunc_normal_, {"low": -math.inf, "high": -50}, ValueError, "tail"),
        (trunc_normal_, {"sigma": 1e6}, ValueError, "too close"),
        (trunc_normal_, {"sigma": 0, "mean": 3}, ValueError, "sigma is 0"),
        (trunc_normal_, {"sigma": torch.ones(3)}, TypeError, "sigma"),
    ],
)
def test_bad_arguments(draw, arguments, error, text):
    refused(error, text, lambda x, g: draw(x, generator=g, **arguments))


@pytest.mark.parametrize("draw", IN_PLACE)
@pytest.mark.parametrize(
    ("key", "error", "text"),
    [
        ({"seed": 2**64}, ValueError, "seed"),
        ({"seed": -(2**63) - 1}, ValueError, "seed"),
        ({"seed": 1.0}, TypeError, "seed"),
        ({"seed": 1, "offset": -1}, ValueError, "offset"),
        ({"seed": 1, "offset": 2**63 - 5}, ValueError, "past 2"),
        ({"seed": 1, "generator": Generator(0)}, ValueError, "not both"),
        ({"generator": Generator(0, offset=2**63 - 5)}, ValueError, "past 2"),
        ({"generator": torch.Generator()}, TypeError, r"pass fastnoise.Generator\(seed\)"),
        ({"generator": 5}, TypeError, "generator"),
        ({"generator": [Generator(0)] * 3}, ValueError, "one for each row"),
    ],
)
def test_bad_keys(draw, key, error, text):
    refused(error, text, lambda x, _: draw(x, **key))


def test_bad_factory_arguments():
    refused(TypeError, "int32", lambda _, g: randn(3, dtype=torch.int32, generator=g))
    refused(ValueError, "size", lambda _, g: randn(2, -1, generator=g))
    refused(TypeError, "size", lambda _, g: fastnoise.rand(2.5, generator=g))
    refused(ValueError, "n must", lambda _, g: fastnoise.randperm(-1, generator=g))
    refused(
        ValueError, "hold", lambda _, g: fastnoise.randperm(257, dtype=torch.uint8, generator=g)
    )
    refused(TypeError, "grad", lambda _, g: fastnoise.randperm(3, requires_grad=True, generator=g))
    with pytest.raises(ValueError, match="one of auto"), fastnoise.use_backend("gpu"):
        pass


def test_numpy_scalars_are_numbers():
    got = normal_(
        torch.empty(5), np.float32(0.5), mean=np.int64(2), seed=np.uint8(3), offset=np.int32(4)
    )
    assert_same_bits(got, normal_(torch.empty(5), 0.5, mean=2.0, seed=3, offset=4))
    assert randn(np.int64(2), 3).shape == randn([np.int32(2), 3]).shape == (2, 3)


def test_sigma_zero_gives_the_mean(device):
    g = Generator(0)
    for draw in (normal_, trunc_normal_):
        assert draw(torch.empty(9, device=device), 0, mean=1.5, generator=g).tolist() == [1.5] * 9
    assert g.offset == 18


def test_factories(device):
    want = randn(120, seed=1)
    like = torch.empty(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    got = fastnoise.randn_like(like, requires_grad=True, seed=1)
    assert (got.stride(), got.device, got.is_leaf, got.requires_grad) == (
        (like.stride(), device, True, True)
    )
    assert_same_bits(got.detach().flatten(), want)
    assert_same_bits(randn((), device=device, seed=1), want[0])
    assert_same_bits(fastnoise.randn_like(like.int(), dtype=torch.float32, seed=1).flatten(), want)
    assert_same_bits(fastnoise.rand(7, device=device, seed=1), uniform_(torch.empty(7), seed=1))
    assert fastnoise.randperm(256, dtype=torch.uint8, device=device).sort()[0].tolist() == [
        *range(256)
    ]


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_bounds_hold_after_rounding(device, dtype):
    x, step = torch.empty(200_000, dtype=dtype, device=device), torch.finfo(dtype).eps
    for low, high in [(0, 1), (-0.1, 0.1), (1, 1 + 4 * step), (-1 - 4.4 * step, -1)]:
        uniform_(x, low, high, seed=1)
        assert low <= x.min().item() < x.max().item() < high
        assert not (x == high).any()
    for low, high in [(5, 6), (-0.1, 0.1), (-3.3, -3.1)]:
        trunc_normal_(x, low=low, high=high, seed=1)
        assert low <= x.min().item() < x.max().item() <= high


@pytest.mark.parametrize("draw", IN_PLACE)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: [x]])
def test_a_write_is_noticed_by_autograd(device, draw, view):
    saved = torch.ones(2, 3, device=device)
    loss = (torch.ones(2, 3, device=device, requires_grad=True) * saved).sum()
    draw(view(saved))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(("draw", "slope"), [(normal_, 0), (uniform_, 0), (add_normal_, 2)])
def test_gradients_pass_an_add_and_stop_at_a_fill(device, draw, slope):
    leaf = torch.ones(4, device=device, requires_grad=True)
    y = leaf * 2
    draw(y[:2], seed=1)
    assert_same_bits(y.detach()[:2], draw(torch.full((2,), 2.0), seed=1))
    assert torch.autograd.grad(y.sum(), leaf)[0].tolist() == [slope, slope, 2, 2]
    with forward_ad.dual_level():
        dual = draw(forward_ad.make_dual(torch.ones(2), torch.full((2,), 2.0)), seed=1)
        assert forward_ad.unpack_dual(dual).tangent.tolist() == [slope, slope]


def test_parameters_under_no_grad(device):
    model = torch.nn.Linear(3, 2, device=device)
    with torch.no_grad():
        written = normal_(model.parameters(), seed=1)
    assert [id(p) for p in written] == [id(p) for p in model.parameters()]
    assert_same_bits(torch.cat([p.detach().flatten() for p in written]), randn(8, seed=1))


@pytest.mark.parametrize("draw", [normal_, add_normal_])
@pytest.mark.parametrize("lazy", [torch.conj, lambda x: x.conj().imag, torch._neg_view])
def test_lazy_views_read_back_the_draw(device, draw, lazy):
    x = lazy(torch.full((5,), 1 + 2j, device=device))
    want = draw(x.resolve_conj().resolve_neg().clone(), seed=1)
    assert torch.equal(draw(x, seed=1), want)


def test_interleaved_strides_that_do_not_overlap(device):
    x = torch.zeros(20, device=device).as_strided((3, 2), (2, 3))
    assert_same_bits(normal_(x, seed=1), randn(3, 2, seed=1))


def test_tensors_that_share_memory_go_in_turn(device):
    got, want, g = torch.zeros(5000, device=device), torch.zeros(5000), Generator(1)
    add_normal_([got, got[1000:], got[::2], got], seed=1)
    for part in (want, want[1000:], want[::2], want):
        add_normal_(part, generator=g)
    assert_same_bits(got, want)


def test_parameters_that_the_draw_overwrites(device):
    x = fastnoise.rand(40, 600, device=device, seed=2)
    want = normal_(torch.empty_like(x), x[:1].clone(), mean=x.clone(), seed=1)
    assert_same_bits(normal_(x, x[:1], mean=x, seed=1), want)


def test_a_0d_cpu_parameter_and_a_list_across_devices(device):
    got = normal_([torch.empty(3, device=device), torch.empty(4)], torch.tensor(0.5), seed=1)
    assert_same_bits(torch.cat([part.cpu() for part in got]), normal_(torch.empty(7), 0.5, seed=1))


def test_a_view_too_large_for_one_job_is_split(device, monkeypatch):
    def draw():
        x, sigma = torch.ones(9, 11, 5, device=device).permute(2, 0, 1), torch.arange(11.0)
        generators = [Generator(row) for row in range(5)]
        return normal_(x, sigma.to(device), mean=sigma[:9, None].to(device), generator=generators)

    want = draw()
    monkeypatch.setattr(job, "MAX_VIEW_ELEMENTS", 3)
    assert_same_bits(draw(), want)


def test_a_refused_draw_leaves_autograd_intact():
    w = torch.ones(3, requires_grad=True)
    y = w.exp()
    with pytest.raises(ValueError, match="past 2"):
        normal_(y, seed=0, offset=2**63 - 1)
    with pytest.raises(ValueError, match="autograd forbids"):
        normal_([y, (w * 2).chunk(3)[0]], seed=0)
    assert torch.equal(torch.autograd.grad(y.sum(), w)[0], y)


def test_iterables_that_would_mislead():
    refused(TypeError, "no fixed order", lambda x, g: normal_({x}, generator=g))
    for module in (torch.nn.Linear(1, 1), torch.nn.Sequential(torch.nn.Linear(1, 1))):
        with pytest.raises(TypeError, match=r"Pass its parameters\(\)"):
            add_normal_(module, seed=0)
    parameters = iter([torch.ones(3)])
    add_normal_(parameters, seed=0)
    with pytest.raises(ValueError, match="used before"):
        add_normal_(parameters, alpha=-1, seed=0)


def test_a_parameter_beyond_the_working_type():
    sigma = torch.tensor(1e300, dtype=torch.float64)
    refused(ValueError, "range of float32", lambda x, g: normal_(x, sigma, generator=g))


def test_the_extension_counts_its_references_to_none_true_and_false():
    """From Python 3.12 these macros do not, and a wheel built there would crash on 3.10."""
    sources = list(Path(__file__).parents[2].glob("csrc/**/*.cpp"))
    assert sources
    assert [path for path in sources if "Py_RETURN_" in path.read_text("utf-8")] == []


@pytest.mark.parametrize(
    "draw", [fastnoise.randn, fastnoise.rand, fastnoise.replay.Generator(0, "T4").randn]
)
@pytest.mark.parametrize("size", [(True,), (2, True), ([2.0],), (-1,)], ids=str)
def test_a_bad_size_is_named(draw, size):
    with pytest.raises((TypeError, ValueError), match="each size"):
        draw(*size)


@pytest.mark.parametrize("context", [contextlib.nullcontext, Watch])
@pytest.mark.parametrize("name", ["sigma", "mean"])
@pytest.mark.parametrize("dtype", [*REAL, torch.int32], ids=str)
@pytest.mark.parametrize(("skip", "step", "left"), [(27, 1, 0), (27, 1, 29), (1, 14, 29)])
def test_a_parameter_must_lie_within_its_storage(context, name, dtype, skip, step, left):
    value = freed(skip, step, left, dtype)

    def draw(x, g):
        with context():
            normal_(x, generator=g, **{name: value})

    refused(ValueError, "storage", draw)


def test_a_storage_that_is_just_long_enough():
    assert_same_bits(normal_(freed(0, 14, left=29), seed=1), randn(3, seed=1))


def test_an_array_is_pointed_to_from_numpy():
    refused(TypeError, r"torch\.from_numpy", lambda _, g: normal_(np.ones((2, 3)), generator=g))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_wrapper_that_refuses_the_draw_moves_nothing():
    masked = torch.masked.masked_tensor(torch.zeros(2), torch.tensor([True, False]))
    refused(TypeError, "fastnoise", lambda x, g: normal_([x, masked], generator=g))


@pytest.mark.parametrize("draw", [randn, fastnoise.rand])
def test_the_size_as_a_keyword(draw):
    for size, shape in (((2, 3), (2, 3)), ([], ()), (torch.Size([4]), (4,))):
        assert_same_bits(draw(size=size, seed=0), draw(shape, seed=0))
    refused(TypeError, "twice", lambda _, g: draw(2, size=(2,), generator=g))


def test_a_long_list_converts_its_operands_once(monkeypatch):
    seen, convert = [], fastnoise._engine.plan._converted
    monkeypatch.setattr(
        fastnoise._engine.plan, "_converted", lambda *args: seen.append(args) or convert(*args)
    )
    whole, sigma = torch.zeros(300, 2), torch.tensor([0.5, 2.0], dtype=torch.float64)
    whole[-1] = 3
    want = normal_(whole.clone(), sigma, mean=whole[-1], seed=1)
    seen.clear()
    normal_([*whole], sigma, mean=whole[-1], seed=1)  # The mean is the last of the list.
    assert_same_bits(whole, want)
    assert len(seen) == 4  # Each as it is, and then as a copy.
