"""Where torch cannot compile an effect: in `cond`, a loop, `map` and some nested regions."""

import torch
from torch.fx import traceback

from .names import needs, private

_FEATURE = "compiling a draw in a nested region"


def refuses_effects() -> bool:
    """Whether AOTAutograd is tracing a subgraph that cannot hold an effect.

    In control flow torch would fail. In a region it may silently drop the gradients instead.
    """
    calls = traceback.get_current_meta().get("source_fn_stack", ())
    names = {getattr(function, "__name__", function) for _, function in calls}
    if "invoke_subgraph" in names and _may_have_gradients():  # That is nested_compile_region.
        return True
    return not names.isdisjoint(("cond", "while_loop", "scan", "map_impl"))


@needs(_FEATURE, "torch._guards:TracingContext", "torch._C:_set_grad_enabled")
def _may_have_gradients() -> bool:
    """Whether gradients were on when the compiled function was called, or it turns them on."""
    context = torch._guards.TracingContext.try_get()
    if context and context.global_context.global_state.get("grad_enabled", (0, 0))[1]:
        return True
    state = private("torch._dynamo.symbolic_convert:tls", _FEATURE)
    translator = getattr(state, "current_tx", None)
    nodes = translator.output.graph.nodes if translator else ()
    return any(node.target is torch._C._set_grad_enabled and node.args[0] for node in nodes)
