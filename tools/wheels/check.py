"""Installs a wheel from dist/ beside its platform's own Python and torch, and tests it there."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import NamedTuple

from .build import DIST, ROOT, run


class Machine(NamedTuple):
    tag: str
    conda: str  # conda-forge's name for the platform...
    uv: str  # ...and uv's.
    python: str  # They differ, since one wheel is to serve every version.
    tests: list[str]


README = "tests/test_docs.py::test_snippets[README.md]"
ON_QEMU = [README, "tests/backends/test_backends.py", "tests/replay"]  # These start no process.
ON_QEMU += ["tests/test_docs.py::test_snippets[bfloat16.md]"]
ON_LINUX = [*ON_QEMU, "tests/backends/test_cpu.py", "tests/engine/test_shortcut.py"]
ON_WINE = [
    *ON_LINUX,
    *(f"tests/backends/test_{name}.py" for name in ("cache", "nvrtc")),
    *(
        f"tests/{name}"
        for name in ("cli/test_run.py", "install", "keys", "release", "trace/test_diff.py")
    ),
    "tests/operations/test_draws.py",
    "tests/test_checkpoint.py",
    "tests/test_data.py::test_noise_in_workers",
]
MACHINES = {
    "linux": Machine(
        "manylinux_2_28_x86_64", "linux-64", "x86_64-manylinux_2_28", "3.10", ON_LINUX
    ),
    "aarch64": Machine(
        "manylinux_2_28_aarch64", "linux-aarch64", "aarch64-manylinux_2_28", "3.13", ON_QEMU
    ),
    # From 3.12 on, Python calls functions that Wine 8 lacks.
    "windows": Machine("win_amd64", "win-64", "windows", "3.11", ON_WINE),
}
PACKAGES = ["cuda-pathfinder", "numpy", "tqdm"]  # What the wheel requires besides torch.
PACKAGES += ["expecttest", "mpmath", "pip", "psutil", "pytest", "scipy"]
# The simulated GPUs and Inductor need a compiler, and the largest tensor 10 GB.
CHOSEN = "not (sm90 or inductor or warm_start or 2_to_the_32)"
NEOVERSE_N1 = """processor : {}
Features : fp asimd
CPU implementer : 0x41
CPU architecture: 8
CPU variant : 0x4
CPU part : 0xd0c
CPU revision : 1

"""


def prepare(machine, torch, prefix):
    """Downloads only what the last run did not."""
    if not (prefix / "conda-meta").is_dir():
        create = f"create -qy --override-channels -c conda-forge --platform {machine.conda}"
        run("micromamba", *create.split(), "-p", prefix, f"python={machine.python}")
    on_windows = machine.uv == "windows"
    site = prefix / ("Lib" if on_windows else f"lib/python{machine.python}") / "site-packages"
    install = f"pip install -q --python-platform {machine.uv} --python-version {machine.python}"
    options = "--python", sys.executable, "--cache-dir", prefix.parent / "uv", "--target", site
    packages = torch, *PACKAGES, *["nvidia-cuda-nvrtc==13.0.*"] * on_windows
    run(sys.executable, "-m", "uv", *install.split(), *options, *packages)


def linux(prefix):
    return [prefix / "bin/python"], {"PATH": str(prefix / "bin")}


def aarch64(prefix):
    """qemu looks for each file under `root` first. torch crashes on an x86's /proc/cpuinfo."""
    root = prefix / "root"
    shutil.rmtree(root, ignore_errors=True)
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (root / "proc/cpuinfo").write_text("".join(map(NEOVERSE_N1.format, range(os.cpu_count()))))
    python, settings = linux(prefix)
    qemu = shutil.which("qemu-aarch64") or sys.exit("install Debian's qemu-user")
    return [qemu, "-cpu", "neoverse-n1", "-L", root, *python], settings


def windows(prefix):
    settings = {
        "WINEPREFIX": str(prefix / "wine"),
        "WINEDEBUG": "-all",
        # Microsoft's own C and C++ libraries. No offer to download anything, and no debugger.
        "WINEDLLOVERRIDES": "ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b;"
        "mscoree,mshtml,winedbg.exe,winemenubuilder.exe=",
        "KMP_AFFINITY": "disabled",  # torch's OpenMP cannot read Wine's processors.
    }
    run("wine", "winecfg", "-v", "win10", env=os.environ | settings)
    return ["wine", prefix / "python.exe"], settings


def main(work, name, torch, *tests):
    machine = MACHINES[name]
    prefix = Path(work).resolve() / f"{machine.conda}-{machine.python}"
    prepare(machine, torch, prefix)
    start, settings = {"linux": linux, "aarch64": aarch64, "windows": windows}[name](prefix)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PIP_"))}
    environment |= settings
    (wheel,) = DIST.glob(f"*-{machine.tag}.whl")
    with tempfile.TemporaryDirectory(prefix="nö checkout ") as folder:

        def python(*arguments):
            """Under Wine, Python starts only if its standard streams are pipes."""
            command, pipes = [*start, *arguments], {"stdin": PIPE, "stdout": PIPE, "stderr": STDOUT}
            with Popen(command, cwd=folder, env=environment, errors="replace", **pipes) as p:
                p.stdin.close()
                for line in p.stdout:
                    print(line, end="", flush=True)
            if p.returncode:
                sys.exit(f"{name}: python {' '.join(arguments)} ended with status {p.returncode}")

        for each in ("tests", "tools", "benchmarks", "csrc", "spec", "docs", "examples"):
            shutil.copytree(ROOT / each, Path(folder, each))
        for path in (wheel, ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "pyproject.toml"):
            shutil.copy(path, folder)
        install = "-m pip install -qq --no-index --no-deps --force-reinstall"
        python(*install.split(), wheel.name)
        python("-m", "fastnoise", "verify")
        python("-m", "pytest", "-q", "-k", CHOSEN, *tests or machine.tests)


if __name__ == "__main__":
    main(*sys.argv[1:])
