"""The real compilers, run without a GPU, so that the simulator is tested on what they emit."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

import pytest


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    """torch's NVRTC, or the one under the folder that SIM_NVRTC names (another major version)."""
    if "SIM_NVRTC" in os.environ:
        roots = [os.environ["SIM_NVRTC"]]
    else:
        spec = importlib.util.find_spec("nvidia")
        roots = spec.submodule_search_locations if spec else []
    for root in roots:
        for path in sorted(Path(root).rglob("libnvrtc.so.*"), reverse=True):
            # NVRTC opens its builtins by name, from a folder that is not on the loader's path.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    pytest.skip("NVRTC is not installed")


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_nvrtc(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


@functools.cache
def compile_cuda(source: str, arch: str = "compute_90", *options: str) -> tuple[str, bytes]:
    """The PTX and the cubin (empty for a `compute_` target) of CUDA source."""
    nvrtc, program, count = _nvrtc(), ctypes.c_void_p(), ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    supported = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(supported)
    if int(arch.split("_")[1].rstrip("a")) not in supported:
        pytest.skip(f"this NVRTC cannot compile for {arch}")
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"test.cu", 0, None, None)
    flags = [flag.encode() for flag in (f"-arch={arch}", "-std=c++17", *options)]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)):
            raise RuntimeError(_fetch(program, "ProgramLog").decode())
        return _fetch(program, "PTX").rstrip(b"\0").decode(), _fetch(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def compile_triton(function, types: str, arch: int | str = 90, constants=None, **options):
    """Compile for an NVIDIA capability or an AMD name, with pointers aligned to 16 bytes.

    `types` lists the run-time arguments, such as "*fp32 i32"; the constants follow them.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    constants = constants or {}
    kinds = types.split() + ["constexpr"] * len(constants)
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds) if kind[0] == "*"}
    signature = dict(zip(function.arg_names, kinds, strict=True))
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    target = GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 64)
    return triton.compile(source, target=target, options=options)
