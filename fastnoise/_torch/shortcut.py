"""torch's own C functions, which csrc/python/shortcut.cpp calls with no Python in between."""

from typing import Any

import torch

from .checkpoints import backward_pass
from .names import Missing, private
from .tracing import dispatch_modes, transformed

_NAMES = {
    "dlpack": "torch:Tensor.__dlpack_c_exchange_api__",
    "jit_tracing": "torch._C:_is_tracing",
    "bump_version": "torch._C:_increment_version",
    "version": "torch._C:TensorBase._version",
    "requires_grad": "torch._C:TensorBase.requires_grad",
    "dual_level": "torch.autograd.forward_ad:_current_level",
}
_METHODS = "is_neg", "storage_offset", "untyped_storage"


def objects() -> dict[str, Any] | None:
    """By their names in the C++. None if one is missing: draws then take the general way."""
    found = {key: private(name, "") for key, name in _NAMES.items()}
    found.update(
        dispatch_modes=dispatch_modes, transformed=transformed, backward_pass=backward_pass
    )
    if any(isinstance(each, Missing) for each in found.values()):
        return None
    tensor = torch.empty(0, device="cpu")
    return {
        **found,
        **{name: getattr(tensor, name) for name in _METHODS},
        "nbytes": tensor.untyped_storage().nbytes,
        "Tensor": torch.Tensor,
        "Parameter": torch.nn.Parameter,
        "grad_enabled": torch.is_grad_enabled,
        "inference_mode": torch.is_inference_mode_enabled,
        "threads": torch.get_num_threads,
        "forward_ad": torch.autograd.forward_ad,
        "dual_level": "_current_level",  # A variable, so it is looked up at each draw.
    }
