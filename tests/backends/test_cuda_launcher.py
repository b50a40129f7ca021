"""The real launcher against a driver that enforces what cuda.h documents."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fastnoise
from fastnoise._backends.cuda import driver, nvrtc
from fastnoise._backends.job import CODES, Job, Variant
from tests import simulated_cuda, targets
from tests.oracle import assert_same_bits
from tests.sim import Result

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


@pytest.mark.parametrize("entry", ["cuDeviceGet", "cuModuleLoadData", "cuModuleGetFunction"])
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
    monkeypatch.setattr(nvrtc, "source", lambda _: ("kernel", "#error out of cheese"))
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
