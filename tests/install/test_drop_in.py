"""install changes the values of torch's draws, and nothing else."""

import itertools
import math
import warnings

import pytest
import torch
from torch._inductor.codecache import FxGraphHashDetails
from torch.nn import functional

import fastnoise

from .calls import after_keys, assert_same, seeded

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
NAMES = """bernoulli cauchy exponential geometric log_normal multinomial normal uniform rand_like
    randint randint_like randn randn_like dropout dropout2d dropout3d alpha_dropout
    feature_alpha_dropout rrelu"""


def outcome(call):
    """All but the values. A call that fails must leave torch's generator where it was."""
    state = torch.default_generator.manual_seed(0).get_state()
    try:
        x = call()
    except Exception as error:
        return type(error), torch.equal(state, torch.get_rng_state())
    strides = [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return type(x), x.shape, x.numel() and strides, x.dtype, x.device, x.requires_grad, x.is_leaf


def assert_like_torch(calls):
    want = [outcome(call) for _, call in calls]
    fastnoise.install(strict=True)
    wanted = [(each[0], True) if len(each) == 2 else each for each in want]
    got = [outcome(call) for _, call in calls]
    pairs = zip(calls, got, wanted, strict=True)
    differences = [f"{name}: {a}, {b}" for (name, _), a, b in pairs if a != b]
    assert not differences, "\n".join(differences)


def test_torchs_own_sample_inputs(device):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int64, torch.bool
    calls = []
    for op in (op for op in op_db if op.name.split(".")[-1] in NAMES.split()):
        samples = [e.sample_input for e in op.error_inputs(device)] if op.error_inputs_func else []
        # Only older releases refuse 2^24 categories, and these uninitialised ones would stop a GPU.
        samples = [s for s in samples if op.name != "multinomial" or s.input.numel() < 2**24]
        for dtype in op.supported_dtypes(device.type) & {*dtypes}:
            for grad in {False, dtype == torch.float32}:
                samples += op.sample_inputs(device, dtype, grad)
        name = op.name.split(".")[-1]
        in_place = op.variant_test_name == "in_place" or not hasattr(torch, name)
        function = getattr(functional if "." in op.name else torch, name, None)
        function = getattr(torch.Tensor, f"{name}_") if in_place and name == op.name else function
        calls += [
            ((op.name, s), lambda f=function, s=s: f(s.input, *s.args, **s.kwargs)) for s in samples
        ]
    assert len(calls) > 700
    assert_like_torch(calls)


def test_unusual_and_wrong_calls(each_way):
    def ones(*shape, **options):
        return torch.ones(shape or (4,), **options)

    def out(dtype=torch.int64):
        return torch.empty(0, dtype=dtype)

    def last():
        return ones(2, 3, 4, 5).to(memory_format=torch.channels_last)

    with torch.inference_mode():
        inference = ones()
    calls = [
        lambda: ones().normal_(0, math.inf),
        lambda: ones().normal_(0, -1),
        lambda: ones().uniform_(2, 2),
        lambda: ones().uniform_(2, 1),
        lambda: ones(dtype=torch.bfloat16).uniform_(1.001, 1.002),
        lambda: ones(dtype=torch.int32).normal_(),
        lambda: ones(dtype=torch.complex32).normal_(),
        lambda: ones(dtype=torch.float8_e5m2).uniform_(),
        lambda: ones(dtype=torch.float16).exponential_(1e-9),
        lambda: ones().exponential_(math.inf),
        lambda: ones(1).expand(4).uniform_(),
        lambda: ones(1).expand(4).cauchy_(),
        lambda: ones(requires_grad=True).normal_(),
        lambda: (ones(requires_grad=True) * 2)[1:].normal_(),
        lambda: ones(dtype=torch.complex64).conj().normal_(),
        lambda: ones().random_(2**30),
        lambda: ones().random_(-(2**63), None),
        lambda: ones(dtype=torch.uint8).random_(300),
        lambda: ones(dtype=torch.uint32).random_(),
        lambda: ones().random_(3, 3),
        lambda: ones().bernoulli_(1.5),
        lambda: ones().bernoulli_(ones() * 2),
        lambda: ones().bernoulli_(ones(3)),
        lambda: ones().bernoulli_(ones(dtype=torch.int64)),
        lambda: torch.bernoulli(ones(requires_grad=True)),
        lambda: torch.bernoulli(last(), out=out()),
        lambda: torch.normal(last(), 1.0),
        lambda: torch.normal(ones(3, 1), ones(1, 4, dtype=torch.float64)),
        lambda: torch.normal(ones(3), ones(4)),
        lambda: torch.normal(0.0, -ones()),
        lambda: torch.normal(ones(dtype=torch.complex64), 1.0),
        lambda: torch.normal(ones(), ones(dtype=torch.int64)),
        lambda: torch.normal(ones(), ones(), out=out(torch.float64)),
        lambda: torch.randn(2, 3, out=out(torch.float32)),
        lambda: torch.rand_like(last()),
        lambda: torch.randperm(0),
        lambda: torch.randperm(-1),
        lambda: torch.randperm(300, dtype=torch.uint8),
        lambda: torch.randperm(5, out=torch.empty(10)[::2]),
        lambda: torch.randperm(5, out=out()),
        lambda: torch.multinomial(ones(), 5),
        lambda: torch.multinomial(ones() * 0, 1),
        lambda: torch.multinomial(torch.tensor([1.0, 0, 0]), 2),
        lambda: torch.multinomial(ones(0, 3), 2),
        lambda: torch.multinomial(ones(3, 4).t(), 2, out=out()),
        lambda: torch.multinomial(ones(), 2, out=out(torch.int32)),
        lambda: torch.poisson(-ones()),
        lambda: torch.poisson(last()).contiguous(),
        lambda: functional.dropout(last()),
        lambda: functional.dropout(ones(1).expand(4)),
        lambda: functional.dropout(ones(0)),
        lambda: functional.dropout(ones().to_sparse(), 0.0).to_dense(),
        lambda: torch.dropout(ones(), 2.0, True),
        lambda: functional.rrelu(last(), training=True),
        lambda: functional.rrelu(ones(), 0.2, 0.2, training=True),
        lambda: torch.nested.nested_tensor([ones(2), ones(3)]).normal_()[1],
        lambda: functional.dropout(torch.nested.nested_tensor([ones(2), ones(3)]))[1],
        lambda: functional.dropout(torch.nested.nested_tensor([ones()], layout=torch.jagged))[0],
        lambda: torch.eye(3).to_sparse_csr().normal_().values(),
    ]
    assert_like_torch([(call.__code__.co_firstlineno, call) for call in calls])
    assert ones().uniform_(2, 2).tolist() == [2] * 4
    for write in (inference.normal_, lambda: functional.dropout(inference, inplace=True)):
        with pytest.raises(RuntimeError, match="nference"):
            write()


def test_a_draw_is_fastnoises_function_with_no_key_given(device, each_way):
    def draws(m, fill):
        x = torch.linspace(0, 1, 600, device=device).view(20, 30)
        return [
            *(m.randn(7, device=device), m.rand_like(x), m.randperm(50, device=device)),
            *(m.randint(3, 9, (70,), device=device), m.randint_like(x, 5), m.multinomial(x, 4)),
            *(m.multinomial(x, 40, True), m.dropout(x, 0.3, True), m.dropout(x, 1.0, True)),
            *(fill.bernoulli_(x.clone(), x), fill.bernoulli_(x.clone(), 0.2)),
            *(fill.exponential_(x.clone(), 3.0), fill.uniform_(x.clone(), -1, 4)),
            torch.normal(x, x + 1) if m is torch else m.normal_(x.clone(), x + 1, mean=x),
            torch.native_dropout(x, 0.3, True)[0] if m is torch else m.dropout(x, 0.3),
        ]

    want = seeded(draws, fastnoise, fastnoise)
    fastnoise.install(strict=True)
    assert_same(seeded(draws, torch, torch.Tensor), want)
    assert_same(seeded(draws, fastnoise, fastnoise), want)


def test_the_operators_that_have_no_function_of_their_name(installed, device):
    limits = {torch.bool: 1, torch.uint8: 255, torch.int32: 2**31 - 1, torch.bfloat16: 2**8}
    for dtype, most in (limits | {torch.float32: 2**24, torch.float64: 2**53}).items():
        x = torch.empty(2000, dtype=dtype, device=device)
        for low, bounds in ((0, ()), (1, (1, None))):
            want = seeded(fastnoise.randint, low, most + 1, x.shape, dtype=dtype)
            assert_same(seeded(x.random_, *bounds), want, dtype)
    x = torch.linspace(-1, 1, 99).bfloat16()
    slopes, state = seeded(fastnoise.uniform_, x.clone(), 0.1, 0.4)
    got = seeded(torch.rrelu, x.to(device), 0.1, 0.4, training=True)
    assert_same(got, (torch.where(x > 0, x, x * slopes), state))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_multinomial_goes_on_to_zero_weights(installed, device, dtype):
    """Beam sampling relies on it. fastnoise's own function refuses, which would stop a GPU."""
    for n in (9, 5000):
        weights = torch.zeros(2, n, dtype=dtype, device=device)
        weights[:, 1], weights[:, 2::3][:, :3] = -0.0, 1
        first, state = seeded(fastnoise.multinomial, weights, 3)
        zeros = torch.tensor([[0, 1, 3, 4]] * 2, device=device)
        assert_same(seeded(torch.multinomial, weights, 7), (torch.cat([first, zeros], 1), state))


def test_binomial_has_torchs_result_for_any_count_and_probability(backend, each_way):
    counts, chances = [-2, 0, 0.5, 3.9, 70, math.nan], [-1, 0, 1, 7]
    pairs = [*itertools.product(counts, chances), (5, math.nan), (0, math.nan), (math.inf, 0)]
    count, prob = torch.tensor(pairs).T.contiguous()
    # torch's CPU kernel returns a count that is not whole as it is, if the chance is 1.
    want = torch.binomial(count, prob).floor()
    fastnoise.install(strict=True)
    got = torch.binomial(count.to(backend), prob.to(backend))
    torch.testing.assert_close(got.cpu(), want, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_bad_concentration_gives_nan_and_changes_no_other_value(backend, each_way, dtype):
    """As after an overflow in mixed precision, where the scaler then skips the step."""
    bad = torch.tensor([[2, 1], [3, math.nan], [math.inf, 1], [-0.1, 2], [0, 4]], dtype=dtype)
    is_bad = ~bad.isfinite() | (bad < 0)
    fastnoise.install(strict=True)
    for draw, lost in (
        (torch._standard_gamma, is_bad),
        (torch._sample_dirichlet, is_bad.any(1, keepdim=True)),
    ):
        got, want = (seeded(draw, x.to(backend))[0].cpu() for x in (bad, bad.where(~is_bad, 1)))
        want = want.masked_fill(lost, math.nan)
        torch.testing.assert_close(got, want, equal_nan=True, rtol=0, atol=0)


def test_an_infinite_std_changes_no_other_element(installed, device):
    mean, std = torch.zeros(3, device=device), torch.tensor([1, math.inf, 2], device=device)
    z, state = seeded(fastnoise.randn, 3)
    assert_same(seeded(torch.normal, mean, std), (z * std.cpu(), state))


def test_with_match_cpu_a_torch_generator_gives_what_it_gives_under_patch(device):
    def draws():
        options = {"generator": torch.Generator(device).manual_seed(2**40), "device": device}
        return [draw(9, **options) for draw in (torch.randn, torch.rand, torch.randperm)]

    want = fastnoise.patch()(draws)()
    fastnoise.install(strict=True, match_cpu=True)
    assert_same(draws(), want)


def test_what_draws_nothing_takes_no_key(installed):
    generator, x = torch.Generator().manual_seed(0), torch.ones(3)

    def idle(**given):
        torch.randn(0, **given), torch.randperm(0, **given), torch.poisson(x[:0], **given)
        torch.rrelu(x, **given), torch.normal(0.0, x[:0], **given)
        return torch.dropout(x, 0.0, True), torch.dropout(x, 0.5, False)

    assert all(each is x for each in idle(generator=generator))
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(0).get_state())
    assert torch.equal(seeded(idle)[1], after_keys(0))


def test_gradients(installed, device, each_way):
    x = torch.linspace(-1, 1, 12, dtype=torch.float64, device=device, requires_grad=True)
    for function in (
        lambda x: functional.dropout(x, 0.3),
        lambda x: functional.dropout(x * 2, 0.3, inplace=True),
        lambda x: torch.native_dropout(x, 0.3, True)[0],
        lambda x: functional.rrelu(x, training=True),
        lambda x: functional.rrelu(x * 2, training=True, inplace=True),
        lambda x: (x * 2).normal_() + x,
    ):
        assert torch.autograd.gradcheck(lambda x, f=function: seeded(f, x)[0], x, fast_mode=True)
    assert not torch.autograd.grad(torch.normal(x, x.exp()).sum(), x)[0].any()


def test_dropout_stores_no_mask(installed):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        functional.dropout(torch.ones(100, requires_grad=True))
    assert saved == []


def test_installing_twice_says_nothing_and_uninstalling_restores_torch(capfd):
    def state():
        settings = FxGraphHashDetails.__init__, torch.cuda.manual_seed, torch.set_rng_state
        return seeded(lambda: functional.dropout(torch.randn(20)))[0].tolist(), settings

    before = state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fastnoise.install()
        first = state()
        fastnoise.install()
        assert state() == first
        assert first[0] != before[0]
        fastnoise.uninstall()
        assert state() == before
        fastnoise.uninstall()
    assert capfd.readouterr() == ("", "")
    with pytest.raises(TypeError, match="strict"):
        fastnoise.install("yes")


def test_patch_keeps_its_bits_and_its_coverage():
    def draws():
        with fastnoise.patch(generator := fastnoise.Generator(3)):
            covered = [torch.randn(5)]
            functional.dropout(covered[0]), torch.randint(9, (4,)), torch.poisson(torch.ones(2))
            return [*covered, torch.rand(5), fastnoise.randn(5)], generator.offset

    want = draws()
    fastnoise.install()
    assert_same(draws(), want)
    for uncovered in (functional.dropout, torch.bernoulli):
        with fastnoise.patch(strict=True), pytest.raises(RuntimeError, match="does not cover"):
            uncovered(torch.ones(3))
