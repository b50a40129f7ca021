"""What `install` says about a draw that it cannot make the same everywhere."""

from .._torch.stack import warn
from .._trace import record
from .settings import settings

_said: set[str] = set()


def reset() -> None:
    _said.clear()


def warn_once(message: str) -> None:
    if message not in _said:
        warn(f"under fastnoise.install, {message}")
        _said.add(message)


def not_reproduced(message: str, warns: bool = True) -> None:
    """Call it before the draw."""
    if settings.strict:
        raise RuntimeError(f"under fastnoise.install(strict=True), {message}")
    record.uncovered(message)
    if warns:
        warn_once(message)
