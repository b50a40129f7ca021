"""Copies of Generators: those that pickle makes, and those that another process inherits."""

import contextlib
import os
from collections.abc import Collection, Mapping
from types import MemberDescriptorType
from typing import Any, NoReturn

from torch.utils.data import get_worker_info

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def home() -> int:
    """Names this process, such that one that has inherited its objects gets another number.

    A spawned DataLoader worker unpickles them before it knows that it is a worker. So the number
    changes at that moment too, and those copies count as inherited.
    """
    return _forks if get_worker_info() is None else ~_forks


def refuse_inherited(instead: str) -> NoReturn:
    who = "a forked process" if get_worker_info() is None else "a DataLoader worker"
    raise RuntimeError(
        f"{who} cannot draw from its copy of the parent's fastnoise Generator, since workers and"
        f" epochs would repeat each other's noise; draw from {instead}, or set its offset without"
        " reading it first"
    )


def with_attributes(generator: Any, base: type, own: Collection[str]) -> dict[str, Any]:
    """A state to pickle. Under "attributes" it has those of a subclass, which are not in `own`."""
    state: dict[str, Any] = generator.state_dict()
    if type(generator) is base:
        return state
    added = {name: value for name, value in vars(generator).items() if name not in own}
    for cls in type(generator).__mro__:
        for name, slot in vars(cls).items():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    added[name] = slot.__get__(generator)
    return state | {"attributes": added} if added else state


def restore_attributes(generator: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `with_attributes`, and returns the rest of the state."""
    rest = dict(state)
    for name, value in rest.pop("attributes", {}).items():
        object.__setattr__(generator, name, value)
    return rest
