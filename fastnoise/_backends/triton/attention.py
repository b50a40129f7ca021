"""Compiles the flash attention kernels (attention_kernels.py), and packs their arguments."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ..job import CODES, TRAITS, AttentionVariant
from . import attention_kernels as kernels
from .launch import Launch, launcher, target_of

KERNELS = {
    "forward": kernels.fastnoise_attention,
    "queries": kernels.fastnoise_attention_queries,
    "keys": kernels.fastnoise_attention_keys,
}
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.bool: "i8"}


class Tiles(NamedTuple):
    """The shape of one kernel. No mask depends on it; `make gpu-tune` compares others."""

    queries: int
    keys: int
    warps: int
    stages: int


# The keys in a tile of the first two kernels: for narrow heads and then for wide ones, with none,
# one or two of the things that `default_tiles` counts. They are the most that spill no registers.
_KEYS = {
    ("forward", True): ((64, 64, 32), (64, 32, 32)),  # On sm_90.
    ("forward", False): ((64, 64, 32), (32, 16, 16)),
    ("queries", True): ((64, 64, 32), (64, 32, 32)),
    ("queries", False): ((32, 32, 32), (16, 16, 16)),
}


def default_tiles(kernel: str, variant: AttentionVariant, target: GPUTarget) -> Tiles:
    wide = max(variant.width, variant.value_width) > 64
    if kernel == "keys":
        # From sm_90 to sm_110, products of 64 keys are asynchronous. With two stages, Triton's code
        # for sm_90 loads the next queries over those that a product is still reading.
        if target.arch == 90:
            keys = 64 if variant.mask in (None, torch.bool) else 32  # More would spill.
            return Tiles(128, keys, 8, 1) if wide else Tiles(64, keys, 4, 1)
        stages = 2 if variant.whole_blocks and variant.mask != torch.float32 else 1
        if target.backend != "cuda":
            return Tiles(64, 32, 4, stages)
        if wide:
            return Tiles(32, 64, 8, 1 if 90 < target.arch <= 110 else stages)
        return Tiles(32, 32, 4, stages)
    extras = (variant.mask is not None) + (
        variant.mask == torch.float32 or not (variant.whole_blocks or target.arch == 90)
    )
    two_spill = wide and target.arch == 120 and (kernel == "forward" or not variant.whole_blocks)
    stages = 1 if two_spill else 2
    return Tiles(128, _KEYS[kernel, target.arch == 90][wide][extras], 8, stages)


class _Constants:
    """What a kernel knows as C."""

    def __init__(self, variant: AttentionVariant, tiles: Tiles, permutes: bool) -> None:
        fields: dict[str, Any] = {
            "width": variant.width,
            "value_width": variant.value_width,
            "causal": variant.causal,
            "masked": variant.mask is not None,
            "additive": variant.mask not in (None, torch.bool),
            "whole_blocks": variant.whole_blocks,
            "queries": tiles.queries,
            "keys": tiles.keys,
            "permutes": permutes,
            "salt": TRAITS[CODES["dropout"]].salt,
        }
        vars(self).update(fields, cache_key=str(fields))  # Triton's cache tells them apart by that.

    def __repr__(self) -> str:
        return "C"


def source(kernel: str, variant: AttentionVariant, tiles: Tiles, permutes: bool) -> ASTSource:
    function, strides = KERNELS[kernel], ("i64",) * 3
    types: dict[str, Any] = {
        "mask": (f"*{_NAMES[variant.mask or torch.bool]}", *strides),
        "sums": "*fp32",
        "deltas": "*fp32",
        "sizes": ("i32",) * 4,
        "numbers": ("fp32", "fp32", "u32"),
        "key": ("u64",) * 4 + ("i32", "i64", "i64", "i32"),
        "C": "constexpr",
    }
    heads = f"*{_NAMES[variant.dtype]}", *strides
    signature = {name: types.get(name, heads) for name in function.arg_names}
    places = (place for place, name in enumerate(signature) if name == "mask" or name not in types)
    aligned = {(place, 0): [["tt.divisibility", 16]] for place in places}
    return ASTSource(function, signature, {"C": _Constants(variant, tiles, permutes)}, aligned)


def compile(
    kernel: str, variant: AttentionVariant, target: GPUTarget, tiles: Tiles
) -> CompiledKernel:
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "sanitize_overflow": False}
    options["enable_fp_fusion"] = True  # Triton 3.9 warns unless it is told.
    if target.backend == "cuda" and tiles.queries == tiles.keys == 32:
        options["maxnreg"] = 255  # Left to choose, ptxas would spill to fit more programs at once.
    return triton.compile(source(kernel, variant, tiles, target.backend == "cuda"), target, options)


def load(device: torch.device, variant: AttentionVariant, **tiles: Tiles) -> "Flash":
    """`tiles` replaces the default shapes, by the kernel's name."""
    target = target_of(device)

    def loaded(kernel: str) -> tuple[Launch, Tiles]:
        shape = tiles.get(kernel) or default_tiles(kernel, variant, target)
        return launcher(device, compile(kernel, variant, target, shape)), shape

    return Flash({kernel: loaded(kernel) for kernel in KERNELS})


class Flash:
    """The kernels of one variant on one device.

    `given` is the queries, keys, values and mask. Tensors have four dimensions, and rows that are
    contiguous and aligned to 16 bytes. `numbers` is as in the kernels. `noise` is the key, and how
    far a step along the batch, the heads and the queries moves in its stream.
    """

    def __init__(self, launches: dict[str, tuple[Launch, Tiles]]) -> None:
        self._launches = launches

    def forward(self, given: Any, numbers: Any, noise: Any, out: Tensor, sums: Tensor) -> None:
        self._run("forward", given, [out], [sums], numbers, noise)

    def backward(
        self, given: Any, numbers: Any, noise: Any, out: Tensor, sums: Tensor, grad: Tensor, of: Any
    ) -> None:
        """Fills the three tensors in `of` with the gradients of the queries, keys and values."""
        by_row = [sums, sums.new_empty(sums.shape[:3])]
        self._run("queries", given, [out, grad, of[0]], by_row, numbers, noise)
        self._run("keys", given, [grad, *of[1:]], by_row, numbers, noise)

    def _run(
        self, kernel: str, given: Any, heads: Any, by_row: list[Tensor], numbers: Any, noise: Any
    ) -> None:
        (q, k, v, mask), (launch, tiles) = given, self._launches[kernel]
        (batch, query_heads, length, _), (_, key_heads, key_length, _) = q.shape, k.shape
        if kernel == "keys":
            programs = batch * key_heads * -(-key_length // tiles.keys)
        else:
            programs = batch * query_heads * -(-length // tiles.queries)
        key, strides = noise
        is_words = isinstance(key, tuple)
        words = (*key, 0, 0) if is_words else (0, 0, 0, key.data_ptr(), int(key.dim() > 1))
        arguments = (
            *map(_heads, (q, k, v)),
            (0,) * 4 if mask is None else _heads(mask),
            *map(_heads, heads),
            *(each.data_ptr() for each in by_row),
            (query_heads, query_heads // key_heads, length, key_length),
            numbers,
            (*words, *strides),
        )
        launch(programs, arguments)


def _heads(tensor: Tensor) -> tuple[int, int, int, int]:
    (batch, head, row, _), group = tensor.stride(), 16 // tensor.itemsize
    return tensor.data_ptr(), batch // group, head // group, row // group
