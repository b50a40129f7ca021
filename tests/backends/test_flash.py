"""The flash attention kernels, without a GPU."""

import contextlib
import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import triton

import fastnoise
from benchmarks import sass
from fastnoise._backends.job import AttentionVariant
from fastnoise._backends.triton import attention
from fastnoise._operations.attention import flash
from fastnoise._operations.attention.plain import Inputs, Options
from simulated_gpu.ptx import Memory, RaceError
from tests import simulated_triton

CAUSAL = AttentionVariant(torch.bfloat16, 64, 64, True, None, True)
WIDE = CAUSAL._replace(width=128, value_width=128)
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024, "gfx942": 64 * 1024}  # sm_86 has 99.


def compiled(kernel, variant, arch, tiles=None):
    target = simulated_triton.target(arch)
    tiles = tiles or attention.default_tiles(kernel, variant, target)
    return attention.compile(kernel, variant, target, tiles), tiles


def matrix():
    masks = (True, None), (False, None), (False, torch.bool), (False, "same"), (True, torch.float32)
    for arch, width, (causal, mask), whole in itertools.product(
        SHARED_BYTES, (64, 128), masks, (True, False)
    ):
        dtype = torch.bfloat16 if whole else torch.float16
        variant = AttentionVariant(
            dtype, width, width, causal, dtype if mask == "same" else mask, whole
        )
        marks = [] if variant == CAUSAL else [pytest.mark.matrix]
        yield pytest.param(arch, variant, id=f"{arch}-{width}-{causal}-{mask}-{whole}", marks=marks)


@pytest.mark.parametrize(("arch", "variant"), list(matrix()))
def test_every_variant_fits_its_gpu_and_spills_nothing(arch, variant):
    for kernel in attention.KERNELS:
        program, _ = compiled(kernel, variant, arch)
        if isinstance(arch, int):
            spilled = (code := sass.disassemble(program.asm["cubin"])).spilled_bytes
            assert not sass.serialises_products(code), kernel
        else:
            spilled = int(
                re.search(r"private_segment_fixed_size:\s+(\d+)", program.asm["amdgcn"])[1]
            )
        assert (kernel, spilled) == (kernel, 0)
        assert program.metadata.shared <= SHARED_BYTES[arch], kernel


@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="Triton 3.6's interpreter cannot run a loop with this NumPy",
)
def test_they_agree_with_the_chunks_in_tritons_interpreter():
    command = [sys.executable, "-m", "tests.backends.in_tritons_interpreter"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout == "agrees\n" * 4, done.stderr


def interpreted(variant, arch, last_only=False, **other_tiles):
    """On the CPU's memory, any of which they may touch."""

    def launcher(kernel):
        program, tiles = compiled(kernel, variant, arch, other_tiles.get(kernel))

        def launch(programs, arguments):
            memory, blocks = Memory(), [programs - 1] if last_only else None
            memory.map(4096, 2**47)
            simulated_triton.run(program, memory, programs, arguments, only_blocks=blocks)

        return launch, tiles

    return attention.Flash({kernel: launcher(kernel) for kernel in attention.KERNELS})


def interpretable():
    """The matrix on NVIDIA, and other head sizes on sm_90, where they decide what overlaps."""
    yield from (each for each in matrix() if each.marks and isinstance(each.values[0], int))
    for widths in itertools.product((16, 24, 64, 72), repeat=2):
        variant = CAUSAL._replace(width=widths[0], value_width=widths[1])
        yield pytest.param(90, variant, id=f"90-{widths}", marks=pytest.mark.matrix)
    yield pytest.param(90, WIDE, id="90-wide")


@pytest.mark.parametrize(("arch", "variant"), list(interpretable()))
def test_every_variant_passes_the_first_use_check_with_no_race(arch, variant):
    flash.check(interpreted(variant, arch), torch.device("cpu"), variant)


def test_two_stages_would_race_in_the_wide_kernel_for_keys():
    """If a release of Triton mends that, `default_tiles` may use them there."""
    kernels = interpreted(WIDE, 90, keys=attention.Tiles(32, 64, 8, 2))
    with pytest.raises(RaceError):
        flash.check(kernels, torch.device("cpu"), WIDE)


@contextlib.contextmanager
def changed(setter, value, old):
    setter(value)
    try:
        yield
    finally:
        setter(old)


def test_the_first_use_check_ignores_torchs_settings():
    kernels, products = interpreted(CAUSAL, 90), set()
    multiply = torch.Tensor.__matmul__
    with (
        changed(torch.set_default_dtype, torch.float16, torch.float32),
        changed(torch.set_float32_matmul_precision, "medium", "highest"),
        torch.device("meta"),
        torch.autocast("cpu"),
        torch.inference_mode(),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(
            torch.Tensor, "__matmul__", lambda a, b: products.add(a.dtype) or multiply(a, b)
        )
        flash.check(kernels, torch.device("cpu"), CAUSAL)
    # Only some processors would round a float32 product to bfloat16, so the check must have none.
    assert products == {torch.float64}


def test_sm_80s_code_passes_the_first_use_check_and_a_wrong_mask_or_gradient_does_not():
    kernels = interpreted(CAUSAL, 80)
    flash.check(kernels, torch.device("cpu"), CAUSAL)
    forward, backward = kernels.forward, kernels.backward

    def spoiled(*args):
        backward(*args)
        args[-1][2][0, 0, 70] *= 1.2

    kernels.backward = spoiled
    with pytest.raises(RuntimeError, match="gradient of value differs"):
        flash.check(kernels, torch.device("cpu"), CAUSAL)
    # The threshold is wrong for one score in a hundred.
    kernels.forward = lambda given, n, *rest: forward(given, (*n[:2], n[2] + 2**32 // 100), *rest)
    with pytest.raises(RuntimeError, match="output differs"):
        flash.check(kernels, torch.device("cpu"), CAUSAL)


def test_the_last_of_more_than_2_to_the_34_scores():
    """Every head lies in the same memory, and only the last program runs."""
    heads, length = (2**10, 2**10 + 1), 128
    q, k, v, grad = fastnoise.randn(4, 1, 1, length, 64, dtype=torch.bfloat16, seed=1)
    got = torch.zeros(4, *q.shape, dtype=q.dtype)
    inputs = Inputs(*(each.expand(*heads, -1, -1) for each in (q, k, v)), None)
    out, *results = (each.expand(inputs.query.shape) for each in got)
    kernels, options = interpreted(CAUSAL, 90, last_only=True), Options(0.5, True, None)
    sums = torch.empty(*heads, length, flash.SUMS)
    flash.forward(kernels, inputs, options, (7, 0, 0), out, sums)
    flash.backward(
        kernels, inputs, options, (7, 0, 0), (out, sums), grad.expand(out.shape), results
    )

    leaves = [each.requires_grad_() for each in (q.float(), k.float(), v.float())]
    offset = (heads[0] * heads[1] - 1) * length**2
    want = fastnoise.scaled_dot_product_attention(*leaves, None, 0.5, True, seed=7, offset=offset)
    wanted = torch.stack([want, *torch.autograd.grad(want, leaves, grad.float())])
    wanted[2:, ..., :-64, :] = 0  # The last program has 64 of the keys.
    torch.testing.assert_close(got.float(), wanted, atol=0.05, rtol=0.02)
