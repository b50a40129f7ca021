"""Run a program, and the Python processes that it starts, under fastnoise.install()."""

import argparse
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Sequence

from .._startup import sitecustomize
from .._startup.sitecustomize import FOLDER, VARIABLE
from .._trace import files

_TAKE_A_VALUE = "--attention", "--seed", "--trace"
_FOR_PYTHON, _FOR_SHELLS = (".py", ".pyc", ".pyw", ".pyz"), (".sh", ".bat", ".cmd")


def main(argv: Sequence[str]) -> int:
    """Python itself runs the program, so that nothing about it differs but its draws."""
    parser = argparse.ArgumentParser(
        prog="fastnoise run",
        usage="%(prog)s [option ...] (script | executable | -m module | -c code) [argument ...]",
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
        "--trace",
        type=_folder,
        metavar="FOLDER",
        help="record every draw, for diff; {attempt} in the name counts a job's starts",
    )
    start = 0
    while start < len(argv) and argv[start] not in ("-m", "-c", "--") and argv[start][:1] == "-":
        start += 1 + any(each.startswith(argv[start]) for each in _TAKE_A_VALUE)
    chosen = sitecustomize.options() | vars(parser.parse_args(argv[:start]))
    if start < len(argv) and argv[start] == "--":
        start += 1
    if start >= len(argv):
        parser.error("name a script or a module")
    command = [*_program(argv[start]), *argv[start + 1 :]]
    is_python = os.path.basename(command[0]).startswith("python") or command[0] == sys.executable
    if is_python and sitecustomize.skips_this_file(command[1:]):
        parser.error("Python's -E, -I and -S would keep fastnoise out; call fastnoise.install()")
    if not 0 <= chosen.get("seed", 0) < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, as NumPy's is; got {chosen['seed']}")
    try:
        launch = _prepare_trace(chosen["trace"]) if "trace" in chosen else {}
    except (OSError, ValueError) as error:
        parser.error(str(error))

    path = os.pathsep.join(filter(None, (FOLDER, os.environ.get("PYTHONPATH"))))
    environment = os.environ | launch | {"PYTHONPATH": path, VARIABLE: json.dumps(chosen)}
    try:
        return _execute(command, environment)
    except OSError as error:
        parser.error(f"cannot start {command[0]}: {error.strerror}")


def _prepare_trace(name: str) -> dict[str, str]:
    """Returns the variables that the program needs."""
    if files.inherited(folder := files.of_this_attempt(name)):
        return {}
    files.prepare(folder)
    launch = os.environ.get(files.RUN) or os.urandom(8).hex()
    return {files.RUN: launch, files.VARIABLE: json.dumps([folder, None, None])}


def _execute(command: list[str], environment: dict[str, str]) -> int:
    if sys.platform == "win32":  # There exec would return to the shell at once.
        # Ctrl-C reaches both processes, and `call` would kill a program that is still saving.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command, env=environment)
    # Python ignores these for itself, and another program would inherit that.
    for each in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(each, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC or not command[0].endswith(".sh"):
            raise
    os.execve("/bin/sh", ["sh", *command], environment)  # A shell script with no #! line.


def _folder(text: str) -> str:
    try:
        return files.absolute(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _is_for_python(name: str) -> bool:
    """A file is, unless it is a binary, or its suffix or its #! line names another interpreter."""
    if not os.path.isfile(name):
        return name[:1] == "-" or os.path.isfile(f"{name}/__main__.py")
    if name.lower().endswith(_FOR_PYTHON):
        return True
    try:
        with open(name, "rb") as file:
            start = file.read(1024)
    except OSError:  # A binary may be executable and not readable.
        return False
    if start.startswith(b"#!"):
        return re.search(rb"[/ !]python[^/\s]*(\s|$)", start.splitlines()[0]) is not None
    is_binary = b"\0" in start and not zipfile.is_zipfile(name)
    return not (is_binary or name.lower().endswith(_FOR_SHELLS))


def _program(name: str) -> list[str]:
    """The start of the command line. This environment's console scripts come before the PATH's."""
    if not _is_for_python(name):
        if os.path.isfile(name):
            return [name if os.path.dirname(name) else os.path.join(os.curdir, name)]
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if found := shutil.which(name, path=path):
            return [found]
    # Python's own options, such as the -u of torchrun. The last may end in the m of -m.
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1].endswith(("m", "c")):
        options[-1:] = [options[-1][:-1]] * (len(options[-1]) > 2)
    return [sys.executable, *options, name]
