"""What the shortcut (csrc/python/torch.h) needs of torch."""

import ctypes
import struct
import sys
from typing import Any

import torch

from . import names
from .checkpoints import backward_pass, forward_grad_enabled, saved_hooks
from .devices import raw_stream
from .names import Missing, private
from .tracing import dispatch_modes, transformed

_NAMES = {
    "dlpack": "torch:Tensor.__dlpack_c_exchange_api__",
    "implementation": "torch._C:TensorBase._cdata",
    "version": "torch._C:TensorBase._version",
    "increment_version": "torch._C:_increment_version",
    "function_modes": "torch._C:_is_torch_function_mode_enabled",
    "jit_tracing": "torch._C:_is_tracing",
    "dual_level": "torch.autograd.forward_ad:_current_level",
}
# In the order of `exports` in csrc/python/torch.h. A C++ function has MSVC's name after the usual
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
_KEYS = "Python", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"
_RANDOM64 = "_ZN2at16CPUGeneratorImpl8random64Ev"
# Only Windows does not go on to search the libraries that one depends on.
_LIBRARIES = ["c10.dll", "torch_cpu.dll"] if sys.platform == "win32" else [torch._C.__file__]


def _address(names: str) -> int:
    """0 if torch exports none of them."""
    found = (getattr(ctypes.CDLL(path), name, 0) for path in _LIBRARIES for name in names.split())
    return ctypes.cast(next(filter(None, found), 0), ctypes.c_void_p).value or 0


def _exports() -> bytes | None:
    words = [_address(each) for each in _EXPORTED]
    words += (int(getattr(torch.DispatchKey, name)) for name in _KEYS)
    return struct.pack(f"{len(words)}P", *words) if all(words) else None


def _twister() -> tuple[int, int, int]:
    """The default generator's address, its random64, and the dispatch keys that it should hold."""
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU).raw_repr()
    generator: Any = torch.default_generator
    return generator._cdata, _address(_RANDOM64), keys


def objects() -> dict[str, Any] | None:
    """By their names in the C++. None if one is missing, and Python then does every draw."""
    found = {key: private(name, "") for key, name in _NAMES.items()}
    found.update(
        dispatch_modes=dispatch_modes,
        backward_pass=backward_pass,
        transformed=transformed,
        saved_hooks=saved_hooks,
        forward_grad_enabled=forward_grad_enabled,
    )
    if any(isinstance(each, Missing) for each in found.values()):
        return None
    return {
        **found,
        # A release that has changed what these rely on could crash or hang.
        "exports": _exports() if names.TESTED else None,
        "twister": _twister() if names.TESTED else None,
        "cpu_seed": torch.default_generator.initial_seed,
        "Tensor": torch.Tensor,
        "Parameter": torch.nn.Parameter,
        "grad_enabled": torch.is_grad_enabled,
        "inference_mode": torch.is_inference_mode_enabled,
        "threads": torch.get_num_threads,
        "forward_ad": vars(torch.autograd.forward_ad),
        "dual_level": "_current_level",  # A variable, so it is looked up at each draw.
        # A build without CUDA lacks these three, and never calls them.
        "raw_stream": raw_stream,
        "current_device": private("torch._C:_cuda_getDevice", "draws on a GPU"),
        "capturing": private("torch._C:_cuda_isCurrentStreamCapturing", "draws on a GPU"),
    }
