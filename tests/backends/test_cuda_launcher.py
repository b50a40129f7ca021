"""The real launcher against a driver that enforces what cuda.h documents."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p

import pytest
import torch

import fastnoise
from fastnoise._backends import cpu
from fastnoise._backends.cuda import driver, nvrtc
from fastnoise._backends.job import CODES, DTYPES, Dim, Job, Variant, view
from simulated_gpu.shim import Result
from tests import simulated_cuda, targets
from tests.oracle import assert_same_bits

DENSE = Variant(CODES["normal"], 2, False)


@pytest.fixture
def machine():
    simulated_cuda.compiler(90)
    return simulated_cuda.Machine((80, 3), (90, 2))


def draw(kernel, count=700):
    out = torch.empty(count)
    kernel(Job(CODES["normal"], 2, (1.0, 0.0), (out.data_ptr(), 0, count)), 1, 0, 0, 0)
    assert_same_bits(out, fastnoise.randn(count, seed=1))


@pytest.mark.parametrize("current", [None, 0, 1])
def test_any_thread_any_current_device(machine, current):
    def body():
        if current is not None:
            machine.driver.set_device(current)
        before = list(machine.driver.context_stack)
        for index in (0, 1):
            draw(machine.load(DENSE, index))
            assert machine.driver.context_stack == before

    with ThreadPoolExecutor(1) as fresh:
        fresh.submit(body).result()
    assert [launch.device for launch in machine.driver.launches] == [0, 1]


@pytest.mark.parametrize("own_stream", [False, True])
def test_a_launch_stays_in_the_callers_context(machine, own_stream):
    """Such as a green context, whose default stream is not the primary context's."""
    kernel, elsewhere = machine.load(DENSE, 1), machine.load(DENSE, 0)
    green = machine.driver.create_context(1)
    if own_stream:
        machine.streams[1] = machine.driver.create_stream(1, green)
    with machine.api.current(machine.driver.devices[1].context if own_stream else green):
        before = machine.api.get(c_void_p, "cuCtxGetCurrent")
        draw(kernel)
        draw(elsewhere)
        assert machine.api.get(c_void_p, "cuCtxGetCurrent") == before
    contexts = [launch.context for launch in machine.driver.launches]
    assert contexts == [green, machine.driver.devices[0].context]


def test_the_stream_is_fetched_at_each_call(machine):
    kernel, streams = machine.load(DENSE, 1), [0, machine.driver.create_stream(1)]
    for machine.streams[1] in streams:
        draw(kernel)
    assert [launch.stream for launch in machine.driver.launches] == streams


@pytest.mark.parametrize("entry", ["cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuLaunchKernel"])
def test_a_failed_launch_raises_and_restores_the_context(machine, entry):
    kernel = machine.load(DENSE)
    machine.driver.fail_next(entry, Result.OUT_OF_MEMORY)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        draw(kernel)
    assert machine.driver.context_stack == []
    draw(kernel)


@pytest.mark.parametrize("entry", ["cuDeviceGet", "cuLibraryLoadData", "cuKernelGetFunction"])
def test_a_failed_load_raises_and_restores_the_context(machine, entry):
    machine.driver.fail_next(entry, Result.OUT_OF_MEMORY)
    with pytest.raises(RuntimeError, match=f"{entry}: CUDA_ERROR_OUT_OF_MEMORY"):
        machine.load(DENSE)
    assert machine.driver.context_stack == []


def test_a_missing_driver_is_an_error():
    with pytest.raises(OSError, match="libcuda-absent"):
        driver.Driver("libcuda-absent.so")


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_an_error():
    compiler = simulated_cuda.compiler(90)
    assert simulated_cuda.program(DENSE, 990).cubin == b""
    draw(simulated_cuda.Machine((990, 1)).load(DENSE))
    with pytest.raises(RuntimeError, match="starts at sm_"):
        compiler.compile(DENSE, 30)


def test_a_compile_error_carries_the_log(monkeypatch):
    monkeypatch.setattr(nvrtc, "source", lambda *_: "#error out of cheese")
    with pytest.raises(RuntimeError, match="out of cheese"):
        simulated_cuda.compiler(90).compile(DENSE, 90)


def test_lists_take_few_launches_and_rows_one(machine):
    def launches(*args, **kwargs):
        fastnoise.normal_(*args, **kwargs)  # The first use includes the guard's launches.
        machine.driver.launches.clear()
        fastnoise.normal_(*args, **kwargs)
        return len(machine.driver.launches)

    with targets.serving_cpu({"cuda": lambda _, variant: machine.load(variant)}):
        with fastnoise.use_backend("cuda"):
            assert launches([torch.empty(n % 9 + 1) for n in range(200)]) == 2
            assert launches([torch.empty(5, dtype=d) for d in [torch.float32, torch.half] * 9]) == 2
            rows = [fastnoise.Generator(row) for row in range(300)]
            assert launches(torch.empty(300, 5), generator=rows) == 1


IMAGES = Dim(8, 1, 260), Dim(260, 8, 1), Dim(2, 2080, 2080)  # channels_last


@pytest.mark.parametrize(
    ("dims", "first", "offset", "name"),
    [
        (IMAGES, 0, 0, "transposing"),
        (IMAGES, 4, 2**34 - 1001, "transposing"),
        ((Dim(1400, 1, 4), Dim(3, 1404, 1)), 0, 2, "transposing"),  # Runs shorter than a block.
        (IMAGES, 1, 0, "strided"),  # Its vectors would not be aligned...
        ((Dim(8, 1, 520), Dim(520, 9, 1)), 0, 0, "strided"),
        ((Dim(7, 1, 600), Dim(600, 8, 1)), 0, 0, "strided"),  # ...or whole...
        ((Dim(8, 2, 520), Dim(520, 16, 1)), 0, 0, "strided"),
        ((Dim(8, 1, 521), Dim(521, 8, 1)), 0, 0, "strided"),  # ...or in one phase.
        (IMAGES[:2], 0, 0, "strided"),  # Too small.
    ],
)
@pytest.mark.parametrize("dtype", [1, 2, 3])
def test_which_views_are_transposed_in_registers(dims, first, offset, name, dtype, adders):
    machine, kernel = adders(dtype)
    got, want = ((torch.arange(9000) % 61).to(DTYPES[dtype]) for _ in range(2))
    for each, out in ((kernel, got), (cpu.load(), want)):
        job = view(Job(CODES["add"], dtype, (9.0,), (out[first:].data_ptr(), 0)), dims)
        each(job, 1, 2, offset, 0)
    assert machine.driver.launches[-1].kernel == f"fastnoise_{name}"
    assert_same_bits(got, want)


@pytest.fixture(scope="module")
def adders():
    machine = simulated_cuda.Machine((90, 1))
    return functools.cache(
        lambda dtype: (machine, machine.load(Variant(CODES["add"], dtype, True)))
    )


@pytest.mark.parametrize("variant", [DENSE, Variant(CODES["normal"], 2, True)], ids=str)
def test_threads_that_take_many_turns(variant):
    """With one block of two warps, a small draw loops as a huge one does on a whole GPU."""
    machine = simulated_cuda.Machine((90, 1))
    machine.driver.devices[0].resident_blocks = 1
    kernel = machine.load(variant, threads=64, team=2)
    count = 8 * 2500 if variant.strided else 34_000  # Over 32 tiles for each warp.
    got, want = torch.zeros(count), torch.zeros(count)
    for each, out in ((kernel, got), (cpu.load(), want)):
        job = Job(CODES["normal"], 2, (1.0, 0.0), (out.data_ptr(), 0, count))
        if variant.strided:
            job = view(job, [Dim(8, 1, 2500), Dim(2500, 8, 1)])
        each(job, 1, 2, 3, 0)
    assert machine.driver.launches[-1].grid == (1, 1, 1)
    assert_same_bits(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("offset", [0, 2**34 - 9_000_001])
def test_draws_that_fill_a_real_gpu(dtype, offset):
    for layout in (torch.contiguous_format, torch.channels_last):
        want = torch.ones(41, 72, 100, 100, dtype=dtype).to(memory_format=layout)
        got = want.cuda()
        with fastnoise.use_backend("cuda"):
            for x in (want, got):
                fastnoise.add_normal_(x, seed=1, offset=offset)
        assert torch.equal(got.cpu(), want)


@pytest.mark.gpu
@pytest.mark.hardware("has no green contexts")
@pytest.mark.filterwarnings("ignore::FutureWarning")  # Newer torch prefers a green stream.
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_draw_waits_its_turn_in_a_real_green_context(own_stream):
    with fastnoise.use_backend("cuda"):
        want = fastnoise.randn(2**21, device="cuda", seed=1)
        got = torch.empty_like(want)
        torch.cuda.synchronize()
        green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
        with contextlib.ExitStack() as stack:
            if own_stream:
                stack.enter_context(torch.cuda.stream(green.Stream()))
            else:
                green.set_context()
                stack.callback(green.pop_context)
            for _ in range(2):  # The first time loads the kernels, which may wait.
                torch.cuda._sleep(10**8)
                got.zero_()  # A draw that did not wait would be wiped out.
                fastnoise.normal_(got, seed=1)
                torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    assert torch.equal(got, want)
