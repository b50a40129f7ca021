"""Runs `python ARGS` with two simulated GPUs, which its child processes see too.

    python tools/simulate_gpu.py [--fast] ARGS

fastnoise's GPU kernels are compiled, and their PTX is interpreted. With --fast, its CPU kernel does
each GPU job instead. docs/contributors/simulation.md says what it can and cannot show.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().with_name("simulated_gpu")
BUILD = PACKAGE.parent.parent / "build/simulated-gpu"
COMPILER = os.environ.get("CXX", "c++")


def location(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def cuda_headers() -> Path | None:
    """Those of the CUDA 13 runtime that torch's wheel depends on."""
    torch = location("torch")
    if torch and (torch / "lib/libtorch_cuda.so").exists():
        return next(torch.parent.glob("nvidia/cu13/include"), None)
    return None


def obstacle() -> str | None:
    """Why the simulation cannot run here, if it cannot."""
    if sys.platform != "linux":
        return "it needs Linux"
    if not (cuda_headers() and location("triton")):
        return "it needs a CUDA 13 build of torch, with Triton"
    return None if shutil.which(COMPILER.split()[0]) else "it needs a C++ compiler"


def build() -> Path:
    """The folder of the two libraries. Each version of the sources and of torch has its own."""
    import filelock  # torch depends on it.

    sources, torch, triton = PACKAGE / "csrc", location("torch"), location("triton")
    inputs = [str(torch), importlib.metadata.version("torch")]
    inputs += [path.read_text("utf-8") for path in sorted(sources.iterdir())]
    folder = BUILD / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)

    def compile_library(name: str, *arguments: object) -> None:
        command = [*COMPILER.split(), "-std=c++20", "-shared", "-fPIC", *map(str, arguments)]
        subprocess.run([*command, "-o", "unfinished"], cwd=folder, check=True)
        (folder / "unfinished").rename(folder / name)

    with filelock.FileLock(folder / "lock"):
        if not (folder / "operators.so").exists():
            print("Building the simulated GPU, once.", file=sys.stderr)
            compile_library(
                "libcuda.so.1",
                *(sources / f"{name}.cpp" for name in ("device", "runtime", "driver")),
                # The runtime's package lacks the folder crt/, which Triton has.
                *(f"-I{each}" for each in (cuda_headers(), f"{triton}/backends/nvidia/include")),
                *("-O2", "-Wl,-soname,libcuda.so.1", "-ldl"),
            )
            compile_library(
                "operators.so",
                *(sources / "operators.cpp", f"-I{torch}/include", f"-L{torch}/lib"),
                *("-lc10", "-ltorch_cpu", "-ltorch_cuda", "libcuda.so.1"),
            )
    return folder


def environment(folder: Path, fast: bool) -> dict[str, str]:
    preloaded = [str(folder / "libcuda.so.1"), *os.environ.get("LD_PRELOAD", "").split()]
    return {
        **os.environ,
        "SIMULATED_GPU": "fast" if fast else "interpreted",
        "SIMULATED_GPU_BUILD": str(folder),
        # The preloaded library puts this folder on each process's PYTHONPATH.
        "SIMULATED_GPU_STARTUP": str(PACKAGE / "startup"),
        "LD_PRELOAD": " ".join(dict.fromkeys(preloaded)),
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_CACHE_DISABLE": "1",  # NVRTC would ask the driver for its cache, and crash.
        # What Inductor learns from timing these GPUs must not reach real ones.
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", f"{folder}/inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # That launcher would load machine code without saying where its PTX is.
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
    }


def main(arguments: list[str]) -> int:
    if arguments in ([], ["--fast"], ["-h"], ["--help"]):
        print(__doc__, file=sys.stderr)
        return 0 if arguments[:1] in (["-h"], ["--help"]) else 2
    if why := obstacle():
        print(f"The simulated GPU cannot run here: {why}.", file=sys.stderr)
        return 1
    fast = arguments[0] == "--fast"
    os.execve(sys.executable, [sys.executable, *arguments[fast:]], environment(build(), fast))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
