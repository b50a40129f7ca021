"""fastnoise.triton, and what is particular to the Triton back end's launcher and code."""

import collections
import concurrent.futures
import itertools
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

import fastnoise  # noqa: E402
import fastnoise.triton  # noqa: E402
from fastnoise._backends import cpu  # noqa: E402
from fastnoise._backends import triton as backend  # noqa: E402
from fastnoise._backends.job import CODES, DTYPES, Dim, Job, Variant, view  # noqa: E402
from simulated_gpu.ptx import Memory, audit_amdgcn, audit_ptx  # noqa: E402
from simulated_gpu.ptx.memory import GlobalSpace  # noqa: E402
from spec import reference  # noqa: E402

from . import simulated_triton  # noqa: E402
from .oracle import key_with_words  # noqa: E402

BFLOAT16, FLOAT32 = map(DTYPES.index, (torch.bfloat16, torch.float32))
EXAMPLE = Path(__file__).parents[1] / "examples" / "triton_kernel.py"


def specialise(function, arch, *args, **keywords):
    """Compiles what `function[grid](*args, **keywords)` would, with Triton's own inference."""
    target = simulated_triton.target(arch)
    compiler = triton.compiler.make_backend(target)
    binder = create_function_from_signature(function.signature, function.params, compiler)
    bound, types, options = binder(*args, **keywords)
    options, *description = function._pack_args(compiler, keywords, bound, types, options)
    source = triton.compiler.ASTSource(function, *description)
    return triton.compile(source, target=target, options=options.__dict__), bound


class Simulated:
    """Stands for a jitted kernel, and runs its PTX in the interpreter on CPU tensors."""

    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        def launch(*args, **keywords):
            compiled, bound = specialise(self.function, 90, *args, **keywords)
            memory, values = Memory(), []
            for name, value in bound.items():
                if isinstance(value, torch.Tensor):
                    memory.map(value.data_ptr(), value.nbytes)
                    values.append(value.data_ptr())
                elif compiled.src.signature[name] != "constexpr":
                    values.append(value)
            simulated_triton.run(compiled, memory, grid, tuple(values))

        return launch


def on(device, function):
    return Simulated(function) if device.type == "cpu" else function


def expected(seed, stream, positions, dtype=torch.float32):
    real = np.float32 if dtype == torch.float32 else np.float64
    i = np.array(positions, np.uint64)
    return torch.from_numpy(reference.normal(seed % 2**64, stream % 2**64, i, real))


@triton.jit
def gather(out, indices, table, seed, stream, offset, N: tl.constexpr):
    k = tl.arange(0, N)
    tl.store(out + k, fastnoise.triton.randn(table, seed, stream, offset, tl.load(indices + k)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("seed", "stream", "offset"),
    [
        (1, 1, 1),  # Constants.
        (-5, -7, 2**31 - 3),  # int32, whose sum with the index overflows.
        (2**31, -(2**63), 2**34 - 3),  # int64, across the carry.
        (2**64 - 1, 2**63, 2**63 - 2**31),  # uint64, to the stream's end.
        (12345, 0, 1555107892),  # A word of zero, far out in the tail.
    ],
)
def test_randn_for_every_inferred_type(device, dtype, seed, stream, offset):
    scattered = np.random.default_rng(0).integers(0, 2**31, 118).tolist()
    index = [*range(-1, 8), 2**31 - 1, *scattered]
    indices = torch.tensor(index, dtype=torch.int32, device=device)
    out, table = torch.zeros(128, dtype=dtype, device=device), fastnoise.triton.table(device, dtype)
    on(device, gather)[(1,)](out, indices, table, seed, stream, offset, N=128)
    assert torch.equal(out.cpu(), expected(seed, stream, [offset + i for i in index], dtype))
    generator = fastnoise.Generator(seed, stream=stream, offset=offset)
    assert torch.equal(out[1:9].cpu(), fastnoise.randn(8, dtype=dtype, generator=generator))


@triton.jit
def shapes(grid, scalar, seeds, table):
    row, column = tl.arange(0, 4)[:, None], tl.arange(0, 16)[None, :]
    z = fastnoise.triton.randn(table, tl.load(seeds + row), 0, 3, column)
    tl.store(grid + row * 16 + column, z)
    tl.store(scalar, fastnoise.triton.randn(table, 0xFFFFFFFFFFFFFFFF, 0x80000000, 1 << 40, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_randn_broadcasts_and_takes_literals(device, dtype):
    seeds = [0, -1, 2**40, 12345]
    grid, scalar = (torch.zeros(size, dtype=dtype, device=device) for size in [(4, 16), 1])
    table = fastnoise.triton.table(device, dtype)
    on(device, shapes)[(1,)](grid, scalar, torch.tensor(seeds, device=device), table)
    rows = [fastnoise.randn(16, dtype=dtype, seed=seed, offset=3) for seed in seeds]
    assert torch.equal(grid.cpu(), torch.stack(rows))
    assert torch.equal(scalar.cpu(), expected(2**64 - 1, 2**31, [2**40 + 5], dtype))


def compile_gather(table, arch=90, seed=2, index=torch.int64, **options):
    arguments = torch.zeros(128, dtype=table.dtype), torch.zeros(128, dtype=index), table
    return specialise(gather, arch, *arguments, seed, 3, 5, N=128, **options)[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_randn_leaves_nothing_to_fuse(dtype):
    table = fastnoise.triton.table("cpu", dtype)
    assert audit_ptx(compile_gather(table, 90, enable_fp_fusion=True).asm["ptx"]) == []
    assert audit_amdgcn(compile_gather(table, "gfx942", enable_fp_fusion=True).asm["amdgcn"]) == []


@pytest.mark.parametrize(
    ("dtype", "arguments", "message"),
    [
        (torch.float16, {}, "table must be the result of"),
        (torch.float32, {"seed": 2.0}, "seed must be an integer"),
        (torch.float32, {"index": torch.float32}, "index must be an integer"),
    ],
)
def test_randn_refuses_wrong_types(dtype, arguments, message):
    with pytest.raises(triton.CompilationError) as caught:
        compile_gather(fastnoise.triton.table("cpu").to(dtype), **arguments)
    assert message in first_message(caught.value)


def first_message(error):
    return first_message(error.__cause__) if error.__cause__ else error.error_message


@triton.jit(do_not_specialize=["seed", "stream", "offset"])
def mask(out, p: tl.float64, seed: tl.uint64, stream: tl.uint64, offset: tl.uint64):
    k = tl.arange(0, 128)
    tl.store(out + k, fastnoise.triton.keep_mask(p, seed, stream, offset, k))


@triton.jit
def masks(out, ps, P: tl.constexpr, seed, stream, offset):
    k = tl.arange(0, 128)
    tl.store(out + k, fastnoise.triton.keep_mask(P, seed, stream, offset, k))
    tl.store(out + 128 + k, fastnoise.triton.keep_mask(tl.load(ps + k), seed, stream, offset, k))


def kept(p, seed, stream, offset):
    generator = fastnoise.Generator(seed, stream=stream, offset=offset)
    return fastnoise.bernoulli_(torch.empty(128, dtype=torch.bool), 1 - p, generator=generator)


@pytest.mark.parametrize("word", [0, 12345, 2**31, 0xE6666666, 2**32 - 1])
def test_keep_mask_is_bernoulli_on_each_side_of_a_word(device, word):
    key, edge = key_with_words("bernoulli", word, 0), 1 - (word + 0.5) / 2**32
    out, firsts = torch.zeros(128, dtype=torch.bool, device=device), []
    # The fourth differs from the third only until 1 - p is rounded, if the word is large.
    for p in (0.0, edge - 2**-53, edge, math.nextafter(edge, 0), 0.1, 1e-300, 1.0):
        on(device, mask)[(1,)](out, p, *key)
        assert torch.equal(out.cpu(), kept(p, *key)), p
        firsts.append(out[0].item())
    assert firsts[:3] == [True, True, False]


def test_keep_mask_takes_a_constant_or_a_tensor(device):
    p, key = 1 - (12345.5 + 2**-10) / 2**32, key_with_words("bernoulli", 12345, 0)  # No float32.
    ps = torch.tensor([p, 0.3, -1, 2, math.nan, 0.5, 0, 1] * 16, dtype=torch.float64)
    out = torch.zeros(2, 128, dtype=torch.bool, device=device)
    on(device, masks)[(1,)](out, ps.to(device), p, *key)
    assert out[0, 0]
    assert torch.equal(out[0].cpu(), kept(p, *key))
    assert torch.equal(out[1].cpu(), kept(ps.nan_to_num(1).clamp(0, 1), *key))


def test_keep_mask_refuses_a_rounded_p_and_leaves_nothing_to_fuse():
    out = torch.zeros(256, dtype=torch.bool)
    with pytest.raises(triton.CompilationError) as caught:
        specialise(masks, 90, out, torch.zeros(128), 0.1, 2, 3, 5)
    assert "`p: tl.float64`" in first_message(caught.value)
    assert audit_ptx(specialise(mask, 90, out, 0.1, 2, 3, 5)[0].asm["ptx"]) == []
    assert audit_amdgcn(specialise(mask, "gfx942", out, 0.1, 2, 3, 5)[0].asm["amdgcn"]) == []


def test_table_is_made_once_and_is_not_the_back_ends(device):
    table = fastnoise.triton.table(device)
    assert (table.device, table.dtype) == (device, torch.float32)
    assert fastnoise.triton.table(device.type) is table
    assert (
        backend.table(device, Variant(CODES["normal"], FLOAT32, False)).data_ptr()
        != table.data_ptr()
    )
    with pytest.raises(TypeError, match="got torch.bfloat16. For a 16-bit type"):
        fastnoise.triton.table(device, torch.bfloat16)


def test_example(device, capsys):
    main = runpy.run_path(str(EXAMPLE))["main"]
    main.__globals__["noisy_step"] = on(device, main.__globals__["noisy_step"])
    main(device)
    assert "bit for bit" in capsys.readouterr().out


def simulate(job, key, tensor, **tuning):
    memory = Memory()
    memory.map(tensor.data_ptr(), tensor.nbytes)
    variant = Variant(job.op, job.dtype, bool(job.dims))
    simulated_triton.load(variant, 90, memory, **tuning)(job, *key, 0)


@pytest.mark.parametrize(("count", "launches"), [(1, 1), (32, 1), (33, 2), (70, 3)])
def test_spans_share_launches(count, launches):
    sizes = [(1, 2048, 4099, 130)[s % 4] for s in range(count)]
    *places, length = itertools.accumulate((size + 3 for size in sizes), initial=0)
    ours, theirs = torch.ones(2, length)

    def job(out):
        spans = zip(places, sizes, strict=True)
        flat = sum(((out[at:].data_ptr(), 7 * at, size) for at, size in spans), ())
        return Job(CODES["add"], FLOAT32, (0.5,), flat)  # An element that is added to twice shows.

    simulate(job(ours), (1, 2, 3), ours, programs=1, tiles=2)
    cpu.load()(job(theirs), 1, 2, 3, 0)
    assert torch.equal(ours, theirs)
    seen = []
    backend.bind(Variant(CODES["add"], FLOAT32, False), 0, lambda *a: seen.append(a))(
        job(ours), 1, 2, 3, 0
    )
    assert len(seen) == launches


@pytest.mark.parametrize("offset", [0, 1])
def test_the_end_of_a_span_of_over_2_to_the_32(offset):
    """Only the last program runs, so only its elements need to exist."""
    variant, tail = Variant(CODES["normal"], BFLOAT16, False), 5000
    buffer = torch.zeros(tail + 128, dtype=torch.bfloat16)
    out = buffer[64 + -buffer.data_ptr() % 128 // 2 :][:tail]
    compiled = simulated_triton.program(variant, 90)
    table = backend.table(torch.device("cpu"), variant)
    memory = Memory()
    memory.map(table.data_ptr(), table.nbytes)
    memory.map(out.data_ptr() - 2 * offset, out.nbytes + 2 * offset)  # It starts on a Philox block.

    def launch(programs, args):
        simulated_triton.run(compiled, memory, programs, args, only_blocks=[programs - 1])

    span = (out.data_ptr() - 2 * 2**33) % 2**64, 0, 2**33 + tail
    job = Job(CODES["normal"], BFLOAT16, (1.0, 0.0), span)
    backend.bind(variant, table.data_ptr(), launch)(job, 5, 0, offset, 0)
    assert torch.equal(out, fastnoise.randn(tail, dtype=out.dtype, seed=5, offset=2**33 + offset))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32])
@pytest.mark.parametrize(
    ("offset", "dims", "width"),
    [
        (0, [], 16),
        (1, [], None),
        (0, [Dim(4096, 1, 1)], None),
        (3, [Dim(4096, 1, 1)], None),
        (0, [Dim(64, 1, 64), Dim(64, 64, 1)], None),  # Transposed.
    ],
)
def test_a_warp_writes_neighbouring_elements(monkeypatch, dtype, offset, dims, width):
    buffer = torch.zeros(4096 + 64, dtype=DTYPES[dtype])
    out = buffer[-buffer.data_ptr() % 128 // buffer.itemsize :][:4096]
    steps, store = collections.Counter(), GlobalSpace.store

    def spy(self, threads, addresses, values):
        same_warp = np.diff(threads // 32) == 0
        steps.update((values.itemsize, int(step)) for step in np.diff(addresses)[same_warp])
        store(self, threads, addresses, values)

    monkeypatch.setattr(GlobalSpace, "store", spy)
    job = Job(CODES["normal"], dtype, (1.0, 0.0), (out.data_ptr(), 0, 4096))
    simulate(view(job, dims) if dims else job, (1, 0, offset), out)
    width = width or out.itemsize
    assert list(steps) == [(width, width)]


@pytest.mark.parametrize(("op", "dtype"), [("dropout", BFLOAT16), ("bernoulli", len(DTYPES) - 1)])
def test_narrow_types_move_16_bytes_at_a_time(op, dtype):
    compiled = simulated_triton.program(Variant(CODES[op], dtype, False), 90)
    assert "st.global.v4.b32" in compiled.asm["ptx"]
    assert ("ld.global.v4.b32" in compiled.asm["ptx"]) == (op == "dropout")


def test_constants_keep_subnormals_and_the_sign_of_zero():
    seen = []
    kernel = backend.bind(
        Variant(CODES["normal"], FLOAT32, False), 0, lambda _, a: seen.append(a[2][:2])
    )
    tiny = 2.0**-149
    torch.set_flush_denormal(True)
    try:
        for mean in (0.0, -0.0):
            kernel(Job(CODES["normal"], FLOAT32, (tiny, mean), (128, 0, 1)), 0, 0, 0, 0)
    finally:
        torch.set_flush_denormal(False)
    assert seen == [(1, 0), (1, 0x80000000)]


def test_load_refuses_the_cpu():
    with pytest.raises(RuntimeError, match="cpu is not a GPU"):
        backend.load(torch.device("cpu"), Variant(CODES["normal"], FLOAT32, False))


def loaded_fill(out):
    kernel = backend.load(out.device, Variant(CODES["normal"], FLOAT32, False))
    job = Job(CODES["normal"], FLOAT32, (1.0, 0.0), (out.data_ptr(), 0, out.numel()))
    return lambda: kernel(job, 2**64 - 1, 0, 0, 0)


@pytest.mark.gpu
def test_a_launch_goes_to_the_current_stream():
    """A capture records its own stream's work, and that alone."""
    out = torch.zeros(5000, device="cuda:0")
    fill, graph = loaded_fill(out), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fill()
    assert not out.any()
    graph.replay()
    assert torch.equal(out.cpu(), fastnoise.randn(5000, seed=2**64 - 1))


@pytest.mark.gpu
def test_a_fresh_thread_launches_on_every_device():
    for index in range(torch.cuda.device_count()):
        out = torch.zeros(5000, device=f"cuda:{index}")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(loaded_fill(out)).result()
        assert torch.equal(out.cpu(), fastnoise.randn(5000, seed=2**64 - 1))
