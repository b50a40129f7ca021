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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1], Path(temporary))
