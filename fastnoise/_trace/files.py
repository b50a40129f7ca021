"""A trace's folder. Each process has a file there, whose first line is a header."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from .._startup import sitecustomize

VERSION = 2
MARK = "fastnoise trace"  # In a header, the field that holds the version.
GENERATORS = "numpy", "python"
AT = ', "at": '  # The last field of a draw's line. Neither checksums nor comparisons cover it.
INCOMPLETE = "fastnoise-incomplete.jsonl"  # An empty file, which says that a write has failed.
ATTEMPT = "{attempt}"  # In a folder's name, it gives each start of a job a folder of its own.
VARIABLE = sitecustomize.TRACE
RUN = "FASTNOISE_TRACE_RUN"  # `run` names its launch, which may start Python more than once.
_NAME = re.compile(r"(main|rank\d+)(-(at\d+|worker\d+of\d+|process\w*|child|\d+))*", re.ASCII)
_START, _LONGEST_HEADER = f'{{"{MARK}": '.encode(), 4096
_RANKS = "RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"
_SIZES = "WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"
_RESTARTS = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"


def _from_launcher(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[n]) for n in names if os.environ.get(n, "").isdecimal()), None)


def ranks() -> int | None:
    return _from_launcher(_SIZES)


def rank_name() -> str:
    rank = _from_launcher(_RANKS)
    return "main" if rank is None else f"rank{rank}"


def _parent() -> list[Any]:
    return list(json.loads(os.environ.get(VARIABLE, "[null, null, null]")))


def inherited(folder: str) -> str | None:
    """This process's name, if one that is being traced into the same folder has started it."""
    given, name, parents_rank = _parent()
    if given != folder or name is None:
        return None
    return str(name) if rank_name() == parents_rank else rank_name()


def pass_on(folder: str, parent: str, number: int = 1) -> None:
    """Names the next program that the process `parent` starts, which is its `number`-th."""
    name = f"{parent}-child" + f"-{number}" * (number > 1)
    os.environ[VARIABLE] = json.dumps([folder, name, rank_name()])


def absolute(folder: str | os.PathLike[str]) -> str:
    if not os.fsdecode(folder):
        raise ValueError("trace must name a folder; got an empty string")
    return os.path.abspath(os.fsdecode(folder))


def of_this_attempt(folder: str) -> str:
    """Replaces `{attempt}` with the first number, from 1, that this rank has not used."""
    if ATTEMPT not in folder:
        return folder
    given, name, parents_rank = _parent()
    is_same_job = re.fullmatch(r"\d+".join(map(re.escape, folder.split(ATTEMPT))), given or "")
    if is_same_job and name and parents_rank == rank_name():
        return str(given)
    # A rank may have died before it made its file, but it cannot have had fewer attempts than this.
    number = sum(_from_launcher((each,)) or 0 for each in _RESTARTS)
    while True:
        number += 1
        found = folder.replace(ATTEMPT, str(number))
        if not Path(found, f"{rank_name()}.jsonl").exists():
            with contextlib.suppress(FileExistsError):
                prepare(found)
                return found


def of_processes(folder: Path) -> list[Path]:
    """A program may keep logs of its own beside them."""
    return [p for p in folder.iterdir() if p.suffix == ".jsonl" and _NAME.fullmatch(p.stem)]


def prepare(folder: str) -> bool:
    """Makes the folder, and refuses one that holds another run's trace.

    Returns False if the same launch by `run` has already written there.
    """
    if os.path.isfile(folder):
        raise NotADirectoryError(f"{folder} is a file, and a trace needs a folder")
    os.makedirs(folder, exist_ok=True)
    is_first, launch = True, os.environ.get(RUN)
    for path in of_processes(Path(folder)):
        found = header(path)
        owner = path.stem.partition("-")[0]
        if launch and found and found.get("run") == launch:
            is_first = False
        elif (
            owner in ("main", rank_name())
            or rank_name() == "main"
            or (found and found.get("ranks") != ranks())
        ):
            raise FileExistsError(
                f"{folder} already holds a trace ({path.name}); delete it, or choose another"
                f" folder. For a job that restarts by itself, put {ATTEMPT} in the folder's name"
            )
    return is_first


def header(path: Path) -> dict[str, Any]:
    """Empty if it has not been written in full, as when another rank has just made the file."""
    if not path.is_file():  # Reading a pipe would never end.
        raise ValueError(f"{path} is not a fastnoise trace")
    with path.open("rb") as file:
        line = file.readline(_LONGEST_HEADER)
    is_partial = not line.endswith(b"\n") and len(line) < _LONGEST_HEADER
    if is_partial and _START.startswith(line[: len(_START)]):
        return {}
    try:
        found = json.loads(line)
        is_newer = found[MARK] > VERSION
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{path} is not a fastnoise trace") from None
    if is_newer:
        raise ValueError(
            f"{path} has version {found[MARK]} of the trace format, and this fastnoise reads up to"
            f" {VERSION}; upgrade fastnoise"
        )
    return dict(found)
