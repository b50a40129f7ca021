"""The Triton kernels for noise. __init__.py gives their arguments' types and values.

Triton deals the elements of a flat tensor out to threads in turn. The kernels order their work to
suit that, so that a reshape is free and a warp writes neighbouring elements. That is for speed
alone: the values are right in any layout.
"""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from ..job import CODES, TRAITS
from .stream import philox, words

LINE = tl.constexpr(128)  # Tiles start on a cache line, in bytes.
_ROUNDING_SALT = tl.constexpr(TRAITS[CODES["round"]].salt)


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
    c = _constants(constants, exact, table, OP)

    # Tiles begin on a Philox block, at or just before a cache line.
    lead = (address % LINE // SIZE).to(tl.int64)
    lag = (offset + start - lead) & 3
    begin = (program - first_program).to(tl.int64) * tiles * BLOCK - lead - lag
    block = (offset + start + begin) >> 2
    base = address.to(tl.pointer_type(DTYPE)) + begin
    source = (address + to_input).to(base.dtype) + begin if OP.inputs else base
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
        loaded = None
        if OP.reads_output or OP.inputs:
            loaded = tl.load(tl.multiple_of(source + i, 16) + tl.arange(0, BLOCK))
        tl.store(out, _dense_result(tl.reshape(z, BLOCK), loaded, c, OP, DTYPE))

    # Any elements, with narrow stores.
    for i in tl.range(whole, end, 4 * THREADS):
        blocks = block + i // 4 + tl.arange(0, THREADS)
        z = _values(blocks.to(tl.uint32), (blocks >> 32).to(tl.uint32), seed, stream, table, c, OP)
        k = i + tl.arange(0, 4 * THREADS)
        mask = (k >= skip) & (k < end)
        loaded = tl.load(source + k, mask) if OP.reads_output or OP.inputs else None
        tl.store(base + k, _dense_result(tl.reshape(z, 4 * THREADS), loaded, c, OP, DTYPE), mask)


@triton.jit
def fastnoise_strided(
    table,
    key,
    constants,
    exact,
    view,
    shape,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    OP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
):
    """Any view. An item is one Philox block: four neighbours along dimension `run`.

    FIRST and SECOND are the dtypes of the operands, or None.
    """
    address, start, first_address, second_address = view
    items, _, run, run_size, run_out, run_first, run_second, _ = shape
    N: tl.constexpr = BLOCK // 4
    item = tl.program_id(0) * N + tl.arange(0, N)
    along, at_out, at_position, at_key, at_first, at_second = _locate(item, shape)

    seed, stream, offset = _read_key(key, at_key, OP)
    c = _constants(constants, exact, table, OP)
    origin = offset + start + at_position
    block = (origin >> 2) + along
    low, high = block.to(tl.uint32), (block >> 32).to(tl.uint32)
    if OP.sums:
        z = _totals(low, high, seed, stream, table, c, OP)
    else:
        z = _values(low, high, seed, stream, table, c, OP)

    # From here on tensors are flat: every item's first element, then every second, and so on.
    z = tl.reshape(tl.trans(z), BLOCK)
    begin = tl.where(item < items, 4 * along - (origin & 3).to(tl.int32), -4)
    k = _repeat(begin) + tl.arange(0, BLOCK) // N
    mask = (k >= 0) & (k < run_size)
    if OP.is_normal:
        scale, shift = [tl.broadcast_to(each, BLOCK) for each in c[OP.integers :][:2]]
        if first_address != 0:
            scale *= _load(first_address, _repeat(at_first) + k * run_first, mask, FIRST)
        if not OP.reads_output:  # noqa: SIM102
            if second_address != 0:
                shift = _load(second_address, _repeat(at_second) + k * run_second, mask, SECOND)
    if OP.inputs:
        input = _load(first_address, _repeat(at_first) + k * run_first, mask, FIRST)
        if OP.check is not None:
            OP.check(c, mask, input)
    at, out = _repeat(at_out) + k * run_out, address.to(tl.pointer_type(DTYPE))
    if OP.reads_output:
        old = _widened(tl.load(out + at, mask))
    if OP.is_normal:
        result = OP.finish(z, c, scale, old if OP.reads_output else shift)
    elif OP.reads_output:
        result = OP.finish(z, c, input, old)
    elif OP.inputs:
        result = OP.finish(z, c, input)
    else:
        result = OP.finish(z, c)
    if OP.round is not None and DTYPE.primitive_bitwidth == 16:
        if not OP.sums:
            result = OP.round(z, result, DTYPE)
        elif c[5] != 0:  # kRounds
            w = philox(low, high, _term(c[0], 0)[0], stream ^ _ROUNDING_SALT)
            result = OP.round(_stack(w), result, DTYPE)
    result = _narrow(result, DTYPE)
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
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    OP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    THREADS: tl.constexpr,
):
    """For variates.py. It takes the same arguments as the strided kernel, and the same items."""
    address, start, first_address, second_address = view
    items, _, _, run_size, run_out, run_first, run_second, _ = shape
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    along, at_out, at_position, at_key, at_first, at_second = _locate(element // 4, shape)
    k = 4 * along + element % 4
    mask = (element // 4 < items) & (k < run_size)
    seed, stream, offset = _read_key(key, at_key, OP)
    c, position = _constants(constants, exact, table, OP), offset + start + at_position + k
    REAL: tl.constexpr = table.dtype.element_ty
    first, second = None, None
    if OP.inputs > 0:
        first = _load(first_address, at_first + k * run_first, mask, FIRST).to(REAL)
    if OP.inputs > 1:
        second = _load(second_address, at_second + k * run_second, mask, SECOND).to(REAL)
    inputs = (first, second)[: OP.inputs]
    if OP.check is not None:
        OP.check(c, mask, *inputs)
    result = tl.full([BLOCK], float("nan"), tl.float64 if DTYPE.is_fp64() else REAL)
    pending, attempt = mask, 0
    if OP.search is not None:
        found, is_searched = OP.search(_blocks(position, seed, stream, 0, OP)[0], c, mask, *inputs)
        result, pending = tl.where(is_searched, found, result), pending & ~is_searched
    while (attempt < OP.attempts) & (tl.max(pending.to(tl.int32)) > 0):
        blocks = _blocks(position, seed, stream, attempt, OP)
        value, accepted = OP.attempt(blocks, table, c, *inputs)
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
    at_position, at_key, at_first, at_second = at_out, at_out, at_out, at_out
    for d in tl.static_range(len(dims)):
        if d < ndim:
            size, multiplier, bits, out, position, row, first, second = dims[d]
            quotient = (tl.umulhi(rest, multiplier) + rest) >> bits
            index = rest - quotient * size
            rest = quotient
            along = tl.where(d == run, index.to(tl.int32), along)
            at_out += index * out
            at_position += index * position
            at_key += index * row
            at_first += index * first
            at_second += index * second
    return along, at_out, at_position, at_key, at_first, at_second


@triton.jit
def _read_key(key, row, OP: tl.constexpr):
    """From memory if there is an address, else from the arguments."""
    seed, stream, offset, keys = key
    stored = keys.to(tl.pointer_type(tl.int64)) + 3 * row
    seed = tl.load(stored, keys != 0, seed.to(tl.int64)).to(tl.uint64)
    stream = tl.load(stored + 1, keys != 0, stream.to(tl.int64)).to(tl.uint64) ^ OP.salt
    return seed, stream, tl.load(stored + 2, keys != 0, offset.to(tl.int64))


@triton.jit
def _constants(patterns, exact, table, OP: tl.constexpr):
    """As in the Job: the exact constants, and then the rounded ones."""
    rounded = [pattern.to(table.dtype.element_ty, bitcast=True) for pattern in patterns]
    if OP.has_terms:  # As `with_stored_scale` in csrc/ops/sums.h.
        scale = rounded[0]
        if exact[0] != 0:
            factor = tl.where(rounded[2] != 0, tl.full([], 0.7071067811865476, tl.float64), 1)
            scale = (_term(exact[0], 0)[1] * factor).to(scale.dtype)
        rounded = [scale] + rounded[1:]  # noqa: RUF005
    return exact[: OP.integers] + rounded


@triton.jit
def _term(terms, row):
    """The seed and the float64 in a row of the table of terms at this address."""
    at = terms + 16 * row
    low = at.to(tl.pointer_type(tl.uint32))  # In halves, or Philox gets 64-bit multiplications.
    seed = tl.load(low + 1).to(tl.uint64) << 32 | tl.load(low)
    return seed, tl.load(at.to(tl.pointer_type(tl.float64)) + 1)


@triton.jit
def _totals(low, high, seed, stream, table, c, OP: tl.constexpr):
    """As `_values`, for a sum. With no terms they are the values of the draw's own seed."""
    terms, count = c[:2]
    if count == 0:
        total = _values(low, high, seed, stream, table, c, OP)
    else:
        total = tl.zeros([low.shape[0], 4], table.dtype.element_ty)
        for k in range(count.to(tl.int32)):
            own, alpha = _term(terms, k + 1)
            z = _values(low, high, own, stream, table, c, OP)
            total = tl.fma(alpha.to(z.dtype), z, total)
    return total


@triton.jit
def _load(address, index, mask, TYPE: tl.constexpr):
    return _widened(tl.load(address.to(tl.pointer_type(TYPE)) + index, mask))


@triton.jit
def _widened(x):
    if x.dtype.primitive_bitwidth == 16:
        x = x.to(tl.float32)
    return x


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
def _dense_result(z, loaded, c, OP: tl.constexpr, DTYPE: tl.constexpr):
    """`loaded` holds the elements' inputs, or their old values, or is None."""
    if OP.is_normal:
        result = OP.finish(z, c, c[0], _widened(loaded) if OP.reads_output else c[1])
    elif OP.inputs:
        result = OP.finish(z, c, _widened(loaded))
    else:
        result = OP.finish(z, c)
    return _narrow(result, DTYPE)


@triton.jit
def _narrow(result, DTYPE: tl.constexpr):
    if DTYPE.is_fp16():
        # For AMD, the compiler would fold an fma or a product and this conversion into one
        # instruction that rounds once. The grid has one dimension, so this is an xor with a 0 that
        # it cannot see.
        bits = result.to(tl.int32, bitcast=True) ^ tl.program_id(1)
        result = bits.to(tl.float32, bitcast=True)
    return result.to(DTYPE)
