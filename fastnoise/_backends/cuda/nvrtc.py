"""Compiles csrc/cuda with NVRTC, which every CUDA build of torch brings."""

import ctypes
import functools
import re
from pathlib import Path
from typing import NamedTuple

import torch

from ..job import TRAITS, Variant
from ..tables import coefficients, real_type
from . import cache
from .tuning import Tuning, default_tuning

_PACKAGE = Path(__file__).parents[2]
# A wheel has the C++ sources inside the package. A checkout has them beside it.
SOURCES = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").is_dir() else _PACKAGE.parent / "csrc"
OPTIONS = ["--std=c++17", "--fmad=false", "--ftz=false", "--device-as-default-execution-space"]


class Program(NamedTuple):
    ptx: bytes
    cubin: bytes  # Empty if the GPU is newer than NVRTC. The driver then compiles the PTX.

    @property
    def image(self) -> bytes:
        return self.cubin or self.ptx


def headers() -> dict[str, str]:
    """The text of each header by its file name, with the folders taken out of its #include lines.

    NVRTC gets them as strings, since it cannot open files in a folder with an unusual name.
    """
    patterns = "*.h", "ops/*.h", "cuda/*.h", "cuda/*.cu*"
    paths = [path for pattern in patterns for path in SOURCES.glob(pattern)]
    return {
        path.name: re.sub(r'(?<=#include ")\S*/', "", path.read_text("utf-8"))
        for path in sorted(paths)
    }


def source(variant: Variant, tuning: Tuning | None = None, file: str = "", **more: int) -> str:
    """Macros that describe the kernel, among them `more`, and then an #include of its .cu file."""
    table = coefficients(TRAITS[variant.op].table, real_type(variant))
    rows = ",".join("{{" + ",".join(map(float.hex, row)) + "}}" for row in table.tolist())
    tuning = tuning or default_tuning(variant, 90)
    macros = {"op": variant.op, "dtype": variant.dtype, "table": rows, **tuning.compiled(), **more}
    macros["sums"] = int(TRAITS[variant.op].sums)
    prelude = "".join(f"#define FASTNOISE_{name.upper()} {text}\n" for name, text in macros.items())
    usual = "variates" if TRAITS[variant.op].attempts else "strided" if variant.strided else "dense"
    return prelude + f'#include "{file or usual}.cu"\n'


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        archs = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", archs)
        self.archs: list[int] = list(archs)
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = major.value, minor.value

    def compile(self, variant: Variant, arch: int, tuning: Tuning | None = None) -> Program:
        """`arch` is ten times the compute capability."""
        return self.build(source(variant, tuning or default_tuning(variant, arch)), headers(), arch)

    def build(self, text: str, included: dict[str, str], arch: int) -> Program:
        older = [known for known in self.archs if known <= arch]
        if not older:
            raise RuntimeError(
                f"NVRTC starts at sm_{min(self.archs)}; sm_{arch} needs a CUDA 12 build of torch"
            )
        target = f"sm_{arch}" if arch in older else f"compute_{max(older)}"
        inputs = text, included, [*OPTIONS, f"--gpu-architecture={target}"]
        return Program(*cache.remember(repr((self.version, inputs)), lambda: self._run(*inputs)))

    def _run(self, text: str, included: dict[str, str], options: list[str]) -> tuple[bytes, bytes]:
        program = ctypes.c_void_p()
        self._call(
            "nvrtcCreateProgram",
            ctypes.byref(program),
            text.encode(),
            b"fastnoise.cu",
            len(included),
            _strings(list(included.values())),
            _strings(list(included)),
        )
        try:
            if code := self._library.nvrtcCompileProgram(program, len(options), _strings(options)):
                log = self._output("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
                why = self._library.nvrtcGetErrorString(code).decode()
                raise RuntimeError(f"NVRTC could not compile with {options[-1]}: {why}\n{log}")
            return self._output("PTX", program).rstrip(b"\0"), self._output("CUBIN", program)
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _output(self, what: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *args: object) -> None:
        if result := getattr(self._library, name)(*args):
            raise RuntimeError(f"{name}: {self._library.nvrtcGetErrorString(result).decode()}")


def _strings(texts: list[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


@functools.cache
def installed() -> Nvrtc:
    """The NVRTC that torch has loaded, or else the first that NVIDIA's own search finds."""
    if torch.version.cuda is None:
        raise RuntimeError("this build of torch has no CUDA")
    from cuda.pathfinder import load_nvidia_dynamic_lib  # Slow to import, and absent on macOS.

    return Nvrtc(load_nvidia_dynamic_lib("nvrtc").abs_path)
