"""What `install` says about a draw that it cannot make the same everywhere."""

from .._torch.stack import warn
from .._trace import record
from .settings import settings

_said: set[str] = set()
_traced: set[str] = set()


def reset() -> None:
    _said.clear()
    _traced.clear()


def warn_once(message: str) -> None:
    if message not in _said:
        warn(f"under fastnoise.install, {message}")
        _said.add(message)


def not_reproduced(message: str, warns: bool = True) -> None:
    """Call it before the draw."""
    if settings.strict:
        raise RuntimeError(f"under fastnoise.install(strict=True), {message}")
    uncovered(message)
    if warns:
        warn_once(message)


def uncovered(message: str) -> None:
    """Tells a trace of noise that it cannot vouch for."""
    if record.writer is not None and message not in _traced:
        record.writer.add({"uncovered": message})
        _traced.add(message)
