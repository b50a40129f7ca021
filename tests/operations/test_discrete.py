"""What Bernoulli, integer and exponential draws accept and refuse. tests/backends checks values."""

import contextlib
import itertools
import math

import numpy as np
import pytest
import torch

import fastnoise
import simulated_gpu
from fastnoise import Generator, bernoulli_, exponential_, randint, randint_like
from fastnoise._checks import INTEGRAL, REAL
from tests import targets
from tests.engine.test_compile import check
from tests.engine.test_transforms import Call, same
from tests.operations.test_draws import BAD_TENSORS, refused
from tests.oracle import assert_same_bits, expected

dtypes = pytest.mark.parametrize("dtype", [*INTEGRAL, *REAL], ids=str)


def limits(dtype):
    if dtype.is_floating_point:
        return -(most := int(2 / torch.finfo(dtype).eps)), most
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@dtypes
def test_bernoulli_in_every_dtype(dtype, device, each_way):
    for p in (0.3, 1, torch.tensor(0.3), torch.linspace(0, 1, 70, device=device).half()):
        got = bernoulli_(torch.empty(2, 70, dtype=dtype, device=device), p, seed=1)
        assert_same_bits(got, expected("bernoulli", (p,), (1, 0, 0), got))


def test_probabilities_may_be_the_tensors_themselves(device, each_way):
    p = fastnoise.rand(40, 40, device=device, seed=1)
    want = bernoulli_(torch.empty(2, 40, 40, device=device), p, seed=2)
    same(bernoulli_(x := p.clone(), x, seed=2), want[0])
    same(bernoulli_(x := p.T.clone(), x.T, seed=2), want[0])
    same(torch.stack(bernoulli_([x := p.clone(), p.clone()], x, seed=2)), want)
    assert not bernoulli_(torch.empty_like(p), p.requires_grad_()).requires_grad


@pytest.mark.parametrize("p", [-1e-30, 1 + 2**-20, math.nan, math.inf])
def test_bad_probabilities(p, each_way):
    given = [torch.tensor([0.5, p, 0.5], dtype=dtype) for dtype in (torch.float32, torch.float64)]
    for each in (p, *given):
        refused(ValueError, "p must", lambda x, g, p=each: bernoulli_(x, p, generator=g))


def test_bad_probability_tensors(each_way):
    for error, text, p in [
        (TypeError, "p must be float", torch.ones(3, dtype=torch.int64)),
        (ValueError, "p has shape", torch.ones(2)),
        (ValueError, "p is on meta", torch.ones(3, device="meta")),
    ]:
        refused(error, text, lambda x, g, p=p: bernoulli_(x, p, generator=g))


@pytest.mark.gpu
def test_the_host_does_not_wait_to_check_a_gpus_probabilities():
    p = torch.tensor([0.0, 1.0], device="cuda")
    fastnoise.dropout(bernoulli_(torch.empty_like(p), p))  # A first use waits.
    with targets.no_host_sync():
        got = bernoulli_(torch.empty_like(p), p)
        fastnoise.dropout(got)
    assert got.tolist() == [0, 1]


@pytest.mark.gpu
@pytest.mark.kernels
@pytest.mark.skipif(not simulated_gpu.MODE, reason="a real GPU does not survive an assertion")
@pytest.mark.parametrize("backend", targets.KERNELS[:2], indirect=True)
def test_a_gpu_stops_at_a_bad_probability(backend):
    for bad, dtype in itertools.product([-1, math.nan, 2], REAL[2:]):
        p = torch.tensor([0.5, bad], device=backend, dtype=dtype)
        with pytest.raises(RuntimeError, match="(?i)assert"):
            bernoulli_(torch.empty_like(p), p)


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
def test_a_bound_that_changes_in_place_is_read_at_each_call(kind, each_way, tmp_path, request):
    request.addfinalizer(fastnoise.uninstall)
    for is_traced in (False, True):
        if is_traced:
            fastnoise.install(trace=tmp_path)
        high, rate, g = kind(2), kind(1.0), Generator(1)
        for step in range(3):
            want = randint(int(high), (50,), seed=1, offset=50 * step)
            assert torch.equal(randint(high, (50,), generator=g), want)
            assert torch.equal(randint_like(want, 0, high, seed=1, offset=50 * step), want)
            want = exponential_(torch.empty(5), float(rate), seed=1)
            with contextlib.suppress(TypeError):
                assert torch.equal(exponential_(torch.empty(5), rate, seed=1), want)
            high *= 10
            rate *= 10


def test_a_lone_low_is_not_taken_for_high():
    refused(TypeError, "without high", lambda x, g: randint(low=5, size=(3,), generator=g))
    refused(TypeError, "without high", lambda x, g: randint_like(x, low=5, generator=g))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [name for name in BAD_TENSORS if name not in ("integer", "bool")])
def test_bad_tensors(name):
    error, text, make = BAD_TENSORS[name]
    for draw in (bernoulli_, exponential_):
        refused(error, text, lambda x, g, draw=draw: draw([x, make()], generator=g))


@dtypes
def test_integers_span_what_a_dtype_holds_and_no_more(dtype, device, each_way):
    least, greatest = limits(dtype)
    got = randint(least, greatest + 1, (3, 50), dtype=dtype, device=device, seed=1)
    assert_same_bits(got, expected("integers", (least, greatest + 1), (1, 0, 0), got))
    like = randint_like(got.T, least, greatest + 1, seed=1)
    assert like.stride() == (1, 50)
    assert_same_bits(like.reshape(3, 50), got)
    for bounds in ((least - 1, greatest), (least, greatest + 2)):
        refused(
            ValueError, "holds", lambda x, g, b=bounds: randint(*b, (0,), dtype=dtype, generator=g)
        )


@dtypes
def test_every_dtype_of_integers_under_vmap(dtype):
    each = torch.vmap(lambda _: randint(2, (9,), dtype=dtype, seed=1), randomness="different")
    assert_same_bits(each(torch.empty(3)), randint(2, (3, 9), dtype=dtype, seed=1))


def test_the_ways_to_give_bounds():
    want = randint(0, 7, (2, 3), seed=1)
    assert want.dtype == torch.int64
    for got in [
        randint(7, (2, 3), seed=1),
        randint(7, size=[2, 3], dtype=None, seed=1),
        randint(high=7, size=want.shape, seed=1),
        randint(low=np.int8(0), high=torch.tensor(7), size=(np.int64(2), 3), seed=1),
        randint_like(want, 7, seed=1),
        randint_like(want, high=7, seed=1),
        randint_like(want.float(), 0, 7, dtype=torch.int64, seed=1),
    ]:
        same(got, want)
    assert randint(7, (), seed=1) == want[0, 0]
    assert randint(7, (2,), dtype=torch.float32, requires_grad=True).requires_grad


@pytest.mark.parametrize(
    ("error", "text", "arguments", "options"),
    [
        (ValueError, "less than high", (3, 3, (2,)), {}),
        (ValueError, "less than high", (-1, (0,)), {"dtype": torch.float32}),
        (TypeError, "high must be an integer", (2.0, (2,)), {}),
        (TypeError, "low must be an integer", (True, 3, (2,)), {}),
        (TypeError, "high must be an integer", (), {"size": (2,)}),
        (TypeError, "size must be a tuple", (0, 5), {}),
        (ValueError, "each size", (5, (-1,)), {}),
        (TypeError, "complex64", (5, (2,)), {"dtype": torch.complex64}),
        (TypeError, "requires_grad", (5, (2,)), {"requires_grad": True}),
    ],
)
def test_bad_integers(error, text, arguments, options, each_way):
    refused(error, text, lambda x, g: randint(*arguments, **options, generator=g))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_bounds_and_sizes_may_vary(compiler, device):
    def function(x, high, g):
        steps = randint(-(2**63), high, (len(x),), device=device, generator=g)
        return steps, randint_like(x, len(x), dtype=torch.int8, generator=g)

    def program(function):
        g, sizes = Generator(0), [(5, 2**62 + 1), (7, 2**61 + 3), (100, 9)]
        return [function(torch.ones(n, device=device), high, g) for n, high in sizes], g.offset

    torch._dynamo.reset()
    check(function, program, compiler, dynamic=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_bound_may_be_a_size(strict):
    module = Call(lambda x: randint(x.shape[0], (50,), dtype=torch.int8, seed=1))
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (torch.ones(5, 2),), dynamic_shapes=sizes, strict=strict)
    same(program.module()(torch.ones(90, 2)), randint(90, (50,), dtype=torch.int8, seed=1))
    with pytest.raises(ValueError, match="holds every integer"):
        program.module()(torch.ones(200, 2))


@pytest.mark.parametrize(
    ("rate", "dtype"),
    [(r, torch.float32) for r in (0, -1.0, math.nan, math.inf, 1e-38, 1e38)]
    + [(2e-4, torch.float16), (16385, torch.float16), (5e-324, torch.float64)],
)
def test_bad_rates(rate, dtype, each_way):
    tensors = torch.empty(0, dtype=dtype), torch.empty(2, dtype=dtype)
    for last in tensors:
        refused(ValueError, "rate", lambda x, g, t=last: exponential_([x, t], rate, generator=g))


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_the_extreme_rates_give_neither_zero_nor_infinity(dtype, device):
    info = torch.finfo(dtype)
    for rate in (1 / info.tiny, 16.001 / info.max):
        got = exponential_(torch.empty(5000, dtype=dtype, device=device), rate, seed=1)
        assert_same_bits(got[:300], expected("exponential", (rate,), (1, 0, 0), got[:300]))
        assert ((got > 0) & got.isfinite()).all()


def test_rand_like(device):
    x = torch.empty(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    got = fastnoise.rand_like(x, seed=1)
    assert got.stride() == x.stride()
    same(got, fastnoise.rand(x.shape, device=device, seed=1))
    options = {"dtype": torch.complex64, "requires_grad": True, "seed": 1}
    got = fastnoise.rand_like(x, device="cpu", memory_format=torch.contiguous_format, **options)
    assert got.is_contiguous()
    assert got.requires_grad
    same(got, fastnoise.rand(x.shape, **options))
