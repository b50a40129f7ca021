"""Finds torch's private names. One that is gone disables the feature that needs it, and no more.

A name is written as a module, a colon and an attribute.
"""

import pkgutil
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

# The releases on which `make torch-check` has passed. Only on these does fastnoise trust what it
# cannot look up by name: exported symbols, an object's layout, and the frames of a checkpoint.
_TESTED_RELEASES = "2.11", "2.13", "2.14", "2.16"


def is_tested(version: str) -> bool:
    """A nightly, a release candidate or a vendor's alpha is not the release that it names."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
    return release is not None and release[1] in _TESTED_RELEASES


TESTED = is_tested(torch.__version__)


class Missing:
    """Stands for a name that this torch lacks. Calling it, or a subclass of it, raises."""

    def __init__(self, name: str, feature: str) -> None:
        self.message = (
            f"fastnoise needs {name.replace(':', '.')} for {feature}, but torch {torch.__version__}"
            " does not have it; upgrade fastnoise, or install an earlier torch"
        )

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(self.message)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type("Missing", (), {"__init__": self}),)


def private(name: str, feature: str) -> Any:
    """What `name` names, or a Missing."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name, feature)


def missing(feature: str, *names: str) -> Missing | None:
    found = (private(name, feature) for name in names)
    return next((each for each in found if isinstance(each, Missing)), None)


def needs(feature: str, *names: str) -> Callable[[F], F]:
    """Replaces a function with a Missing, unless torch has all the names that it uses."""
    lacking: Any = missing(feature, *names)
    return lambda function: lacking or function
