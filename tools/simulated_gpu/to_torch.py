"""Makes torch's operators run on the simulated GPUs."""

import atexit
import ctypes
import os
from typing import Any

from . import cuda_only, kernels, native


def operators() -> ctypes.PyDLL:
    return ctypes.PyDLL(os.path.join(os.environ["SIMULATED_GPU_BUILD"], "operators.so"))


def attach(torch: Any) -> None:
    import torch.cuda.nccl

    cuda_only.register()
    operators().simulated_register_operators()
    atexit.register(native.library.simulated_wait_for_autograd)

    # There is no cuDNN, NCCL or NVML. Without NVML, counting the devices would forbid a fork.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda.nccl.is_available = lambda tensors: False
    torch._C._broadcast_coalesced = lambda tensors, devices, _: [
        [tensor.to(device) for tensor in tensors] for device in devices
    ]
    torch.cuda._raw_device_count_nvml = lambda: len(kernels.driver.devices)
    torch.cuda._sleep = lambda cycles: native.library.simulated_hold(
        torch.cuda.current_stream().cuda_stream
    )
