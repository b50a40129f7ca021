"""Threads, forks, memory and very large tensors."""

import copy
import multiprocessing
import subprocess
import sys
import threading
from unittest import mock

import psutil
import pytest
import torch

import fastnoise
from fastnoise import _C
from fastnoise._backends import cpu
from fastnoise._engine import shortcut
from tests import targets
from tests.oracle import assert_same_bits, expected


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
def test_thread_count_changes_nothing(backend, threads, count):
    threads(count)
    sigma = 1e-39  # Subnormal, in case a worker thread flushes.
    want = expected("normal", (sigma, 0), (1, 0, 5), torch.empty(1003, 601))
    x = torch.empty(1003, 601)
    for view in (x, x.view(601, 1003).t(), torch.empty(1003, 601, 2)[..., 0]):
        assert_same_bits(fastnoise.normal_(view, sigma, seed=1, offset=5), want)
    fastnoise.normal_(x.zero_().split(150), sigma, seed=1, offset=5)
    assert_same_bits(x, want)


@pytest.mark.parametrize("path", cpu.PATHS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_pointer_at_any_byte(path, dtype):
    want = expected("add", (1, 1), (1, 0, 0), torch.zeros(1000, dtype=dtype))
    for skip in (1, 3):
        raw = bytearray(1000 * dtype.itemsize + 8)
        x = torch.frombuffer(raw, dtype=dtype, offset=skip, count=1000)
        with fastnoise.use_backend(f"cpu-{path}"):
            fastnoise.add_normal_(x, seed=1)
        assert raw == bytes(skip) + want.numpy().tobytes() + bytes(8 - skip)


@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
@pytest.mark.parametrize("count", [16, 17])  # With and without AVX2's direct write.
def test_bfloat16_has_one_nan(backend, count):
    x = torch.full((count,), -1, dtype=torch.int16)
    fastnoise.add_normal_(x.view(torch.bfloat16), seed=1)
    assert x.tolist() == [0x7FC0] * count


@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
def test_float64_at_every_stage_of_its_pipeline(backend):
    for offset in (0, 2**34 - 100):
        want = expected("add", (2, 1), (1, 0, offset), torch.ones(200, dtype=torch.float64))
        for n in range(200):
            x = torch.ones(200, dtype=torch.float64)
            fastnoise.add_normal_(x[:n], 2, seed=1, offset=offset)
            assert_same_bits(x, torch.cat([want[:n], torch.ones(200 - n)]))


@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_narrow_normals_at_every_stage_of_their_pipeline(backend, dtype):
    """AVX-512 takes groups of 128 in batches of 4096, and goes back for one value in 128."""
    old = fastnoise.randn(8400, dtype=dtype, seed=2)
    for offset in (0, 2**34 - 4200):
        want = expected("add", (2, 1), (1, 0, offset), old)
        for n in (*range(16, 400, 16), 519, 4095, 4096, 4112, 8399):
            x = old.clone()
            fastnoise.add_normal_(x[:n], 2, seed=1, offset=offset)
            assert_same_bits(x, torch.cat([want[:n], old[n:]]))


@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("length", [132, 133])  # Whether all runs start alike within a block.
def test_an_input_that_is_transposed_as_the_output_is(backend, dtype, length):
    """Whole tiles and a partial one, at each word of a block, and across a counter's wrap."""
    x = fastnoise.rand(2, length, 70, dtype=dtype, seed=2).mT
    keys = [{"seed": 1, "offset": offset} for offset in (0, 1, 2, 3, 2**34 - 5001)]

    def draws(x, key):
        yield fastnoise.dropout(x, 0.3, **copy.deepcopy(key))
        yield fastnoise.bernoulli_(torch.empty_like(x), x, **copy.deepcopy(key))
        if dtype.itemsize == 2:
            yield fastnoise.copy_stochastic_(x.clone(), x.float() / 3, **copy.deepcopy(key))
            yield fastnoise.add_stochastic_(x.clone(), x, alpha=0.3, **copy.deepcopy(key))

    by_row = [
        (each, {"generator": [fastnoise.Generator(k) for k in range(len(each))]})
        for each in (x, x[0])
    ]
    for given, key in [*((x, key) for key in keys), *by_row]:
        for got, want in zip(draws(given, key), draws(given.contiguous(), key), strict=True):
            assert_same_bits(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [1, 2, 16, 32, 33, 2048])
def test_a_small_dirichlet_draw_in_one_call_and_in_steps(dtype, n):
    powers = fastnoise.rand(2048 // n, n, dtype=dtype, seed=2)
    for alpha in (10 ** (6 * powers - 4), 1e-4 * powers, 0 * powers):
        with fastnoise.use_backend("cpu"):
            want = fastnoise.dirichlet(alpha, seed=1)
        with mock.patch.object(_C, "to_simplex", wraps=_C.to_simplex) as finish:
            assert_same_bits(fastnoise.dirichlet(alpha, seed=1), want)
        assert finish.called == shortcut.WAY.dlpack


@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_many_short_runs(backend, threads, dtype):
    """They are written by columns, across batches, a counter's wrap, rows' keys and threads."""
    threads(2)
    for shape in ((1, 1, 6), (1, 256, 6), (3, 301, 2), (2, 40, 15), (5, 3001, 3)):
        sigma = torch.arange(1, shape[2] + 1, dtype=dtype)
        mean = torch.arange(shape[1], dtype=dtype)[:, None]
        whole = [p.expand(shape).contiguous() for p in (sigma, mean)]  # These make long runs.
        padded = torch.zeros(*shape[:2], shape[2] + 1, dtype=dtype)
        for key in (
            lambda: {"seed": 1, "offset": 2**34 - 101},
            lambda rows=shape[0]: {"generator": [fastnoise.Generator(k) for k in range(rows)]},
        ):
            want = fastnoise.normal_(torch.empty_like(whole[0]), whole[0], mean=whole[1], **key())
            for x in (torch.empty_like(want), padded[..., 1:]):
                assert_same_bits(fastnoise.normal_(x, sigma, mean=mean, **key()), want)
        assert not padded[..., 0].any()


@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_parameters_that_are_transposed_as_the_output_is(backend, dtype):
    """Whole tiles and partial ones, across a counter's wrap and with a key for each row."""
    sigma = fastnoise.rand(150, 37, dtype=dtype, seed=2).t()
    rows = [fastnoise.Generator(k) for k in range(37)]

    def both(layout, sigma, mean, **key):
        x = fastnoise.normal_(
            layout(torch.empty(150, 37, dtype=dtype).t()), sigma, mean=mean, **key
        )
        return fastnoise.add_normal_(x, sigma, **key)

    for mean in (1.5, -sigma, sigma[0], sigma[:, :1]):
        dense = mean if isinstance(mean, float) else mean.expand_as(sigma).contiguous()
        for key in ({"seed": 1, "offset": 2**34 - 1001}, {"generator": rows}):
            want = both(torch.Tensor.contiguous, sigma.contiguous(), dense, **copy.deepcopy(key))
            assert_same_bits(both(torch.Tensor.detach, sigma, mean, **copy.deepcopy(key)), want)


def test_more_than_2_to_the_32_elements(device):
    count = 2**32 + 1001
    free = (
        psutil.virtual_memory().available if device.type == "cpu" else torch.cuda.mem_get_info()[0]
    )
    if free < 2.3 * count:
        pytest.skip("needs 10 GB of free memory")
    for name in ("cpu",) if device.type == "cpu" else ("cuda", "triton"):
        with fastnoise.use_backend(name):
            x = fastnoise.randn(count, dtype=torch.bfloat16, device=device, seed=1, offset=3)
            for at in (0, 2**31 - 500, 2**32 - 500, count - 1000):
                part = x[at : at + 1000]
                assert_same_bits(part, expected("normal", (1, 0), (1, 0, 3 + at), part))
            far_apart = x[:: 2**31]
            assert_same_bits(
                fastnoise.normal_(far_apart, seed=2), fastnoise.randn(3, seed=2).bfloat16()
            )
        del x, part, far_apart


@pytest.mark.parametrize("draw", [fastnoise.normal_, fastnoise.trunc_normal_])  # Shortcut, general.
def test_other_threads_run_during_a_big_fill(threads, draw):
    threads(1)
    x, seen = torch.zeros(2**24), False
    values = x.numpy()
    for _ in range(50):  # A try is lost if this thread is not scheduled in time.
        values[:] = 0
        worker = threading.Thread(target=draw, args=(x,), kwargs={"seed": 1})
        worker.start()
        while worker.is_alive() and not seen:
            seen = values[0] != 0 and values[-1] == 0
        worker.join()
        if seen:
            break
    assert seen, "never saw the fill half done"


def _fill(x):
    torch.set_num_threads(2)
    fastnoise.normal_(x, seed=1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_hang(threads):
    threads(2)
    want, got = fastnoise.randn(2**21, seed=1), torch.zeros(2**21).share_memory_()
    child = multiprocessing.get_context("fork").Process(target=_fill, args=(got,), daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert_same_bits(got, want)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_torchs_operators_run_in_a_child_that_is_forked_after_a_draw():
    """torch's randn starts no thread, so this program does not hang in plain torch."""
    python("""
import os, signal, torch, fastnoise
fastnoise.install()
torch.set_num_threads(2)

def draw_and_fork(generations):
    x = torch.randn(2**20)
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        assert torch.equal(x * 2, x + x)
        if generations > 1:
            draw_and_fork(generations - 1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

draw_and_fork(2)
draw_and_fork(1)
""")


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
def test_in_a_new_process():
    """A child that imports after the fork, peak memory, workers that flush, and import cost."""
    python("""
import os, resource, signal, sys, torch
torch.set_flush_denormal(True)  # The pool's threads inherit this when they start.
torch.set_num_threads(2)
x = torch.ones(2**24)
if (pid := os.fork()) == 0:
    signal.alarm(60)
    import fastnoise
    fastnoise.normal_(x)
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
import fastnoise
assert not {"triton", "torch._dynamo", "torch.distributed.tensor", "mpmath"} & set(sys.modules)
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = peak()
fastnoise.add_normal_(x.view(4096, 4096).t())
fastnoise.normal_(x, 1e-39, seed=1)
assert peak() - before < 8192, "kilobytes, beside a tensor of 65536"
assert x.view(torch.int32).bitwise_and(2**31 - 1).count_nonzero() > 0.999 * len(x)
import numpy
y = fastnoise.normal_(torch.empty(2**18), torch.from_numpy(numpy.full(2**18, 1e-39)), seed=1)
assert torch.equal(y.view(torch.int32), x[: 2**18].view(torch.int32))
""")
