"""Defines an operator in the namespace `fastnoise`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._errors import Refusal
from ..._torch import caches, compilers
from ..._torch.tracing import uncompiled

LIBRARY: torch.library.Library = torch.library.Library("fastnoise", "DEF")


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any, twin: bool = True
) -> Any:
    """Inductor's CUDA graphs must leave the operator out, since it may do some work on the host.

    Its `twin` is the same, but may go into them. See `compilers.add_twin`.
    """
    kernel = _without_refusals(kernel) if "Tensor key" in schema else kernel

    def traced_kernel(*arguments: Any) -> Any:
        caches.add_version()
        return fake(*arguments)

    def register(schema: str, *tags: Any) -> Any:
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        LIBRARY.impl(name, uncompiled(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastnoise::{name}", traced_kernel, lib=LIBRARY)
        return getattr(torch.ops.fastnoise, name).default

    operator = register(schema, torch.Tag.cudagraph_unsafe, *tags)
    if twin:
        compilers.add_twin(LIBRARY, operator, register(schema.replace("(", "_in_graph(", 1), *tags))
    return operator


def define_ordered(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any
) -> Any:
    """An operator with state. A compiled graph runs each call of it once, and in program order."""

    def traced_kernel(*arguments: Any) -> Any:
        compilers.configure_compiler()
        return fake(*arguments)

    operator = define(schema, kernel, traced_kernel, *tags)
    compilers.run_once(LIBRARY, operator)
    return operator


def _without_refusals(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A Refusal promises that no generator has moved, which is untrue once there is a key."""

    def run(*arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except Refusal as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(*error.args) from None

    return run


def register_vmap(operator: Any, rule: Callable[..., Any]) -> None:
    torch.library.register_vmap(operator, rule, lib=LIBRARY)


def batch_first(info: Any, value: Tensor, dim: int | None) -> Tensor:
    """For a vmap rule: the tensor with vmap's dimension in front, whether or not it has one."""
    return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)
