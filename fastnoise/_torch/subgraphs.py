"""Where torch cannot compile an effect: in `cond`, a loop, `map` and some nested regions."""

import inspect

import torch
from torch.fx import traceback

from .names import needs, private

_FEATURE = "compiling a draw in a nested region"


def refuses_effects() -> bool:
    """Whether AOTAutograd is tracing a subgraph that cannot hold an effect.

    In control flow torch would fail. In a region it may silently drop the gradients instead.
    """
    calls = traceback.get_current_meta().get("source_fn_stack", ())
    operators = [each for _, each in calls if not inspect.isfunction(each)]
    names = {getattr(each, "__name__", each) for each in operators}
    if "invoke_subgraph" in names and _may_have_gradients():  # That is nested_compile_region.
        return True
    return not names.isdisjoint(("cond", "while_loop", "scan", "map_impl"))


@needs(_FEATURE, "torch._guards:TracingContext", "torch._C:_set_grad_enabled")
def _may_have_gradients() -> bool:
    """Whether gradients are on at any call of a subgraph in the function that is being compiled."""
    context = torch._guards.TracingContext.try_get()
    are_on = bool(context and context.global_context.global_state.get("grad_enabled", (0, 0))[1])
    state = private("torch._dynamo.symbolic_convert:tls", _FEATURE)
    if (translator := getattr(state, "current_tx", None)) is None:
        return are_on
    for node in translator.output.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            are_on = node.args[0]
        elif are_on and getattr(node.target, "namespace", None) == "higher_order":
            return True
    return False
