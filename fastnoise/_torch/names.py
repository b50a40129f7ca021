"""Finds torch's private names. One that is gone disables the feature that needs it, and no more."""

import pkgutil
from typing import Any, NoReturn

import torch


class Missing:
    """Stands for a name that this torch lacks. It is false, and any use of it raises."""

    def __init__(self, name: str, feature: str) -> None:
        self.message = (
            f"fastnoise needs {name} for {feature}, but torch {torch.__version__} does not have it;"
            " upgrade fastnoise, or install an earlier torch"
        )

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(self.message)

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("__") else RuntimeError)(self.message)


def private(name: str, feature: str) -> Any:
    """`name` is a module, a colon and an attribute. `feature` is what fastnoise needs it for."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name.replace(":", "."), feature)
