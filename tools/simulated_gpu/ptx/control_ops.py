"""Branches, barriers and the instructions that a warp executes together."""

import ctypes

import numpy as np

from .decoding import elements, opcode, poison
from .errors import DeviceAssertionError, PtxError, SimError, SyncError
from .execution import EXIT, WARP, Step
from .integer_ops import BINARY
from .memory_ops import gather, scatter


@opcode("bra(?:.uni)?")
def _branch(operands):
    target = operands.label(*operands.expect(1))
    return Step(jump=lambda threads: [(target, threads.mask)])


@opcode("brx.idx(?:.uni)?")
def _indexed_branch(operands):
    index, table = operands.expect(2)
    if (labels := operands.scope.find("jump_tables", table)) is None:
        raise PtxError(f"{table} is not a list of branch targets")
    read, targets = operands.reader(index, "u32"), [operands.label(label) for label in labels]

    def jump(threads):
        chosen = read(threads)
        if (threads.mask & (chosen >= len(targets))).any():
            raise SimError("the branch index is out of range")
        return [(target, threads.mask & (chosen == i)) for i, target in enumerate(targets)]

    return Step(jump=jump)


@opcode("ret(?:.uni)?|exit")
def _return(operands):
    operands.expect(0)
    return Step(jump=lambda threads: [(EXIT, threads.mask)])


@opcode("trap")
def _trap(operands):
    def run(threads):
        raise SimError("the kernel trapped")

    return run


@opcode("assertfail")
def _assert_fail(operands):
    """The parser makes this from a call of __assertfail. Its message is a module's variable."""
    read = operands.reader(*operands.expect(1), "u64")

    def run(threads):
        address = int(threads.spread(read(threads))[threads.mask][0])
        raise DeviceAssertionError(f"Assertion `{ctypes.string_at(address).decode()}` failed")

    return run


def _any_in(mask, group: int):
    return mask.reshape(-1, group).any(axis=1)


@opcode("bar(?:.cta)?.sync|barrier(?:.cta)?.sync(?:.aligned)?")
def _barrier(operands):
    operands.expect(1)  # A second operand would make it a barrier for part of the block.

    def wait(threads):
        absent = threads.live & ~threads.mask
        held = threads.mask & _any_in(absent, threads.per_block)[threads.block]
        return held, absent & _any_in(held, threads.per_block)[threads.block]

    def run(threads):
        threads.spaces["shared"].settle(_any_in(threads.mask, threads.per_block))

    return Step(run, wait=wait)


def _ballot(mask):
    """For each thread, the bits of `mask` in its warp."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP)


def _warp_step(operands, member_mask: str, run) -> Step:
    read = operands.reader(member_mask, "b32")

    def wait(threads):
        members = np.where(threads.mask, read(threads), 0)
        if (threads.mask & (members >> threads.lane & 1 == 0)).any():
            raise SyncError("a thread is missing from its own member mask")
        missing = members & _ballot(threads.live & ~threads.mask)
        awaited = np.bitwise_or.reduce(missing.reshape(-1, WARP), axis=1).repeat(WARP)
        return missing != 0, awaited >> threads.lane & 1 == 1

    return Step(run, wait=wait)


@opcode("bar.warp.sync")
def _warp_barrier(operands):
    return _warp_step(operands, *operands.expect(1), lambda threads: None)


@opcode("shfl.sync.(up|down|bfly|idx).b32")
def _shuffle(operands, mode):
    destination, *sources = operands.expect(5)
    value, _, flag = destination.partition("|")
    write, write_flag = operands.writer(value, "b32"), operands.writer(flag or "_", "pred")
    readers = [operands.reader(source, "b32") for source in sources]

    def run(threads):
        values, b, control, members = (read(threads) for read in readers)
        lane, b, segment = threads.lane, b & 31, control >> 8 & 31
        limit = lane & segment | control & 31 & ~segment
        if mode == "idx":
            source = lane & segment | b & ~segment
        else:
            source = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}[mode](lane, b)
        in_range = source >= limit if mode == "up" else source <= limit
        source = np.where(in_range, source, lane)
        values = threads.spread(values)[np.arange(threads.count) - lane + source]
        takes_part = (members & _ballot(threads.mask)) >> source & 1
        write(threads, np.where(takes_part, values, poison(values.dtype)))
        write_flag(threads, in_range)

    return _warp_step(operands, sources[-1], run)


@opcode("vote.sync.(?:(all|any).pred|ballot.b32)")
def _vote(operands, mode):
    destination, source, member_mask = operands.expect(3)
    write = operands.writer(destination, "pred" if mode else "b32")
    read, read_members = operands.reader(source, "pred"), operands.reader(member_mask, "b32")

    def run(threads):
        voters = read_members(threads) & _ballot(threads.mask)
        votes = voters & _ballot(threads.mask & read(threads))
        write(threads, {"all": votes == voters, "any": votes != 0, None: votes}[mode])

    return _warp_step(operands, member_mask, run)


@opcode("redux.sync.(add|min|max).(s32|u32)")
@opcode("redux.sync.(and|or|xor).(b32)")
def _reduce(operands, name, kind):
    destination, source, member_mask = operands.expect(3)
    write, read = operands.writer(destination, kind), operands.reader(source, kind)
    read_members = operands.reader(member_mask, "b32")

    def run(threads):
        members, values = read_members(threads) & _ballot(threads.mask), read(threads)
        by_warp = threads.spread(values).reshape(-1, WARP)
        total = values
        for lane in range(WARP):
            counts = (members >> lane & 1 == 1) & (threads.lane != lane)
            total = np.where(counts, BINARY[name](total, by_warp[:, lane].repeat(WARP)), total)
        write(threads, total)

    return _warp_step(operands, member_mask, run)


@opcode("(ld|st)matrix.sync.aligned.m8n8.x([124])(.trans)?.shared(?:::cta)?.b16")
@opcode("(ld|st)matrix.sync.aligned.x([124])(.trans)?.m8n8.shared(?:::cta)?.b16")
def _matrix(operands, direction, count, transposed):
    """Lanes 8m to 8m + 7 address the rows of matrix m; each lane holds two neighbours of each."""
    registers, location = operands.expect(2)[:: 1 if direction == "ld" else -1]
    names, count, address = elements(registers), int(count), operands.address(location)
    if len(names) != count:
        raise PtxError(f"expected {count} elements in {registers}")
    access = [(operands.writer if direction == "ld" else operands.reader)(n, "b32") for n in names]

    def orient(halves):
        matrices = halves.view(np.uint16).reshape(-1, count, 8, 8)
        return np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices).ravel()

    def run(threads):
        if (_any_in(threads.mask, WARP) & _any_in(~threads.mask, WARP)).any():
            raise SyncError("a matrix access needs all 32 threads of a warp")
        who = np.flatnonzero(threads.mask & (threads.lane < 8 * count))
        addresses = threads.spread(address(threads))[who]
        if direction == "st":
            held = [threads.spread(read(threads))[threads.mask] for read in access]
            words = np.stack([column.reshape(-1, WARP) for column in held], axis=1)
            scatter(threads, "shared", who, addresses, orient(words).view("V16"))
            return
        words = orient(gather(threads, "shared", who, addresses, 16)).view(np.uint32)
        for i, write in enumerate(access):
            values = np.zeros(threads.count, np.uint32)
            values[threads.mask] = words.reshape(-1, count, WARP)[:, i].ravel()
            write(threads, values)

    return _warp_step(operands, "-1", run)
