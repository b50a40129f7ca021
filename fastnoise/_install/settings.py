"""The arguments of `install` that are in force."""

import contextlib
import dataclasses
from typing import Any


@dataclasses.dataclass
class Settings:
    strict: bool = False
    match_cpu: bool = False
    keep_cpu_generators: bool | None = None
    attention: str = "fastnoise"
    trace: str | None = None  # An absolute path.

    def check(self) -> None:
        for name in ("strict", "match_cpu"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {value!r}")
        if not isinstance(value := self.keep_cpu_generators, bool | None):
            raise TypeError(f"keep_cpu_generators must be True, False or None; got {value!r}")
        if self.attention not in ("fastnoise", "torch"):
            raise ValueError(f'attention must be "fastnoise" or "torch"; got {self.attention!r}')

    def keeps_cpu_generators(self) -> bool:
        return not self.match_cpu if self.keep_cpu_generators is None else self.keep_cpu_generators

    def chosen(self) -> dict[str, Any]:
        """Those that are not the defaults."""
        defaults = vars(Settings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def for_a_trace(self) -> dict[str, Any]:
        """Those that change values."""
        return {
            "match_cpu": self.match_cpu,
            "keep_cpu_generators": self.keeps_cpu_generators(),
            "attention": self.attention,
        }

    def reset(self) -> None:
        vars(self).update(vars(Settings()))


settings = Settings()
until_uninstall = contextlib.ExitStack()  # Undoes what is set up only when it is first needed.
