"""The Triton back end without a GPU: its own launcher logic, and its PTX in the interpreter."""

import struct

import torch
from triton.backends.compiler import GPUTarget

from fastnoise._backends import triton as backend
from simulated_gpu.ptx import lasting_module, rounded

from .simulated_cuda import one_at_a_time


def target(arch):
    """For an NVIDIA capability such as 90, or an AMD name such as "gfx942"."""
    return GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 64)


def program(variant, arch, tuning=None):
    with one_at_a_time("triton", variant, arch):
        return backend.compile(variant, target(arch), tuning)


def load(variant, arch, memory, **tuning):
    """A Kernel. The caller maps the job's tensors; `tuning` replaces fields of backend.Tuning."""
    tuning = backend.default_tuning(variant)._replace(**tuning)
    compiled = program(variant, arch, tuning)
    table = backend.table(torch.device("cpu"), variant)

    def launch(programs, args):
        with memory.mapped((table.data_ptr(), table.nbytes)):
            run(compiled, memory, programs, args)

    return backend.bind(variant, table.data_ptr(), launch, tuning)


def run(compiled, memory, programs, args, **options):
    """Does what Triton's launcher does, given the arguments that are not constexpr."""
    metadata, ptx = compiled.metadata, compiled.asm["ptx"]
    kernel = lasting_module(rounded(ptx) if "attention" in metadata.name else ptx).kernels[
        metadata.name
    ]
    types = tuple(kind for kind in compiled.src.signature.values() if kind != "constexpr")
    scratch = [bytes(8)] * 2  # Pointers that Triton appends.
    packed = [*_pack(types, args), *scratch]
    kernel.launch(memory, programs, 32 * metadata.num_warps, packed, metadata.shared, **options)


def _pack(kind, value):
    """Raises where an integer does not fit its type, or a tuple has the wrong length."""
    if isinstance(kind, tuple):
        assert type(value) is tuple
        for pair in zip(kind, value, strict=True):
            yield from _pack(*pair)
    elif kind in ("fp32", "fp64"):
        yield struct.pack("<f" if kind == "fp32" else "<d", value)
    else:
        size = 8 if kind[0] == "*" else int(kind[1:]) // 8
        yield value.to_bytes(size, "little", signed=kind[0] == "i")
