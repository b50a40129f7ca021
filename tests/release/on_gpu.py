"""The programs that need a GPU. The rules of programs.py hold here too.

A release's record of them is its gpu.json. Each begins with torch.manual_seed(2024).
"""

import warnings

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fastnoise

from .installed_layers import installed, transparent_lstm
from .more_draws import _seedable, more_draws
from .programs import _torch_draws, position_of_torch, ramp, results

GPU_PROGRAMS = {}


def gpu_program(function):
    GPU_PROGRAMS[function.__name__] = function
    return function


def gpu_results(name):
    torch.manual_seed(2024)
    return results(GPU_PROGRAMS[name])


def gpu_generator(offset=0):
    generator = torch.Generator("cuda").manual_seed(2**40 + 3)
    generator.set_offset(offset)
    return generator


@gpu_program
def default_keys_with_no_install():
    for device in ("cuda", "cpu", "cuda"):
        yield fastnoise.randn(9, device=device), fastnoise.dropout(ramp(9).to(device))
    yield position_of_torch()


@gpu_program
def patch_with_a_gpu_generator():
    for generator in (gpu_generator(), gpu_generator(4000)):
        with fastnoise.patch(), torch.device("cuda"):
            drawn = list(_torch_draws(generator=generator))
        yield drawn, generator.get_offset()


@gpu_program
def installed_on_a_gpu():
    x = ramp(3, 4).cuda()
    with installed():
        with torch.device("cuda"):
            drawn = _seedable(x), more_draws(x), functional.dropout(x, 0.3)
        yield drawn, torch.randn(3), position_of_torch()
        yield transparent_lstm().cuda()(ramp(5, 3, 4).cuda())[0] != 0, position_of_torch()
        with fastnoise.patch():
            yield torch.randn(3, device="cuda"), position_of_torch()
        leaf = x.clone().requires_grad_()
        y = checkpoint(lambda x: x * torch.rand_like(x), leaf, use_reentrant=False)
        yield y, torch.autograd.grad(y.sum(), leaf), position_of_torch()
        yield torch.cuda.default_generators[0].get_offset()


@gpu_program
def installed_with_a_gpu_generator():
    x = ramp(3, 4).cuda()
    with installed():
        for generator in (gpu_generator(), gpu_generator(4000)):
            yield torch.randn(5, device="cuda", generator=generator)
            yield torch.multinomial(x, 2, generator=generator)
            yield torch.randperm(9, device="cuda", generator=generator)
            yield torch.poisson(x, generator=generator), generator.get_state()
        yield position_of_torch()


@gpu_program
def installed_graph():
    x, graph = ramp(3, 4).cuda(), torch.cuda.CUDAGraph()
    with installed():
        with torch.cuda.graph(graph):
            drawn = functional.dropout(x, 0.3), torch.randn_like(x), fastnoise.rand_like(x)
        for _ in range(2):
            graph.replay()
            yield drawn, torch.rand(2), torch.rand_like(x)
        yield position_of_torch()


@gpu_program
def draws_after_torchs_attention():
    heads = ramp(1, 2, 8, 64).to("cuda", torch.float16)
    fastnoise.install(attention="torch")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)
        yield torch.rand(3, device="cuda"), position_of_torch()
    finally:
        fastnoise.uninstall()
