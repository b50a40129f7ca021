"""Run a program, and the Python processes that it starts, under fastnoise.install()."""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from .._install.startup import sitecustomize
from .._install.startup.sitecustomize import FOLDER, VARIABLE

_TAKE_A_VALUE = ("--attention",)


def main(argv: Sequence[str]) -> int:
    """Python itself runs the program, so that nothing about it differs but its draws."""
    parser = argparse.ArgumentParser(
        prog="fastnoise run",
        usage="%(prog)s [option ...] (script | -m module | -c code) [argument ...]",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--strict", action="store_true", help="raise if a draw needs its device")
    parser.add_argument(
        "--attention", choices=("fastnoise", "torch"), help="whose attention a GPU runs"
    )
    start = 0
    while start < len(argv) and argv[start] not in ("-m", "-c") and argv[start][:1] == "-":
        start += 2 if argv[start] in _TAKE_A_VALUE else 1
    chosen = sitecustomize.options() | vars(parser.parse_args(argv[:start]))
    if start >= len(argv):
        parser.error("name a script or a module")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep fastnoise out; call fastnoise.install()")

    # Python's own options, such as the -u of torchrun. The last may end in the m of -m.
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        options[-1:] = [options[-1][:-1]] * (len(options[-1]) > 2)
    command = [sys.executable, *options, *argv[start:]]
    path = os.pathsep.join(filter(None, (FOLDER, os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, VARIABLE: json.dumps(chosen)}
    if sys.platform == "win32":  # There exec would return to the shell at once.
        # Ctrl-C reaches both processes, and `call` would kill a program that is still saving.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
