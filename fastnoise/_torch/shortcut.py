"""torch's own functions, which csrc/python/call.h calls with no Python in between."""

import ctypes
import struct
import sys
from typing import Any

import torch

from .checkpoints import backward_pass
from .names import Missing, private
from .tracing import dispatch_modes

_NAMES = {
    "dlpack": "torch:Tensor.__dlpack_c_exchange_api__",
    "implementation": "torch._C:TensorBase._cdata",
    "version": "torch._C:TensorBase._version",
    "function_modes": "torch._C:_is_torch_function_mode_enabled",
    "dual_level": "torch.autograd.forward_ad:_current_level",
    "twister": "torch:default_generator._cdata",
    "raw_keys": "torch._C:DispatchKeySet.raw_repr",
    "front": "torch:DispatchKey.FuncTorchDynamicLayerFrontMode",
    "back": "torch:DispatchKey.FuncTorchDynamicLayerBackMode",
}
# In the order of `native` in csrc/python/torch.h. A C++ function has MSVC's name after the usual
# one. Each spells out the parameters, so a function that changes is not found.
_EXPORTED = [
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_storage_size",
    "_ZN2at6native6is_negERKNS_6TensorE ?is_neg@native@at@@YA_NAEBVTensor@2@@Z",
    "_ZN2at6native12is_inferenceERKNS_6TensorE ?is_inference@native@at@@YA_NAEBVTensor@2@@Z",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
    " ?bump_version@impl@autograd@torch@@YAXAEBVTensor@at@@@Z",
    "_ZNK3c1010TensorImpl13requires_gradEv ?requires_grad@TensorImpl@c10@@QEBA_NXZ",
    "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE"
    " ?tls_is_dispatch_key_included@impl@c10@@YA_NW4DispatchKey@2@@Z",
    "_ZN5torch3jit6tracer15getTracingStateEv ?getTracingState@tracer@jit@torch@@YA"
    "AEBV?$shared_ptr@UTracingState@tracer@jit@torch@@@std@@XZ",
]
_RANDOM64 = "_ZN2at16CPUGeneratorImpl8random64Ev"
# Only Windows does not go on to search the libraries that one depends on.
_LIBRARIES = ["c10.dll", "torch_cpu.dll"] if sys.platform == "win32" else [torch._C.__file__]


def _address(names: str) -> int:
    """0 if torch exports none of them."""
    found = (getattr(ctypes.CDLL(path), name, 0) for path in _LIBRARIES for name in names.split())
    return ctypes.cast(next(filter(None, found), 0), ctypes.c_void_p).value or 0


def objects() -> dict[str, Any] | None:
    """By their names in the C++. None if one is missing: draws then take the general way."""
    found = {key: private(name, "") for key, name in _NAMES.items()}
    found.update(dispatch_modes=dispatch_modes, backward_pass=backward_pass)
    functions = [_address(names) for names in _EXPORTED]
    if any(isinstance(each, Missing) for each in found.values()) or not all(functions):
        return None
    native = *functions, int(found["front"]), int(found["back"])
    cpu = found["raw_keys"](torch.DispatchKeySet(torch.DispatchKey.CPU))
    return {
        **found,
        "native": struct.pack(f"{len(native)}P", *native),
        "twister": (found["twister"], _address(_RANDOM64), cpu),
        "Tensor": torch.Tensor,
        "Parameter": torch.nn.Parameter,
        "grad_enabled": torch.is_grad_enabled,
        "inference_mode": torch.is_inference_mode_enabled,
        "threads": torch.get_num_threads,
        "forward_ad": vars(torch.autograd.forward_ad),
        "dual_level": "_current_level",  # A variable, so it is looked up at each draw.
    }
