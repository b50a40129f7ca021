import contextlib
import io
import itertools
import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.utils.checkpoint

import fastnoise
import simulated_gpu
from fastnoise import Generator, multinomial
from fastnoise._checks import REAL
from fastnoise._cli import answers
from fastnoise._operations import categories
from tests import targets
from tests.oracle import assert_same_bits, expected, key_with_words

# The race for one sample and for several, and the search.
WAYS = [(1, True), (3, False), (11, True)]
each_method = pytest.mark.parametrize("way", WAYS, ids=str)


def weights(*shape, dtype=torch.float32, device="cpu"):
    """They span several powers of ten, and about a fifth are zero."""
    w = fastnoise.randn(shape, seed=5, dtype=torch.float64).mul(2).exp()
    w[..., 3::5] = 0
    return w.to(device, dtype)


def check(w, way, key=(7, 0, 2**34 - 9)):
    seed, stream, offset = key
    g = Generator(seed, stream=stream, offset=offset)
    got = multinomial(w, *way, generator=g)
    assert got.device == w.device
    assert got.is_contiguous()
    assert_same_bits(got, expected("multinomial", way, key, w))
    assert g.offset - offset == (got if way[1] and way[0] > 1 else w).numel()
    return got


def test_known_answers(device):
    assert answers.wrong_answers(device, 2) == []


@each_method
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_any_dtype_and_layout(device, dtype, way):
    w = weights(6, 14, dtype=dtype, device=device)
    for view in (w, w[2], w[::2, 1::2], w.t().contiguous().t(), w[1].expand(3, -1), w[:1]):
        check(view, way)
    check(torch.nn.Parameter(w), way)
    check(torch._neg_view(-w), way)


@pytest.mark.parametrize("backend", targets.KERNELS, indirect=True)
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_a_gpus_own_kernels(backend, dtype):
    """Rows that a few lanes share, that a block shares, and that are cut into parts."""
    info = torch.finfo(dtype)
    extremes = [[info.tiny * info.eps, -0.0, 3 * info.tiny, 0, info.tiny], [info.max] * 4 + [0]]
    cases = [weights(*shape, dtype=dtype) for shape in [(300, 3), (3, 70), (2, 1001), (1, 12_300)]]
    for w in [
        *cases,
        torch.tensor(extremes, dtype=torch.float64).to(dtype),
        torch.ones(2, 3).to(dtype),
    ]:
        for way in WAYS:
            check(w.to(backend), way)
        rows = [Generator(row, offset=row) for row in range(len(w))]
        got = multinomial(w.to(backend), 1, generator=rows)
        assert_same_bits(
            got, multinomial(w, 1, seed=torch.arange(len(w)), offset=torch.arange(len(w)))
        )


@pytest.mark.gpu
@pytest.mark.kernels
@pytest.mark.skipif(not simulated_gpu.MODE, reason="a real GPU does not survive an assertion")
@each_method
def test_a_gpus_own_kernels_stop_at_each_kind_of_bad_row(way):
    for n, (rest, bad) in itertools.product(
        (5, 9000), [(1, -1), (1, math.inf), (1, math.nan), (0, 0)]
    ):
        w = torch.full((1, n), float(rest), device="cuda")
        w[0, n - 2] = bad
        with pytest.raises(RuntimeError, match="ASSERT"):
            multinomial(w, *way, seed=1)


@pytest.mark.gpu
@pytest.mark.kernels
def test_one_sample_on_a_gpu_needs_no_tensor_of_scores():
    w = weights(4, 20_000, device="cuda")
    multinomial(w, 1)
    torch.cuda.reset_peak_memory_stats()
    multinomial(w, 1)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2048


def test_any_size_on_any_threads(device, threads):
    rng = random.Random(0)
    shapes = [(1, 1), (1, 2), (300, 2), (3, 255), (2, 4097), (5, 9000), (1, 70_001)]
    for rows, n in shapes:
        threads(rng.choice([1, 3]))
        w = weights(rows, n, device=device)
        for samples in {1, min(n, 2), min(n, 40), max(1, n // 5), n - n // 5 - (n % 5 > 3)}:
            check(w, (samples, False))
        check(w, (rng.choice([2, 257]), True))
    threads(3)
    check(weights(3, 50, device=device), (12_001, True))
    crowded = torch.cat([torch.full((500,), 1e-4), torch.ones(1)])  # Many sums lie close together.
    check(crowded.to(device), (300, True))


@pytest.mark.parametrize("n", [9, 5000])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
def test_ties_go_to_the_lower_index(device, dtype, n):
    for levels in (1, 3, n // 2):
        scores = fastnoise.randint(1, levels + 1, (4, n), dtype=dtype, seed=levels)
        scores[3] = scores[3].sort().values  # Each beats all before it.
        order = torch.from_numpy(np.argsort(-scores.numpy(), kind="stable"))
        for count in (1, 2, 7, n // 4, n):
            assert torch.equal(categories.winners(scores.to(device), count).cpu(), order[:, :count])


@contextlib.contextmanager
def flushing():
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@each_method
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_extreme_weights(device, dtype, way):
    info = torch.finfo(dtype)
    least = info.tiny * info.eps
    rows = [
        [least, -0.0, 3 * least, 0, 2 * least],
        [info.max, info.max, 0, info.max / 2, info.max],
        [least, info.max, 0, 1, info.tiny],
    ]
    w = torch.tensor(rows, dtype=torch.float64).to(dtype).to(device)
    want = check(w, way, (1, 0, 0))
    with flushing():
        assert torch.equal(multinomial(w, *way, seed=1), want)


@pytest.mark.parametrize("word", [0, 2**31 - 1, 2**31, 2**32 - 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_no_word_chooses_a_zero_weight(device, dtype, word):
    info = torch.finfo(dtype)
    for size in (info.tiny * info.eps, 1, info.max):
        for row in ([0, size, 0], [size, 0, 0], [-0.0, 0, size]):
            w = torch.tensor(row, dtype=dtype, device=device)
            for kind, way in (("race", (1, False)), ("choice", (2, True))):
                got = check(w, way, key_with_words(kind, word, word))
                assert got.tolist() == [row.index(size)] * way[0]


@each_method
def test_every_kind_of_key(device, way, each_way):
    w = weights(4, 9, device=device)
    want = expected("multinomial", way, (3, 0, 5), w)
    assert_same_bits(multinomial(w, *way, seed=3, offset=5), want)
    torch.manual_seed(1)
    seed, stream = (
        x % 2**64 for x in torch.empty(2, dtype=torch.int64).random_(-(2**63), None).tolist()
    )
    torch.manual_seed(1)
    assert_same_bits(multinomial(w, *way), expected("multinomial", way, (seed, stream, 0), w))


@each_method
def test_a_row_does_not_depend_on_its_batch(device, way):
    w, alone = weights(4, 9, device=device), [Generator(k, offset=k) for k in range(4)]
    want = torch.stack(
        [multinomial(row, *way, generator=g) for row, g in zip(w, alone, strict=True)]
    )
    for batch in ([0, 1, 2, 3], [3, 1], [2]):
        gs = [Generator(k, offset=k) for k in batch]
        assert torch.equal(multinomial(w[batch], *way, generator=gs), want[batch])
        assert [g.offset for g in gs] == [alone[k].offset for k in batch]


@each_method
def test_no_rows_and_meta_take_no_positions(way):
    g = Generator(1)
    assert multinomial(torch.ones(0, 5), *way, generator=g).shape == (0, way[0])
    assert multinomial(torch.ones(0, 5), *way, generator=[]).shape == (0, way[0])
    got = multinomial(torch.ones(2, 5, device="meta"), *way, generator=g)
    assert (got.shape, got.dtype, got.is_meta, g.offset) == ((2, way[0]), torch.int64, True, 0)


@each_method
def test_the_settings_of_torch_change_nothing(device, way):
    w = weights(4, 9, device=device)
    want = multinomial(w, *way, seed=1)
    for context in (torch.autocast(device.type), torch.inference_mode(), torch.device("meta")):
        with context:
            assert torch.equal(multinomial(w, *way, seed=1), want)


# Bad input


def freed():
    w = torch.ones(3)
    w.untyped_storage().resize_(0)
    return w


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (([1.0], 1), TypeError, "input must be a tensor"),
        ((torch.ones(3, dtype=torch.int64), 1), TypeError, "got torch.int64"),
        ((torch.ones(3).to_sparse(), 1), TypeError, "sparse"),
        ((torch.ones(()), 1), ValueError, r"shape \(\)"),
        ((torch.ones(2, 2, 2), 1), ValueError, r"shape \(2, 2, 2\)"),
        ((torch.ones(2, 0), 1, True), ValueError, "at least one weight"),
        ((torch.ones(3), 0), ValueError, "num_samples must be from 1"),
        ((torch.ones(3), -1), ValueError, "num_samples must be from 1"),
        ((torch.ones(3), 1.0), TypeError, "num_samples must be an integer"),
        ((torch.ones(3), True), TypeError, "num_samples must be an integer"),
        ((torch.ones(3), 1, 1), TypeError, "replacement must be"),
        ((torch.ones(3), 4), ValueError, "more than the 3 categories"),
        ((torch.tensor([1.0, 0, 2]), 3), ValueError, "has 2 positive weights, fewer than"),
        ((torch.tensor([[1.0, 0], [0, -0.0]]), 2, True), ValueError, r"input\[1\] is all zero"),
    ],
)
def test_bad_arguments_move_no_generator(arguments, error, text):
    g = Generator(1)
    with pytest.raises(error, match=text):
        multinomial(*arguments, generator=g)
    assert g.offset == 0


def test_bad_keys_and_freed_weights():
    with pytest.raises(ValueError, match="no memory behind"):
        multinomial(freed(), 1)
    with pytest.raises(TypeError, match=r"got torch\.uint8"):  # As an exported program might be.
        torch.ops.fastnoise.multinomial(torch.ones(3).byte(), torch.zeros(3).long(), 2, True)
    with pytest.raises(ValueError, match="one generator or seed, not a list"):
        multinomial(torch.ones(2), 1, generator=[Generator(1), Generator(2)])
    with pytest.raises(ValueError, match="got 1 generators"):
        multinomial(torch.ones(2, 3), 1, generator=[Generator(1)])
    with pytest.raises(ValueError, match="not both"):
        multinomial(torch.ones(0, 3), 1, generator=Generator(1), seed=1)


@each_method
@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_bad_weights_move_no_generator(dtype, way, monkeypatch):
    g, state, info = Generator(1), torch.get_rng_state(), torch.finfo(dtype)
    for bad in (-1, -info.tiny * info.eps, math.inf, -math.inf, math.nan):
        w = torch.ones(2, 70, dtype=dtype)
        w[1, 68] = bad
        for key in (g, [g, g], None):
            with flushing(), pytest.raises(ValueError, match=r"input\[1\]\[68\] is"):
                multinomial(w, *way, generator=key)
        with monkeypatch.context() as patch:
            patch.setattr(categories, "_native", lambda _: False)
            for refused in (w, torch.tensor([[1.0, 1], [0, 1]], dtype=dtype)):
                with pytest.raises(RuntimeError, match=r"fastnoise\.multinomial: a weight is"):
                    categories.check(refused, 2)
    assert g.offset == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_bad_weights_stop_a_gpu():
    code = (
        "import torch, fastnoise; print(fastnoise.multinomial(torch.zeros(3).cuda(), 1).tolist())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode
    assert "assert" in done.stderr.lower()


# torch's features


@pytest.mark.gpu
@pytest.mark.parametrize("n", [9, 5000])
@each_method
def test_a_gpu_never_stalls_and_can_be_captured(way, n):
    w, g, eager = weights(4, n, device="cuda"), Generator(1), Generator(1)
    multinomial(w, *way, seed=1)  # The first use checks the kernel.
    with targets.no_host_sync():
        multinomial(w, *way)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = multinomial(w, *way, generator=g)
    for _ in range(3):
        w.copy_(w.roll(1))
        graph.replay()
        assert_same_bits(got, multinomial(w.cpu(), *way, generator=eager))


def every_way(w, g=None, gs=None):
    keys = [{}, {"seed": 3, "offset": 1}]
    keys += [{"generator": each} for each in (g, gs) if each is not None]
    return torch.cat([multinomial(w, *way, **key) for way in WAYS for key in keys], -1)


def test_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(every_way, fullgraph=True, dynamic=True, backend="aot_eager")
    results = []
    for function in (every_way, compiled):
        torch.manual_seed(1)
        g, gs = Generator(1), [Generator(k) for k in range(4)]
        ws = [weights(4, n, device=device).requires_grad_() for n in (9, 12)]
        results.append(torch.cat([function(w, g, gs) for w in ws]))
    assert torch.equal(*results)
    if device.type == "cpu":
        before = g.offset, torch.get_rng_state().tolist()
        with pytest.raises(ValueError, match="must be finite and not negative"):
            compiled((-ws[0]).detach().requires_grad_(), g, gs)
        assert (g.offset, torch.get_rng_state().tolist()) == before


def test_export(device):
    class Sampler(torch.nn.Module):
        def forward(self, w):
            return every_way(w)

    file, w = io.BytesIO(), weights(5, 12, device=device)
    sizes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}]
    torch.export.save(
        torch.export.export(Sampler(), (w[:3, :9].clone(),), dynamic_shapes=sizes), file
    )
    file.seek(0)
    results = []
    for function in (torch.export.load(file).module(), every_way):
        torch.manual_seed(1)
        results.append(function(w))
    assert torch.equal(*results)


@each_method
def test_vmap(device, way):
    w = weights(2, 3, 9, device=device)

    def mapped(randomness, w, generator, in_dims=0):
        def draw(row):
            return multinomial(row, *way, generator=generator)

        return torch.vmap(draw, in_dims, randomness=randomness)(w)

    def looped(w, make):
        return torch.stack([multinomial(each, *way, generator=make()) for each in w])

    for batch in (w, w[0]):
        g = Generator(1)
        assert torch.equal(mapped("different", batch, Generator(1)), looped(batch, lambda g=g: g))
        assert torch.equal(mapped("same", batch, Generator(1)), looped(batch, lambda: Generator(1)))
    gs, twins = ([Generator(k) for k in range(3)] for _ in range(2))
    assert torch.equal(mapped("different", w.movedim(0, 2), gs, 2), looped(w, lambda: twins))
    unbatched = torch.vmap(lambda _: multinomial(w[0], *way, seed=1), randomness="different")(w)
    assert torch.equal(unbatched.flatten(0, 1), multinomial(w[0].repeat(2, 1), *way, seed=1))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error", w, g)


@each_method
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_samples_the_same_again(device, way, reentrant):
    def gradient(wrap, g):
        def step(x):
            return x.gather(-1, multinomial(x, *way, generator=g)).square()

        torch.manual_seed(1)
        x = weights(4, 9, device=device).requires_grad_()
        wrap(step, x, use_reentrant=reentrant).sum().backward()
        return x.grad

    def plain(step, x, use_reentrant):
        return step(x)

    assert torch.equal(gradient(torch.utils.checkpoint.checkpoint, None), gradient(plain, None))
    assert torch.equal(gradient(fastnoise.checkpoint, Generator(1)), gradient(plain, Generator(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_few_samples_are_the_first_of_many(dtype):
    """Few samples search blocks of weights. Many search each weight, some rows at a time."""
    weights = fastnoise.rand(300, 1003, dtype=dtype, seed=1) ** 20
    weights[:, 500:900] = weights[::2, :100] = weights[::3, -50:] = 0

    def draw(count):
        generators = [fastnoise.Generator(row) for row in range(300)]
        return fastnoise.multinomial(weights, count, True, generator=generators)

    many = draw(1100)
    assert weights.gather(1, many).min() > 0
    assert torch.equal(many[-1], fastnoise.multinomial(weights[-1], 1100, True, seed=299))
    for count in (2, 9, 40):
        assert torch.equal(draw(count), many[:, :count])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's peak memory")
def test_samples_with_replacement_need_little_memory():
    program = """
import resource, torch, fastnoise
weights = torch.ones(400, 50_000)
fastnoise.multinomial(weights[:2], 2, True)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
fastnoise.multinomial(weights, 2, True), fastnoise.multinomial(weights, 4000, True)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 13_000 + 10_000
"""
    subprocess.run([sys.executable, "-c", program], check=True)  # The second result is 13 MB.
