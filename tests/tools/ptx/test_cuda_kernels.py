"""What NVRTC emits for small kernels gives the answers that NumPy does."""

import struct

import numpy as np
import pytest

from simulated_gpu.ptx import Memory, Module

from .harness import cuda, launch

# NVRTC uses a different LLVM from sm_100 on. The first two need CUDA 12's.
pytestmark = pytest.mark.parametrize("arch", [f"compute_{n}" for n in (50, 61, 75, 90, 120)])


def test_loops_of_different_lengths_reconverge_for_a_shuffle(arch):
    body = """
        u64 n = i + 1; u32 steps = 0;
        for (; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
        out[i] = __shfl_xor_sync(~0u, steps, 1);"""

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    out = np.zeros(192, np.uint32)
    launch(cuda("u32* out", body, arch), 2, 96, out)
    assert out.tolist() == [collatz((i ^ 1) + 1) for i in range(192)]


def test_warps_take_their_own_switch_arms_and_trip_counts(arch):
    body = """
        u32 v = t;
        for (u32 trip = 0; trip <= t / 32; trip++) {
            switch ((t / 32 + trip) % 4) {
                case 0: v += __shfl_up_sync(~0u, v, 3); break;
                case 1: v += __shfl_down_sync(~0u, v, 2, 8); break;
                case 2: v += __shfl_sync(~0u, v, 5, 16); break;
                default: v += __ballot_sync(~0u, v & 1) + __any_sync(~0u, t == 99);
            }
        }
        __syncthreads();
        out[t] = v;"""
    out = np.zeros(160, np.uint32)
    launch(cuda("u32* out", body, arch), 1, 160, out)
    lane = np.arange(32)
    sources = [np.where(lane < 3, lane, lane - 3), lane + 2 * (lane % 8 < 6), lane & 16 | 5]
    for warp in range(5):
        v = lane + 32 * warp
        for arm in (warp + np.arange(warp + 1)) % 4:
            v = v + (v[sources[arm]] if arm < 3 else ((v & 1) << lane).sum() + (warp == 3))
        assert out[32 * warp :][:32].tolist() == (v % 2**32).tolist()


@pytest.mark.parametrize("qualifier", ["", "const __grid_constant__"])
def test_a_large_struct_is_indexed_at_run_time(arch, qualifier):
    if qualifier and int(arch[8:]) < 70:
        pytest.skip("__grid_constant__ needs sm_70")
    before = "struct Job { s64* out; signed char shift; s64 size[510]; };"
    body = "job.out[i] = -1000003ll * i / job.size[i] + job.size[509 - i] % 7 + job.shift;"
    ptx = cuda(f"{qualifier} Job job", body, arch, before=before)
    assert Module(ptx).kernels["k"].params == [(4096, 8)]
    out, size = np.zeros(510, np.int64), np.arange(1, 511) ** 4
    job = struct.pack("Qb7x", out.ctypes.data, -3) + size.tobytes()
    with Memory().mapped((out.ctypes.data, out.nbytes)) as memory:
        Module(ptx).kernels["k"].launch(memory, 3, 170, [job])
    assert (out == -(1000003 * np.arange(510) // size) + size[::-1] % 7 - 3).all()


def test_every_state_space_directly_and_through_a_generic_pointer(arch):
    before = "__device__ int table[4] = {5, -6, 7}; __constant__ int fixed[2] = {100, 200};"
    body = """
        __shared__ int mirror[64]; extern __shared__ int4 wide[]; int own[8];
        for (int j = 0; j < 8; j++) own[j] = j * t;
        mirror[t] = i; wide[t] = make_int4(0, 0, 2 * i, 0);
        __syncthreads();
        const int* choices[] = {table + t % 4, fixed + t % 2, mirror + 63 - t, own + t % 8};
        out[i] = make_int4(*choices[t / 16], wide[t ^ 32].z, __ldg(table + i % 4), own[i % 7]);"""
    out = np.zeros((128, 4), np.int32)
    launch(cuda("int4* out", body, arch, before=before), 2, 64, out, shared_bytes=1024)
    i, t, table = np.arange(128), np.arange(128) % 64, np.array([5, -6, 7, 0])
    chosen = np.choose(t // 16, [table[t % 4], 100 + t % 2 * 100, i ^ 63, t % 8 * t])
    assert (out == np.stack([chosen, 2 * (i ^ 32), table[i % 4], i % 7 * t], axis=1)).all()


def test_philox_gives_the_published_answer(arch):
    body = """
        uint4 c = make_uint4(i, 0, 0, 0);
        for (u32 r = 0; r < 10; r++) {
            u64 a = (u64)c.x * 0xD2511F53u, b = (u64)c.z * 0xCD9E8D57u;
            c = make_uint4(b >> 32 ^ c.y ^ key + r * 0x9E3779B9u, b,
                           a >> 32 ^ c.w ^ r * 0xBB67AE85u, a);
        }
        __stcs(out + i, c);"""
    out = np.zeros(10000, np.uint32)
    launch(cuda("uint4* out, u32 key", body, arch), 25, 100, out, np.uint32(20111115))
    assert out[9999] == 1955073260  # C++26's philox4x32


def test_inline_assembly_scopes_have_their_own_registers_and_labels(arch):
    before = """__device__ u32 at_least_9(u32 x) {
        asm("{.reg .pred p; again: setp.lt.u32 p, %0, 9; @p add.u32 %0, %0, 4; @p bra again;}"
            : "+r"(x));
        return x; }"""
    out = np.zeros(4, np.uint32)
    body = "out[t] = at_least_9(t) * 100 + at_least_9(2 * t);"
    launch(cuda("u32* out", body, arch, before=before), 1, 4, out)
    assert out.tolist() == [1212, 910, 1012, 1110]


def test_three_dimensional_launches_and_chosen_blocks(arch):
    body = """
        u32 b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        out[b * 30 + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t] = b + 1;"""
    out = np.zeros((24, 30), np.uint32)
    launch(cuda("u32* out", body, arch), (4, 3, 2), (2, 3, 5), out, only_blocks=[1, 6, 23])
    assert ([b + 1 if b in (1, 6, 23) else 0 for b in range(24)] == out.T).all()


def test_threads_that_return_early_are_not_waited_for(arch):
    body = """
        __shared__ u32 s[40];
        if (t >= 40) return;
        s[t] = t; __syncthreads();
        out[t] = __shfl_xor_sync(~0u, s[39 - t], 1);"""
    out = np.zeros(40, np.uint32)
    launch(cuda("u32* out", body, arch), 1, 96, out)
    assert (out == 39 - (np.arange(40) ^ 1)).all()
