"""The simulated GPUs behave as real ones do, and fail where those would."""

import ctypes
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastnoise
import simulate_gpu
import simulated_gpu
from fastnoise import _backends
from fastnoise._backends.job import CODES, Dim, Job, Variant

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not simulated_gpu.MODE, reason="it tests the simulation itself"),
]


def fill(tensor, count, name="cuda"):
    """Straight through the first GPU's kernel, which checks nothing."""
    with fastnoise.use_backend(name):
        _, kernel = _backends.choose(torch.device("cuda:0"), Variant(CODES["normal"], 2, True))
    span, dims = (tensor.data_ptr(), 0, count), (Dim(count, 1, 1),)
    kernel(Job(CODES["normal"], 2, (1.0, 0.0), span, dims), 0, 0, 0, 0)


def test_the_host_cannot_read_device_memory():
    x = torch.ones(8, device="cuda")
    if not (child := os.fork()):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(x.data_ptr(), 4)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
def test_no_kernel_reaches_another_devices_memory(elsewhere):
    other = torch.ones(8, device=elsewhere)
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        fill(other, 8)
    for mixed in (torch.add, torch.dot):  # The second would need cuBLAS.
        with pytest.raises(RuntimeError, match="same device"):
            mixed(torch.ones(8, device="cuda:0"), other)


@pytest.mark.kernels
@pytest.mark.skipif(simulated_gpu.MODE == "fast", reason="only the interpreter sees each access")
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_an_interpreted_kernel_cannot_pass_the_end_of_a_storage(name):
    fill(x := torch.ones(9, device="cuda:0"), 9, name)
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        fill(x, 10, name)


def test_a_kernel_of_torchs_that_nothing_stands_in_for_is_refused():
    with pytest.raises(RuntimeError, match="not supported"):
        torch._C._cuda_sleep(1)


def test_launches_and_waits_are_counted():
    x = fastnoise.randn(8, device="cuda")
    for work, launches, waits in [
        (lambda: x[2:].view(2, 3), 0, 0),
        (lambda: x + 1, 1, 0),
        (lambda: fastnoise.normal_(x), 1, 0),
        (lambda: x.sum().item(), 1, 1),
        (lambda: torch.ones(3).pin_memory().to("cuda", non_blocking=True), 0, 0),
        (lambda: torch.ones(3).to("cuda"), 0, 1),
        (torch.cuda.synchronize, 0, 1),
    ]:
        with simulated_gpu.counting() as counts:
            work()
        assert counts == simulated_gpu.Counts(launches, waits)


def test_a_sleeping_stream_runs_only_once_something_waits_for_it():
    x, pinned = torch.zeros(3, device="cuda"), torch.ones(3).pin_memory()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(1)
        x.copy_(pinned, non_blocking=True).add_(number := torch.tensor(10.0))
    pinned.fill_(2), number.zero_()  # The copy reads its source late, and the sum does not.
    assert not side.query()
    assert x.tolist() == [0] * 3
    torch.cuda.current_stream().wait_stream(side)
    assert x.tolist() == [12] * 3


def test_a_graph_runs_only_when_it_is_replayed():
    x, graph = torch.eye(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.add_(x) @ x
    assert x.trace() == 3
    graph.replay(), graph.replay()
    assert y.trace() == 48


def test_waiting_invalidates_a_capture():
    """In a process of its own, since torch does not recover from a failed capture."""
    code = """if True:
        import torch
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.ones((), device="cuda").item()"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "operation not permitted when stream is capturing" in errors
    assert "previous error during capture" in errors


def python(code, **variables):
    options = {"env": os.environ | variables, "text": True}
    return subprocess.check_output([sys.executable, "-c", code], **options).split()


def test_torchs_unbounded_integers_are_a_cards():
    """The words are those of Random123's first known answer, whose key and counter are zero."""
    x, graph = torch.empty(2, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.random_(-(2**63), None)
    for draw in (lambda: x.random_(-(2**63), None), graph.replay):
        torch.manual_seed(0), x.zero_(), draw()
        assert x[0] == 0x6627E8D5_E169C58D
        assert torch.cuda.default_generators[0].get_offset() == 4
    torch.manual_seed(0)
    assert x.random_(1000)[0] == 0x6627E8D5 % 1000
    # The second device has 2048 threads, so there the first thread also writes element 2048.
    assert torch.empty(2049, dtype=torch.int64, device="cuda:1").random_()[-1] == 0x3C57AC4C9B00DBD8


@pytest.mark.parametrize("draw", [functional.dropout, torch.rand_like])
def test_torchs_draws_follow_the_gpus_generator_alone(draw):
    x, graph = torch.ones(99, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = draw(x), draw(x)
    torch.manual_seed(0), torch.cuda.manual_seed(1)
    first, second = draw(x), draw(x)
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
    torch.manual_seed(1), graph.replay()
    assert torch.equal(torch.stack(captured), torch.stack([first, second]))
    assert not torch.equal(first, second)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot read a state during a capture")
def test_a_state_that_is_restored_inside_a_capture_repeats_the_noise():
    x, graph = torch.ones(99, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with torch.random.fork_rng(devices=[0]):
            first = torch.rand_like(x)
        second = torch.rand_like(x)
    graph.replay()
    assert torch.equal(first, second)


def test_only_the_visible_devices_count_also_once_cuda_has_started():
    code = """if True:
        import os, torch
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        before, x = torch.cuda.device_count(), torch.ones(1, device="cuda")
        print(before, torch.cuda.device_count())
        print(torch.cuda.get_device_properties(0).multi_processor_count)"""
    assert python(code, SIMULATED_GPU_MULTIPROCESSORS="3,5") == ["1", "1", "5"]


def test_a_process_waits_for_autograds_thread_before_it_exits():
    """That thread often frees the callback after backward has returned, which here takes time."""
    code = """if True:
        import hashlib, torch
        class Slow:
            def __call__(self):
                pass
            def __del__(self):
                hashlib.pbkdf2_hmac("sha256", b"", b"", 10**6)
                print("freed")
        x = torch.ones(1, device="cuda", requires_grad=True)
        x.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(Slow()))
        x.sum().backward()"""
    assert python(code) == ["freed"]


def with_gradients(function, device, *inputs):
    leaves = [each.to(device).requires_grad_() for each in map(torch.clone, inputs)]
    result = function(*leaves)
    weights = fastnoise.randn_like(result, seed=9)
    return result, torch.autograd.grad(result, leaves, weights)


@pytest.mark.parametrize(
    ("backend", "dtype", "options"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.float16, {"is_causal": True, "enable_gqa": True}),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, {"scale": 0.3}),
    ],
)
def test_fused_attention_has_the_cpus_values(backend, dtype, options):
    heads = 2 if "enable_gqa" in options else 4
    inputs = [
        fastnoise.randn(2, n, 16, 8, dtype=dtype, seed=s) for s, n in enumerate((4, heads, heads))
    ]
    inputs += [fastnoise.randn(2, 4, 16, 16, seed=3)] * (dtype == torch.float32)

    def attend(*inputs):
        return functional.scaled_dot_product_attention(*inputs, **options)

    with sdpa_kernel(backend):
        got = with_gradients(attend, "cuda", *inputs)
    close = {"rtol": 1e-2, "atol": 1e-2} if dtype == torch.float16 else {}
    torch.testing.assert_close(
        got, with_gradients(attend, "cpu", *inputs), check_device=False, **close
    )


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_cells_have_the_cpus_values(kind):
    layers, x = kind(4, 4, 2), fastnoise.randn(5, 3, 4, seed=1)

    def results(device):
        layers.to(device).zero_grad()
        layers(x.to(device))[0].square().sum().backward()
        return [each.grad.to("cpu", copy=True) for each in layers.parameters()]

    torch.testing.assert_close(results("cuda"), results("cpu"))


def test_inductors_kernels_may_use_approximate_instructions():
    def function(x):
        return functional.layer_norm(functional.gelu(x), (8,)).softmax(-1).sin()

    x = fastnoise.randn(4, 8, seed=1)
    torch.testing.assert_close(torch.compile(function)(x.cuda()).cpu(), function(x))


def test_the_command_keeps_its_environment_and_reaches_children(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    (tmp_path / "parent.py").write_text("""
import os, subprocess, sys
print(sys.executable, sys.argv, sys.path, sys.customised, flush=True)
if "SIMULATED_GPU" in os.environ:
    child = "import torch; assert torch.ones(2, device='cuda:1').sum() == 2"
    subprocess.run([sys.executable, "-c", child], env=os.environ | {"PYTHONPATH": ""}, check=True)
    sys.exit(7)
""")
    simulation = "SIMULATED_GPU", "LD_PRELOAD"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(simulation)}
    options = {"cwd": tmp_path, "env": plain | {"PYTHONPATH": str(tmp_path)}, "text": True}
    outside, inside = (
        subprocess.run(
            [sys.executable, *tool, "parent.py", "--fast"], stdout=subprocess.PIPE, **options
        )
        for tool in ([], [simulate_gpu.__file__, "--fast"])
    )
    assert (inside.returncode, inside.stdout) == (7, outside.stdout)
