"""What `install` needs of torch.compile: a say in what it traces, and graphs of its own."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from . import caches
from .compilers import _FUNCTIONAL, _SELECTIVE, _choose_kept
from .names import missing, needs, private
from .tensors import in_memory, is_stand_in
from .tracing import _MODES, exporting, in_aot_export, traced
from .wrappers import once_imported, replace

_FEATURE = "install"


@needs(_FEATURE, _FUNCTIONAL, *_SELECTIVE, *_MODES)
def rewrite(
    library: Any, operator: Any, replacement: Callable[..., Any], selective: Callable[..., Any]
) -> None:
    """AOTAutograd, on which Inductor is built, traces `replacement` in place of the operator.

    That is after autograd has seen the call. `replacement` may decline with NotImplemented.
    When a selective checkpoint runs eagerly, its mode's part is done by
    `selective(mode, call, args, kwargs)`.
    """

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        functional: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)
        is_checkpoint = not isinstance(mode, kinds[0])
        functional = functional if is_checkpoint else mode
        if functional is None and not traced():
            return selective(
                mode, lambda: mode.__torch_dispatch__(func, types, args, kwargs), args, kwargs
            )
        if functional is None or functional.export or exporting():
            return mode.__torch_dispatch__(func, types, args, kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        # A subclass calls the operator again on its parts.
        if all(is_stand_in(each) or in_memory(each) for each in tensors):
            with mode:
                if (result := replacement(*args, **kwargs)) is not NotImplemented:
                    return result
        if is_checkpoint:
            return _choose_kept(mode, func, types, args, kwargs)
        return mode.__torch_dispatch__(func, types, args, kwargs)

    # A checkpoint's modes come first, and would mark all that replaces the call for recomputation.
    kinds = [private(name, _FEATURE) for name in (_FUNCTIONAL, *_SELECTIVE)]
    for kind in kinds:
        torch.library.register_torch_dispatch(operator, kind, rule, lib=library)


def keep_apart(undo: contextlib.ExitStack, tag: str) -> None:
    """Until `undo` closes, compiled code shares no graph with other times, even on disk.

    The tag joins each key as it is made. The setting `cache_key_tag` is the program's to change.
    """
    module = "torch._inductor.codecache"

    def with_tag(original: Any, key: Any, /, *args: Any, **kwargs: Any) -> None:
        original(key, *args, **kwargs)
        key.cache_key_tag += tag

    def wrap(undo: contextlib.ExitStack) -> None:
        if lacking := missing(_FEATURE, f"{module}:FxGraphHashDetails"):
            lacking()
        replace(undo, sys.modules[module].FxGraphHashDetails, "__init__", with_tag)

    undo.callback(_forget)
    once_imported(module, undo, wrap)
    _forget()


_GUARDS = "torch._dynamo.output_graph:OutputGraph.compile_and_call_fx_graph"


def recompile_for(undo: contextlib.ExitStack, module: Any, holder: str, name: str) -> None:
    """Until `undo` closes, compiled code has a graph for each value of `module.holder.name`.

    Dynamo guards only what it has seen read, and it never sees a kernel of the dispatcher's.
    """

    def wrap(undo: contextlib.ExitStack) -> None:
        if lacking := missing("per_sample", _GUARDS, "torch._dynamo.source:ImportSource"):
            lacking()
        from torch._dynamo import guards, output_graph, reset_code_caches, source

        reset_code_caches()  # A whole reset would also free what a pending backward needs.
        original = output_graph.OutputGraph.compile_and_call_fx_graph

        def with_guard(graph: Any, *args: Any, **kwargs: Any) -> Any:
            package, *path = module.__name__.split(".")
            found: Any = source.ImportSource(package)
            for attribute in (*path, holder, name):
                found = source.AttrSource(found, attribute)
            graph.guards.add(found.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
            if (value := getattr(getattr(module, holder), name)) is not None:
                caches.add_to_key(f"{name} {value}")
            return original(graph, *args, **kwargs)

        undo.enter_context(
            mock.patch.object(output_graph.OutputGraph, "compile_and_call_fx_graph", with_guard)
        )

    once_imported("torch._dynamo", undo, wrap)


def keep_whole(undo: contextlib.ExitStack, function: Callable[..., Any]) -> None:
    """Dynamo records a call of it, and leaves its body for AOTAutograd to trace."""
    once_imported("torch._dynamo", undo, lambda _: torch.compiler.allow_in_graph(function))


def notice_aot_exports(undo: contextlib.ExitStack) -> None:
    """`aot_export_module` traces twice, and only the second trace says that it is an export."""
    module, name = "torch._functorch.aot_autograd", "_aot_export_function"

    def export(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = in_aot_export.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            in_aot_export.reset(token)

    def wrap(undo: contextlib.ExitStack) -> None:
        if hasattr(sys.modules[module], name):
            replace(undo, sys.modules[module], name, export)

    once_imported(module, undo, wrap)


def _forget() -> None:
    if "torch._dynamo" in sys.modules:  # It is slow to import.
        # On torch 2.16 a reset can import a module that calls `disable`. The first such call adds
        # to the table of back ends, which raises while the reset is going through that table.
        torch.compiler.disable(_forget)
        torch.compiler.reset()
