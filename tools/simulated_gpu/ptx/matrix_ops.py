"""Products of 16-bit matrices, and the asynchronous copies that feed them.

The layouts are those of "Matrix Fragments" and "Shared Memory Matrix Layout" in the PTX ISA.
"""

import numpy as np

from .decoding import elements, opcode
from .errors import PtxError, SyncError
from .execution import WARP
from .floats import widen
from .memory_ops import gather, scatter
from .parser import parse_number


@opcode("fence.proxy.async(?:.shared::cta)?|wgmma.fence.sync.aligned")
def _fence(operands):
    return lambda threads: None


def _queue(threads, kind: str):
    return threads.products if kind == "wgmma" else threads.copies


@opcode("(cp.async).commit_group")
@opcode("(wgmma).commit_group.sync.aligned")
def _commit(operands, kind):
    return lambda threads: _queue(threads, kind).commit(threads.mask)


@opcode("(cp.async).wait_group")
@opcode("(wgmma).wait_group.sync.aligned")
def _wait(operands, kind):
    groups_left = parse_number(*operands.expect(1))
    return lambda threads: _queue(threads, kind).wait(threads.mask, groups_left)


@opcode("cp.async.c[ag].shared.global")
def _copy(operands):
    """With a fourth operand of 0 it reads nothing, and writes zeros."""
    destination, source, size, *given = operands.texts
    to, origin, width = operands.address(destination), operands.address(source), int(size, 0)
    read_size = operands.reader(given[0] if given else size, "u32")

    def run(threads):
        who, sizes = np.flatnonzero(threads.mask), threads.spread(read_size(threads))
        if not np.isin(sizes[who], (0, width)).all():
            raise PtxError("a copy of only some of its bytes is not modelled")
        rows, reading = np.zeros(threads.count, f"V{width}"), who[sizes[who] != 0]
        rows[reading] = gather(
            threads, "global", reading, threads.spread(origin(threads))[reading], width
        )
        addresses = threads.spread(to(threads))[who]
        scatter(threads, "shared", who, addresses, rows[who])
        release = threads.spaces["shared"].reserve_for_copy(who, addresses, width)
        threads.copies.start(threads.mask, release)

    return run


def _leaders(threads):
    """The first thread of each warp that takes part."""
    by_warp = threads.mask.reshape(-1, WARP)
    if (by_warp.any(axis=1) != by_warp.all(axis=1)).any():
        raise SyncError("a matrix product needs all 32 threads of a warp")
    return np.flatnonzero(by_warp[:, 0]) * WARP


def _floats(bits, kind: str):
    return widen(bits.view(np.uint16 if kind == "bf16" else np.float16), kind)


def _registers(operands, names: str, kind: str):
    """Reads them as [warp, lane // 4, lane % 4, register]."""
    readers = [operands.reader(name, kind) for name in elements(names)]

    def read(threads):
        held = np.stack([threads.spread(each(threads))[threads.mask] for each in readers], axis=1)
        return held.reshape(-1, 8, 4, len(readers))

    return read


def _left(held, kind: str):
    """Each warp's 16 rows of 16, from four registers of two elements."""
    halves = _floats(held, kind).reshape(-1, 8, 4, 2, 2, 2)
    return halves.transpose(0, 4, 1, 3, 2, 5).reshape(-1, 16, 16)


def _accumulate(operands, destination: str, addend: str):
    """Writes a product of shape [warp, 16, columns], plus the addend where `adds`."""
    read = _registers(operands, addend, "f32")
    writers = [operands.writer(name, "f32") for name in elements(destination)]

    def run(threads, product, adds=True):
        held = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5)
        totals = np.zeros((len(writers), threads.count), np.float32)
        old = np.where(adds, read(threads).reshape(-1, len(writers)).T, 0)
        totals[:, threads.mask] = held.reshape(-1, len(writers)).T + old
        for write, total in zip(writers, totals, strict=True):
            write(threads, total)

    return run


@opcode(r"mma.sync.aligned.m16n8k16.row.col.f32.(b?f16).\1.f32")
def _warp_product(operands, kind):
    destination, a, b, c = operands.expect(4)
    read_a, read_b = _registers(operands, a, "b32"), _registers(operands, b, "b32")
    accumulate = _accumulate(operands, destination, c)

    def run(threads):
        _leaders(threads)
        right = _floats(read_b(threads), kind).reshape(-1, 8, 4, 2, 2).transpose(0, 3, 2, 4, 1)
        accumulate(threads, _left(read_a(threads), kind) @ right.reshape(-1, 16, 8))

    return run


def _shared(threads, descriptors, first, count: int, transposed: bool, kind: str):
    """For each warp, `count` rows of 16 from row `first` of the matrix that it describes.

    Their memory stays reserved until the product is waited for.
    """
    who = _leaders(threads)
    described = threads.spread(descriptors)[who, None, None]
    start, leading, stride = ((described >> at & 0x3FFF).astype(int) * 16 for at in (0, 16, 32))
    if (described >> 49 & 7).any() or not (described >> 62).all():
        raise PtxError("only swizzled matrices with no base offset are modelled")
    swizzle = 256 >> (described >> 62).astype(int)  # In bytes.
    # Each load takes 8 elements: along the row, or if `transposed` down the rows.
    row = np.reshape(first, (-1, 1, 1)) + np.arange(0, count, 8 if transposed else 1)[:, None]
    k = np.arange(0, 16, 1 if transposed else 8)
    if transposed:
        at = 2 * row % swizzle + 2 * row // swizzle * leading + k % 8 * swizzle + k // 8 * stride
    else:
        at = row % 8 * swizzle + row // 8 * stride + 2 * k
    at = start + at
    at ^= (at >> 7) % (swizzle // 16) << 4
    accesses = who.repeat(2 * count), at.ravel().astype(np.uint64)
    values = _floats(gather(threads, "shared", *accesses, 16), kind).reshape(*at.shape, 8)
    threads.products.start(threads.mask, threads.spaces["shared"].reserve_for_product(*accesses))
    return (values.swapaxes(2, 3) if transposed else values).reshape(-1, count, 16)


@opcode(r"wgmma.mma_async.sync.aligned.m64n(\d+)k16.f32.(b?f16).\2")
def _group_product(operands, columns, kind):
    """Each of four warps has 16 of the rows."""
    in_registers = operands.texts[1].startswith("{")
    destination, a, b, adds, *signs_and_orders = operands.expect(7 if in_registers else 8)
    if signs_and_orders[:2] != ["1", "1"]:
        raise PtxError("a negated matrix is not modelled")
    transposed = [each == "1" for each in signs_and_orders[2:]]
    read_a = _registers(operands, a, "b32") if in_registers else operands.reader(a, "b64")
    inputs = frozenset(operands.reads if in_registers else ())
    read_b, read_adds = operands.reader(b, "b64"), operands.reader(adds, "pred")
    accumulate = _accumulate(operands, destination, destination)
    outputs = frozenset(operands.writes)
    # Products may follow each other into the same accumulators with no wait between.
    operands.reads, operands.writes = tuple(set(operands.reads) - outputs), ()

    def run(threads):
        if in_registers:
            left = _left(read_a(threads), kind)
        else:
            first = threads.warp[_leaders(threads)] % 4 * 16
            left = _shared(threads, read_a(threads), first, 16, transposed[0], kind)
        right = _shared(threads, read_b(threads), 0, int(columns), transposed[-1], kind)
        adding = threads.spread(read_adds(threads))[threads.mask]
        accumulate(threads, left @ right.swapaxes(1, 2), adding)
        threads.products.start(threads.mask, inputs=inputs, outputs=outputs)

    return run
