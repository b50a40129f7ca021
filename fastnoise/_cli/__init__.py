"""The command line: `python -m fastnoise`. `run` and `diff` work without importing torch."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

_REPORTS = {
    "info": "Show versions, the way into torch, devices, and the back end chosen for each.",
    "verify": "Check the known answers and four long digests on every device and back end.",
    "bench": "Time draws, attention and a training step beside torch's on this machine.",
}


def needs_no_torch() -> bool:
    """Whether the package is being imported only to carry out `run` or `diff`."""
    if sys.argv[1:2] not in (["run"], ["diff"]):
        return False
    if sys.argv[0] != "-m":
        return Path(sys.argv[0]).name in ("fastnoise", "fastnoise.exe")
    # Python is still looking for the module, whose name may be joined to its option.
    option = sys.orig_argv[-len(sys.argv)]
    return option == "fastnoise" or (option[0] == "-" and option.partition("m")[2] == "fastnoise")


def main(argv: Sequence[str] | None = None) -> int:
    from . import diff, run

    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "run":  # What follows is another program's, so it is not parsed here.
        return run.main(argv[1:])
    parser = argparse.ArgumentParser(
        prog="fastnoise",
        description="Run a program under fastnoise, compare two runs, or check this machine.",
        epilog=(
            "The exit status is 0 if all is well, 1 if a check fails or two runs differ, 2 for bad"
            " usage or a damaged trace, and 3 if two runs agree only until one breaks off."
        ),
    )
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    commands.add_parser("run", help=run.__doc__)
    parsers = {
        name: commands.add_parser(name, help=about, description=about)
        for name, about in ({"diff": diff.__doc__} | _REPORTS).items()
    }
    parsers["diff"].add_argument("folder", nargs=2, type=Path, help="one that `run --trace` wrote")
    parsers["diff"].add_argument(
        "--resumed", action="store_true", help="the second run went on from a checkpoint"
    )
    for each in (parser, *parsers.values()):
        each.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
        )
    args = parser.parse_args(argv)
    if args.command == "run":
        parser.error("run prints no report, so it takes no --json")
    if args.command in _REPORTS:
        report, text = getattr(importlib.import_module(".reports", __name__), args.command)()
        status = 0 if report["ok"] else 1
    else:
        try:
            report, text = diff.diff(args.folder[0], args.folder[1], args.resumed)
        except (OSError, ValueError) as error:
            parsers["diff"].error(_printable(str(error), sys.stderr))
        status = diff.status(report)
    output = json.dumps(report, indent=2) if "json" in args else "\n".join(text)
    print(_printable(output, sys.stdout))
    return status


def _printable(text: str, stream: TextIO) -> str:
    """A file's name may hold any character, and bytes that are no character at all."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
