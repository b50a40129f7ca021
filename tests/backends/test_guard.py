"""A back end that is wrong, broken or missing is never used in silence."""

import contextlib
import ctypes
import re
import subprocess
import sys
import warnings

import pytest
import torch

import fastnoise
from fastnoise import Generator, _backends
from fastnoise._backends import cpu, guard, probes
from fastnoise._backends.cuda import driver, nvrtc
from fastnoise._backends.job import CODES, DTYPES, TRAITS, VARIANTS, Job, Variant, view
from fastnoise._engine import plan
from simulated_gpu.ptx import Module
from simulated_gpu.shim import Result
from tests import simulated_cuda, targets
from tests.extents import extents
from tests.oracle import assert_same_bits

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


def test_a_forced_back_end_does_not_start_cuda_for_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.delattr(torch.accelerator, "is_available")  # It starts CUDA.
    monkeypatch.setattr(_backends, "_any_gpu", _backends._any_gpu.__wrapped__)
    monkeypatch.setattr(_backends, "chosen_paths", {})
    with fastnoise.use_backend("cuda"):
        assert_same_bits(fastnoise.rand(9, seed=1), WANT)


@pytest.mark.gpu
def test_a_child_can_use_cuda_after_a_forced_cpu_draw():
    script = """if True:
        import os, torch, fastnoise
        with fastnoise.use_backend("cuda"):
            want = fastnoise.randn(9, seed=1)
            if not os.fork():
                os._exit(not fastnoise.randn(9, seed=1, device="cuda").cpu().equal(want))
        assert os.wait()[1] == 0"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("entry", ["cuLibraryLoadData", "cuKernelGetFunction", "cuLaunchKernel"])
@pytest.mark.parametrize("code", [Result.OUT_OF_MEMORY, Result.STREAM_CAPTURE_UNSUPPORTED])
def test_a_passing_failure_raises_and_the_next_draw_tries_again(entry, code):
    machine, g = simulated_cuda.Machine((90, 2)), Generator(1)
    machine.driver.fail_next(entry, code)
    with targets.serving_cpu({"cuda": lambda _, variant: machine.load(variant)}):
        with pytest.raises(RuntimeError, match=f"fastnoise.*{code.name}.*try again"):
            fastnoise.rand(9, generator=g)
        assert (g.offset, _backends.failures) == (0, {})
        if code == Result.OUT_OF_MEMORY and entry == "cuLaunchKernel":  # Once is enough.
            assert_same_bits(fastnoise.rand(9, generator=g), WANT)
            assert machine.driver.launches


def test_sync_debug_mode_is_lifted_for_a_first_use_alone(monkeypatch):
    modes = [2]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(_backends, "outside_capture", contextlib.nullcontext)
    with targets.serving_cpu({"cuda": lambda *_: 1 / modes[-1]}):
        with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
            _backends.choose(torch.device("cuda", 0), VARIANTS[0])
    assert modes == [2, 0, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_first_use_in_real_sync_debug_mode(name, monkeypatch):
    monkeypatch.setattr(_backends, "_kernels", {})
    _backends.chosen.clear()
    with targets.no_host_sync():
        with fastnoise.use_backend(name):
            got = fastnoise.rand(9, seed=1, device="cuda")
        with pytest.raises(RuntimeError, match="synchronizing"):
            got.cpu()
    assert_same_bits(got, WANT)


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_forced_back_end_also_runs_the_backward_pass(checkpointed):
    used = []

    def noting(name, load):
        def load_noting(device, variant):
            kernel = load(device, variant)
            return lambda *job: (used.append(name), kernel(*job))

        return load_noting

    def noisy(x):
        return fastnoise.dropout(x) * fastnoise.randn_like(x)

    x = torch.ones(9, device="cuda", requires_grad=True)
    with targets.serving({name: noting(name, load) for name, load in _backends.LOADERS.items()}):
        with fastnoise.use_backend("triton"):
            y = fastnoise.checkpoint(noisy, x) if checkpointed else noisy(x)
            used.clear()
            y.sum().backward()
    assert set(used) == {"triton"}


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
    traits = TRAITS[variant.op]
    if not targets.reads_key(variant):
        del faults[1:]
    if traits.has_terms:  # Its scale is then the constant, or it has one term fewer.
        fewer = (lambda c: (c[0], min(c[1], 1))) if traits.sums else (lambda _: (0, 0))
        faults.append(
            lambda job, *key: kernel(
                job._replace(constants=fewer(job.constants) + job.constants[2:]), *key
            )
        )

    def changing(change):
        return lambda job, *key: kernel(change(job), *key)

    def constant_flipped(k, bit):
        def change(job):
            constants = list(job.constants)
            constants[k] ^= 1 << bit
            return job._replace(constants=tuple(constants))

        return changing(change)

    def operand_moved(k):
        def change(job):
            operands = list(job.operands)
            operands[k] += 16
            return job._replace(operands=tuple(operands))

        return changing(change)

    if traits.inputs:
        faults.append(operand_moved(0))
    if traits.inputs > 1:
        faults.append(operand_moved(1))
    if "round" in traits.name and variant.dtype < 2:  # To the other 16-bit dtype.
        faults.append(changing(lambda job: job._replace(dtype=job.dtype ^ 1)))
    # The top bit of a 1 or of `low`, and then a threshold or a range.
    if traits.integers and not traits.has_terms:
        if traits.name != "dropout":
            faults.append(constant_flipped(0, 8 * DTYPES[variant.dtype].itemsize - 1))
        if traits.dense:
            faults.append(constant_flipped(traits.integers - 1, 27))
    for fault in faults:
        with pytest.raises(RuntimeError, match="differ"):
            guard.check(fault, targets.CPU, variant)


# A variate ends in a clamp, and stochastic rounding in a value that the dtype holds.
ROUNDED_TWICE = [
    each
    for each in VARIANTS
    if each.dtype < 2 and not (TRAITS[each.op].attempts or "round" in TRAITS[each.op].name)
]


@pytest.mark.parametrize("variant", ROUNDED_TWICE, ids=str)
def test_the_guard_sees_a_result_that_is_rounded_once(variant):
    """As it would be if a compiler folded an fma or a product into the conversion to 16 bits."""
    kernel, dtype = cpu.load(), DTYPES[variant.dtype]
    changed = []

    def round_once(out, exact, twice):
        other = 2 * twice - out.double()  # At a tie, the neighbour that was not chosen.
        tie = (other.to(dtype) == other) & (exact.float() == twice)
        closer = tie & ((exact - other).abs() < (exact - out.double()).abs())
        out[closer] = other[closer].to(dtype)
        changed.append(int(closer.sum()))

    def round_an_add_once(out, old, job, key):
        """For the jobs that add one term to the old values, with the table's scale."""
        if job.constants[0] and not job.constants[1] and job.operands[0] in (0, job.spans[0]):
            z = torch.zeros_like(old)
            fill = Job(CODES["normal"], 2, (1.0, 0.0), (z.data_ptr(), *job.spans[1:]))
            kernel(view(fill, job.dims) if job.dims else fill, *key)
            scale = probes.TERMS[0][1] * (0.5**0.5 if TRAITS[job.op].sums else 1)
            exact = float(torch.tensor(scale).float()) * z.double() + old.double()
            round_once(out, exact, exact.float().double())

    def rounding_once(job, *key):
        ends = [at + size for at, size in extents(job, 0)[: len(job.spans) // 3]]
        start = job.spans[0]
        memory = (ctypes.c_char * (max(ends) - start)).from_address(start)
        out = torch.frombuffer(memory, dtype=dtype)
        old = out.float()
        kernel(job, *key)
        if job.operands[0] and len(job.dims) > 1:
            return
        if TRAITS[variant.op].has_terms:
            return round_an_add_once(out, old, job, key)
        if TRAITS[variant.op].inputs:
            given = (ctypes.c_char * out.nbytes).from_address(job.operands[0])
            x = old if job.operands[0] == start else torch.frombuffer(given, dtype=dtype)
        if variant.op == CODES["dropout"]:
            exact = float(torch.tensor(job.constants[1])) * x.double() * (out != 0)
            round_once(out, exact, exact.float().double())
            return
        if variant.op == CODES["slopes"]:  # They are uniform values, where x is not positive.
            job = job._replace(op=CODES["uniform"], operands=(0, 0))

        def wide(buffer, *constants):
            spans = list(job.spans)
            spans[::3] = [buffer.data_ptr() + 2 * (at - start) for at in spans[::3]]
            kernel(job._replace(dtype=2, spans=tuple(spans), constants=constants), *key)
            return buffer.double()

        twice = wide(old.clone(), *job.constants)
        z = wide(torch.zeros_like(old), 1.0, 0.0, -9.0, 9.0, *job.constants[4:])
        shift = old.double() if TRAITS[variant.op].reads_output else job.constants[1]
        exact = float(torch.tensor(job.constants[0])) * z + shift
        round_once(out, exact.where(x <= 0, 1) if TRAITS[variant.op].inputs else exact, twice)

    with pytest.raises(RuntimeError, match="differ"):
        guard.check(rounding_once, targets.CPU, variant)
    assert sum(changed) >= (20 if dtype == torch.float16 else 3)  # More than luck would give.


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


@pytest.mark.parametrize(
    ("op", "dtype"), [("normal", 1), ("normal", 2), ("dropout", 1), ("bernoulli", 7)]
)
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_the_guard_reaches_each_hot_loop_of_the_dense_kernel(name, op, dtype, monkeypatch):
    """A wide store is dropped from the PTX, as if a compiler had broken its loop."""
    variant = Variant(CODES[op], dtype, False)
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

        ptx = simulated_triton.program(variant, 90).asm["ptx"]

        def load(text):
            monkeypatch.setattr(simulated_triton, "lasting_module", lambda _: Module(text))
            return loader(None, variant)

    stores = list(re.finditer(r"(@%p\d+ )?st\.global\S*\.v[24]\S*\s[^;]*;", ptx))
    assert stores
    for store in stores[:: -(-len(stores) // 4)]:  # One in each loop.
        with pytest.raises(RuntimeError, match="differ"):
            guard.check(load(ptx[: store.start()] + ptx[store.end() :]), targets.CPU, variant)
