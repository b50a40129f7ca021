"""Which draws keep torch's own values, so that what was stored as a seed can be made again.

Most such code uses a CPU torch.Generator. The table names code that uses a generator on any device,
or the global seed.
"""

import contextlib
import sys
from typing import Any

import torch

from .._engine.shortcut import low_rank_calls
from .._torch.names import missing
from .._torch.stack import calling_function
from .._torch.wrappers import replace
from . import notices
from .settings import settings

# The start of a module's name, and its functions. docs/install.md has the same table.
_CODE = {
    "transformers.generation.logits_process": ("__init__", "_get_greenlist_ids"),  # Watermarks.
    "peft.tuners.": ("slice_pca", "_compute_svd_factors"),
    "trak.projectors": ("generate_sketch_matrix",),
    "tabpfn.": ("add_column_embeddings",),
}
_LOW_RANK = "torch._lowrank:get_approximate_basis"  # It makes the draw of torch.svd_lowrank.


def keeps_original_values(generator: torch.Generator | None, device: torch.device) -> bool:
    if generator is not None and device.type == "cpu" and settings.keeps_cpu_generators():
        return True
    # In the table's code, the only draw with no generator is that of torch.svd_lowrank.
    if settings.match_cpu or (generator is None and not low_rank_calls):
        return False
    module, function = calling_function()
    if not any(module.startswith(start) and function in _CODE[start] for start in _CODE):
        return False
    if device.type != "cpu":
        notices.not_reproduced(
            f"{module}.{function} rebuilds values from a stored seed, so it keeps torch's noise,"
            " which on a GPU depends on the card; run it on the CPU",
            warns=False,
        )
    return True


def watch_low_rank(undo: contextlib.ExitStack) -> None:
    """Marks calls of torch.svd_lowrank, so that only its draws pay for a look at their caller."""

    def watched(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        low_rank_calls.append(None)
        try:
            return original(*args, **kwargs)
        finally:
            low_rank_calls.pop()

    if lacking := missing("install", _LOW_RANK):
        lacking()
    module, name = _LOW_RANK.split(":")
    replace(undo, sys.modules[module], name, watched)
