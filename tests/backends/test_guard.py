"""A back end that is wrong, broken or missing is never used in silence."""

import re
import warnings

import pytest
import torch

import fastnoise
from fastnoise import Generator, _backends
from fastnoise._backends import cpu, guard
from fastnoise._backends.cuda import driver, nvrtc
from fastnoise._backends.job import CODES, VARIANTS, Variant
from fastnoise._engine import plan
from tests import simulated_cuda, targets
from tests.oracle import assert_same_bits
from tests.sim import Module

WANT = fastnoise.rand(9, seed=1)


def wrong_bits(*_):
    kernel = cpu.load()
    return lambda job, seed, *rest: kernel(job, seed ^ 2**63, *rest)


def compile_error(_, variant):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvrtc, "OPTIONS", ["--no-such-option"])
        simulated_cuda.compiler(90).compile(variant, 90)


def missing_library(*_):
    driver.Driver("libcuda-absent.so")


FAULTS = pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (wrong_bits, "differ from the CPU's"),
        (compile_error, "could not compile"),
        (missing_library, "libcuda-absent"),
    ],
)


def counting(calls):
    kernel = cpu.load()
    return lambda *_: lambda *args: (calls.append(args), kernel(*args))


@FAULTS
def test_one_warning_then_the_next_back_end(fault, cause):
    calls, g, state = [], Generator(1), torch.get_rng_state()
    with targets.serving_cpu({"cuda": fault, "triton": counting(calls)}):
        with pytest.warns(RuntimeWarning, match=f"cuda back end on cpu.*{cause}") as caught:
            assert_same_bits(fastnoise.rand(9, generator=g), WANT)
        assert len(caught) == 1
        assert calls[-1][1:4] == (1, 0, 0)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            fastnoise.trunc_normal_(torch.empty(3, 3).t(), seed=1)  # Another kernel.
    assert g.offset == 9
    assert torch.equal(torch.get_rng_state(), state)


@FAULTS
def test_the_cpu_is_the_last_resort(fault, cause):
    with targets.serving_cpu({"cuda": fault, "triton": fault}):
        with pytest.warns(RuntimeWarning, match=cause) as caught:
            assert_same_bits(fastnoise.rand(9, seed=1), WANT)
        assert len(caught) == 2


@FAULTS
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_forced_back_end_raises_with_nothing_changed(fault, cause, name):
    x, g = torch.ones(9), Generator(1)
    with targets.serving_cpu({name: fault}), fastnoise.use_backend(name):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=cause):
                fastnoise.normal_(x, generator=g)
    assert (x.tolist(), g.offset) == ([1] * 9, 0)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_forcing_a_gpu_back_end_with_no_gpu(name):
    with fastnoise.use_backend(name), pytest.raises(RuntimeError, match="no GPU"):
        fastnoise.randn(3)


def test_forcing_instructions_that_the_cpu_lacks():
    absent = "avx2" if "neon" in cpu.PATHS else "neon"
    with fastnoise.use_backend(f"cpu-{absent}"), pytest.raises(RuntimeError, match="cannot run"):
        fastnoise.randn(3)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_guard_sees_faults_in_every_variant(variant):
    kernel = cpu.load()
    guard.check(kernel, targets.CPU, variant)
    faults = [
        lambda *_: None,
        lambda job, seed, stream, offset, keys: kernel(job, seed, stream ^ 1, offset, keys),
        lambda job, seed, stream, offset, keys: kernel(job, seed, stream, offset % 2**32, keys),
        lambda job, seed, stream, offset, keys: keys or kernel(job, seed, stream, offset, 0),
    ]
    for fault in faults:
        with pytest.raises(RuntimeError, match="differ"):
            guard.check(fault, targets.CPU, variant)


def test_the_order_of_preference(monkeypatch):
    assert _backends.candidates(torch.device("cuda")) == ("cuda", "triton")
    assert _backends.candidates(torch.device("xpu")) == ("triton",)
    assert _backends.candidates(torch.device("mps")) == ()
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert _backends.candidates(torch.device("cuda")) == ("triton",)


def test_a_device_with_no_back_end_is_filled_by_a_copy(monkeypatch):
    def draw():
        x = torch.ones(7, 2).t()
        return fastnoise.add_normal_(x, torch.arange(7), generator=[Generator(1), Generator(2)])

    want, kernels = draw(), iter([None, cpu.load()])  # For the tensor, then for its temporary.
    monkeypatch.setattr(plan, "_kernel", lambda *_: next(kernels))
    assert_same_bits(draw(), want)
    assert list(kernels) == []


@pytest.mark.parametrize("dtype", [1, 2])
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_the_guard_reaches_each_hot_loop_of_the_dense_kernel(name, dtype, monkeypatch):
    """A wide store is dropped from the PTX, as if a compiler had broken its loop."""
    variant = Variant(CODES["normal"], dtype, False)
    if name == "cuda":
        program = simulated_cuda.program(variant, 90)
        ptx = program.ptx.decode()

        def load(text):
            broken = program._replace(ptx=text.encode(), cubin=b"")
            monkeypatch.setattr(simulated_cuda, "program", lambda *_: broken)
            return targets.cuda_loader(90)(None, variant)
    else:
        loader = targets.triton_loader(90)
        from tests import simulated_triton

        ptx = simulated_triton.backend.compile(variant, simulated_triton.target(90)).asm["ptx"]

        def load(text):
            monkeypatch.setattr(simulated_triton, "_module", lambda _: Module(text))
            return loader(None, variant)

    stores = list(re.finditer(r"(@%p\d+ )?st\.global\S*\.v[24]\S*\s[^;]*;", ptx))
    assert stores
    for store in stores[:: -(-len(stores) // 4)]:  # One in each loop.
        with pytest.raises(RuntimeError, match="differ"):
            guard.check(load(ptx[: store.start()] + ptx[store.end() :]), targets.CPU, variant)
