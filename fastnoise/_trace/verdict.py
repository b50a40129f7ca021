"""What a comparison of two traces has found. docs/install.md explains the fields."""

import dataclasses
import re
from typing import Any

from .reader import Record


@dataclasses.dataclass
class Difference:
    process: str
    draw: int  # Its number in that process, from 1.
    cause: str
    # That draw in each run, if the run has it.
    records: list[Record | None] = dataclasses.field(default_factory=lambda: [None, None])
    run: int | None = None  # The one that has the extra draw, sample, batches or process: 0 or 1.
    # If the runs drew alike from other lines before it, the first such draw's number and lines.
    other_lines: tuple[int, str, str] | None = None
    # In each run, that draw's kind of device and the options of `install`, where they are known.
    settings: list[Record] = dataclasses.field(default_factory=list)

    def order(self) -> tuple[list[float], str]:
        """A child's draws come between those that its parent made before and after starting it."""
        starts = map(float, re.findall(r"-at(\d+)-", self.process))
        return [*starts, self.draw - 0.5], self.process


@dataclasses.dataclass
class Comparison:
    draws: int = 0  # Those that are the same.
    processes: int = 0
    difference: Difference | None = None
    # The run, the process and its number of draws, for each file that breaks off.
    cut: list[tuple[int, str, int]] = dataclasses.field(default_factory=list)
    uncovered: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    # If the runs were compared sample by sample: the `count` of equal ones, and their `steps`.
    samples: dict[str, Any] | None = None
    # If a resumed run was compared draw by draw: each run's number of draws before they meet.
    skipped: list[int] | None = None

    def add(self, found: Difference | None) -> None:
        """Keeps the difference that comes first."""
        candidates = filter(None, (self.difference, found))
        self.difference = min(candidates, key=Difference.order, default=None)
