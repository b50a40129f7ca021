"""Every random operator is accounted for, on every device."""

import contextlib
import math
import re
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException
from torch.nn import functional

import fastnoise
from fastnoise._install import fallback, table
from fastnoise._install.table import Kind, row_of
from fastnoise._torch import dispatcher
from tests import gpu_keys

from .calls import OPERATORS, after_keys, arguments, assert_same, call, past_float32, seeded

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TAGGED = dispatcher.random_operators()
ROWS = "fastnoise's", "Built on", "Draw nothing", "Depend on"


def test_the_docs_list_every_tagged_operator_under_its_kind():
    page = (Path(__file__).parents[2] / "docs/install.md").read_text("utf-8")
    listed = {
        kind: re.findall(r"`([\w.*]+)`", re.search(rf"^\| {row}.*?\|(.*?)\|", page, re.M)[1])
        for kind, row in zip(Kind, ROWS, strict=True)
    }
    leaves = listed[Kind.OURS]
    for name in TAGGED:
        kind, short = row_of(name).kind, name.partition("::")[2]
        packet = short.partition(".")[0]
        if kind is not Kind.COMPOSITE or not {packet, f"{packet}_"} & {*leaves}:
            assert any(re.fullmatch(each.replace("*", ".*"), packet) for each in listed[kind]), name
    assert len(TAGGED) > 140


def test_the_tagged_operators_outside_aten_draw_through_it(installed):
    options = {"dtype": torch.float32, "device": torch.device("cpu")}
    normal = seeded(torch.ops.prims.normal, [9], mean=0, std=1, requires_grad=False, **options)
    assert_same(normal, seeded(fastnoise.randn, 9))
    uniform = seeded(torch.ops.prims.uniform, [9], low=0, high=1, stride=[1], **options)
    assert_same(uniform, seeded(fastnoise.rand, 9))
    for name in torch._C._dispatch_get_all_op_names():
        whole, _, overload = name.partition(".")
        if (
            torch.Tag.nondeterministic_seeded
            in torch._C._get_operation_overload(whole, overload)[2]
        ):
            assert name in TAGGED or re.match(r"fastnoise::|\w*prims::", name)


def test_those_that_are_built_on_others_have_no_kernel_for_any_device():
    for name, operator in TAGGED.items():
        own = [key for key in dispatcher.device_keys() if dispatcher.has_kernel(operator, key)]
        assert row_of(name).kind is not Kind.COMPOSITE or not {"CPU", "CUDA"} & {*own}, name
    assert {"CPU", "CUDA", "XPU", "MPS", "PrivateUse1"} <= {*dispatcher.device_keys()}


def test_the_others_are_caught_before_any_devices_kernel_until_uninstall():
    def tables():
        return {name: torch._C._dispatch_dump_table(name) for name in [*TAGGED, "aten::add.Tensor"]}

    before = tables()
    fastnoise.install()
    during = tables()
    assert during["aten::add.Tensor"] == before["aten::add.Tensor"]
    for name in TAGGED:
        row = row_of(name)
        if (
            row.is_fused_attention
        ):  # It is watched from Python, so that plain attention stays quick.
            assert during[name] == before[name]
        elif row.composite or row.kind in (Kind.OURS, Kind.WARNS):
            for key in ("AutogradCUDA", "CUDA", "CPU") if row.composite else ("BackendSelect",):
                assert re.search(rf"^{key}: registered at \S*_install", during[name], re.M), name
    fastnoise.uninstall()
    assert tables() == before


def test_each_takes_one_key_whatever_the_device_and_the_strides(each_rule, device, each_way):
    for name in OPERATORS:
        want, state = seeded(call, name, arguments(name))
        assert torch.equal(state, after_keys(1)), name
        assert not torch.equal(call(name, arguments(name))[0], want[0]), name
        got, state = seeded(call, name, arguments(name, device, transposed=True))
        assert got[0].device == device, name
        if device.type == "cuda":
            assert torch.cuda.default_generators[0].get_offset() == (0 if each_rule else 4), name
        assert torch.equal(state, after_keys(1)), name
        if "alpha" in name or "feature" in name:  # Only the mask is ours, and not the arithmetic.
            torch.testing.assert_close(got, want, check_device=False)
        else:
            assert_same(got, want, name)


def test_each_follows_a_torch_generator_and_leaves_the_default_one(each_rule, device, each_way):
    fastnoise.install(keep_cpu_generators=False)
    for name in (name for name in OPERATORS if "generator" in str(OPERATORS[name]._schema)):
        cpu, there = (torch.Generator(each).manual_seed(5) for each in ("cpu", device))
        if device.type == "cuda" and not each_rule:
            cpu.set_state(gpu_keys.cpu_state(5))
        for _ in range(2):
            want = call(name, arguments(name) | {"generator": cpu})
            got, state = seeded(call, name, arguments(name, device) | {"generator": there})
            assert_same(got, want, name)
            assert torch.equal(state, after_keys(0)), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(installed, device, dtype):
    def draws(device):
        x = torch.full((40, 50), 0.25, dtype=dtype, device=device)
        gamma = torch._standard_gamma(x * 8)
        fills = [x.clone().normal_(), x.clone().random_(), x.clone().cauchy_(), x.bernoulli()]
        return gamma, fills, functional.dropout(x, 0.3), torch.native_dropout(x, 0.3, True)

    assert_same(seeded(draws, device), seeded(draws, "cpu"))


def test_with_match_cpu_unbounded_int64s_are_those_of_torchs_cpu_generator(device):
    def draws(device):
        x = torch.empty(5, dtype=torch.int64, device=device)
        return x.clone().random_(), x.clone().random_(-(2**63), None)

    want = seeded(draws, "cpu")
    fastnoise.install(strict=True, match_cpu=True)
    assert_same(seeded(draws, device), want)


def test_none_needs_the_fallback(installed, device, monkeypatch):
    monkeypatch.setattr(fallback, "draw", None)
    for name in OPERATORS:
        assert call(name, arguments(name, device))[0].device == device, name

    def odd(device):
        x = torch.ones(500, device=device)
        return [
            *(x.clone().normal_(0, math.inf), x.half().normal_(1, 1e39), x.cfloat().uniform_(2, 2)),
            *(x.half().exponential_(1e-4), x.clone().exponential_(math.inf)),
            *(x.bfloat16().uniform_(1.001, 1.002), x.double().uniform_(0, 0)),
            *(torch.normal(x, math.inf), torch.normal(x.cfloat(), x * 2)),
        ]

    assert_same(got := seeded(odd, device), seeded(odd, "cpu"))
    assert torch.equal(got[1], after_keys(9))
    assert got[0][3].median().item() == pytest.approx(6931, rel=0.2)
    assert [got[0][-1].mean().item(), got[0][-1].var().item()] == pytest.approx([1, 4], abs=0.5)


def test_the_variates_are_fastnoises_own_functions(installed, device):
    x = torch.arange(1.0, 25, device=device).view(4, 6)
    for theirs, ours, given in [
        (torch._standard_gamma, fastnoise.gamma, [x]),
        (torch._sample_dirichlet, fastnoise.dirichlet, [x]),
        (torch.poisson, fastnoise.poisson, [x]),
        (lambda n, p: torch.binomial(n + 0.5, p), fastnoise.binomial, [x, x / 30]),
    ]:
        assert_same(seeded(theirs, *given), seeded(ours, *given))


def test_the_fallback_uses_its_whole_key(matching):
    """Seeds that differ only in their high halves are one seed to torch's CPU generator."""
    a, b = (past_float32(torch.Generator().manual_seed(s)) for s in (1, 1 + 2**32))
    assert not torch.equal(a, b)
    assert seeded(past_float32)[0].mean() == pytest.approx(2**29, rel=0.03)


@pytest.mark.gpu
def test_with_match_cpu_a_seed_from_a_gpus_generator_is_refused(matching):
    with pytest.raises(RuntimeError, match="give it bounds"):
        torch.empty(2, dtype=torch.int64, device="cuda").random_(generator=torch.Generator("cuda"))


def test_a_fused_kernel_says_so_before_it_runs():
    """These have no CPU kernel, so a call that is let through ends in NotImplementedError."""
    x, aten = torch.ones(1, 1, 2, 8), torch.ops.aten

    def rnn(p, train=True):
        return aten._cudnn_rnn(
            x, [x], 1, None, x, None, 2, 8, 0, 2, False, p, train, False, [], None
        )

    calls = {
        lambda p: aten._scaled_dot_product_flash_attention(x, x, x, p): "sdpa_kernel",
        lambda p: aten._scaled_dot_product_efficient_attention(x, x, x, None, True, p): "MATH",
        lambda p: aten._scaled_dot_product_cudnn_attention(x, x, x, None, True, p): "MATH",
        lambda p: torch._scaled_dot_product_flash_attention(x, x, x, dropout_p=p): "MATH",
        lambda p: aten._scaled_dot_product_cudnn_attention.default(x, x, x, None, True, p): "MATH",
        rnn: "a layer at a time",
    }
    for fused, way_out in calls.items():
        fastnoise.install()
        with pytest.warns(RuntimeWarning, match=way_out), pytest.raises(NotImplementedError):
            fused(0.1)
        with pytest.raises(NotImplementedError):
            fused(0.1)
        fastnoise.install(strict=True)
        with pytest.raises(RuntimeError, match=f"fastnoise.install.*{way_out}"):
            fused(0.1)
        with pytest.raises(NotImplementedError):
            fused(0.0)
        with pytest.raises(NotImplementedError):
            rnn(0.1, train=False)
        fastnoise.uninstall()
    with pytest.raises(RuntimeError, match="dropout"):
        aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, 0.1)


def test_an_operator_that_a_newer_torch_adds_warns(monkeypatch, request):
    known = {k: row for k, row in table._ROWS.items() if row.kind in (Kind.OURS, Kind.NO_DRAW)}
    monkeypatch.setattr(table, "_ROWS", known)
    request.addfinalizer(row_of.cache_clear)
    row_of.cache_clear()
    x = torch.ones(3)
    for unknown in (lambda: torch.randn(3), lambda: torch.rand(3), lambda: torch.rand_like(x)):
        fastnoise.install()
        with pytest.warns(RuntimeWarning, match="is not covered"):
            assert unknown().shape == (3,)
        fastnoise.install(strict=True)
        with pytest.raises(RuntimeError, match="is not covered"):
            unknown()
        fastnoise.uninstall()


@pytest.mark.parametrize("device", ["meta", "fake cpu", "fake cuda"])
def test_tensors_without_values_are_as_with_torch_and_take_no_key(device):
    if device == "fake cuda" and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")

    def outcomes():
        FakeTensorMode.cache_clear()  # It remembers results from other tests, and other kernels.
        found = {}
        for name in OPERATORS:
            given, kind = arguments(name, "meta"), device.removeprefix("fake ")
            fake = FakeTensorMode(allow_fallback_kernels=False)
            with fake if "fake" in device else contextlib.nullcontext():
                for key, value in given.items():
                    if isinstance(value, torch.Tensor):
                        given[key] = torch.empty(value.shape, dtype=value.dtype, device=kind)
                given |= {"device": torch.device(kind)} if "device" in given else {}
                try:
                    found[name] = [(x.shape, x.dtype, x.device) for x in call(name, given)]
                except Exception as error:
                    found[name] = type(error)
        return found

    want = outcomes()
    if want["_standard_gamma"] is UnsupportedOperatorException:  # torch 2.11 cannot fake it.
        want |= dict.fromkeys(["_standard_gamma", "_standard_gamma.out"], want["poisson"])
    fastnoise.install(strict=True)
    got, state = seeded(outcomes)
    assert got == want
    assert sum(isinstance(each, list) for each in got.values()) > 80
    assert torch.equal(state, after_keys(0))


@pytest.mark.parametrize("match_cpu", [False, True])
def test_cpu_generators_keep_torchs_values(device, match_cpu):
    def draws():
        names = [name for name in OPERATORS if "generator" in str(OPERATORS[name]._schema)]
        given = {"generator": torch.Generator().manual_seed(5)}
        return [call(name, arguments(name) | given) for name in names], given[
            "generator"
        ].get_state()

    def others():
        own = torch.Generator(device).manual_seed(5) if device.type == "cuda" else None
        return torch.randn(9, device=device), torch.randn(9, device=device, generator=own)

    torchs = draws()
    fastnoise.install(match_cpu=match_cpu, keep_cpu_generators=False)
    ours = seeded(others)
    assert not torch.equal(draws()[1], torchs[1])
    fastnoise.uninstall()
    fastnoise.install(match_cpu=match_cpu, keep_cpu_generators=match_cpu or None)
    assert_same(draws(), torchs)
    assert_same(seeded(others), ours)


def test_operators_are_still_found_in_torchs_dictionaries():
    """DTensor's rules, context_parallel and selective checkpoints all look them up."""
    known = {each for operator in TAGGED.values() for each in (operator, operator.overloadpacket)}
    listed = list(known)
    fastnoise.install()
    try:
        assert [each for each in listed if each not in known] == []
    finally:
        fastnoise.uninstall()
