"""Keeps a block's mode on in the parts of a backward pass that may draw its noise again.

The mode goes on torch's own stack, which autograd hands to its threads and restores after each
node, even on an error.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .._torch import checkpoints, modes

BACKWARDS = frozenset((Tensor.backward, torch.autograd.backward, torch.autograd.grad))


def through_backward(mode: Any, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls one of BACKWARDS. Other modes and tensor subclasses still see the call first."""
    if any(type(m) is not type(mode) for m in modes.function_modes()):
        with modes.beneath(mode):
            return func(*args, **kwargs)
    if any(kind is not Tensor for kind in types) and modes.subclasses_dispatch():
        return NotImplemented  # The subclass makes the call again.
    return under(mode, modes.undispatched(func))(*args, **kwargs)


def under(mode: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        modes.push(mode)
        try:
            return function(*args, **kwargs)
        finally:
            modes.remove(mode)

    return wrapper


def to_unpack_hook(mode: Any, pack: Any, unpack: Any) -> contextlib.AbstractContextManager[Any]:
    """Turns the mode on while a saved tensor is unpacked, since the hook may draw it again."""
    return torch.autograd.graph.saved_tensors_hooks(pack, under(mode, unpack))


def to_owner(mode: Any, owner: Any) -> None:
    """Turns the mode on for an autograd.Function's backward, or a checkpoint's recomputation."""
    if mode in (notes := checkpoints.notes(owner)):
        return
    notes[mode] = None
    if isinstance(owner, FunctionCtx):
        node: Any = owner
        node.register_prehook(lambda _: modes.push(mode))
    else:
        checkpoints.wrap_recomputation(owner, functools.partial(under, mode))


class Results(weakref.WeakValueDictionary[int, Tensor]):
    """The tensors that were made inside autograd.Functions, since the block last looked.

    Once a Function has returned one, its `grad_fn` is that Function's node. That is the only way to
    find a Function that has no ctx in forward, or that was handed noise that it will draw again.
    """

    def add(self, result: Any) -> None:
        for each in result if isinstance(result, tuple | list) else (result,):
            if isinstance(each, Tensor):
                self[id(each)] = each

    def to_nodes(self, mode: Any) -> None:
        nodes: list[Any] = [tensor.grad_fn for tensor in list(self.values())]
        self.clear()
        while nodes:  # One Function's result may have gone straight into the next, and be freed.
            if not isinstance(node := nodes.pop(), FunctionCtx):
                continue
            if Results not in (notes := checkpoints.notes(node)):
                notes[Results] = None
                to_owner(mode, node)
                nodes += [earlier for earlier, _ in node.next_functions]  # type: ignore[attr-defined]
