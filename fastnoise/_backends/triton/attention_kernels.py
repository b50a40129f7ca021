"""Flash attention that draws fastnoise's dropout mask inside. Backward takes two kernels.

A tensor of heads is (pointer, batch stride, head stride, row stride), and so is a mask. Strides
count groups of 16 bytes, which tells the compiler that rows are aligned.
`sizes` is (query heads, query heads for each key head, L, S). `numbers` is (scale, the scale of a
kept score, the last word that keeps). `key` is (seed, stream, offset, table, 1 if the table has a
key for each of the batch, and then the strides of the batch, the heads and the queries in the
stream). `sums` has two numbers for each query: log2 of the sum of its weights, and its greatest
score, whose weight is 1. They stay apart, since a large score would swallow the logarithm. C holds
what is fixed when a kernel is compiled: see attention.py.

Every kernel holds its scores as [queries, keys], because only then can four share a Philox block.
"""

# Triton reads the annotations of a jitted function, so they cannot be Python's types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from .stream import philox

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def fastnoise_attention(q, k, v, mask, out, sums, sizes, numbers, key, C: tl.constexpr):
    """A program takes a tile of one head's queries through all the keys."""
    batch, head, first = _query_tile(sizes, C)
    queries = _load_queries(_head(q, batch, head), first, sizes, C.width, C)
    place = _head(k, batch, head // sizes[1]), _head(v, batch, head // sizes[1])
    tile = _head(mask, batch, head), _noise(key, batch, head, C), sizes, numbers
    top = tl.full([C.queries], -INFINITY, tl.float32)
    state = top, tl.zeros_like(top), tl.full([C.queries, _padded(C.value_width)], 0, tl.float32)
    whole, end = _key_range(first, sizes, C)
    for start in range(0, whole, C.keys):
        state = _attend(state, queries, place, tile, first, start, False, C)
    for start in tl.range(whole, end, C.keys, num_stages=1):
        state = _attend(state, queries, place, tile, first, start, True, C)

    top, total, mixed = state
    mixed *= tl.where(total == 0, 0.0, numbers[1] / total)[:, None]
    _store(_head(out, batch, head), first, tl.arange(0, C.queries), sizes[2], mixed, C.value_width)
    at, inside = _row_index(batch, head, first, sizes, C)
    tl.store(sums + 2 * at, tl.where(total == 0, INFINITY, tl.log2(total)), inside)
    tl.store(sums + 2 * at + 1, _finite(top), inside)


@triton.jit
def _attend(state, queries, place, tile, first, start, EDGE: tl.constexpr, C: tl.constexpr):
    """Adds a tile of keys to the running softmax. At an EDGE some of them do not count."""
    top, total, mixed = state
    _, _, sizes, numbers = tile
    keys = _load_keys(place[0], start, sizes, C.width, EDGE, C)
    scores = _scores(queries, keys, tile, first, start, EDGE, C)
    new_top = tl.maximum(top, tl.max(scores, 1))
    base, factor = _finite(new_top), _log2_factor(numbers, C)
    # Subtracting comes first. A difference of two products would become an fma, which rounds only
    # one of them, and for a large score that rounding error alone overflows exp2.
    weights = tl.exp2((scores - base[:, None]) * factor)
    shrink = tl.exp2((top - base) * factor)
    total = total * shrink + tl.sum(weights, 1)
    # With a constant 0, LLVM would narrow the weights first, and then have to unpack each pair.
    weights = tl.where(_kept(tile, first, start, C), weights, numbers[1] * 0.0)
    values = _load_keys(place[1], start, sizes, C.value_width, EDGE, C)
    return new_top, total, tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None])


@triton.jit
def fastnoise_attention_queries(
    q, k, v, mask, out, grad, dq, sums, deltas, sizes, numbers, key, C: tl.constexpr
):
    """As forward. It also leaves each row's product of the output and its gradient in `deltas`.

    Both backward kernels apply the scale of a kept score last, so it is divided out of `deltas`.
    """
    batch, head, first = _query_tile(sizes, C)
    queries = _load_queries(_head(q, batch, head), first, sizes, C.width, C)
    grads = _load_queries(_head(grad, batch, head), first, sizes, C.value_width, C)
    outputs = _load_queries(_head(out, batch, head), first, sizes, C.value_width, C)
    delta = tl.sum(grads.to(tl.float32) * outputs.to(tl.float32), 1)
    delta = tl.where(numbers[1] == 0, 0.0, delta / numbers[1])
    at, inside = _row_index(batch, head, first, sizes, C)
    tl.store(deltas + at, delta, inside)
    rows = queries, grads, _load_sums(sums, at, inside), delta
    place = _head(k, batch, head // sizes[1]), _head(v, batch, head // sizes[1])
    tile = _head(mask, batch, head), _noise(key, batch, head, C), sizes, numbers
    total = tl.zeros(queries.shape, tl.float32)
    whole, end = _key_range(first, sizes, C)
    for start in range(0, whole, C.keys):
        total = _add_query_gradient(total, rows, place, tile, first, start, False, C)
    # This loop is short, and what was hoisted out of it would spill registers.
    for start in tl.range(whole, end, C.keys, num_stages=1, disable_licm=True):
        total = _add_query_gradient(total, rows, place, tile, first, start, True, C)
    total *= numbers[0] * numbers[1]
    _store(_head(dq, batch, head), first, tl.arange(0, C.queries), sizes[2], total, C.width)


@triton.jit
def _add_query_gradient(
    total, rows, place, tile, first, start, EDGE: tl.constexpr, C: tl.constexpr
):
    keys = _load_keys(place[0], start, tile[2], C.width, EDGE, C)
    values = _load_keys(place[1], start, tile[2], C.value_width, EDGE, C)
    _, of_scores = _tile_gradients(rows, keys, values, tile, first, start, EDGE, C)
    return tl.dot(of_scores, keys, total)


@triton.jit
def fastnoise_attention_keys(
    q, k, v, mask, grad, dk, dv, sums, deltas, sizes, numbers, key, C: tl.constexpr
):
    """A program takes a tile of one head's keys through all the queries that see them."""
    heads, group, length, key_length = sizes
    tiles, key_heads = tl.cdiv(key_length, C.keys), heads // group
    index, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * C.keys
    batch, key_head = index // key_heads, index % key_heads
    keys = _load_keys(_head(k, batch, key_head), start, sizes, C.width, True, C)
    values = _load_keys(_head(v, batch, key_head), start, sizes, C.value_width, True, C)
    of_keys, of_values = tl.zeros(keys.shape, tl.float32), tl.zeros(values.shape, tl.float32)
    # With large tiles, the addresses that were hoisted out of the inner loop would spill registers.
    LARGE: tl.constexpr = C.queries * C.keys >= 64 * 64
    for head in range(key_head * group, (key_head + 1) * group):
        tile = _head(mask, batch, head), _noise(key, batch, head, C), sizes, numbers
        for first in tl.range(start if C.causal else 0, length, C.queries, disable_licm=LARGE):
            queries = _load_queries(_head(q, batch, head), first, sizes, C.width, C)
            grads = _load_queries(_head(grad, batch, head), first, sizes, C.value_width, C)
            at, inside = _row_index(batch, head, first, sizes, C)
            delta = tl.load(deltas + at, inside, 0.0)
            rows = queries, grads, _load_sums(sums, at, inside), delta
            # Keys past the end need no care here: they spoil only their own gradients.
            kept, of_scores = _tile_gradients(rows, keys, values, tile, first, start, C.causal, C)
            of_keys = tl.dot(of_scores.T, queries, of_keys)
            of_values = tl.dot(kept.T, grads, of_values)
    of_keys, of_values = of_keys * (numbers[0] * numbers[1]), of_values * numbers[1]
    _store(_head(dk, batch, key_head), start, _columns(C), key_length, of_keys, C.width)
    _store(_head(dv, batch, key_head), start, _columns(C), key_length, of_values, C.value_width)


@triton.jit
def _tile_gradients(rows, keys, values, tile, first, start, EDGE: tl.constexpr, C: tl.constexpr):
    """The kept probabilities and the gradients of the scaled scores, without dropout's scale."""
    queries, grads, sums, delta = rows
    log, top = sums
    numbers = tile[3]
    scores = _scores(queries, keys, tile, first, start, EDGE, C)
    # The minimum keeps a weight finite if its score is rounded higher than in forward. It also
    # drops the NaN that an infinite key gives with the zeros of a query past the end.
    below_top = tl.minimum(scores - top[:, None], 0.0)
    weights = tl.exp2(below_top * _log2_factor(numbers, C) - log[:, None])
    kept = tl.where(_kept(tile, first, start, C), weights, 0.0)
    of_scores = kept * tl.dot(grads, values.T) - weights * delta[:, None]
    return kept.to(keys.dtype), of_scores.to(keys.dtype)


@triton.jit
def _scores(queries, keys, tile, first, start, EDGE: tl.constexpr, C: tl.constexpr):
    """They are scaled only if there is an additive mask."""
    mask, _, sizes, numbers = tile
    scores = tl.dot(queries, keys.T)
    if C.additive:
        scores = tl.fma(scores, numbers[0], _load_mask(mask, first, start, sizes, C).to(tl.float32))
    elif C.masked:
        scores = tl.where(_load_mask(mask, first, start, sizes, C) != 0, scores, -INFINITY)
    if EDGE:
        last = sizes[3] - 1
        if C.causal:
            last = tl.minimum(first + tl.arange(0, C.queries), last)[:, None]
        run, within = _runs(C)  # `within` compiles to constants, so it takes no registers.
        scores = tl.where(within[None, :] <= last - start - run[None, :], scores, -INFINITY)
    return scores


@triton.jit
def _log2_factor(numbers, C: tl.constexpr):
    """Turns a difference of `_scores` into log2 of the ratio of their weights."""
    return LOG2_E if C.additive else numbers[0] * LOG2_E


@triton.jit
def _runs(C: tl.constexpr):
    """For each column of a tile: the first key of its thread's run, and its own place in that run.

    On NVIDIA, thread c of four holds columns 2c and 2c + 1 in every eight of a product. They are
    given a quarter of the tile's keys, in one run. Neighbours share Philox blocks, which the
    compiler then computes only once. On AMD a thread holds four neighbouring columns as it is.
    """
    columns = tl.arange(0, C.keys)
    if C.permutes:
        return (columns >> 1 & 3) * (C.keys // 4), columns >> 3 << 1 | columns & 1
    else:
        return columns >> 2 << 2, columns & 3


@triton.jit
def _columns(C: tl.constexpr):
    """The key of each column of a tile."""
    run, within = _runs(C)
    return run + within


@triton.jit
def _noise(key, batch, head, C: tl.constexpr):
    """The seed, the stream, the position of a head's first score, and the stride of its rows."""
    seed, stream, offset, table, by_row, batch_stride, head_stride, row_stride = key
    stored = table.to(tl.pointer_type(tl.int64)) + 3 * by_row * batch.to(tl.int64)
    seed = tl.load(stored, table != 0, seed.to(tl.int64)).to(tl.uint64)
    stream = tl.load(stored + 1, table != 0, stream.to(tl.int64)).to(tl.uint64) ^ C.salt
    offset = tl.load(stored + 2, table != 0, offset.to(tl.int64))
    return seed, stream, offset + batch * batch_stride + head * head_stride, row_stride


@triton.jit
def _kept(tile, first, start, C: tl.constexpr):
    _, key, _, numbers = tile
    seed, stream, origin, row_stride = key
    position = origin + (first + tl.arange(0, C.queries)).to(tl.int64) * row_stride + start
    run, within = _runs(C)
    block = (position >> 2)[:, None] + (run >> 2)[None, :] + (within >> 2)[None, :]
    words = _words(block, seed, stream)
    if not C.whole_blocks:
        # A row starts anywhere in a block, so four neighbours may lie in two. The second is also
        # the first of the next four, and so a whole run costs only one block more.
        phase = position.to(tl.int32)[:, None]
        words = _skip(_skip(words + _words(block + 1, seed, stream), phase, 1), phase, 2)
    return _skip(_skip(words, within[None, :], 1), within[None, :], 2)[0] <= numbers[2]


@triton.jit
def _skip(words, count, BIT: tl.constexpr):
    """All but BIT of the words: the later ones where `count` has that bit, else the earlier."""
    rest = ()
    for i in tl.static_range(len(words) - BIT):
        rest += (tl.where(count & BIT != 0, words[i + BIT], words[i]),)  # type: ignore[assignment]
    return rest


@triton.jit
def _words(block, seed, stream):
    return philox(block.to(tl.uint32), (block >> 32).to(tl.uint32), seed, stream)


@triton.jit
def _query_tile(sizes, C: tl.constexpr):
    """This program's batch, head and first query. Under a causal mask the longest come first."""
    tiles = tl.cdiv(sizes[2], C.queries)
    index = tl.program_id(0) // tiles
    return index // sizes[0], index % sizes[0], (tiles - 1 - tl.program_id(0) % tiles) * C.queries


@triton.jit
def _key_range(first, sizes, C: tl.constexpr):
    """Where the tiles end that all of these queries see whole, and where all their keys end."""
    if C.causal:
        whole, end = tl.minimum(first + 1, sizes[3]), tl.minimum(first + C.queries, sizes[3])
    else:
        whole, end = sizes[3], sizes[3]
    return whole // C.keys * C.keys, end


@triton.jit
def _finite(top):
    """A row whose scores are all -inf gets weights of 0, as in torch, and not NaN."""
    return tl.where(top == -INFINITY, 0.0, top)


@triton.jit
def _row_index(batch, head, first, sizes, C: tl.constexpr):
    """A tile's places in an array with an element for each query, and which of them exist."""
    rows = first + tl.arange(0, C.queries)
    return (batch.to(tl.int64) * sizes[0] + head) * sizes[2] + rows, rows < sizes[2]


@triton.jit
def _load_sums(sums, at, inside):
    """Those of a row past the end make its probabilities 0."""
    return tl.load(sums + 2 * at, inside, INFINITY), tl.load(sums + 2 * at + 1, inside, 0.0)


@triton.constexpr_function
def _padded(width):
    return max(triton.next_power_of_2(width), 16)


@triton.jit
def _head(tensor, batch, head):
    """Its first row, and its row stride in elements."""
    GROUP: tl.constexpr = 128 // tensor[0].dtype.element_ty.primitive_bitwidth
    first = tensor[0] + (batch * tensor[1] + head * tensor[2]) * GROUP
    return first, tensor[3].to(tl.int32) * GROUP


@triton.jit
def _pointers(head, first, rows, across):
    """Within a tile 32 bits suffice, which saves registers."""
    return head[0] + tl.cast(first, tl.int64) * head[1] + (rows[:, None] * head[1] + across)


@triton.jit
def _load_queries(head, first, sizes, WIDTH: tl.constexpr, C: tl.constexpr):
    rows, across = tl.arange(0, C.queries), tl.arange(0, _padded(WIDTH))[None, :]
    inside = (rows < sizes[2] - first)[:, None] & (across < WIDTH)
    return tl.load(_pointers(head, first, rows, across), inside, 0.0)


@triton.jit
def _load_keys(head, start, sizes, WIDTH: tl.constexpr, EDGE: tl.constexpr, C: tl.constexpr):
    rows, across = _columns(C), tl.arange(0, _padded(WIDTH))[None, :]
    inside = across < WIDTH
    if EDGE:
        inside &= (rows < sizes[3] - start)[:, None]
    return tl.load(_pointers(head, start, rows, across), inside, 0.0)


@triton.jit
def _load_mask(mask, first, start, sizes, C: tl.constexpr):
    """Its rows are padded to a multiple of 16 elements."""
    rows, across = tl.arange(0, C.queries), tl.arange(0, C.keys)[None, :]
    inside = (rows < sizes[2] - first)[:, None] & (across < tl.cdiv(sizes[3] - start, 16) * 16)
    given = tl.load(_pointers((mask[0] + start, mask[1]), first, rows, across), inside, 0)
    if C.permutes:  # Into the order of `_columns`.
        given = given.reshape(C.queries, 4, C.keys // 8, 2).permute(0, 2, 1, 3)
    return given.reshape(C.queries, C.keys)


@triton.jit
def _store(head, first, rows, count, values, WIDTH: tl.constexpr):
    across = tl.arange(0, values.shape[1])[None, :]
    at = _pointers(head, first, rows, across)
    tl.store(at, values.to(at.dtype.element_ty), (rows < count - first)[:, None] & (across < WIDTH))
