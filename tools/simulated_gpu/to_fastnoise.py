"""Hands the driver the PTX of fastnoise's CUDA kernels, or in the fast mode replaces them all."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from . import MODE, native
from .kernels import driver
from .ptx.floats import ieee_environment


def _are_parameters(_: Any, *inputs: torch.Tensor) -> bool:
    return all(((x >= 0) & x.isfinite()).all() for x in inputs)


def _are_probabilities(constants: Any, p: torch.Tensor) -> Any:
    checks = constants[1]
    return not checks or ((p >= 0) & (p <= 1)).all()


def _are_concentrations(constants: Any, alpha: torch.Tensor) -> Any:
    is_lenient = constants[2]
    return is_lenient or _are_parameters(constants, alpha)


def _are_trials(constants: Any, count: torch.Tensor, prob: torch.Tensor) -> Any:
    is_lenient = constants[1]
    return is_lenient or ((count >= 0) & (count % 1 == 0) & (prob >= 0) & (prob <= 1)).all()


# What the real kernels assert, given a job's constants and its inputs.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("bernoulli32", "bernoulli64"), _are_probabilities),
    **dict.fromkeys(("gamma", "log_gamma32", "log_gamma64"), _are_concentrations),
    **dict.fromkeys(("beta", "poisson"), _are_parameters),
    "binomial": _are_trials,
}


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
        backends.SAMPLER_LOADERS.update(cuda=lambda device, _: _CpuSampler(backends, device))
        backends.attention_for = lambda *_: None  # The chunked way takes its place.


def _on_host(device: torch.device, address: int) -> int:
    if address and native.library.simulated_device_of(address) != device.index:
        raise RuntimeError(f"CUDA_ERROR_ILLEGAL_ADDRESS: {address:#x} is not on {device}")
    return address and address + native.TO_HOST


def _launch(device: torch.device, work: Callable[[], object], launches: int = 1) -> None:
    for _ in range(launches):
        native.library.simulated_count_launch()
    with torch.cuda.device(device):
        native.submit(torch.cuda.current_stream().cuda_stream, work)


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(f"CUDA_ERROR_ASSERT: device-side assert triggered: {message}")


def _array(address: int, dtype: Any, sizes: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    interface = {"data": (address, False), "typestr": np.dtype(dtype).str, "shape": tuple(sizes)}
    interface["strides"] = tuple(np.dtype(dtype).itemsize * stride for stride in strides)
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _load_cpu_kernel(backends: Any, device: torch.device, variant: Any) -> Any:
    """It takes a GPU's jobs, and does each on that GPU's current stream, as one launch."""
    on_host, traits = functools.partial(_on_host, device), backends.job.TRAITS[variant.op]

    def inputs(job: Any) -> Iterator[torch.Tensor]:
        sizes, _, _, _, *steps = zip(*job.dims, strict=True)
        for k, dtype in enumerate(traits.operand_types(job.dtype)):
            bits = _array(job.operands[k], f"i{dtype.itemsize}", sizes, steps[k])
            yield torch.from_numpy(bits).view(dtype)

    def run(job: Any, *key: int) -> None:
        if rule := _RULES.get(traits.name):
            valid = rule(job.constants, *inputs(job))
            _require(valid, f"fastnoise: a bad parameter of {traits.name}")
        backends.cpu.load()(job, *key)

    def kernel(job: Any, seed: int, stream: int, offset: int, keys: int) -> None:
        job = backends.job.Job._make(job)
        spans = tuple(word if i % 3 else on_host(word) for i, word in enumerate(job.spans))
        job = job._replace(spans=spans, operands=tuple(map(on_host, job.operands)))
        if traits.has_terms:
            job = job._replace(constants=(on_host(job.constants[0]), *job.constants[1:]))
        _launch(device, functools.partial(run, job, seed, stream, offset, on_host(keys)))

    return kernel


class _CpuSampler:
    """Likewise for multinomial."""

    def __init__(self, backends: Any, device: torch.device) -> None:
        self._sample, self._device = backends.sampler.sample_on_cpu, device

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """As a matrix on the CPU. Like a kernel's pointer, it keeps nothing allocated."""
        data = _array(_on_host(self._device, tensor.data_ptr()), np.uint8, [tensor.nbytes], [1])
        return torch.from_numpy(data).view(tensor.dtype).view(-1, tensor.shape[-1])

    def _check(self, weights: torch.Tensor, needed: int) -> None:
        valid = (weights >= 0) & weights.isfinite() & ((weights > 0).sum(1, True) >= needed)
        _require(valid.all(), "fastnoise.multinomial: a weight is bad, or too few are positive")

    def check(self, weights: torch.Tensor, needed: int) -> None:
        work = functools.partial(self._check, self._alias(weights), needed)
        _launch(self._device, functools.partial(_as_on_device, work))

    def prepare(self, weights: torch.Tensor, out: torch.Tensor) -> Callable[[Any], None]:
        def run(weights: torch.Tensor, out: torch.Tensor, keys: torch.Tensor) -> None:
            self._check(weights, 1)
            out.numpy()[:] = self._sample(weights, out.shape[1], keys).numpy()

        def launch(key: Any) -> None:
            by_value = isinstance(key, tuple)
            keys = (
                torch.from_numpy(np.array([key], "u8").view("i8")) if by_value else self._alias(key)
            )
            work = functools.partial(run, self._alias(weights), self._alias(out), keys)
            _launch(self._device, functools.partial(_as_on_device, work), 1 + (out.shape[-1] > 8))

        return launch


def _as_on_device(work: Callable[[], object]) -> None:
    """What a GPU does is not subject to the host thread's flush-to-zero."""
    with ieee_environment():
        work()
