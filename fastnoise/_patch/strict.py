"""patch(strict=True). It watches the dispatcher, to see inside composite functions too."""

from types import FunctionType
from typing import Any

import torch

from .._operations.as_torch import draws
from .._torch.modes import DispatchMode, describe, is_higher_order

_BODIES = (FunctionType, torch.nn.Module)


class Strict(DispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_higher_order(func):  # It runs its bodies with no mode on.
            args = [self._watched(a) if isinstance(a, _BODIES) else a for a in args]
        random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if random and draws(*describe(func, args, kwargs), args):
            raise RuntimeError(
                f"fastnoise.patch does not cover this call of {func}, which would draw from torch;"
                " turn it off (model.eval() stops dropout), move it out of the block, or pass"
                " strict=False"
            )
        return func(*args, **kwargs)

    def _watched(self, body: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return watched
