"""Is this code being recomputed in a backward pass, or may it be?

Autograd's own state cannot tell: a hook may have grad enabled, and a recomputation may not. So the
answers come from the call stack, where they depend on the names of functions inside torch.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import checkpoint

from .names import TESTED, Missing, needs, private
from .stack import frames

T = TypeVar("T")
_BACKWARD = torch.autograd.backward.__code__
_HOOKS = "torch._C._autograd:_top_saved_tensors_default_hooks", "torch._C:_is_fwd_grad_enabled"
_KEEPS_GRAPH = "torch._C._autograd:_get_current_graph_task_keep_graph"

# The number of the backward pass that is running on this thread, or -1.
backward_pass = private("torch._C:_current_graph_task_id", "Generators")
current_node = private("torch._C:_current_autograd_node", "draws in a backward pass")
saved_hooks, forward_grad_enabled = (private(name, "patch and Generators") for name in _HOOKS)


class Pending(NamedTuple):
    """A forward pass that is running now, and that backward may run again."""

    owner: Any  # An autograd.Function's ctx, or torch's record of a non-reentrant checkpoint.
    is_checkpoint: bool  # Otherwise nobody knows what its backward does.


class Recomputation(NamedTuple):
    name: tuple[int, int]
    owner: Any


def notes(owner: Any) -> dict[Any, Any]:
    """A dictionary that lives as long as the owner does."""
    found: dict[Any, Any] = getattr(owner, "__dict__", {}).setdefault("_fastnoise", {})
    return found


def wrap_recomputation(owner: Any, wrap: Callable[[Any], Any]) -> None:
    """An unfinished checkpoint will recompute with `wrap(function)` in place of its function."""
    name = "run_function" if isinstance(owner, FunctionCtx) else "recompute_fn"
    if hasattr(owner, name):
        setattr(owner, name, wrap(getattr(owner, name)))


def replayed(function: Callable[[], T]) -> T:
    """Calls `function`, and hides the recomputations round this call from `recomputation`."""
    return function()


def hide_checkpoint(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `function`, and hides the nearest checkpoint from `unfinished`."""
    return function(*args, **kwargs)


def recomputation(even_if_replayed: bool = False) -> Recomputation | None:
    """The innermost recomputation of a checkpoint on this thread's stack, if there is one."""
    if backward_pass() == -1:
        return None
    _require_recognised()
    return _recomputation(even_if_replayed)


@needs("draws in a backward pass", "torch.autograd.graph:Node._sequence_nr")
def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def place() -> tuple[int, int] | None:
    """Names the recomputation that is running, or else the autograd node. None outside backward."""
    if backward_pass() == -1:
        return None
    if found := recomputation():
        return found.name
    node = current_node()
    return backward_pass(), -1 if node is None else node_number(node)


@needs("draws in a backward pass", _KEEPS_GRAPH)
def runs_forward_again() -> bool:
    """In a backward pass: whether code has turned autograd back on, as a reversible layer does."""
    # A parameter's hook may step an optimizer, whose code turns autograd on for its closure.
    if not torch.is_grad_enabled() or type(current_node()).__name__ == "AccumulateGrad":
        return False
    # create_graph=True turns it on for hooks too, and then keeps the graph.
    is_certain = not torch._C._autograd._get_current_graph_task_keep_graph()
    for frame in frames():
        if (code := frame.f_code) is replayed.__code__:
            return False
        if code.co_name == "_engine_run_backward":
            break
        is_certain |= code.co_name == "backward"
    return is_certain


def may_be_inside() -> bool:
    """Whether a checkpoint that can be recognised may be running, or being recomputed."""
    if isinstance(saved_hooks, Missing) or isinstance(forward_grad_enabled, Missing):
        return False
    is_outside = backward_pass() == -1 and (
        saved_hooks(True) is None if forward_grad_enabled() else torch.is_inference_mode_enabled()
    )
    return not is_outside and (TESTED or _recognised())


@needs("patch and Generators", *_HOOKS)
def unfinished() -> list[Pending]:
    """The checkpoints and autograd.Functions round this call."""
    hooks = saved_hooks(True)
    if hooks is None and forward_grad_enabled():
        return []
    _require_recognised()
    return _unfinished(hooks)


def _recomputation(even_if_replayed: bool = False) -> Recomputation | None:
    called, name = None, None
    for frame in frames():
        code = frame.f_code
        if name:
            if code.co_name == "unpack_hook":
                return Recomputation(name, frame.f_locals.get("frame"))
        elif code is replayed.__code__ and not even_if_replayed:
            break
        elif code.co_name == "backward":  # Reentrant: torch's, and the libraries' that follow it.
            if "run_function" in code.co_names and called is not _BACKWARD:
                return Recomputation((backward_pass(), id(frame)), _first_argument(frame))
        elif code.co_name == "recompute_fn" and code.co_filename.endswith("checkpoint.py"):
            name = backward_pass(), id(frame)
        called = code
    return Recomputation(name, None) if name else None


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _unfinished(hooks: Any) -> list[Pending]:
    found: dict[int, Pending | None] = {}
    hidden, others = False, []
    for frame in frames():
        code, owner, is_checkpoint, needed = frame.f_code, None, True, False
        if code is hide_checkpoint.__code__:
            hidden = True
        elif code.co_name == "forward":
            is_checkpoint = "run_function" in code.co_varnames[:3]  # Reentrant.
            if is_checkpoint or code.co_varnames[:1] != ("self",):  # Leaves modules' locals alone.
                context = _first_argument(frame)
                owner = context if isinstance(context, FunctionCtx) else None
                needed = any(getattr(owner, "needs_input_grad", ()))
        elif code.co_name in ("checkpoint", "_checkpoint_impl") and "gen" in frame.f_locals:
            state = getattr(frame.f_locals["gen"], "gi_frame", None)  # Non-reentrant.
            owner, needed = state and state.f_locals.get("new_frame"), hooks is not None
        elif code.co_varnames[:1] == ("ctx",) and code.co_name != "backward":
            others.append(_first_argument(frame))  # A Function's forward may have another name.
        if owner is not None and id(owner) not in found:
            found[id(owner)] = Pending(owner, is_checkpoint) if needed and not hidden else None
            hidden = False
    for other in others:
        if isinstance(other, FunctionCtx) and other is not current_node():
            is_needed = any(getattr(other, "needs_input_grad", ()))
            found.setdefault(id(other), Pending(other, False) if is_needed else None)
    # One that works through module hooks leaves no frame.
    if hooks and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook"):
        owner = hooks[0].__closure__[hooks[0].__code__.co_freevars.index("frame")].cell_contents
        found.setdefault(id(owner), Pending(owner, True))
    return [each for each in found.values() if each]


def _require_recognised() -> None:
    if not (TESTED or _recognised()):
        raise RuntimeError(
            f"fastnoise cannot recognise activation checkpointing in torch {torch.__version__}, so"
            " it cannot rule out wrong gradients here; draw with seed= or with no generator,"
            " upgrade fastnoise, or install an earlier torch"
        )


@functools.cache
def _recognised() -> bool:
    """Tries both of torch's kinds, on a new thread, which has no modes, hooks or stack."""

    def experiment(reentrant: bool) -> bool:
        seen: list[list[Any]] = []

        def function(x: torch.Tensor) -> torch.Tensor:
            # With these hooks only the frames count, as they must where checkpoints nest.
            again = _recomputation()
            seen.append([each.owner for each in _unfinished([None]) if each.is_checkpoint])
            seen.append([again.owner] if again else [])
            return x * x

        x = torch.ones((), device="cpu", requires_grad=True)
        checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
        return [len(each) for each in seen] == [1, 0, 0, 1] and seen[0] == seen[3]

    with ThreadPoolExecutor(1) as pool:
        return all(pool.map(experiment, (False, True)))
