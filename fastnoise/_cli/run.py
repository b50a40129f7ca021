"""Run a program, and the Python processes that it starts, under fastnoise.install()."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from .._install.startup.sitecustomize import FOLDER, VARIABLE


def main(argv: Sequence[str]) -> int:
    """Python itself runs the program, so that nothing about it differs but its draws."""
    parser = argparse.ArgumentParser(
        prog="fastnoise run",
        usage="%(prog)s [--strict] (script | -m module | -c code) [argument ...]",
        description=__doc__,
    )
    parser.add_argument("--strict", action="store_true", help="raise if a draw needs its device")
    programs = (i for i, each in enumerate(argv) if each in ("-m", "-c") or each[:1] != "-")
    start = next(programs, len(argv))
    strict = parser.parse_args(argv[:start]).strict or os.environ.get(VARIABLE) == "strict"
    if start == len(argv):
        parser.error("name a script or a module")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep fastnoise out; call fastnoise.install()")

    # Python's own options, such as the -u of torchrun. The last may end in the m of -m.
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        options[-1:] = [options[-1][:-1]] * (len(options[-1]) > 2)
    command = [sys.executable, *options, *argv[start:]]
    path = os.pathsep.join(filter(None, (FOLDER, os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, VARIABLE: "strict" if strict else "1"}
    if sys.platform == "win32":  # There exec would return to the shell at once.
        # Ctrl-C reaches both processes, and `call` would kill a program that is still saving.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
