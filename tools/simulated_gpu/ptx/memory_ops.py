"""Loads, stores and address conversions."""

import numpy as np

from .decoding import dtype_of, elements, opcode
from .errors import AccessError, MisalignedError, PtxError

# A generic address carries its space in bits that no host address uses.
_WINDOW_SHIFT = 60
_WINDOWS = ("global", "shared", "local", "param", "const")

_ORDER = "(?:.weak|.volatile)?"
_SPACE = "(?:.(global|shared|local|param|const)(?:::cta|::entry)?)?"
_HINTS = (
    "(?:.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::no_allocate|L2::(?:64|128|256)B"
    "|L[12]::evict_(?:normal|unchanged|first|last)))*(.L2::cache_hint)?"
)
_SHAPE = "(?:.v([248]))?.([bsu](?:8|16|32|64)|f32|f64)"


def _by_space(space: str | None, addresses, width: int):
    """Yield the name of each space addressed, which accesses go to it, and their addresses."""
    if (bad := addresses & width - 1).any():
        address = int(addresses[bad != 0][0])
        raise MisalignedError(f"{width} bytes at {address:#x} are misaligned")
    if space:
        yield space, slice(None), addresses
        return
    windows = addresses >> _WINDOW_SHIFT
    for window in np.unique(windows):
        if window >= len(_WINDOWS):
            raise AccessError(f"generic address {int(addresses.max()):#x} is out of bounds")
        which = windows == window
        yield _WINDOWS[window], which, addresses[which] - (window << _WINDOW_SHIFT)


def gather(threads, space: str | None, who, addresses, width: int):
    """Load `width` bytes for each of the threads `who`."""
    rows = np.empty(len(addresses), f"V{width}")
    for name, which, inner in _by_space(space, addresses, width):
        rows[which] = threads.spaces[name].load(who[which], inner, width)
    return rows


def scatter(threads, space: str | None, who, addresses, rows) -> None:
    for name, which, inner in _by_space(space, addresses, rows.itemsize):
        threads.spaces[name].store(who[which], inner, rows[which])
    threads.stored |= threads.mask


def _vector(operand: str, count: str | None) -> list[str]:
    if len(names := elements(operand)) != int(count or 1):
        raise PtxError(f"expected {count or 1} elements in {operand}")
    return names


@opcode(f"ldu?{_ORDER}{_SPACE}{_HINTS}{_SHAPE}")
def _load(operands, space, policy, count, kind):
    destination, source = operands.expect(3 if policy else 2)[:2]
    writers = [operands.writer(name, kind, wider=True) for name in _vector(destination, count)]
    address, dtype = operands.address(source), dtype_of(kind)
    width, same_for_all = dtype.itemsize * len(writers), space in ("param", "const", "global")

    def run(threads):
        addresses = address(threads)
        if len(addresses) == 1 and same_for_all:
            rows = gather(threads, space, np.zeros(1, np.intp), addresses, width)
        else:
            who = np.flatnonzero(threads.mask)
            rows = np.zeros(threads.count, f"V{width}")
            rows[who] = gather(threads, space, who, threads.spread(addresses)[who], width)
        columns = rows.view(dtype).reshape(len(rows), -1).T.copy()
        for write, column in zip(writers, columns, strict=True):
            write(threads, column)

    return run


@opcode(f"st{_ORDER}{_SPACE}{_HINTS}{_SHAPE}")
def _store(operands, space, policy, count, kind):
    destination, source = operands.expect(3 if policy else 2)[:2]
    readers = [operands.reader(name, kind, wider=True) for name in _vector(source, count)]
    address, width = operands.address(destination), dtype_of(kind).itemsize * len(readers)

    def run(threads):
        who = np.flatnonzero(threads.mask)
        columns = [threads.spread(read(threads))[who] for read in readers]
        rows = np.stack(columns, axis=1).ravel().view(f"V{width}")
        scatter(threads, space, who, threads.spread(address(threads))[who], rows)

    return run


@opcode("(atom|red).global.gpu.relaxed.add(?:.v([24]))?.f32")
def _atomic_add(operands, kind, count):
    """Inductor uses it for an embedding's gradient. Threads with one address take turns."""
    *results, place, source = operands.expect(3 if kind == "atom" else 2)
    writers = [operands.writer(name, "f32") for each in results for name in _vector(each, count)]
    readers = [operands.reader(name, "f32") for name in _vector(source, count)]
    address, width = operands.address(place), 4 * len(readers)

    def run(threads):
        addresses, waiting = threads.spread(address(threads)), np.flatnonzero(threads.mask)
        terms = np.stack([threads.spread(read(threads)) for read in readers], axis=1)
        old = np.zeros_like(terms)
        while len(waiting):
            who = waiting[np.unique(addresses[waiting], return_index=True)[1]]
            rows = gather(threads, "global", who, addresses[who], width)
            old[who] = rows.view(np.float32).reshape(len(who), -1)
            sums = (old[who] + terms[who]).ravel().view(f"V{width}")
            scatter(threads, "global", who, addresses[who], sums)
            waiting = np.setdiff1d(waiting, who)
        for write, column in zip(writers, old.T.copy(), strict=False):  # `red` has no result.
            write(threads, column)

    return run


@opcode("createpolicy.fractional.L2::evict_(?:normal|unchanged|first|last).b64")
def _cache_policy(operands):
    write = operands.writer(operands.texts[0], "b64")
    return lambda threads: write(threads, np.zeros(1, np.uint64))


@opcode("cvta(.to)?.(global|shared|local|param|const)(?:::cta|::entry)?.u64")
def _convert_address(operands, from_generic, space):
    window = _WINDOWS.index(space) << _WINDOW_SHIFT
    return operands.compute(lambda a: a - window if from_generic else a + window, "u64", "u64")
