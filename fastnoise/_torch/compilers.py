"""Makes torch's compilers run a stateful operator exactly once and in its turn, and cache it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import traceback
from torch.utils import checkpoint

from . import caches, subgraphs
from .names import missing, private
from .tracing import exporting, recording
from .wrappers import replace

_FEATURE = "compiling a draw that has no seed="
_EFFECT = "torch._library.effects:EffectType.ORDERED"
_FUNCTIONAL = "torch._subclasses.functional_tensor:FunctionalTensorMode"
_SELECTIVE = [f"torch.utils.checkpoint:_Cach{how}TorchDispatchMode" for how in ("ing", "ed")]
_ALL = _EFFECT, _FUNCTIONAL, *_SELECTIVE, "torch.library:Library._register_effectful_op"
_SETTINGS = (
    "torch._functorch.config:activation_memory_budget",
    "torch._inductor.config:custom_should_partition_ops",
)

_stateful: list[Any] = []  # The operators that `run_once` has been told of.
_twins: dict[Any, Any] = {}
_by_copies: dict[Any, Callable[..., None]] = {}
_in_place: dict[Any, Any] = {}
# Whether Inductor's CUDA graphs can take default keys. `install` replaces it.
graphs_have_keys: Callable[[], bool] = bool


def add_twin(library: Any, operator: Any, twin: Any) -> None:
    """Compiled code calls `twin` in the operator's place, where a CUDA graph can capture the call.

    That is so if `graphs_have_keys`, and all of its tensors lie on a GPU. Inductor goes by an
    operator's name when it decides what to leave out of its graphs, so the two need one each.
    """
    _twins[operator] = twin
    if not missing(_FEATURE, *_ALL):
        torch.library.register_torch_dispatch(
            operator, private(_FUNCTIONAL, ""), _trace, lib=library
        )


def write_by_copies(operator: Any, by_copies: Callable[..., None]) -> None:
    """A compiler gets `by_copies` in place of an operator that writes to its first argument.

    torch goes silently wrong with such an operator that is not its own. It writes other elements
    of a view whose base is a slice, and Inductor may return the written tensor itself for a clone
    of it. The operator must have a twin. `by_copies` gets that argument as a list.
    """
    _by_copies[operator] = by_copies


def allow_in_place(operator: Any, in_place: Any) -> None:
    """Inductor may call `in_place` where the operator's result is only copied to its first input.

    Both must have twins. That saves a pass and a tensor, as when a step ends by updating weights.
    """
    _in_place[operator], _in_place[_twins[operator]] = in_place, _twins[in_place]


def run_once(library: Any, operator: Any) -> None:
    """No compiler may merge, drop or reorder two calls, and a compiled checkpoint keeps the result.

    The operator must have a twin, and its fake kernel must call `configure_compiler`.
    """
    if missing(_FEATURE, *_ALL):
        return
    _stateful.append(operator)
    for each in (operator, _twins[operator]):
        library._register_effectful_op(each.name(), private(_EFFECT, _FEATURE))
    # torch marks what to recompute in one of two places, by its version and by `context_fn`.
    for mode in _SELECTIVE:
        torch.library.register_torch_dispatch(
            operator, private(mode, ""), _choose_kept, lib=library
        )


def configure_compiler() -> None:
    """Call it while Dynamo traces a draw. The later stages do not run if the cache has the graph,
    and these settings are part of the graph's key there."""
    if lacking := missing(_FEATURE, *_ALL, *_SETTINGS):
        lacking()
    from torch._inductor import config

    # Inductor does not see the cudagraph_unsafe tag on an operator with effects.
    left_out = config.custom_should_partition_ops
    if names := [each.name() for each in _stateful if each.name() not in left_out]:
        config.custom_should_partition_ops = [*left_out, *names]
    caches.allow_our_effects()
    _keep_tokens()


@functools.cache
def _keep_tokens() -> None:
    """Where a graph writes to an input that overlaps another, AOTAutograd describes it anew.

    It then leaves out the tokens that order its effects, and fails.
    """

    def describe(original: Any, before: Any, /, *args: Any, **kwargs: Any) -> Any:
        after, rest = original(before, *args, **kwargs)
        after.tokens = before.tokens
        return after, rest

    module, name = (
        "torch._functorch._aot_autograd.runtime_wrappers",
        "create_synthetic_base_metadata",
    )
    if not missing(_FEATURE, f"{module}:{name}"):
        replace(contextlib.ExitStack(), sys.modules[module], name, describe)


def forgo_cuda_graphs(operator: Any, reason: str) -> None:
    """Inductor makes none from a graph that has the operator. Call it from the fake kernel."""

    def lower(*args: Any) -> Any:
        lowering.V.graph.disable_cudagraphs_reason = reason
        return lowering.fallback_handler(operator, add_to_fallback_set=False)(*args)

    lowering: Any = sys.modules.get("torch._inductor.lowering")
    if lowering:
        lowering.lowerings[operator] = lower


def is_recording_cuda_graph(device: torch.device) -> bool:
    """During a capture: whether it is Inductor's, which has a stream of its own."""
    if (trees := "torch._inductor.cudagraph_trees") not in sys.modules:
        return False
    manager = private(f"{trees}:get_manager", "checkpoints round CUDA graphs")(device.index, False)
    return manager is not None and manager.stream == torch.cuda.current_stream(device)


def _trace(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """What AOTAutograd does with a call of one of our operators."""
    if operator in _by_copies:
        _register_in_place()
        with mode:
            return _by_copies[operator](_listed(args[0]), *args[1:], **kwargs)
    flat = [each for value in args for each in _listed(value)]
    on_gpu = all(each.is_cuda for each in flat if isinstance(each, torch.Tensor))
    capturable = graphs_have_keys() and on_gpu and not (mode.export or exporting())
    call = _twins[operator] if capturable else operator, types, args, kwargs
    return _mark_kept(mode, *call) if operator in _stateful else mode.__torch_dispatch__(*call)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _register_in_place() -> None:
    def is_only_copied_back(node: Any) -> bool:
        uses = [(user.target, user.args) for user in node.users]
        return uses == [(torch.ops.aten.copy_.default, (node.args[0], node))]

    module = "torch._inductor.fx_passes.reinplace"
    names = f"{module}:inplaceable_ops", f"{module}:InplaceableOp"
    if module in sys.modules and not missing("", *names):
        table, entry = (private(name, "") for name in names)
        table.update({key: entry(each, 0, is_only_copied_back) for key, each in _in_place.items()})


def _mark_kept(mode: Any, operator: Any, *call: Any) -> Any:
    configure_compiler()
    from torch._functorch import config

    if subgraphs.refuses_effects() and not (mode.export or exporting()):
        raise RuntimeError(
            "fastnoise cannot take a key, or record a draw for a trace, inside a compiled cond,"
            " loop or map, or in a nested_compile_region outside torch.no_grad(); draw before the"
            " call and pass the noise in"
        )
    if lowering := sys.modules.get("torch._inductor.lowering"):
        _register_lowering(lowering, operator)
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


def _register_lowering(lowering: Any, operator: Any) -> None:
    def lower(*args: Any, **kwargs: Any) -> Any:
        graph = lowering.V.graph
        _hide_tokens(graph.current_node)
        first = len(graph.operations)
        result = lowering.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
        # Before torch 2.16, Inductor mislays the order of effects, and swaps them to save memory.
        before = graph.effectful_ops.get(private(_EFFECT, _FEATURE))
        if before and torch.__version__ < "2.16":
            for each in graph.operations[first:]:
                graph.additional_buffer_deps[each.get_operation_name()].add(before.get_name())
        return result

    lowering.lowerings[operator] = lower


def _hide_tokens(node: Any) -> None:
    """The tokens that order effects are empty CPU tensors, which the compiled code never makes.

    torch 2.16 takes them for a second device, and would leave the draw out of its CUDA graphs.
    """
    if node.target is torch.ops.higher_order.with_effects:
        node.args[0].meta["val"] = token = torch.empty(0, device="meta")
        node.meta["val"] = token, *node.meta["val"][1:]


def _choose_kept(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not recording():  # Run eagerly, it must be called again, or torch's later draws would shift.
        return func(*args, **kwargs)
    policy = getattr(mode, "policy_fn", None)
    mode.policy_fn = lambda *args, **kwargs: checkpoint.CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(func, types, args, kwargs)
    finally:
        mode.policy_fn = policy
