"""Wraps one of torch's Python functions for a while."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any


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
        wrapper.__module__ = owner.__name__  # Where pickle will look for it.
    placed: Any = wrapper
    if name == "_op":
        placed = functools.update_wrapper(_HashedAsOriginal(wrapper), original)
    setattr(owner, name, placed)
    undo.callback(restore)
