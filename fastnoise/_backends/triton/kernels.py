"""The Triton kernels for noise. __init__.py gives their arguments' types and values.

Triton deals the elements of a flat tensor out to threads in turn. The kernels order their work to
suit that, so that a reshape is free and a warp writes neighbouring elements. That is for speed
alone: the values are right in any layout.
"""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from .stream import philox, words

LINE = tl.constexpr(128)  # Tiles start on a cache line, in bytes.


@triton.jit
def fastnoise_dense(
    table,
    key,
    constants,
    exact,
    to_input,
    tiles,
    spans,
    OP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
):
    """Contiguous spans. A program writes up to `tiles` tiles of BLOCK elements, in one span."""
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    program = tl.program_id(0)
    # A span is four arguments. They cannot be indexed at run time, so the search is written out.
    address, start, count, first_program = spans[0], spans[1], spans[2], spans[3]
    if program >= spans[7]:
        for s in tl.static_range(4, len(spans), 4):
            reached = program >= spans[s + 3]
            address = tl.where(reached, spans[s], address)
            start = tl.where(reached, spans[s + 1], start)
            count = tl.where(reached, spans[s + 2], count)
            first_program = tl.where(reached, spans[s + 3], first_program)
    seed, stream, offset = _read_key(key, 0, OP)
    rounded = _floats(constants, table)
    c = exact if OP.words else rounded

    # Tiles begin on a Philox block, at or just before a cache line.
    lead = (address % LINE // SIZE).to(tl.int64)
    lag = (offset + start - lead) & 3
    begin = (program - first_program).to(tl.int64) * tiles * BLOCK - lead - lag
    block = (offset + start + begin) >> 2
    base = address.to(tl.pointer_type(DTYPE)) + begin
    source = (address + to_input).to(base.dtype) + begin if OP.input else base
    skip = tl.maximum(-begin, 0).to(tl.int32)
    end = tl.minimum(count - begin, tiles * BLOCK).to(tl.int32)

    # Whole, aligned tiles, within which counter word 1 is constant.
    quick = (lag == 0) & (skip == 0) & (block >> 32 == (block + end // 4 - 1) >> 32)
    whole = tl.where(quick, end // BLOCK * BLOCK, 0)
    # To store 16 bytes of a narrow type, a thread needs a group of neighbouring blocks.
    GROUP: tl.constexpr = max(min(4 // SIZE, BLOCK // 4 // THREADS), 1)
    j = tl.arange(0, BLOCK // 4)
    if GROUP > 1:
        j = j // (GROUP * THREADS) * (GROUP * THREADS) + j % THREADS * GROUP + j // THREADS % GROUP
    low, high = (block + j).to(tl.uint32), (block >> 32).to(tl.uint32)
    for i in tl.range(0, whole, BLOCK):
        z = _values(low + (i.to(tl.uint32) >> 2), high, seed, stream, table, c, OP)
        if GROUP > 1:
            z = tl.reshape(z, BLOCK // 4 // GROUP // THREADS, GROUP, THREADS, 4)
            z = tl.permute(z, 0, 2, 1, 3)
        out = tl.multiple_of(base + i, 16) + tl.arange(0, BLOCK)
        shift = rounded[1]
        if OP.reads_output or OP.input:
            shift = tl.load(tl.multiple_of(source + i, 16) + tl.arange(0, BLOCK))
        tl.store(out, _result(tl.reshape(z, BLOCK), rounded[0], shift, c, OP, DTYPE))

    # Any elements, with narrow stores.
    for i in tl.range(whole, end, 4 * THREADS):
        blocks = block + i // 4 + tl.arange(0, THREADS)
        z = _values(blocks.to(tl.uint32), (blocks >> 32).to(tl.uint32), seed, stream, table, c, OP)
        k = i + tl.arange(0, 4 * THREADS)
        mask = (k >= skip) & (k < end)
        shift = tl.load(source + k, mask) if OP.reads_output or OP.input else rounded[1]
        result = _result(tl.reshape(z, 4 * THREADS), rounded[0], shift, c, OP, DTYPE)
        tl.store(base + k, result, mask)


@triton.jit
def fastnoise_strided(
    table,
    key,
    constants,
    exact,
    view,
    shape,
    SHIFT: tl.constexpr,
    OP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
):
    """Any view. An item is one Philox block: four neighbours along dimension `run`."""
    address, start, scales, shifts = view
    items, _, run, run_size, run_out, run_scale, run_shift, _ = shape
    N: tl.constexpr = BLOCK // 4
    item = tl.program_id(0) * N + tl.arange(0, N)
    along, at_out, at_position, at_key, at_scale, at_shift = _locate(item, shape)

    seed, stream, offset = _read_key(key, at_key, OP)
    rounded = _floats(constants, table)
    c = exact if OP.words else rounded
    origin = offset + start + at_position
    block = (origin >> 2) + along
    z = _values(block.to(tl.uint32), (block >> 32).to(tl.uint32), seed, stream, table, c, OP)

    # From here on tensors are flat: every item's first element, then every second, and so on.
    z = tl.reshape(tl.trans(z), BLOCK)
    first = tl.where(item < items, 4 * along - (origin & 3).to(tl.int32), -4)
    k = _repeat(first) + tl.arange(0, BLOCK) // N
    mask = (k >= 0) & (k < run_size)
    scale, shift = tl.broadcast_to(rounded[0], BLOCK), tl.broadcast_to(rounded[1], BLOCK)
    if OP.scales:  # noqa: SIM102
        if scales != 0:
            scale *= tl.load(scales.to(table.dtype) + (_repeat(at_scale) + k * run_scale), mask)
    given = shifts.to(tl.pointer_type(SHIFT)) + (_repeat(at_shift) + k * run_shift)
    if OP.input:
        shift = tl.load(given, mask)
    elif OP.shifts:  # noqa: SIM102
        if shifts != 0:
            shift = tl.load(given, mask)
    if OP.check is not None:
        OP.check(scale, shift, c, mask)
    at = _repeat(at_out) + k * run_out
    out = address.to(tl.pointer_type(DTYPE))
    if OP.reads_output and OP.input:
        shift = tl.fma(scale, shift.to(tl.float32), tl.load(out + at, mask).to(tl.float32))
    elif OP.reads_output:
        shift = tl.load(out + at, mask)
    result = _result(z, scale, shift, c, OP, DTYPE)
    at = tl.where(mask, at, -1)
    if run == 0:  # An item's own elements are the neighbours in memory, so threads swap them.
        at, result = _by_item(at), _by_item(result)
    tl.store(out + at, result, at >= 0)


@triton.jit
def fastnoise_variates(
    table,
    key,
    constants,
    exact,
    view,
    shape,
    SCALE: tl.constexpr,
    SHIFT: tl.constexpr,
    OP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
):
    """For variates.py. It takes the same arguments as the strided kernel, and the same items."""
    address, start, scales, shifts = view
    items, _, _, run_size, run_out, run_scale, run_shift, _ = shape
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    along, at_out, at_position, at_key, at_scale, at_shift = _locate(element // 4, shape)
    k = 4 * along + element % 4
    mask = (element // 4 < items) & (k < run_size)
    seed, stream, offset = _read_key(key, at_key, OP)
    c, position = _floats(constants, table), offset + start + at_position + k
    a, b = tl.broadcast_to(c[0], BLOCK), tl.broadcast_to(c[1], BLOCK)
    if OP.scales:
        a = tl.load(scales.to(tl.pointer_type(SCALE)) + at_scale + k * run_scale, mask).to(a.dtype)
    if OP.shifts:
        b = tl.load(shifts.to(tl.pointer_type(SHIFT)) + at_shift + k * run_shift, mask).to(b.dtype)
    if OP.check is not None:
        OP.check(a, b, c, mask)
    result = tl.full([BLOCK], float("nan"), tl.float64 if DTYPE.is_fp64() else a.dtype)
    pending, attempt = mask, 0
    if OP.search is not None:
        found, is_searched = OP.search(_blocks(position, seed, stream, 0, OP)[0], a, b, c, mask)
        result, pending = tl.where(is_searched, found, result), pending & ~is_searched
    while (attempt < OP.attempts) & (tl.max(pending.to(tl.int32)) > 0):
        value, accepted = OP.attempt(_blocks(position, seed, stream, attempt, OP), a, b, table, c)
        result = tl.where(pending & accepted, value, result)
        pending, attempt = tl.where(accepted, False, pending), attempt + 1
    if DTYPE.primitive_bitwidth == 16:
        result = result.to(tl.float32)
    tl.store(
        address.to(tl.pointer_type(DTYPE)) + at_out + k * run_out, _narrow(result, DTYPE), mask
    )


@triton.jit
def _blocks(position, seed, stream, attempt, OP: tl.constexpr):
    """Both of an attempt's. The compiler drops one that is not read."""
    stream ^= tl.cast(2 * attempt + 1, tl.uint64) * OP.salt ^ OP.salt
    low, high = position.to(tl.uint32), (position >> 32).to(tl.uint32)
    return philox(low, high, seed, stream), philox(low, high | 1 << 31, seed, stream)


@triton.jit
def _locate(item, shape):
    """Each item's block along its run, and then where that run starts, as in a Dim."""
    _, ndim, run, _, _, _, _, dims = shape
    rest, along = item.to(tl.uint32), tl.zeros(item.shape, tl.int32)
    at_out = tl.zeros(item.shape, tl.int64)
    at_position, at_key, at_scale, at_shift = at_out, at_out, at_out, at_out
    for d in tl.static_range(len(dims)):
        if d < ndim:
            size, multiplier, bits, out, position, row, scale, shift = dims[d]
            quotient = (tl.umulhi(rest, multiplier) + rest) >> bits
            index = rest - quotient * size
            rest = quotient
            along = tl.where(d == run, index.to(tl.int32), along)
            at_out += index * out
            at_position += index * position
            at_key += index * row
            at_scale += index * scale
            at_shift += index * shift
    return along, at_out, at_position, at_key, at_scale, at_shift


@triton.jit
def _read_key(key, row, OP: tl.constexpr):
    """From memory if there is an address, else from the arguments."""
    seed, stream, offset, keys = key
    stored = keys.to(tl.pointer_type(tl.int64)) + 3 * row
    seed = tl.load(stored, keys != 0, seed.to(tl.int64)).to(tl.uint64)
    stream = tl.load(stored + 1, keys != 0, stream.to(tl.int64)).to(tl.uint64) ^ OP.salt
    return seed, stream, tl.load(stored + 2, keys != 0, offset.to(tl.int64))


@triton.jit
def _floats(patterns, table):
    return [pattern.to(table.dtype.element_ty, bitcast=True) for pattern in patterns]


@triton.jit
def _values(low, high, seed, stream, table, c, OP: tl.constexpr):
    """The unscaled values of N blocks, with shape [N, 4]."""
    WIDE: tl.constexpr = table.dtype.element_ty.is_fp64()  # As it is for every 8-byte integer.
    w, extra = words(low, high, seed, stream, OP.kind, OP.words > 1 if OP.words else WIDE)
    N: tl.constexpr = low.shape[0]
    w, extra = _stack(w), _stack(extra)
    if OP.words == 3 and WIDE:
        if c[1] >> 32 != 0:
            z = OP.wide(w, extra, _stack(philox(low, high | 1 << 29, seed, stream)), c)
        else:
            z = OP.unscaled(w, extra, table, c)
    else:
        z = OP.unscaled(w, extra, table, c)
    return tl.trans(tl.reshape(z, 4, N))


@triton.jit
def _stack(x):
    """Four tensors, end to end."""
    joined = tl.join(tl.join(x[0], x[1]), tl.join(x[2], x[3]))
    return tl.reshape(tl.permute(joined, 2, 1, 0), 4 * x[0].shape[0])


@triton.jit
def _repeat(x):
    return _stack((x, x, x, x))


@triton.jit
def _by_item(x):
    """From every item's first element, then every second and so on, to item after item."""
    return tl.reshape(tl.trans(tl.reshape(x, 4, x.shape[0] // 4)), x.shape[0])


@triton.jit
def _result(z, scale, shift, c, OP: tl.constexpr, DTYPE: tl.constexpr):
    if shift.dtype.primitive_bitwidth == 16:
        shift = shift.to(tl.float32)
    return _narrow(OP.finish(z, scale, shift, c), DTYPE)


@triton.jit
def _narrow(result, DTYPE: tl.constexpr):
    if DTYPE.is_fp16():
        # For AMD, the compiler would fold an fma or a product and this conversion into one
        # instruction that rounds once. The grid has one dimension, so this is an xor with a 0 that
        # it cannot see.
        bits = result.to(tl.int32, bitcast=True) ^ tl.program_id(1)
        result = bits.to(tl.float32, bitcast=True)
    return result.to(DTYPE)
