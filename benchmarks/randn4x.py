"""Triton's own normals, with all four of a block's values used and stored side by side."""

import triton
import triton.language as tl


@triton.jit
def kernel(out, count, seed, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    a, b, c, d = tl.randn4x(seed, first // 4 + tl.arange(0, BLOCK // 4))
    index = first + tl.arange(0, BLOCK)
    tl.store(out + index, tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), BLOCK), index < count)
