"""Run a program, and the Python processes that it starts, under fastnoise.install()."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Sequence

from .._startup import sitecustomize
from .._startup.sitecustomize import FOLDER, VARIABLE
from .._trace import files

_TAKE_A_VALUE = "--attention", "--seed", "--trace"


def main(argv: Sequence[str]) -> int:
    """Python itself runs the program, so that nothing about it differs but its draws."""
    parser = argparse.ArgumentParser(
        prog="fastnoise run",
        usage="%(prog)s [option ...] (script | command | -m module | -c code) [argument ...]",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--strict", action="store_true", help="raise if a draw needs its device")
    parser.add_argument(
        "--attention", choices=("fastnoise", "torch"), help="whose attention a GPU runs"
    )
    parser.add_argument(
        "--match-cpu", action="store_true", help="give a GPU the CPU's noise, as release 1 did"
    )
    parser.add_argument(
        "--keep-cpu-generators",
        action=argparse.BooleanOptionalAction,
        help="leave to torch the draws that are given a CPU torch.Generator; on unless --match-cpu",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="seed torch, NumPy and Python first")
    parser.add_argument(
        "--trace", type=_folder, metavar="FOLDER", help="record every draw, for diff"
    )
    start = 0
    while start < len(argv) and argv[start] not in ("-m", "-c", "--") and argv[start][:1] == "-":
        start += 1 + any(each.startswith(argv[start]) for each in _TAKE_A_VALUE)
    chosen = sitecustomize.options() | vars(parser.parse_args(argv[:start]))
    if start < len(argv) and argv[start] == "--":
        start += 1
    if start >= len(argv):
        parser.error("name a script or a module")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("Python's -E, -I and -S would keep fastnoise out; call fastnoise.install()")
    launch = {}
    if not 0 <= chosen.get("seed", 0) < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, as NumPy's is; got {chosen['seed']}")
    if "trace" in chosen and not files.inherited(chosen["trace"]):
        launch[files.RUN] = os.environ.get(files.RUN) or os.urandom(8).hex()
        try:
            files.prepare(chosen["trace"])
        except (OSError, ValueError) as error:
            parser.error(str(error))

    command = [*_program(argv[start]), *argv[start + 1 :]]
    path = os.pathsep.join(filter(None, (FOLDER, os.environ.get("PYTHONPATH"))))
    environment = os.environ | launch | {"PYTHONPATH": path, VARIABLE: json.dumps(chosen)}
    if sys.platform == "win32":  # There exec would return to the shell at once.
        # Ctrl-C reaches both processes, and `call` would kill a program that is still saving.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    os.execve(command[0], command, environment)


def _folder(text: str) -> str:
    try:
        return files.absolute(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _is_for_python(name: str) -> bool:
    """A file is, unless it is an executable for some other interpreter."""
    if not os.path.isfile(name):
        return name[:1] == "-" or os.path.isfile(f"{name}/__main__.py")
    if name.endswith(".py") or not os.access(name, os.X_OK):
        return True
    with open(name, "rb") as file:
        first = file.readline(256)
    return not first.startswith(b"#!") or b"python" in first


def _program(name: str) -> list[str]:
    """The start of the command line. This environment's console scripts come before the PATH's."""
    if not _is_for_python(name):
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if found := shutil.which(name, path=path):
            return [found]
    # Python's own options, such as the -u of torchrun. The last may end in the m of -m.
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        options[-1:] = [options[-1][:-1]] * (len(options[-1]) > 2)
    return [sys.executable, *options, name]
