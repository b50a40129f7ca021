"""patch(strict=True). It watches the dispatcher, to see inside composite functions too."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import DispatchMode, describe, is_higher_order

# Tagged as random, but they draw nothing from torch.
_NOT_DRAWS = ("aten::_fused_sdp_choice", "aten::_nested_tensor_softmax_with_shape", "fastnoise::")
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


def draws(name: str, given: dict[str, Any], args: Any) -> bool:
    if name.startswith(_NOT_DRAWS):
        return False
    if args and isinstance(first := args[0], Tensor):
        if first.is_meta or not first.numel():
            return False
        # fastnoise's default key and a DataLoader's seeds: the same on every machine.
        unbounded = name == "aten::random_" and given.get("to") is None
        if unbounded and first.is_cpu and first.dtype == torch.int64 and first.numel() <= 2:
            return False
    if 0 in given.get("size", ()) or given.get("device") == torch.device("meta"):
        return False
    if given.get("train", given.get("training")) is False or given.get("num_layers") == 1:
        return False
    if "dropout" in name and given.get("p") in (0, 1):
        return False
    return given.get("dropout_p", given.get("dropout")) != 0
