"""Hands the driver the PTX of fastnoise's CUDA kernels, or in the fast mode replaces them all."""

import functools
from typing import Any

import torch

from . import MODE, native
from .kernels import driver


def attach(backends: Any) -> None:
    compiler = backends.cuda.nvrtc.Nvrtc
    build = compiler.build

    @functools.wraps(build)
    def build_and_register(*args: Any) -> Any:
        program = build(*args)
        if program.cubin:
            driver.register(program.cubin, program.ptx.decode())
        return program

    compiler.build = build_and_register
    if MODE == "fast":
        load = functools.partial(_load_cpu_kernel, backends)
        backends.LOADERS.update(cuda=load, triton=load)


def _load_cpu_kernel(backends: Any, device: torch.device, variant: Any) -> Any:
    """It takes a GPU's jobs, and does each on that GPU's current stream, as one launch."""

    def on_host(address: int) -> int:
        if address and native.library.simulated_device_of(address) != device.index:
            raise RuntimeError(f"CUDA_ERROR_ILLEGAL_ADDRESS: {address:#x} is not on {device}")
        return address and address + native.TO_HOST

    def kernel(job: Any, seed: int, stream: int, offset: int, keys: int) -> None:
        job = backends.job.Job._make(job)
        spans = tuple(word if i % 3 else on_host(word) for i, word in enumerate(job.spans))
        job = job._replace(spans=spans, scales=on_host(job.scales), shifts=on_host(job.shifts))
        work = functools.partial(backends.cpu.load(), job, seed, stream, offset, on_host(keys))
        native.library.simulated_count_launch()
        with torch.cuda.device(device):
            native.submit(torch.cuda.current_stream().cuda_stream, work)

    return kernel
