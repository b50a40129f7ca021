"""The shortcut's GPU branch, with the CPU's tensors passed off as a simulated GPU's."""

import pytest
import torch

import fastnoise
from fastnoise import Generator, _backends, _quick
from fastnoise._backends.job import ADD, NORMAL, Variant
from tests import targets
from tests.oracle import assert_same_bits, expected

SMALL = 1000


class Gpu:
    def __init__(self, load):
        self.load, self.jobs, self.chosen, self.capturing = load, [], {}, False

    def offer(self, op):
        for strided in (False, True):
            kernel = self.load(None, Variant(op, 2, strided))

            def record(job, *key, kernel=kernel):
                self.jobs.append(job)
                kernel(job, *key)

            self.chosen["auto", 3, op, 2, strided] = record


@pytest.fixture(params=[targets.cuda_loader, targets.triton_loader])
def gpu(request):
    gpu, base = Gpu(request.param(90)), torch._C.TensorBase
    swaps = {
        id(base.is_cpu): base.is_meta,
        id(base.is_cuda): base.is_cpu,
        id(base.get_device): lambda _: 3,
        id(_backends.chosen): gpu.chosen,
        id(_quick._capturing): lambda index: gpu.capturing and index == 3,
        id(_quick.SMALL): SMALL,
    }
    _quick.set_quick(tuple(swaps.get(id(known), known) for known in _quick.KNOWN))
    yield gpu
    _quick.set_quick(_quick.KNOWN)


@pytest.mark.parametrize("sizes", [[SMALL - 1], [SMALL], [5, 700, 1]])
@pytest.mark.parametrize(("op", "draw"), [(NORMAL, "normal"), (ADD, "add")])
def test_one_job_with_the_right_values(gpu, sizes, op, draw):
    gpu.offer(op)
    key, parts = (2**64 - 1, 2**63, 2**34 - 7), [torch.ones(size) for size in sizes]
    want, g = expected(draw, (0.5, -2), key, torch.cat(parts)), Generator(key[0], stream=key[1])
    g.offset = key[2]
    assert _quick.fill(parts if len(parts) > 1 else parts[0], op, 0.5, -2, g, None, 0)
    assert_same_bits(torch.cat(parts), want)
    assert [bool(job[4]) for job in gpu.jobs] == [sizes == [SMALL - 1]]
    assert (g.offset, parts[0]._version) == (key[2] + sum(sizes), 1)


def test_what_it_leaves_to_the_general_path(gpu):
    x, g = torch.ones(5), Generator(0)
    assert not _quick.fill(x, NORMAL, 1.0, 0.0, g, None, 0)  # No kernel has been checked.
    gpu.offer(NORMAL)
    with fastnoise.use_backend("cpu"):
        assert not _quick.fill(x, NORMAL, 1.0, 0.0, g, None, 0)
    gpu.capturing = True
    assert not _quick.fill(x, NORMAL, 1.0, 0.0, g, None, 0)
    assert not _quick.fill(x, NORMAL, 1.0, 0.0, None, None, 0)
    assert (x.tolist(), g.offset) == ([1] * 5, 0)
    assert _quick.fill(x, NORMAL, 1.0, 0.0, None, 4, 0)
