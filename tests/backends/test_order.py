"""The CUDA sort of a permutation's keys equals torch's stable argsort."""

import pytest
import torch

import fastnoise
from fastnoise import _backends
from fastnoise._backends import cpu
from fastnoise._backends.cuda import order
from tests import simulated_cuda, targets


def simulated(arch):
    machine, compiler = simulated_cuda.Machine((arch, 1)), simulated_cuda.compiler(arch)
    memory = machine.driver.devices[0].memory
    machine.driver.set_device(0)

    class Mapping(torch.overrides.TorchFunctionMode):
        """Lets the kernels touch the tensors whose addresses are taken, and nothing else."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.data_ptr:
                memory.map(args[0].data_ptr(), args[0].nbytes)
            return function(*args, **kwargs or {})

    def build(*inputs):
        program = compiler.build(*inputs)
        machine.driver.register(program.cubin, program.ptx.decode())
        return program

    bare = order.load_with(machine.api, build, lambda _: 0, 0)

    def sort(keys):
        memory.regions.clear()
        with Mapping():
            return bare(keys)

    return sort


def random_keys(size):
    keys = torch.empty(size, dtype=torch.int64)
    return keys.random_(-(2**63), None, generator=torch.Generator().manual_seed(size))


@pytest.mark.parametrize("arch", [50, 90, 120])
def test_any_size_ties_and_extremes(arch):
    sort = simulated(arch)
    extremes = torch.tensor([2**63 - 1, 0, -(2**63), -1, 1, 2**63 - 1, -(2**63), 0])
    crowded = random_keys(40) % 7 << 31
    for keys in [*map(random_keys, (1, 2, 3, 256, 257, 1000)), extremes, crowded]:
        assert torch.equal(sort(keys), keys.argsort(stable=True))


def test_it_is_used_for_middling_sizes_on_the_cuda_back_end_alone(monkeypatch):
    sort = simulated(90)
    monkeypatch.setattr(order, "load", lambda _: sort)
    assert _backends.sorter(targets.CPU, 2**20) is not sort
    with targets.serving_cpu({"cuda": lambda *_: cpu.load()}):
        used = [_backends.sorter(targets.CPU, n) is sort for n in (0, 2**12, 2**20, 2**31)]
    assert used == [False, False, True, False]


def test_an_unstable_sort_gives_one_warning_and_torchs(monkeypatch):
    def ties_reversed(keys):
        return len(keys) - 1 - keys.flip(0).argsort(stable=True)

    monkeypatch.setattr(order, "load", lambda _: ties_reversed)
    with targets.serving_cpu({"cuda": lambda *_: cpu.load()}):
        with pytest.warns(RuntimeWarning, match="order differs") as caught:
            sorts = [_backends.sorter(targets.CPU, 2**20) for _ in range(2)]
    assert len(caught) == 1
    assert [sort(torch.tensor([5, 5, 1])).tolist() for sort in sorts] == [[2, 0, 1]] * 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:fastnoise cannot use")
@pytest.mark.parametrize("size", [4097, 1_000_003, 2**21])
def test_on_a_real_gpu_and_in_a_graph(size):
    keys, graph = torch.zeros(size, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with fastnoise.use_backend("cuda"), torch.cuda.graph(graph):
        sort = _backends.sorter(keys.device, size)
        captured = sort(keys)
    want = keys.copy_(random_keys(size)).argsort(stable=True)
    graph.replay()
    assert torch.equal(captured, want)
    assert torch.equal(sort(keys), want)
