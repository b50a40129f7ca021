"""The shortcut. For its GPU branch, the CPU's tensors are passed off as a simulated GPU's."""

import pytest
import torch

import fastnoise
from fastnoise import Generator, _backends, _quick
from fastnoise._backends.job import ADD, NORMAL, UNIFORM, Variant
from fastnoise._checks import REAL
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


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize(
    ("function", "draw", "scalars"),
    [
        (fastnoise.normal_, "normal", (1.0, 0.0)),
        (fastnoise.add_normal_, "add", (1.0, 1.0)),
        (fastnoise.uniform_, "uniform", (0.0, 1.0)),
    ],
)
def test_a_plain_eager_call_reaches_none_of_the_machinery(
    monkeypatch, function, draw, scalars, dtype
):
    """This is what keeps compilers, checkpoints and shards from slowing it."""
    monkeypatch.delattr("fastnoise._draws.fill")
    torch.manual_seed(1)
    words = torch.empty(2, dtype=torch.int64).random_(-(2**63), None).tolist()
    torch.manual_seed(1)
    for keywords, key in [
        ({}, (words[0] % 2**64, words[1] % 2**64, 0)),
        ({"generator": Generator(4, stream=5, offset=6)}, (4, 5, 6)),
        ({"seed": 7, "offset": 8}, (7, 0, 8)),
    ]:
        x = torch.ones(3000, dtype=dtype)
        want = expected(draw, scalars, key, x)
        assert_same_bits(function(x, **keywords), want)


@pytest.mark.parametrize("sizes", [[SMALL - 1], [SMALL], [5, 700, 1]])
@pytest.mark.parametrize(
    ("op", "draw", "b"), [(NORMAL, "normal", -2), (ADD, "add", -2), (UNIFORM, "uniform", 3)]
)
def test_one_job_with_the_right_values(gpu, sizes, op, draw, b):
    gpu.offer(op)
    key, parts = (2**64 - 1, 2**63, 2**34 - 7), [torch.ones(size) for size in sizes]
    want, g = expected(draw, (0.5, b), key, torch.cat(parts)), Generator(key[0], stream=key[1])
    g.offset = key[2]
    assert _quick.fill(parts if len(parts) > 1 else parts[0], op, 0.5, b, g, None, 0)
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
