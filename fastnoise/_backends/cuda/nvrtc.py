"""Compiles csrc/cuda with NVRTC, which every CUDA build of torch brings."""

import ctypes
import functools
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from ..._stream import table32, table64
from ..job import DTYPES, Variant

_PACKAGE = Path(__file__).parents[2]
# Inside an installed package, beside a checkout's.
SOURCES = _PACKAGE / "_csrc" if (_PACKAGE / "_csrc").is_dir() else _PACKAGE.parent / "csrc"
OPTIONS = ["--std=c++17", "--fmad=false", "--ftz=false", "--device-as-default-execution-space"]


class Program(NamedTuple):
    name: str
    ptx: bytes
    cubin: bytes  # Empty if the GPU is newer than NVRTC. The driver then compiles the PTX.


def headers() -> dict[str, str]:
    """By the names they are included by. Paths would fail in a folder with an unusual name."""
    paths = [path for pattern in ("*.h", "ops/*.h", "cuda/*.*h") for path in SOURCES.glob(pattern)]
    return {
        path.name: re.sub(r'(?<=#include ")\S*/', "", path.read_text("utf-8"))
        for path in sorted(paths)
    }


def source(variant: Variant) -> tuple[str, str]:
    """The kernel's name and its translation unit."""
    form = "strided" if variant.strided else "dense"
    table = table64() if DTYPES[variant.dtype] == torch.float64 else table32()
    rows = ",".join("{{" + ",".join(map(float.hex, row)) + "}}" for row in table.tolist())
    prelude = {"OP": variant.op, "DTYPE": variant.dtype, "TABLE": rows}
    text = "".join(f"#define FASTNOISE_{name} {value}\n" for name, value in prelude.items())
    return f"fastnoise_{form}", text + (SOURCES / "cuda" / f"{form}.cu").read_text("utf-8")


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        archs = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", archs)
        self.archs: list[int] = list(archs)

    def compile(self, variant: Variant, arch: int) -> Program:
        """`arch` is ten times the compute capability."""
        older = [known for known in self.archs if known <= arch]
        if not older:
            raise RuntimeError(
                f"NVRTC starts at sm_{min(self.archs)}; sm_{arch} needs a CUDA 12 build of torch"
            )
        target = f"sm_{arch}" if arch in older else f"compute_{max(older)}"
        (name, text), included = source(variant), headers()
        program = ctypes.c_void_p()
        self._call(
            "nvrtcCreateProgram",
            ctypes.byref(program),
            text.encode(),
            f"{name}.cu".encode(),
            len(included),
            _strings(list(included.values())),
            _strings(list(included)),
        )
        try:
            options = [*OPTIONS, f"--gpu-architecture={target}"]
            if self._library.nvrtcCompileProgram(program, len(options), _strings(options)):
                log = self._output("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
                raise RuntimeError(f"NVRTC could not compile {name} for {target}:\n{log}")
            cubin = self._output("CUBIN", program) if arch in older else b""
            return Program(name, self._output("PTX", program).rstrip(b"\0"), cubin)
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
    """The NVRTC that matches torch's CUDA version."""
    if torch.version.cuda is None:
        raise RuntimeError("this build of torch has no CUDA")
    major = torch.version.cuda.split(".")[0]
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    package = Path(torch.__file__).parent
    for path in [*package.glob(f"lib/{name}"), *package.parent.glob(f"nvidia/*/lib/{name}")]:
        # NVRTC opens its builtins by name, and would not look in its own folder.
        for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
            ctypes.CDLL(str(builtins))
        return Nvrtc(str(path))
    return Nvrtc(name)
