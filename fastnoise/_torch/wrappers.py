"""Wraps one of torch's Python functions for a while."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .._startup.sitecustomize import after_import


class _HashedAsOriginal(functools.partial[Any]):
    """One of torch's operators hashes as its function, and must still be found in dictionaries."""

    __wrapped__: Any

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def replace(undo: contextlib.ExitStack, owner: Any, name: str, wrap: Callable[..., Any]) -> None:
    """Until `undo` closes, calls of `owner.name` go to `wrap(original, ...)`."""
    original = getattr(owner, name)
    current: list[Callable[..., Any]] = [original, functools.partial(wrap, original)]

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return current[-1](*args, **kwargs)

    def restore() -> None:
        current.pop()  # Other code may have kept the wrapper, which now only calls the original.
        if getattr(owner, name) is placed:
            setattr(owner, name, original)

    # TorchScript would otherwise compile the original's source with this file's globals.
    vars(wrapper)["__prepare_scriptable__"] = lambda: original
    if inspect.ismodule(owner):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name  # Where pickle will look.
    placed: Any = wrapper
    if name == "_op":
        placed = functools.update_wrapper(_HashedAsOriginal(wrapper), original)
    setattr(owner, name, placed)
    undo.callback(restore)


def once_imported(
    module: str, undo: contextlib.ExitStack, action: Callable[[contextlib.ExitStack], Any]
) -> None:
    """Calls `action` now, or when the program imports a module that is too slow to import here.

    It gets a stack that closes with `undo`, even if `pop_all` has moved `undo`'s contents by then.
    """
    own = undo.enter_context(contextlib.ExitStack())
    if module in sys.modules:
        action(own)
    else:
        own.callback(after_import([module], lambda: action(own)))
