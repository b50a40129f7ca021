"""What kind of tensor is this, and what does autograd know of it?"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .names import needs

_WRAPPERS = "torch._C._functorch:is_functorch_wrapped_tensor", "torch:_is_functional_tensor"
_VIRTUAL = "torch:_is_zerotensor", "torch._C._functorch:is_legacy_batchedtensor"
_EXCLUDED = "torch._C:_dispatch_tls_is_dispatch_key_excluded"
_STAND_INS = "torch._subclasses:FakeTensor", "torch._subclasses.functional_tensor:FunctionalTensor"


@needs("every draw", *_WRAPPERS)
def in_memory(tensor: Tensor) -> bool:
    """Whether its values are the bytes at its address, which no fake or wrapper tensor's are."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


@needs("derivatives of dropout", *_VIRTUAL)
def is_virtual(grad: Tensor) -> bool:
    """Autograd's lazy zeros and batched gradients look like plain tensors, but have no memory."""
    if torch.compiler.is_dynamo_compiling():  # Compiled autograd traces a backward function.
        return False
    return torch._is_zerotensor(grad) or torch._C._functorch.is_legacy_batchedtensor(grad)


@needs("traced draws", *_STAND_INS)
def is_stand_in(tensor: Tensor) -> bool:
    """Whether it stands for a plain tensor in a trace."""
    kinds: Any = torch._subclasses
    return type(tensor) in (kinds.FakeTensor, kinds.functional_tensor.FunctionalTensor)


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing torch.distributed, which is slow."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@needs("draws under autograd or a compiler", "torch:Tensor._base")
def base(tensor: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


@needs("every draw", "torch:Tensor._version")
def has_version(tensor: Tensor) -> bool:
    """An inference tensor has none, even once an ordinary tensor is assigned to its `.data`."""
    try:
        return not tensor.is_inference() and tensor._version >= 0
    except RuntimeError:
        return False


@needs("draws into views under autograd", "torch._C._autograd:_get_creation_meta")
def is_read_only(view: Tensor) -> bool:
    return bool(torch._C._autograd._get_creation_meta(view).name != "DEFAULT")


def is_tracked(tensor: Tensor) -> bool:
    """Whether autograd follows it, in either direction."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor)


@needs("every draw", "torch.autograd.forward_ad:_current_level", _EXCLUDED)
def has_tangent(tensor: Tensor, in_graph: bool = False) -> bool:
    """A graph opens a dual level without telling Python, so its operators ask with `in_graph`."""
    if forward_ad._current_level < 0 and not in_graph:
        return False
    # Inside an operator's kernel, or for an inference tensor, asking fails an assertion of torch's.
    if not torch.compiler.is_dynamo_compiling() and (
        tensor.is_inference()
        or torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality)
    ):
        return False
    return forward_ad.unpack_dual(tensor, level=0).tangent is not None


@needs("Generators and the default key", "torch._C:DisableTorchFunction", "torch._C:_InferenceMode")
def over(buffer: Any) -> Tensor:
    """An ordinary int64 tensor over a buffer, whatever modes are on."""
    with torch._C._InferenceMode(False), torch._C.DisableTorchFunction():
        return torch.frombuffer(buffer, dtype=torch.int64)


def under_context_parallel() -> bool:
    """Whether torch's attention on DTensors passes keys and values round the ranks."""
    module = sys.modules.get("torch.distributed.tensor")
    handlers = getattr(getattr(module, "DTensor", None), "_op_dispatcher", None)
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    return flash in getattr(handlers, "_custom_op_handlers", ())
