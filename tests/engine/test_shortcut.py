"""The shortcut, which does a draw with no Python in between."""

import itertools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import inf, nan

import pytest
import torch

import fastnoise
from fastnoise import _C, Generator, _backends
from fastnoise._backends.job import Job
from fastnoise._checks import INTEGRAL, REAL
from fastnoise._engine import shortcut
from fastnoise._keys.source import Source, taken
from fastnoise._operations.bernoulli import BERNOULLI, BERNOULLI32, BERNOULLI64
from fastnoise._operations.dropout import DROPOUT
from fastnoise._operations.exponential import EXPONENTIAL
from fastnoise._operations.integers import INTEGERS
from fastnoise._operations.normal import ADD, NORMAL, SAMPLE
from fastnoise._operations.permutation import SORT_KEYS
from fastnoise._operations.truncated import TRUNCATED
from fastnoise._operations.uniform import UNIFORM
from fastnoise._torch.shortcut import objects
from tests import targets
from tests.oracle import assert_same_bits, expected

SMALL = 1000
DRAWS = [
    (NORMAL, "normal", (0.5, -2)),
    (ADD, "add", (0.5, -2)),
    (UNIFORM, "uniform", (0.5, 3)),
    (TRUNCATED, "truncated", (0.5, 0, -1.0, 3)),
]


def takes(target, operation, arguments, generator=None, seed=None, offset=0):
    keys = generator if isinstance(generator, Source) else (generator, seed, offset)
    return shortcut.attempt(target, operation, arguments, keys, new=False) is target


@pytest.fixture(autouse=True)
def _a_back_end_has_been_chosen():
    fastnoise.randn(1, seed=0)


@pytest.mark.parametrize("dtype", [*INTEGRAL, *REAL], ids=str)
def test_it_takes_exact_constants_and_inputs(dtype):
    p = torch.linspace(0, 1, 9, dtype=torch.float64)
    cases = [(BERNOULLI, "bernoulli", (0.3,)), (BERNOULLI64, "bernoulli", (p,))]
    cases += [(BERNOULLI32, "bernoulli", (p.float(),))]
    if dtype in REAL:
        cases += [(EXPONENTIAL, "exponential", (3,))]
    else:
        high = 2 if dtype == torch.bool else min(torch.iinfo(dtype).max, 2**63 - 1)
        cases += [(INTEGERS, "integers", (0, high)), (INTEGERS, "integers", (1, high))]
    for out in (torch.ones(30, 9, dtype=dtype), torch.ones(9, 60, dtype=dtype).T[::2]):
        for operation, draw, arguments in cases:
            assert takes(out, operation, arguments, seed=7)
            assert_same_bits(out, expected(draw, arguments, (7, 0, 0), out))
        for x in [out, out.clone(), out[0].clone().expand(30, 9)] if dtype in REAL else ():
            want = expected("dropout", (0.3,), (7, 8, 9), x)
            assert takes(out, DROPOUT, (0.3, x), taken((7, 8, 9)), None)
            assert_same_bits(out, want)


def test_importing_the_package_sets_it_up():
    code = "import torch, fastnoise as f; x = f.rand(2); op = f._operations.uniform.UNIFORM\n"
    code += "assert f._C.shortcut(x, op, (0, 1), (None, 1, 0), False, None, None) is x"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize(("operation", "draw", "scalars"), DRAWS)
def test_it_takes_every_operation_with_every_kind_of_key(operation, draw, scalars, dtype):
    """This is what keeps compilers, checkpoints and shards from slowing a plain call."""
    torch.manual_seed(1)
    words = torch.empty(2, dtype=torch.int64).random_(-(2**63), None).tolist()
    for layout in (torch.ones(30, 9, dtype=dtype), torch.ones(9, 60, dtype=dtype).T[::2]):
        torch.manual_seed(1)
        for keywords, key in [
            ({}, (words[0] % 2**64, words[1] % 2**64, 0)),
            ({"generator": Generator(4, stream=5, offset=6)}, (4, 5, 6)),
            ({"seed": 7, "offset": 8}, (7, 0, 8)),
        ]:
            want = expected(draw, scalars, key, layout)
            assert takes(layout, operation, scalars, **keywords)
            assert_same_bits(layout, want)
    assert takes(torch.empty(5, dtype=torch.int64), SORT_KEYS, ())


@pytest.mark.parametrize("target", ["cpu-portable", *targets.KERNELS[:2]])
def test_the_back_end_fixture_passes_through_it(target):
    with targets.use(target) as device:
        want = fastnoise.randn(5, seed=1, device=device)
    with targets.use(target):
        x = torch.empty(5, device=device)
        assert takes(x, NORMAL, (1.0, 0.0), seed=1)
    assert_same_bits(x, want)


def test_it_agrees_with_the_general_way_on_random_views_and_parameters():
    chance, taken = random.Random(0), 0

    def view(shape, dtype):
        order = chance.sample(range(len(shape)), len(shape))
        steps = [chance.choice([1, 1, 2]) for _ in shape]
        whole = torch.empty([shape[d] * steps[d] for d in order], dtype=dtype)
        whole.copy_(torch.rand(whole.shape, generator=torch.Generator().manual_seed(0)))
        whole = whole.permute([order.index(d) for d in range(len(shape))])
        return whole[tuple(slice(None, None, step) for step in steps)]

    def parameter(shape, dtype):
        sizes = [chance.choice([1, n]) for n in shape[chance.randint(0, len(shape)) :]]
        return chance.choice([0.3, view(sizes, dtype), view(sizes, chance.choice(REAL))])

    for _ in range(600):
        shape = [chance.choice([1, 2, 3, 70]) for _ in range(chance.randint(0, 3))]
        dtype, operation = chance.choice(REAL), chance.choice([NORMAL, ADD, SAMPLE])
        x, second = view(shape, dtype), -1.7 if operation is ADD else parameter(shape, dtype)
        arguments = parameter(shape, dtype), second
        with targets.no_shortcut():
            want = fastnoise._engine.fill.fill(x.clone(), operation, arguments, (None, 3, 5))
        if takes(x, operation, arguments, None, 3, 5):
            taken += 1
            assert_same_bits(x, want)
    assert taken > 400


def test_remembered_constants_belong_to_their_own_arguments():
    highs = [*(k / 64 for k in range(1, 700)), 1, 2]  # More than are remembered.
    for high, dtype in [*itertools.product(highs, REAL[::3])] * 2:
        x = torch.empty(2, dtype=dtype)
        assert takes(x, UNIFORM, (0, high), seed=1)
        with targets.no_shortcut():
            assert_same_bits(x, fastnoise.uniform_(x.clone(), 0, high, seed=1))


@pytest.mark.parametrize("dtype", REAL[::3], ids=str)
@pytest.mark.parametrize("operation", [NORMAL, ADD])
def test_a_normal_draws_numbers_are_judged_and_rounded_as_in_python(operation, dtype):
    largest = torch.finfo(torch.float32).max
    numbers = [0.1, 3, 0.0, -0.0, -0.7, -1, 2**53 + 1, 1e-40, 5e-324, 1e30, 1e300, largest]
    for arguments in itertools.product([*numbers, largest * (1 + 2**-30), inf, nan], repeat=2):
        x, want = torch.ones(3, dtype=dtype), torch.ones(3, dtype=dtype)
        try:
            with targets.no_shortcut():
                fastnoise._engine.fill.fill(want, operation, arguments, (None, 1, 0))
        except ValueError:
            assert not takes(x, operation, arguments, seed=1)
        else:
            assert takes(x, operation, arguments, seed=1)
        assert_same_bits(x, want)


@pytest.mark.skipif(not shortcut.WAY.twister, reason="here keys come through random_")
class TestPlainKeys:
    def test_they_are_the_words_of_torchs_own_call_and_leave_its_state(self):
        def run(key):
            torch.manual_seed(2**40 + 5)
            drawn = [(key(), torch.rand(k % 3).tolist()) for k in range(400)]  # Past a new twist.
            return drawn, torch.get_rng_state().tolist()

        def through_torch():
            words = torch.empty(2, dtype=torch.int64).random_(-(2**63), None).tolist()
            return words[0] % 2**64, words[1] % 2**64, 0

        assert run(lambda: _C.twister_key(True)) == run(through_torch)

    def test_they_wait_for_a_draw_of_torchs_on_another_thread(self):
        rounds, x, keys = 20, torch.empty(2**18, dtype=torch.int64), []
        torch.manual_seed(0)
        with ThreadPoolExecutor(1) as pool:
            draws = pool.submit(lambda: [x.random_(-(2**63), None).clone() for _ in range(rounds)])
            while not draws.done():
                keys += _C.twister_key(True)[:2]
        words = torch.cat([*draws.result(), torch.tensor(keys, dtype=torch.uint64).view(x.dtype)])
        torch.manual_seed(0)
        assert words.sum() == torch.empty_like(words).random_(-(2**63), None).sum()

    def test_a_mode_still_sees_the_key_taken(self):
        with torch.device("cpu"):
            assert _C.twister_key(True) is None

    def test_another_layout_of_the_generator_is_left_alone(self):
        address, function, keys = objects()["twister"]
        torch.manual_seed(0)
        want = fastnoise.randn(3)
        try:
            shortcut.configure(twister=(address, function, keys + 1))
            torch.manual_seed(0)
            assert _C.twister_key(True) is None
            assert_same_bits(fastnoise.randn(3), want)
        finally:
            shortcut.configure()


def test_it_leaves_a_tensor_that_has_no_version_to_the_general_way():
    with torch.inference_mode():
        x = torch.ones(3)
        assert takes(x, NORMAL, (1.0, 0.0), seed=1)
    assert not takes(x, NORMAL, (1.0, 0.0), seed=1)
    x.data = torch.ones(3)
    assert not takes(x, NORMAL, (1.0, 0.0), seed=1)
    with pytest.raises(ValueError, match="inference tensor"):
        fastnoise.normal_(x, generator=(g := Generator(0)))
    assert (x.tolist(), g.offset) == ([1] * 3, 0)


def test_the_dispatchers_kernels_draw_plainly_or_hand_the_call_on():
    def general(*args, **kwargs):
        return args, kwargs

    def seeded(function, *args, **kwargs):
        torch.manual_seed(0)
        return function(*args, **kwargs)

    x, order = torch.empty(5), torch.empty(5, dtype=torch.int64)
    normal_ = _C.fill_kernel(NORMAL, (0.0, 2.0), True, general)
    assert seeded(normal_, x, 3.0) is x
    assert_same_bits(x, seeded(fastnoise.normal_, x.clone(), 2.0, mean=3.0))
    assert normal_(x, 0.0, -1.0) == ((x, 0.0, -1.0), {})
    assert normal_(x, generator=7) == ((x,), {"generator": 7})
    randperm = _C.randperm_kernel(SORT_KEYS, general)
    assert seeded(randperm, 5, generator=None, out=order) is order
    assert_same_bits(order, seeded(fastnoise.randperm, 5))
    for n, generator, out in (6, None, order), (5, 7, order), (3, None, order[::2]), (5, None, x):
        assert randperm(n, generator=generator, out=out)[0] == (n,)


def test_the_dispatchers_kernels_hand_every_call_on_without_dlpack(request):
    request.addfinalizer(shortcut.configure)
    shortcut.configure(dlpack=None)
    randperm = _C.randperm_kernel(SORT_KEYS, lambda n, **_: n)
    assert randperm(5, generator=None, out=torch.empty(5, dtype=torch.int64)) == 5
    assert _C.fill_kernel(UNIFORM, (0.0, 1.0), False, len)(torch.empty(3)) == 3


def test_it_calls_methods_without_one_of_torchs_exports(monkeypatch, request):
    request.addfinalizer(shortcut.configure)
    with monkeypatch.context() as changed:
        changed.setattr("fastnoise._torch.shortcut._EXPORTED", ["no_such_function"])
        assert shortcut.configure()[:2] == (True, False)
    assert takes(torch.empty(3), NORMAL, (1.0, 0.0), seed=1)


@pytest.mark.parametrize(
    "version", ["2.17.0", "2.17.0.dev20261201+cu130", "2.14.0a0+git1", "3.1.0"]
)
def test_an_untested_torch_keeps_its_symbols_and_its_layout_to_itself(version):
    program = f"""
import ctypes, torch
torch.__version__ = type(torch.__version__)("{version}")
ctypes.CDLL = None
import fastnoise
from fastnoise._cli import main
assert fastnoise._engine.shortcut.WAY == (True, False, False)
assert not fastnoise._torch.checkpoints.TESTED
torch.manual_seed(0)
print(fastnoise.randn(2).tolist(), main(["info"]))
"""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, env=hidden)
    torch.manual_seed(0)
    assert f"{fastnoise.randn(2).tolist()} 0" in printed
    assert "methods (this torch was not tested" in printed


@pytest.mark.parametrize("way", ["direct", "methods"])
def test_it_takes_complex_tensors_rows_and_mixed_lists(way):
    def cases():
        rows, sigma = [Generator(row) for row in range(4)], torch.arange(3.0)
        yield torch.ones(4, 3, dtype=torch.complex64), (0.5, 1.0), Generator(1)
        yield torch.ones(3, 4, dtype=torch.complex128).T, (sigma.double(), 1.0), rows
        yield torch.ones(4, 3), (1.0, 0.0), [*rows[:3], rows[0]]
        yield [torch.ones(4, 3), torch.ones(3, 4).T.half()], (sigma, sigma[:1]), tuple(rows)
        whole = torch.ones(9)
        yield [whole[:6], torch.ones(2).double(), whole[3:]], (sigma[2], 0.0), Generator(1)

    for (got, arguments, generator), (want, _, again) in zip(cases(), cases(), strict=True):
        with targets.way(way):
            assert takes(got, NORMAL, arguments, generator)
        with targets.no_shortcut():
            fastnoise.normal_(want, arguments[0], mean=arguments[1], generator=again)
        for ours, theirs in zip(got, want, strict=True):
            assert_same_bits(ours, theirs)
        assert repr(generator) == repr(again)


@pytest.fixture
def jobs():
    """Those that the shortcut hands to the last GPU's kernels, which have been checked."""
    found, device = [], torch.device("cuda", torch.cuda.device_count() - 1)

    def load(device, variant, original=_backends.LOADERS["cuda"]):
        kernel = original(device, variant)
        return lambda job, *key: (found.append(Job._make(job)), kernel(job, *key))

    with targets.serving({"cuda": load}):
        for variant in itertools.product([each[0].code for each in DRAWS], [2], [False, True]):
            _backends.choose(device, _backends.Variant(*variant))
        found.clear()
        shortcut.configure(small=SMALL)
        yield found, device


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[SMALL - 1], [SMALL], [5, 700, 1]])
@pytest.mark.parametrize(("operation", "draw", "scalars"), DRAWS)
def test_one_job_with_the_right_values(jobs, sizes, operation, draw, scalars):
    jobs, device = jobs
    key, parts = (2**64 - 1, 2**63, 2**34 - 7), [torch.ones(n, device=device) for n in sizes]
    want, g = expected(draw, scalars, key, torch.cat(parts).cpu()), Generator(key[0], stream=key[1])
    g.offset = key[2]
    assert takes(parts if len(parts) > 1 else parts[0], operation, scalars, g)
    assert_same_bits(torch.cat(parts), want)
    assert [bool(job.dims) for job in jobs] == [sizes == [SMALL - 1]]
    assert (g.offset, parts[0]._version) == (key[2] + sum(sizes), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, SMALL])
def test_a_sample_with_gradients_is_two_jobs_with_one_key(jobs, rows):
    def sample(device):
        scale = torch.tensor([0.5, 1.0, 3.0], device=device, requires_grad=True)
        loc = torch.ones(rows, 3, device=device)
        x = fastnoise.Normal(loc, scale).rsample(generator=Generator(1))
        return x.detach(), torch.autograd.grad(x[0].sum(), scale)[0]

    jobs, device = jobs
    for got, want in zip(sample(device), sample("cpu"), strict=True):
        assert_same_bits(got, want)
    assert len(jobs) == 2


@pytest.mark.gpu
def test_it_runs_only_a_kernel_that_has_been_checked(jobs):
    x, g = torch.ones(5, device=jobs[1]), Generator(0)
    assert not takes(x.double(), NORMAL, (1.0, 0.0), g)
    with fastnoise.use_backend("cpu"):
        assert not takes(x, NORMAL, (1.0, 0.0), g)
    assert (x.tolist(), g.offset) == ([1] * 5, 0)
    assert takes(x, NORMAL, (1.0, 0.0), g)


def test_the_interpreter_exits_while_daemon_threads_draw_in_place():
    program = """
import threading, time, torch, fastnoise

def draw(x, g):
    while True:
        fastnoise.normal_(x, generator=g)

for x in torch.empty(1024, 1024).T, torch.empty(8):
    fastnoise.normal_(x, seed=0)
    threading.Thread(target=draw, args=(x, fastnoise.Generator(0)), daemon=True).start()
    while x._version < 20:  # Until the thread is drawing.
        time.sleep(0.01)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=100).returncode == 0
