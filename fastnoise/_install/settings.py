"""The arguments of `install` that are in force."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Settings:
    strict: bool = False
    attention: str = "fastnoise"

    def check(self) -> None:
        if not isinstance(self.strict, bool):
            raise TypeError(f"strict must be True or False; got {self.strict!r}")
        if self.attention not in ("fastnoise", "torch"):
            raise ValueError(f'attention must be "fastnoise" or "torch"; got {self.attention!r}')

    def chosen(self) -> dict[str, Any]:
        """Those that are not the defaults."""
        defaults = vars(Settings())
        return {name: value for name, value in vars(self).items() if value != defaults[name]}

    def reset(self) -> None:
        vars(self).update(vars(Settings()))


settings = Settings()
