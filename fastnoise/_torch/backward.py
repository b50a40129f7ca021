"""A backward pass as a whole: where it starts, and the nodes of its graph."""

from typing import Any

import torch

from .names import needs, private

_FEATURE = "per_sample"

# Each thread numbers its own nodes.
next_node_number = private("torch._C._autograd:_get_sequence_nr", "per_sample and perturbed")


@needs(_FEATURE, "torch.autograd:_engine_run_backward")
def entry_point() -> tuple[Any, str]:
    """The module and the name of the function that `backward` and `grad` call with their roots."""
    return torch.autograd, "_engine_run_backward"


@needs(_FEATURE, "torch.autograd.graph:Node._sequence_nr")
def node_numbers(roots: Any) -> list[int]:
    """Those of all the nodes that lead to these tensors or edges."""
    waiting = _nodes(roots)
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node._sequence_nr() for node in seen]


@needs(_FEATURE, "torch._C:_will_engine_execute_node")
def is_running(roots: Any) -> bool:
    """On any thread of a backward pass: whether it is the pass that began at these roots."""
    below = (node for root in filter(None, _nodes(roots)) for node, _ in root.next_functions)
    try:
        return any(map(torch._C._will_engine_execute_node, filter(None, below)))
    except RuntimeError:  # torch will not answer for a leaf whose gradient this pass returns.
        return True


def _nodes(roots: Any) -> list[Any]:
    return [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
