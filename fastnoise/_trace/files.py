"""A trace's folder. Each process has a file there, whose first line is a header."""

import json
import os
import re
from pathlib import Path
from typing import Any

VERSION = 1
MARK = "fastnoise trace"  # In a header, the field that holds the version.
GENERATORS = "numpy", "python"
# Tells the processes that a traced one starts that they belong to its run.
VARIABLE = "FASTNOISE_TRACE"
_RANKS = "RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK"
_SIZES = "WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"


def _from_launcher(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[n]) for n in names if os.environ.get(n, "").isdecimal()), None)


def ranks() -> int | None:
    return _from_launcher(_SIZES)


def rank_name() -> str:
    rank = _from_launcher(_RANKS)
    return "main" if rank is None else f"rank{rank}"


def inherited(folder: str) -> str | None:
    """This process's name, if one that is being traced into the same folder has started it."""
    given, parent, parents_rank = json.loads(os.environ.get(VARIABLE, "[0, 0, 0]"))
    if given != folder:
        return None
    return f"{parent}-child" if rank_name() == parents_rank else rank_name()


def pass_on(folder: str, name: str) -> None:
    os.environ[VARIABLE] = json.dumps([folder, name, rank_name()])


def prepare(folder: str) -> None:
    """Makes the folder, and refuses one that holds a trace other than of this run's other ranks."""
    os.makedirs(folder, exist_ok=True)
    for path in Path(folder).glob("*.jsonl"):
        if found := re.match(r"(main|rank\d+)(-|$)", path.stem):
            is_own_place = "main" in (found[1], rank_name()) or found[1] == rank_name()
            # Another rank's file may be so new that it is still empty.
            if is_own_place or (path.stat().st_size and header(path).get("ranks") != ranks()):
                raise FileExistsError(
                    f"{folder} already holds a trace ({path.name}); delete it, or choose another"
                    " folder"
                )


def header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        line = file.readline(4096)
    try:
        found = json.loads(line)
        is_newer = found[MARK] > VERSION
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{path} is not a fastnoise trace") from None
    if is_newer:
        raise ValueError(
            f"{path} has version {found[MARK]} of the trace format, and this fastnoise reads up to"
            f" {VERSION}; upgrade fastnoise"
        )
    return dict(found)
