"""Is this code being recomputed by activation checkpointing, or will it be?

Autograd's own state cannot tell: a hook may have grad enabled, and a recomputation may not. So the
answers come from the call stack, where they depend on the names of functions inside torch.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from .names import needs, private

T = TypeVar("T")
_TESTED = torch.__version__ < "2.17"  # Where `make torch-check` has seen the names hold.
_BACKWARD = torch.autograd.backward.__code__
_HOOKS = "torch._C._autograd:_top_saved_tensors_default_hooks", "torch._C:_is_fwd_grad_enabled"

# The number of the backward pass that is running on this thread, or -1.
backward_pass = private("torch._C:_current_graph_task_id", "Generators")


def replayed(function: Callable[[], T]) -> T:
    """Calls `function`, and hides the recomputations round this call from `recomputation`."""
    return function()


def carried(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `function`, and hides the nearest checkpoint from `unfinished`."""
    return function(*args, **kwargs)


def recomputation() -> tuple[int, int] | None:
    """Names the innermost recomputation on this thread's stack, if there is one."""
    if backward_pass() == -1:
        return None
    _require_recognised()
    return _recomputation()


@needs("patch", *_HOOKS)
def unfinished() -> int:
    """How many checkpoints are running their forward now, and will recompute it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None and torch._C._is_fwd_grad_enabled():  # Off inside an autograd.Function.
        return 0
    _require_recognised()
    return _unfinished(hooks)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _recomputation() -> tuple[int, int] | None:
    called = None
    for frame in _frames():
        if (code := frame.f_code) is replayed.__code__:
            break
        if code.co_name == "backward":  # Reentrant: torch's, and the libraries' that follow it.
            found = "run_function" in code.co_names and called is not _BACKWARD
        else:
            found = code.co_name == "recompute_fn" and code.co_filename.endswith("checkpoint.py")
        if found:
            return backward_pass(), id(frame)
        called = code
    return None


def _unfinished(hooks: Any) -> int:
    count, seen, hidden = 0, False, False
    for frame in _frames():
        code, recomputes = frame.f_code, None
        if code is carried.__code__:
            hidden = True
        elif code.co_name == "forward" and "run_function" in code.co_varnames[:3]:  # Reentrant.
            context = frame.f_locals[code.co_varnames[0]]
            recomputes = any(getattr(context, "needs_input_grad", ()))
        elif code.co_name in ("checkpoint", "_checkpoint_impl") and "gen" in frame.f_locals:
            recomputes, seen = hooks is not None, True  # Non-reentrant. No hooks under no_grad.
        if recomputes is not None:
            count, hidden = count + (recomputes and not hidden), False
    # One that works through module hooks leaves no frame.
    name = getattr(hooks[0], "__qualname__", "") if hooks else ""
    return count + (not seen and name.startswith("_checkpoint_hook"))


def _require_recognised() -> None:
    if not (_TESTED or _recognised()):
        raise RuntimeError(
            f"fastnoise cannot recognise activation checkpointing in torch {torch.__version__}, so"
            " it cannot rule out wrong gradients here; draw with seed= or with no generator,"
            " upgrade fastnoise, or install an earlier torch"
        )


@functools.cache
def _recognised() -> bool:
    """Tries both of torch's kinds, on a new thread, which has no modes, hooks or stack."""

    def experiment(reentrant: bool) -> bool:
        seen = []

        def function(x: torch.Tensor) -> torch.Tensor:
            # With these hooks only the frames count, as they must where checkpoints nest.
            seen.append((_unfinished([None]), _recomputation() is not None))
            return x * x

        x = torch.ones((), device="cpu", requires_grad=True)
        checkpoint(function, x, use_reentrant=reentrant, preserve_rng_state=False).backward()
        return seen == [(1, False), (0, True)]

    with ThreadPoolExecutor(1) as pool:
        return all(pool.map(experiment, (False, True)))
