"""A backward pass as a whole: where it starts, the nodes of its graph, and its threads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .names import needs, private

_FEATURE, _SLOT = "per_sample", "fastnoise"
_STORAGE = [f"torch._C:_{name}_in_tls" for name in ("stash_obj", "get_obj", "is_key")]

next_node_number = private("torch._C._autograd:_get_sequence_nr", _FEATURE)  # On this thread.


@needs(_FEATURE, "torch.autograd:_engine_run_backward")
def entry_point() -> tuple[Any, str]:
    """The module and the name of the function that `backward` and `grad` call with their roots."""
    return torch.autograd, "_engine_run_backward"


@needs(_FEATURE, "torch.autograd.graph:Node._sequence_nr")
def node_numbers(roots: Any) -> list[int]:
    """Those of all the nodes that lead to these tensors or edges."""
    waiting = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node._sequence_nr() for node in seen]


@needs(_FEATURE, *_STORAGE)
def carried() -> Any:
    """What `carrying` was given. Autograd hands it on to its own threads."""
    return torch._C._get_obj_in_tls(_SLOT) if torch._C._is_key_in_tls(_SLOT) else None


@needs(_FEATURE, *_STORAGE, "torch._C:_remove_obj_from_tls")
@contextlib.contextmanager
def carrying(value: Any) -> Iterator[None]:
    """In a pass that runs inside another, the outer one's value stays."""
    if carried() is not None:
        yield
        return
    torch._C._stash_obj_in_tls(_SLOT, value)
    try:
        yield
    finally:
        torch._C._remove_obj_from_tls(_SLOT)
