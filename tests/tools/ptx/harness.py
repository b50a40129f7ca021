"""Shorthand for the simulator's own tests."""

import numpy as np

from simulated_gpu.ptx import Memory, Module

from .compilers import compile_cuda


def launch(ptx: str, grid, block, *args, shared_bytes: int = 0, **options) -> None:
    """Run the only kernel. Arrays are mapped and passed as pointers; the rest go by value."""
    (kernel,) = Module(ptx).kernels.values()
    ranges = [(arg.ctypes.data, arg.nbytes) for arg in args if isinstance(arg, np.ndarray)]
    values = [np.uint64(arg.ctypes.data) if isinstance(arg, np.ndarray) else arg for arg in args]
    packed = [value if isinstance(value, bytes) else value.tobytes() for value in values]
    with Memory().mapped(*ranges) as memory:
        kernel.launch(memory, grid, block, packed, shared_bytes, **options)


def cuda(params: str, body: str, arch: str = "compute_90", *options: str, before: str = "") -> str:
    """The PTX of a kernel `k`, in which `t` is the thread's index and `i` its index in the grid."""
    source = f"""
        typedef unsigned u32; typedef unsigned long long u64; typedef long long s64;
        {before}
        extern "C" __global__ void k({params}) {{
            const u32 t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
            {body}
        }}"""
    return compile_cuda(source, arch, *options)[0]


def handwritten(body: str, directives: str = "") -> str:
    """A kernel with one pointer, in %rd0, and the thread's index in %r0."""
    return f"""
        .version 8.0
        .target sm_90
        .address_size 64
        .visible .entry k(.param .u64 pointer) {directives} {{
            .reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %r<8>; .reg .b64 %rd<8>;
            ld.param.u64 %rd0, [pointer];
            mov.u32 %r0, %tid.x;
            {body}
            ret;
        }}"""
