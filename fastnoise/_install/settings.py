"""The arguments of `install` that are in force."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Settings:
    strict: bool = False
    attention: str = "fastnoise"
    keep_cpu_generators: bool = False
    trace: str | None = None  # An absolute path.

    def check(self) -> None:
        for name in ("strict", "keep_cpu_generators"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {value!r}")
        if self.attention not in ("fastnoise", "torch"):
            raise ValueError(f'attention must be "fastnoise" or "torch"; got {self.attention!r}')

    def chosen(self) -> dict[str, Any]:
        """Those that are not the defaults."""
        defaults = vars(Settings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def reset(self) -> None:
        vars(self).update(vars(Settings()))


settings = Settings()
