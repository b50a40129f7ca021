"""`make package-check`: a wheel, an sdist and a git URL each work outside the checkout."""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
USE = """
import importlib.resources, sys, fastnoise
from fastnoise._backends.cuda import nvrtc
from fastnoise._backends.job import VARIANTS
assert fastnoise.__file__.startswith(sys.prefix), fastnoise.__file__
assert importlib.resources.files("fastnoise").joinpath("py.typed").is_file()
assert str(nvrtc.SOURCES).startswith(sys.prefix) and nvrtc.headers()
assert all(nvrtc.source(variant) for variant in VARIANTS[:2])
from fastnoise.__main__ import main
sys.exit(main(["verify"]))
"""
# A torch that was built without CUDA lacks some private names. Only draws on a GPU may need those.
NAMES = """
import gc, importlib, pkgutil
from fastnoise import _torch
for module in pkgutil.iter_modules(_torch.__path__, "fastnoise._torch."):
    importlib.import_module(module.name)
lacking = [each.message for each in gc.get_objects() if type(each) is _torch.names.Missing]
assert all("torch._C._cuda_" in message for message in lacking), lacking
"""


def main(torch, folder):
    def run(*command):
        subprocess.run(command, cwd=folder, check=True)

    run("git", "clone", "--quiet", ROOT, "clone")
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv/bin/python"
    install = python, "-m", "pip", "install", "--quiet", "--no-compile"
    run(*install, "build")
    run(python, "-m", "build", "--quiet", "--outdir", "dist", "clone")  # Wheel from sdist.
    (wheel,), (sdist,) = folder.glob("dist/*-abi3-*.whl"), folder.glob("dist/*.tar.gz")
    run(*install, torch, wheel)
    for source in (wheel, sdist, f"git+{ROOT.as_uri()}"):
        print(f"{source} beside {torch}", flush=True)
        run(*install, "--no-deps", "--force-reinstall", source)
        run(python, "-c", USE)
    run(folder / "venv/bin/fastnoise", "info")
    run(python, "-c", NAMES)
    run(python, folder / "clone/examples/zeroth_order.py")
    unbuilt = subprocess.run([python, "-c", USE], cwd=folder / "clone", capture_output=True)
    assert b"start Python outside the clone" in unbuilt.stderr, unbuilt.stderr


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
