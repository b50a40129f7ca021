"""What Triton emits for small kernels gives the answers that NumPy and torch do."""

import numpy as np
import pytest
import torch

from simulated_gpu.ptx import Module

from .compilers import compile_triton
from .harness import launch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.parametrize("arch", [80, 90])


def run(compiled, grid, *args):
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    # Triton appends scratch pointers, which these kernels do not use.
    scratch = [bytes(8)] * (len(Module(ptx).kernels[metadata.name].params) - len(args))
    launch(ptx, grid, 32 * metadata.num_warps, *args, *scratch, shared_bytes=metadata.shared)


@triton.jit
def transpose(out, source, rows, N: tl.constexpr):
    row = tl.arange(0, N)[:, None]
    index = row * N + tl.arange(0, N)[None, :]
    tl.store(out + index, tl.trans(tl.load(source + index, mask=row < rows, other=7)))


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_masked_transpose(arch, bits):
    compiled = compile_triton(transpose, f"*i{bits} *i{bits} i32", arch, {"N": 32})
    source = np.arange(29 * 32, dtype=f"int{bits}").reshape(29, 32)
    out = np.zeros((32, 32), source.dtype)
    run(compiled, 1, out, source, np.int32(29))
    assert (out.T[:29] == source).all()
    assert (out.T[29:] == 7).all()


@triton.jit
def hash_and_look_up(out, table, count, columns, pitch, N: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * N
    product = (first + tl.arange(0, N)).to(tl.uint32).to(tl.uint64) * 0xD2511F53
    high, low = (product >> 32).to(tl.uint32), product.to(tl.uint32)
    words = tl.reshape(tl.join(tl.join(high, low), tl.join(high + 1, low >> 9)), [4 * N])
    rows = tl.load(table + (words & 63)[:, None] * 4 + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(rows, [4 * N, 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    k = 4 * first + tl.arange(0, 4 * N)
    value = tl.maximum(tl.fma(a, b, c), -tl.abs(d)).to(out.dtype.element_ty)
    tl.store(out + k // columns * pitch + k % columns, value, mask=k < count)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_joins_table_rows_and_strided_stores(arch, name):
    kind = name.replace("bfloat", "bf").replace("float", "fp")
    compiled = compile_triton(hash_and_look_up, f"*{kind} *fp32 i64 i64 i64", arch, {"N": 128})
    # Short enough that the fma is exact, long enough that the 16-bit types round.
    table = (np.random.default_rng(0).integers(-999, 999, (64, 4)) / 64).astype(np.float32)
    out = torch.zeros(100, 15, dtype=getattr(torch, name))
    run(compiled, 3, out.view(torch.uint8).numpy(), table, *np.array([1200, 12, 15]))
    high, low = np.divmod(np.arange(300) * 0xD2511F53, 2**32)
    a, b, c, d = table[np.stack([high, high + 1, low, low >> 9], axis=1).ravel() & 63].T
    expected = torch.from_numpy(np.maximum(a * b + c, -abs(d))).to(out.dtype)
    assert torch.equal(out[:, :12], expected.view(100, 12))
    assert not out[:, 12:].any()


@triton.jit
def total(out, source, N: tl.constexpr):
    values = tl.load(source + tl.arange(0, N), eviction_policy="evict_last")
    tl.store(out, tl.sum(values), cache_modifier=".cs")


def test_reduction_across_warps_with_cache_hints(arch):
    out, source = np.zeros(1, np.int32), np.arange(1024, dtype=np.int32) ** 2
    run(compile_triton(total, "*i32 *i32", arch, {"N": 1024}), 1, out, source)
    assert out[0] == source.sum()
