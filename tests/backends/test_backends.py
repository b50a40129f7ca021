"""Every back end equals the reference, bit for bit. One body runs on each of tests/targets.py."""

import functools
import itertools
import math
import random

import numpy as np
import pytest
import torch

import fastnoise
from fastnoise import Generator, _backends
from fastnoise._backends.job import CODES, DTYPE_CODES, Dim, Job, Variant, working_type
from fastnoise._backends.job import view as view_job
from fastnoise._checks import FLOATING, REAL
from fastnoise._cli import answers
from fastnoise._engine.fill import fill
from fastnoise._keys.source import taken
from fastnoise._operations.integers import INTEGERS
from fastnoise._operations.multinomial import CHOICE, RACE
from spec import reference
from tests import targets
from tests.oracle import assert_same_bits, expected, key_with_words

DRAWS = {
    "normal": lambda x, s, **key: fastnoise.normal_(x, s[0], mean=s[1], **key),
    "add": lambda x, s, **key: fastnoise.add_normal_(x, s[0], alpha=s[1], **key),
    "uniform": lambda x, s, **key: fastnoise.uniform_(x, *s, **key),
    "truncated": lambda x, s, **key: fastnoise.trunc_normal_(
        x, s[0], mean=s[1], low=s[2], high=s[3], **key
    ),
    "bernoulli": lambda x, s, **key: fastnoise.bernoulli_(x, *s, **key),
    "dropout": lambda x, s, **key: fastnoise.dropout(x, *s, inplace=True, **key),
    "integers": lambda x, s, generator=None, seed=None, offset=0: fill(
        x, INTEGERS, s, (generator, seed, offset)
    ),
    "exponential": lambda x, s, **key: fastnoise.exponential_(x, *s, **key),
}
SCALARS = {
    "normal": (0.7, -0.3),
    "add": (0.7, -1.3),
    "uniform": (-0.3, 1.1),
    "truncated": (0.7, 0.2, -0.4, 1.9),
    "bernoulli": (0.3,),
    "dropout": (0.3,),
    "integers": (-7, 100),
    "exponential": (1.7,),
}
SIZES = (torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES = dict.fromkeys(DRAWS, REAL) | dict.fromkeys(("normal", "add", "uniform"), FLOATING)
DTYPES |= {"bernoulli": (torch.bool, *REAL[1:], torch.float32), "integers": SIZES}
KINDS = [(draw, dtype) for draw in DRAWS for dtype in DTYPES[draw]]
# Where 32-bit arithmetic on a position or on a counter would overflow, and the stream's end.
EDGES = (2**31, 2**32, 2**34, 2**63)


def each(name, values):
    def label(value):
        return str(value).removeprefix("torch.")

    return pytest.mark.parametrize(name, values, ids=label)


def ramp(count, dtype, device):
    """Varied old values, so that a stray or missing write shows."""
    return (torch.arange(count) % 61 / 16 + 100).to(dtype).to(device)


def random_key(rng, count):
    edge = rng.choice([*EDGES, rng.getrandbits(62), 0])
    offset = min(max(edge - rng.randint(0, count), 0), 2**63 - count)
    return rng.getrandbits(64), rng.getrandbits(64), offset


def random_view(rng):
    """Sizes, strides, the first element's index, and the length of a buffer with margins."""
    if rng.random() < 0.4:  # Contiguous, and long enough for several tiles.
        sizes, strides = [rng.choice([1, 3, 4, 511, 512, rng.randint(1, 2600)])], [1]
    else:
        sizes = [rng.choice([1, 2, 3, 4, 5, 8]) for _ in range(rng.randint(0, 3))]
        sizes.insert(rng.randint(0, len(sizes)), rng.randint(1, 900 // math.prod(sizes)))
        strides, step = [0] * len(sizes), rng.choice([1, 1, 2])
        for d in rng.sample(range(len(sizes)), len(sizes)):
            strides[d], step = step, step * sizes[d] + rng.choice([0, 0, 3])
    first = rng.choice([64, rng.randint(1, 70)])
    return sizes, strides, first, first + sum(map(math.prod, zip(sizes, strides, strict=True))) + 70


def check(draw, scalars, key, buffer, view):
    """The view gets the reference's values, and the rest of the buffer keeps its own."""
    want = buffer.cpu().clone()
    view(want).copy_(expected(draw, scalars, key, view(want)))
    g = at(key)
    DRAWS[draw](view(buffer), scalars, generator=g)
    assert_same_bits(buffer, want)
    assert g.offset - key[2] == view(buffer).numel() * (1 + buffer.is_complex())


def test_known_answers(backend):
    assert [case for part in answers.FILES for case in answers.wrong_answers(backend, part)] == []


@each(("draw", "dtype"), KINDS)
def test_any_shape_strides_offset_and_alignment(backend, draw, dtype):
    rng = random.Random(f"{draw} {dtype}")
    for _ in range(8 if draw == "normal" else 4):
        *layout, length = random_view(rng)
        key = random_key(rng, math.prod(layout[0]) * (1 + dtype.is_complex))
        buffer = ramp(length, dtype, backend)
        check(draw, SCALARS[draw], key, buffer, lambda x, a=layout: x.as_strided(*a))


@each("dtype", REAL)
def test_windows_across_each_edge(backend, dtype):
    for phase, edge in enumerate(EDGES):
        for view in (lambda x: x[5:1705], lambda x: x[:60].view(3, 20).t()):
            buffer = ramp(1710, dtype, backend)
            count = view(buffer).numel()
            offset = min(edge - count // 2 + phase, 2**63 - count)
            check("normal", (1.0, 0.0), (2**64 - 1, 7, offset), buffer, view)


@functools.cache
def long_run(draw, dtype):
    """Sizes, each of which shifts the next one's phase, and what those tensors must hold."""
    sizes = [20_011 + 512 * phase for phase in range(4)]
    old = torch.cat([ramp(size, dtype, "cpu") for size in sizes])
    return sizes, expected(draw, SCALARS[draw], (9, 0, 2**34 - 30_000), old)


@each(
    ("draw", "dtype"),
    [(draw, dtype) for draw in ("normal", "add") for dtype in REAL]
    + [("bernoulli", torch.bool), ("integers", torch.int64), ("exponential", torch.float32)],
)
def test_long_runs_in_each_phase(backend, draw, dtype):
    """Long enough that a warp carries values from tile to tile and from chunk to chunk."""
    sizes, want = long_run(draw, dtype)
    got = [ramp(size, dtype, backend) for size in sizes]
    DRAWS[draw](got, SCALARS[draw], seed=9, offset=2**34 - 30_000)
    assert_same_bits(torch.cat(got), want)


@each("dtype", REAL)
@each("draw", ["normal", "add"])
def test_rows_of_whole_vectors_with_gaps(backend, draw, dtype):
    """AVX2 writes these with no buffer. A row crosses 2^34, where the counter carries."""
    for phase in (0, 1):
        buffer, key = ramp(5 * 563, dtype, backend), (1, 2, 2**34 - 800 + phase)
        check(draw, SCALARS[draw], key, buffer, lambda x: x.view(5, 563)[:, 3:547])


@each("dtype", FLOATING)
def test_cutting_a_draw_changes_nothing(backend, dtype):
    g = Generator(3)
    parts = [fastnoise.randn(n, dtype=dtype, device=backend, generator=g) for n in (3, 1022)]
    assert_same_bits(torch.cat(parts), fastnoise.randn(1025, dtype=dtype, device=backend, seed=3))


@each("dtype", [torch.float16, torch.bfloat16])
@each("sigma", [1.0, 1e-6, 1e-39, 4e4, 3e38])  # Subnormal and overflowing results too.
def test_half_types_are_the_float32_draw_cast(backend, dtype, sigma):
    wide, half = (torch.empty(3001, dtype=d, device=backend) for d in (torch.float32, dtype))
    for tensor in (wide, half):
        fastnoise.normal_(tensor, sigma, seed=4)
    assert_same_bits(half, wide.cpu().to(dtype))


@each("dtype", [torch.float16, torch.bfloat16])
def test_adding_to_every_16_bit_value(backend, dtype):
    old = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    got = fastnoise.add_normal_(old.to(backend, copy=True), 1e-7, seed=5).cpu()
    want = expected("add", (1e-7, 1.0), (5, 0, 0), old)
    assert torch.equal(got.isnan(), old.isnan())
    assert_same_bits(got[~old.isnan()], want[~old.isnan()])


@each("dtype", [torch.float32, torch.float64])
@each("strided", [False, True])
def test_every_table_row(backend, dtype, strided):
    """No seed reaches the far rows, so aim the truncated normal's kernel at each octave."""
    real, lowest = (np.float32, -9) if dtype == torch.float32 else (np.float64, -33)
    variant = Variant(CODES["truncated"], DTYPE_CODES[dtype], strided)
    name, kernel = _backends.choose(backend, variant)
    out = torch.empty(512, dtype=dtype, device="cpu" if name.startswith("cpu") else backend)
    i = np.arange(len(out), dtype=np.uint64)
    for octave in range(lowest - 1, 32, 2):
        low, width = 2.0**octave, 3 * 2.0 ** (octave - 32)
        masses = width, low, 4 * low, 2.0**34, 2.0**34
        job = Job(*variant[:2], (1.0, 0.0, -99.0, 99.0, *masses), (out.data_ptr(), 0, len(out)))
        kernel(view_job(job, [Dim(len(out), 1, 1)]) if strided else job, 6, 0, 0, 0)
        assert_same_bits(out, torch.from_numpy(reference.truncated(6, 0, i, real, masses)))


@each("draw", [draw for draw in DRAWS if draw not in ("dropout", "integers")])
def test_a_list_is_its_concatenation(backend, draw):
    rng = random.Random(draw)
    dtypes = [torch.float32] * 130 + [torch.bfloat16, torch.float64] * 3  # More than one launch.
    rng.shuffle(dtypes)
    tensors = [ramp(rng.choice([0, 1, 7, 30, 700]), dtype, backend) for dtype in dtypes]
    tensors[3], tensors[9] = ramp(12, torch.float16, backend).view(3, 4).t(), tensors[9].sum()
    wanted, offset = [], 11
    for tensor in tensors:
        wanted.append(expected(draw, SCALARS[draw], (8, 0, offset), tensor))
        offset += tensor.numel()
    g = Generator(8, offset=11)
    DRAWS[draw](iter(tensors), SCALARS[draw], generator=g)
    assert g.offset == offset
    for tensor, want in zip(tensors, wanted, strict=True):
        assert_same_bits(tensor, want)


@each("draw", DRAWS)
@each("shape", [(1, 9), (5,), (3, 2, 37), (70, 4)])
def test_each_row_is_its_own_generators_draw(backend, draw, shape):
    rng = random.Random(0)
    keys = [random_key(rng, 100) for _ in range(shape[0])]
    generators = [Generator(seed, stream=stream, offset=offset) for seed, stream, offset in keys]
    x = ramp(math.prod(shape), DTYPES[draw][0], backend).view(shape)
    x = x.transpose(0, -1).contiguous().transpose(0, -1) if len(shape) == 3 else x
    want = torch.stack([expected(draw, SCALARS[draw], k, r) for k, r in zip(keys, x, strict=True)])
    assert_same_bits(DRAWS[draw](x, SCALARS[draw], generator=generators), want)
    assert [g.offset for g in generators] == [key[2] + x[0].numel() for key in keys]


@each("dtype", FLOATING)
def test_tensor_parameters_broadcast(backend, dtype):
    shape, real = (3, 5, 22), working_type(dtype)
    z = fastnoise.randn(660, dtype=real, device=backend, seed=2).cpu()
    z = (z.view(*shape, 2) if dtype.is_complex else z[:330].view(*shape, 1)).numpy()
    half = math.sqrt(0.5) if dtype.is_complex else 1.0

    def assert_is_fma(got, scale, shift):
        want = torch.from_numpy(reference.fma(z, scale.numpy(), shift.numpy())).to(dtype.to_real())
        assert_same_bits(got, torch.view_as_complex(want) if dtype.is_complex else want[..., 0])

    for sizes in [((3, 1, 1), ()), ((22,), (5, 1)), (shape, shape), ((), (3, 1, 22))]:
        sigma = fastnoise.rand(sizes[0], dtype=torch.float64, seed=1)
        mean = fastnoise.randn(sizes[1], seed=1).bfloat16()
        scale, shift = sigma.to(real)[..., None], mean.to(real)[..., None]
        x = torch.empty(shape, dtype=dtype, device=backend)
        fastnoise.normal_(x, sigma.to(backend), mean=mean.to(backend), seed=2)
        assert_is_fma(x, scale * half, shift)
        old = (torch.view_as_real(x) if dtype.is_complex else x[..., None]).to(
            "cpu", real, copy=True
        )
        fastnoise.add_normal_(x, sigma.to(backend), alpha=-0.3, seed=2)
        assert_is_fma(x, scale * (-0.3 * half), old)


@each("dtype", REAL)
def test_wide_transposes(backend, dtype):
    """Several of the CPU's tiles each way, with a partial one at each edge."""
    buffer = ramp(141 * 43, dtype, backend)
    check("add", (0.7, 1.0), (1, 2, 3), buffer, lambda x: x.view(141, 43)[1:, 2:-1].t())
    sigma, generators = fastnoise.rand(40, 1, seed=1), [Generator(row) for row in range(40)]
    got = buffer[:5600].view(140, 40).t()
    fastnoise.normal_(got, sigma.to(backend), generator=generators)
    for row in (0, 31, 32, 39):
        assert_same_bits(
            got[row], expected("normal", (sigma[row].item(), 0), (row, 0, 0), got[row])
        )


def test_more_dimensions_than_a_kernel_takes(backend):
    buffer = ramp(2**10 * 3, torch.float32, backend)
    order = [10, 0, 9, 1, 8, 2, 7, 3, 6, 4, 5]
    check("add", (1.0, 1.0), (1, 2, 3), buffer, lambda x: x.view(*[2] * 10, 3).permute(order))
    x = ramp(2**10 * 3, torch.bfloat16, backend).view(*[2] * 10, 3).permute(order)
    assert_same_bits(fastnoise.dropout(x, seed=1), expected("dropout", (0.5,), (1, 0, 0), x))


@each("n", [1, 2, 5, 1500])
def test_permutations(backend, n):
    want = expected("permutation", (), (7, 0, 2**34 - 3), torch.empty(n))
    assert_same_bits(fastnoise.randperm(n, device=backend, seed=7, offset=2**34 - 3), want)


def at(key):
    return Generator(key[0], stream=key[1], offset=key[2])


@each("dtype", REAL)
def test_dropout_reads_an_input_of_any_layout(backend, dtype):
    values = fastnoise.randn(6000, dtype=dtype, seed=1).to(backend)
    for phase, x in enumerate(
        [
            values,
            values[1:2700],  # Not aligned as its result is.
            values[:3000:3],
            values[:4608].view(2, 36, 8, 8).contiguous(memory_format=torch.channels_last),
            values[:5957].view(161, 37).t(),
            values[:70].expand(3, 70),
            values[5].expand(9, 70),
            values.view(60, 100)[:, :3],
        ]
    ):
        key = 1, 2, 2**34 - 200 + phase
        got = fastnoise.dropout(x, 0.1, generator=at(key))
        assert_same_bits(got, expected("dropout", (0.1,), key, x))


@each("dtype", REAL)
@each("p", [1e-17, 0.6, 1.0])
def test_dropout_always_multiplies(backend, dtype, p):
    info = torch.finfo(dtype)
    special = [-0.0, -1.0, math.inf, math.nan, info.max, info.tiny * info.eps, -info.tiny]
    x = torch.tensor(special * 20, dtype=dtype)
    got = fastnoise.dropout(x.to(backend), p, seed=1).cpu()
    want = expected("dropout", (p,), (1, 0, 0), x)
    assert torch.equal(got.isnan(), want.isnan())
    assert_same_bits(got[~want.isnan()], want[~want.isnan()])


@pytest.mark.parametrize("backend", targets.CPUS, indirect=True)
def test_normals_at_the_ends_of_the_rows_that_avx512_keeps_in_registers(backend):
    """Up to 2^24 the neighbour's byte still counts, and 2^31 has a row of its own."""
    for edge, step, sign, byte in itertools.product(
        (2**23, 9 * 2**20, 2**24, 2**31), range(-3, 4), (1, -1), (0, 255)
    ):
        key, x = key_with_words("normal", sign * (edge + step) % 2**32, byte), torch.empty(16)
        assert_same_bits(
            fastnoise.normal_(x, generator=at(key)), expected("normal", (1, 0), key, x)
        )


@each("word", [0, 255, 2**24 + 129, 2**31, 2**32 - 1])
def test_bernoulli_compares_exactly(backend, word):
    key, edge = key_with_words("bernoulli", word, 0), (word + 0.5) / 2**32
    out = torch.empty(1, dtype=torch.bool, device=backend)
    for p in (0.0, edge, math.nextafter(edge, 1), 1.0):
        assert fastnoise.bernoulli_(out, p, generator=at(key)).item() == (p > edge)
    for dtype in (torch.float32, torch.float64):
        near = torch.tensor([edge], dtype=dtype)
        for p in (near.nextafter(near * 0), near, near.nextafter(near * 0 + 1)):
            got = fastnoise.bernoulli_(out, p.to(backend), generator=at(key))
            assert got.item() == (p.item() > edge)


@each("dtype", [torch.bool, torch.float16, torch.float32, torch.int64])
@each("given", [torch.bfloat16, torch.float32, torch.float64])
def test_probabilities_broadcast(backend, dtype, given):
    for sizes in [(), (3, 1, 1), (70,), (3, 2, 70)]:
        p = fastnoise.rand(sizes, dtype=given, seed=1).to(backend)
        buffer = ramp(3 * 2 * 73, dtype, backend)
        check("bernoulli", (p,), (1, 2, 3), buffer, lambda x: x.view(3, 2, 73)[..., 1:71])


@each(
    "bounds",
    [
        *[(5, 6), (0, 2**20 + 1), (-(2**31), 2**31 - 1), (-5, 2**32 - 5)],  # Two words.
        *[(-5, 2**32 - 4), (1, 2**52), (0, 3 * 2**61), (-(2**63), 2**63 - 1), (-(2**63), 2**63)],
    ],
)
def test_integers_in_every_kind_of_range(backend, bounds):
    for view in (lambda x: x[3:-3], lambda x: x[:60].view(3, 20).t()):
        check("integers", bounds, (1, 2, 2**34 - 30), ramp(3000, torch.int64, backend), view)
    if bounds[1] < 2**31:
        check("integers", bounds, (1, 2, 3), ramp(3000, torch.int32, backend), lambda x: x[1:])


@each("dtype", REAL)
def test_exponentials_in_every_octave(backend, dtype):
    for octave in range(33):
        key = key_with_words("exponential", 3**21 >> octave + 2, 2**32 - 1 - (3**21 >> octave + 3))
        check("exponential", (0.25,), key, ramp(4, dtype, backend), lambda x: x)
    for words in [(0, 0), (2**32 - 1, 2**32 - 1), (2**31 - 1, 2**31)]:
        x = ramp(2, dtype, backend)
        check("exponential", (1.0,), key_with_words("exponential", *words), x, lambda x: x)
        assert ((x > 0) & x.isfinite()).all()


@each("dtype", REAL)
def test_the_scores_of_a_race(backend, dtype):
    info, wide = torch.finfo(dtype), dtype == torch.float64
    weights = fastnoise.rand(3, 700, dtype=dtype, seed=1)
    weights[:, :200] *= info.tiny * info.eps * 64
    weights[:, 200:300] *= info.max
    weights[:, 300] = -0.0
    scores = torch.empty(3, 700, dtype=torch.int64 if wide else torch.float64, device=backend)
    fill(scores, RACE, (weights.to(backend),), taken((1, 2, 3)))
    want = expected("multinomial", (700, False), (1, 2, 3), weights)
    assert_same_bits(scores.cpu().argsort(descending=True, stable=True), want)


def test_the_points_of_a_choice(backend):
    sums = torch.tensor([[1], [2**61 + 12345], [2**63 - 1]])
    points = torch.empty(3, 700, dtype=torch.int64, device=backend)
    fill(points, CHOICE, (sums.to(backend),), taken((1, 2, 3)))
    i = np.arange(3, 2103, dtype=np.uint64).reshape(3, 700)
    w, v = (reference.words(1, 2 ^ reference.CHOICE, i, 0, k).astype(object) for k in (False, True))
    assert points.tolist() == (sums.numpy().astype(object) * (w << 32 | v) >> 64).tolist()


def test_flush_to_zero_changes_nothing(backend):
    cases = [
        (c, len(a)) for c, a in answers.known_answers() if c.scalars and 0 < c.scalars[0] < 1e-5
    ]
    before = [case.run((n,), backend) for case, n in cases]
    assert torch.set_flush_denormal(True)
    try:
        after = [case.run((n,), backend) for case, n in cases]
        assert (torch.tensor(1e-30) * 1e-10).item() == 0, "the caller's setting was lost"
    finally:
        torch.set_flush_denormal(False)
    assert len(cases) == 4
    for got, want in zip(after, before, strict=True):
        assert want.count_nonzero() > 0
        assert_same_bits(got, want)
