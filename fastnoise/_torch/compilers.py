"""Makes torch's compilers run a stateful operator exactly once, and in its turn."""

import sys
from typing import Any

import torch
from torch.fx import traceback
from torch.utils import checkpoint

from .names import missing, private
from .tracing import recording

_FEATURE = "compiling a draw that has no seed="
_EFFECT = "torch._library.effects:EffectType.ORDERED"
_FUNCTIONAL = "torch._subclasses.functional_tensor:FunctionalTensorMode"
_SELECTIVE = [f"torch.utils.checkpoint:_Cach{how}TorchDispatchMode" for how in ("ing", "ed")]
_BUDGET = "torch._functorch.config:activation_memory_budget"
_UNSAFE = "torch._inductor.config:custom_should_partition_ops"
_ALL = _EFFECT, _FUNCTIONAL, *_SELECTIVE, "torch.library:Library._register_effectful_op"


def run_once(library: Any, operator: Any) -> None:
    """No compiler may merge, drop or reorder two calls, and a compiled checkpoint keeps the result.

    The operator's fake kernel must call `require_run_once`.
    """
    if missing(_FEATURE, *_ALL):
        return
    library._register_effectful_op(operator.name(), private(_EFFECT, _FEATURE))
    # torch marks what to recompute in one of two places, by its version and by `context_fn`.
    for mode in (_FUNCTIONAL, *_SELECTIVE):
        rule: Any = _mark_kept if mode == _FUNCTIONAL else _choose_kept
        torch.library.register_torch_dispatch(operator, private(mode, _FEATURE), rule, lib=library)


def require_run_once() -> None:
    if lacking := missing(_FEATURE, *_ALL, _BUDGET, _UNSAFE):
        lacking()


def _mark_kept(mode: Any, operator: Any, *call: Any) -> Any:
    require_run_once()
    from torch._functorch import config
    from torch._inductor import config as inductor

    # Inductor does not see the cudagraph_unsafe tag on an operator with effects.
    if operator.name() not in (unsafe := inductor.custom_should_partition_ops):
        inductor.custom_should_partition_ops = [*unsafe, operator.name()]
    if torch.__version__ < "2.16" and (lowering := sys.modules.get("torch._inductor.lowering")):
        _keep_order(lowering, operator)
    meta = traceback.current_meta
    before = meta.get("recompute")
    regional = meta.get("custom", {}).get("_region_activation_memory_budget")
    budgets = config.activation_memory_budget, regional, meta.get("memory_budget")
    budget = min(each for each in budgets if each is not None)
    if budget == 0 or (budget < 1 and torch.__version__ < "2.14"):  # There the mark does not hold.
        raise RuntimeError(
            f"with an activation memory budget of {budget}, backward would draw new noise; set the"
            " budget above 0 (to 1, before torch 2.14), or use checkpoints instead"
        )
    meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(operator, *call)
    finally:
        del meta["recompute"]
        if before is not None:
            meta["recompute"] = before


def _keep_order(lowering: Any, operator: Any) -> None:
    """Before torch 2.16, Inductor mislays the order of effects, and swaps them to save memory."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph = lowering.V.graph
        first = len(graph.operations)
        result = lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        if before := graph.effectful_ops.get(private(_EFFECT, _FEATURE)):
            for each in graph.operations[first:]:
                graph.additional_buffer_deps[each.get_operation_name()].add(before.get_name())
        return result

    lowering.lowerings[operator] = lower


def _choose_kept(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not recording():  # Run eagerly, it must be called again, or torch's later draws would shift.
        return func(*args, **kwargs)
    policy = getattr(mode, "policy_fn", None)
    mode.policy_fn = lambda *args, **kwargs: checkpoint.CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(func, types, args, kwargs)
    finally:
        mode.policy_fn = policy
