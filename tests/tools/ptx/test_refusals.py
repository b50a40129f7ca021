"""The interpreter raises wherever a GPU's result would be undefined or is not modelled."""

import numpy as np
import pytest

from simulated_gpu.ptx import (
    AccessError,
    LaunchError,
    Memory,
    MisalignedError,
    Module,
    PtxError,
    SimError,
    SyncError,
    execution,
)

from .harness import cuda, handwritten, launch


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate.b32 %r1, %r0;", "unknown opcode"),
        ("add.sat.s32 %r1, %r0, %r0;", "unknown opcode"),
        ("fma.rn.ftz.f32 %r1, %r0, %r0, %r0;", "unknown opcode"),
        ("add.rz.f32 %r1, %r0, %r0;", "unknown opcode"),
        ("lg2.approx.f32 %r1, %r0;", "unknown opcode"),
        ("ld.global.acquire.gpu.u32 %r1, [%rd0];", "unknown opcode"),
        ("add.s32 %r1, %r0;", "expected 3 operands"),
        ("add.s32 %r1, %rd0, 1;", "has 64 bits"),
        ("add.s32 %r9, %r0, 1;", "not a declared register"),
        ("{.reg .b32 inner;} mov.b32 %r1, inner;", "not a declared name"),
        ("mov.u32 %r1, %clock;", "not a declared name"),
        ("ld.global.v4.u32 {%r1, %r2}, [%rd0];", "expected 4 elements"),
        ("bra nowhere;", "not a label"),
        (".tex .u64 texture;", "unknown declaration"),
    ],
)
def test_unknown_or_malformed_code(line, message):
    with pytest.raises(PtxError, match=message):
        Module(handwritten(line))


SHARED = "__shared__ u32 s[64], next[64]; next[t] = t;"
LOCAL = "u32 own[16]; own[t % 16] = t;"


# Each kernel is sound when n is `good`, so that only the named fault can be what raises.
@pytest.mark.parametrize(
    ("body", "good", "bad", "error", "message"),
    [
        ("out[t + n] = t;", 0, 1, AccessError, "global.*out of bounds"),
        ("out[t] = out[(int)t + n];", 0, -1, AccessError, "global.*out of bounds"),
        ("out[t] = table[n];", 2, 3, AccessError, "global.*out of bounds"),
        ("out[t] = fixed[n];", 2, 3, AccessError, "const.*out of bounds"),
        ("*(uint4*)(out + n) = make_uint4(t, t, t, t);", 4, 2, MisalignedError, "16 bytes"),
        ("out[t] = *(u32*)((char*)out + n);", 4, 1, MisalignedError, "4 bytes"),
        (f"{SHARED} s[t + n] = t; out[t] = s[t] + next[t ^ 1];", 0, 1, AccessError, "shared.*out"),
        ("extern __shared__ u32 d[]; d[n] = t;", 3, 4, AccessError, "shared.*out of bounds"),
        (
            f"{SHARED} if (t < n) s[t] = t; __syncthreads(); out[t] = s[63 - t];",
            *(64, 63, AccessError, "shared.*unwritten"),
        ),
        (
            f"{SHARED} if (n) __syncthreads(); out[t] = next[63 - t];",
            *(1, 0, AccessError, "another warp"),
        ),
        (f"{LOCAL} out[t] = own[(t + n) % 16];", 0, 1, AccessError, "local.*unwritten"),
        (f"{LOCAL} out[t] = own[t % 16 + n];", 0, 16, AccessError, "local.*out of bounds"),
        ("if (t < n) __syncthreads(); out[t] = t;", 64, 32, SyncError, "bar.sync"),
        ("out[t] = t < n ? __shfl_xor_sync(~0u, t, 1) : 0;", 32, 16, SyncError, "shfl"),
        ("if (t < n) out[t] = __shfl_sync(~0u, t, 1); else __syncthreads();", 32, 9, SyncError, ""),
        ("__syncwarp(n);", -1, 0xFFFF, SyncError, "own member mask"),
        ("out[t] = t / n;", 1, 0, SimError, "division by zero"),
        ("if (t == n) __trap();", 64, 63, SimError, "trapped"),
    ],
)
def test_undefined_behaviour(body, good, bad, error, message):
    before = "__device__ u32 table[3] = {1, 2, 3}; __constant__ u32 fixed[3] = {1, 2, 3};"
    ptx, out = cuda("u32* out, int n", body, before=before), np.zeros(64, np.uint32)
    launch(ptx, 1, 64, out, np.int32(good), shared_bytes=16)
    with pytest.raises(error, match=message or "not all live threads"):
        launch(ptx, 1, 64, out, np.int32(bad), shared_bytes=16)


def test_a_block_does_not_see_its_neighbours_shared_memory():
    body = "__shared__ u32 s[32]; if (i < 32) s[t] = t; __syncthreads(); out[i] = s[t];"
    with pytest.raises(AccessError, match="unwritten"):
        launch(cuda("u32* out", body), 2, 32, np.zeros(64, np.uint32))


def test_reading_past_a_parameter():
    with pytest.raises(AccessError, match=r"param.*out of bounds"):
        launch(handwritten("ld.param.u32 %r1, [pointer+8];"), 1, 1, bytes(8))


def test_a_shuffle_from_a_thread_that_has_left_gives_no_plausible_value():
    body = "if (t > 1) return; out[t] = __shfl_down_sync(~0u, t, 1);"
    out = np.zeros(2, np.uint32)
    launch(cuda("u32* out", body), 1, 32, out)
    assert out.tolist() == [1, 0xDEADBEEF]


def test_an_endless_loop(monkeypatch):
    monkeypatch.setattr(execution, "MAX_JUMPS", 100)
    with pytest.raises(SimError, match="still running"):
        launch(handwritten("again: bra again;"), 1, 1, bytes(8))


@pytest.mark.parametrize(
    ("directive", "grid", "block", "size", "message"),
    [
        (".maxntid 64, 1, 1", 1, (8, 9), 8, "maxntid"),
        (".reqntid 64", 1, 32, 8, "reqntid"),
        (".reqntid 64", 1, (32, 2), 8, "reqntid"),
        ("", 1, (32, 33), 8, "more than 1024"),
        ("", 0, 1, 8, "grid"),
        ("", (1, 65536), 1, 8, "grid"),
        ("", 1, 1, 4, "takes arguments"),
    ],
)
def test_bad_launches(directive, grid, block, size, message):
    launch(handwritten("", directive), 1, 64, bytes(8))
    with pytest.raises(LaunchError, match=message):
        launch(handwritten("", directive), grid, block, bytes(size))


def test_memory_is_reachable_only_while_mapped():
    kernel = Module(handwritten("st.global.u32 [%rd0], 5;")).kernels["k"]
    out, memory = np.zeros(1, np.uint32), Memory()
    args = [np.uint64(out.ctypes.data).tobytes()]
    with memory.mapped((out.ctypes.data, 4)):
        with memory.mapped((out.ctypes.data, 4)):
            pass
        kernel.launch(memory, 1, 1, args)
    assert out[0] == 5
    with pytest.raises(AccessError):
        kernel.launch(memory, 1, 1, args)
    with pytest.raises(ValueError, match="nothing is mapped"):
        memory.unmap(out.ctypes.data)
