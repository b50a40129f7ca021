"""Counts the instructions in the sm_90 hot loops, ours and torch's. Counts are not timings.

It needs no GPU. The exit status is 1 if one of our kernels is over its budget.
"""

import argparse
import mmap
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from benchmarks import sass
from fastnoise._backends import triton
from fastnoise._backends.cuda import nvrtc
from fastnoise._backends.cuda.tuning import default_tuning
from fastnoise._backends.job import CODES, TRAITS, AttentionVariant, Variant
from fastnoise._backends.triton import attention

# Instructions for each element: at an offset in phase with the memory, and then at any other.
BUDGETS = {
    torch.float32: {
        "CUDA fill": (21.6, 23.5),
        "CUDA fill, channels_last": (24,),
        "CUDA add": (22.5, 24),
        "CUDA uniform": (19,),
        "CUDA truncated": (36,),
        "CUDA dropout": (14.5, 16),
        "CUDA exponential": (28,),
        "CUDA bernoulli": (13,),
        "Triton fill": (26,),
        "Triton dropout": (16,),
        "Triton exponential": (33,),
    },
    torch.bfloat16: {
        "CUDA fill": (21.6, 23.5),
        "CUDA add": (23.5, 24.5),
        "CUDA added": (23.5, 24.5),
        "CUDA dropout": (15.5, 16.5),
        "Triton fill": (26,),
        "Triton dropout": (17,),
    },
    torch.float64: {"CUDA fill": (50, 56), "CUDA race": (59,)},
    torch.bool: {"CUDA bernoulli": (13.5,), "Triton bernoulli": (14.5,)},
    torch.int32: {"CUDA integers": (18,), "Triton integers": (27,)},
    torch.int64: {"CUDA integers": (23,), "CUDA choice": (46,)},
}
# These have only the kernel that takes any view. A variate's count is for one attempt.
VIEW_BUDGETS = {
    ("gamma", torch.float32): 270,
    ("beta", torch.float32): 510,
    ("poisson", torch.float32): 515,
    ("binomial", torch.float32): 655,
    ("round", torch.bfloat16): 39,
    ("add_round16", torch.bfloat16): 43,
}
# For each score of bfloat16 attention, in its three kernels. By the head size, the mask, and
# whether every row starts a Philox block, which needs a multiple of four keys.
ATTENTION_BUDGETS = {
    (64, "causal", True): (26, 26, 35),
    (64, "causal", False): (33, 33, 40),
    (128, "causal", True): (28, 28, 40),
    (128, "causal", False): (33, 33, 45),
    (64, "boolean", True): (30, 30, 37),
    (64, "boolean", False): (36, 36, 42),
}
TORCHS = {torch.float32: b"Iff", torch.bfloat16: b"IN3c108BFloat16Ef"}  # As in mangled names.


class Count(NamedTuple):
    kernel: str
    dtype: torch.dtype
    per_element: float
    budget: float | None
    registers: int
    spilled_bytes: int

    @property
    def within_budget(self):
        return self.budget is None or (self.per_element <= self.budget and not self.spilled_bytes)


def count(kernel, dtype, code, budget, bodies):
    worst = max(sass.per_element(body, dtype.itemsize) for body in bodies)
    return Count(kernel, dtype, worst, budget, code.registers, code.spilled_bytes)


def ours(dtype):
    """Only loops whose every store is 16 bytes wide are counted; a kernel with none is an error."""
    for name, budgets in BUDGETS[dtype].items():
        backend, _, draw = name.partition(" ")
        transposing = draw.endswith("channels_last")
        operation = draw.removesuffix(", channels_last").replace("fill", "normal")
        traits = TRAITS[CODES[operation]]
        strided = transposing or not traits.dense
        variant = Variant(CODES[operation], traits.dtype_code(dtype), strided)
        if backend == "CUDA":
            cubin = nvrtc.installed().compile(variant, 90).cubin
        else:
            cubin = triton.compile(variant, GPUTarget("cuda", 90, 32)).asm["cubin"]
        kernel = "transposing" if transposing else "strided" if strided else "dense"
        code = sass.disassemble(cubin, f"fastnoise_{kernel}")
        wide = list(filter(sass.is_wide, sass.loops(code)))
        shuffling = [body for body in wide if any("SHFL" in line for line in body)]
        yield count(name, dtype, code, budgets[0], [b for b in wide if b not in shuffling])
        if budgets[1:]:
            yield count(f"{name}, odd offset", dtype, code, budgets[1], shuffling)


def sum_counts(dtype=torch.bfloat16):
    """For each value of each term, which has the budget of a fill's value."""
    variant = Variant(CODES["sum"], TRAITS[CODES["sum"]].dtype_code(dtype), True)
    shape = triton.default_tuning(variant)
    for backend, cubin, values in [
        ("CUDA", nvrtc.installed().compile(variant, 90).cubin, default_tuning(variant, 90).tile),
        (
            "Triton",
            triton.compile(variant, GPUTarget("cuda", 90, 32)).asm["cubin"],
            shape.block // shape.warps,
        ),
    ]:
        code = sass.disassemble(cubin, "fastnoise_strided")
        each = sass.inner_loop_length(code) * 32 / values  # A warp's 32 threads share the values.
        budget = BUDGETS[dtype][f"{backend} fill"][0]
        yield Count(f"{backend} sum", dtype, each, budget, code.registers, code.spilled_bytes)


def view_counts():
    for (name, dtype), budget in VIEW_BUDGETS.items():
        traits = TRAITS[CODES[name]]
        variant = Variant(CODES[name], traits.dtype_code(dtype), True)
        code = sass.disassemble(nvrtc.installed().compile(variant, 90).cubin, "fastnoise_strided")
        each = count(f"CUDA {name}", dtype, code, budget, sass.loops(code))
        yield each._replace(per_element=sass.inner_loop_length(code)) if traits.attempts else each


def attention_counts(cases=ATTENTION_BUDGETS):
    target = GPUTarget("cuda", 90, 32)
    for width, mask, whole_blocks in cases:
        budgets = ATTENTION_BUDGETS[width, mask, whole_blocks]
        masks = mask == "causal", torch.bool if mask == "boolean" else None
        variant = AttentionVariant(torch.bfloat16, width, width, *masks, whole_blocks)
        for kernel, budget in zip(attention.KERNELS, budgets, strict=True):
            tiles = attention.default_tiles(kernel, variant, target)
            code = sass.disassemble(attention.compile(kernel, variant, target, tiles).asm["cubin"])
            each = len(sass.product_loop(code)) * 32 * tiles.warps / (tiles.queries * tiles.keys)
            name = f"Attention, {kernel}, head size {width}, {mask}"
            name += "" if whole_blocks else ", any number of keys"
            yield Count(name, variant.dtype, each, budget, code.registers, code.spilled_bytes)


def torchs():
    """From torch's CUDA library, which takes a minute to unpack."""
    library = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
    with tempfile.TemporaryDirectory() as folder:
        sass.cuobjdump("--extract-elf", "sm_90.cubin", library, cwd=folder)
        for path in sorted(Path(folder).iterdir()):
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if data.find(b"normal_and_transform") < 0:
                    continue
                names = set(re.findall(rb"\.text\.(\w*normal_and_transform\w*)", data))
            for dtype, mangled in TORCHS.items():
                codes = [
                    sass.disassemble(path.read_bytes(), name.decode())
                    for name in sorted(names)
                    if b"normal_and_transform" + mangled in name
                    and b"normal_kernel" in name
                    and b"log_normal" not in name
                    and b"kernelIfLi4" in name
                ]
                # One kernel for each way of indexing. Contiguous tensors take the shorter.
                counts = [count("torch normal_", dtype, c, None, sass.loops(c)) for c in codes]
                yield from sorted(counts, key=lambda c: c.per_element)[:1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", action="store_true", help="leave out torch's kernels")
    counts = [each for dtype in BUDGETS for each in ours(dtype)]
    counts += [*sum_counts(), *view_counts(), *attention_counts()]
    counts += [] if parser.parse_args().ours else torchs()
    print("| Kernel | dtype | Instructions per element | Budget | Registers | Spilled bytes |")
    print("| --- " * 6 + "|")
    for kernel, dtype, each, *rest in counts:
        cells = kernel, str(dtype).removeprefix("torch."), f"{each:.1f}", *rest
        print("|", " | ".join("" if cell is None else str(cell) for cell in cells), "|")
    return not all(each.within_budget for each in counts)


if __name__ == "__main__":
    sys.exit(main())
