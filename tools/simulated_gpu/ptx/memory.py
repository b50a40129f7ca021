"""The state spaces, with their bounds and their record of what has been written.

An access is a vector of addresses, one per thread, and moves one row of `width` bytes for each.
"""

import contextlib
import ctypes

import numpy as np

from .errors import AccessError, RaceError
from .parser import Variable

WIDEST_ACCESS = 32


class Region:
    """A range of addresses, whose bytes lie `to_host` higher in this process."""

    def __init__(self, address: int, nbytes: int, to_host: int = 0):
        self.start, self.end = address, address + nbytes
        # The view is widened so that rows line up with addresses; its margins are never touched.
        self.base = address - address % WIDEST_ACCESS
        length = round_up(self.end - self.base, WIDEST_ACCESS)
        view = (ctypes.c_char * length).from_address(self.base + to_host)
        self.bytes = np.frombuffer(view, np.uint8)


class Memory:
    """One device's global memory: the ranges of host memory that kernels may touch."""

    def __init__(self):
        self.regions: list[Region] = []

    def map(self, address: int, nbytes: int) -> None:
        """Expose host memory, which the caller keeps alive. Ranges may overlap or repeat."""
        self.regions.append(Region(address, nbytes))

    def unmap(self, address: int) -> None:
        """Undo the latest `map` at this address."""
        for region in self.regions[::-1]:
            if region.start == address:
                return self.regions.remove(region)
        raise ValueError(f"nothing is mapped at {address:#x}")

    @contextlib.contextmanager
    def mapped(self, *ranges: tuple[int, int]):
        with contextlib.ExitStack() as stack:
            for address, nbytes in ranges:
                self.map(address, nbytes)
                stack.callback(self.unmap, address)
            yield self


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _rows(data, width: int):
    return data.view(f"V{width}")


class GlobalSpace:
    def __init__(self, regions: list[Region]):
        self.regions = regions

    def _locate(self, addresses, width: int):
        """Yield each region's rows, the threads that fall in it, and the row of each."""
        pending = np.arange(len(addresses))
        while len(pending):
            first = int(addresses[0])
            region = next((r for r in self.regions if r.start <= first <= r.end - width), None)
            if region is None:
                raise AccessError(f"{width} bytes at global address {first:#x} are out of bounds")
            inside = (addresses >= region.start) & (addresses <= region.end - width)
            index = (addresses[inside] - region.base) // width
            yield _rows(region.bytes, width), pending[inside], index
            pending, addresses = pending[~inside], addresses[~inside]

    def load(self, threads, addresses, width: int):
        result = np.empty(len(addresses), f"V{width}")
        for rows, which, index in self._locate(addresses, width):
            result[which] = rows[index]
        return result

    def store(self, threads, addresses, values) -> None:
        for rows, which, index in list(self._locate(addresses, values.itemsize)):
            rows[index] = values[which]


class Layout:
    """Addresses for the variables of one space, with gaps so that an overrun hits nothing."""

    GAP = 128

    def __init__(self, variables: list[Variable]):
        self.variables = variables
        self.addresses, end = {}, 0
        for variable in variables:
            if variable.size is not None:
                # No better aligned than declared, so that a kernel cannot rely on luck.
                start = round_up(end + self.GAP, 2 * variable.alignment) + variable.alignment
                self.addresses[variable.name], end = start, start + variable.size
        self.dynamic_start = round_up(end + self.GAP, 1024) if self._unsized() else end
        self.addresses.update(dict.fromkeys(self._unsized(), self.dynamic_start))

    def _unsized(self) -> list[str]:
        return [variable.name for variable in self.variables if variable.size is None]


# What is known of each byte of an arena. In shared memory, the values from 1 to 32 name the warp
# that wrote the byte since the last barrier.
_SETTLED, _COPYING, _UNWRITTEN, _OUTSIDE = 0, 253, 254, 255


class Arena:
    """A param, const or local space. Thread i sees copy `owners[i]`."""

    def __init__(self, name, layout: Layout, owners=None, dynamic_bytes: int = 0):
        self.name, self.owners = name, owners
        self.size = round_up(layout.dynamic_start + dynamic_bytes + 1, WIDEST_ACCESS)
        copies = 1 if owners is None else int(owners[-1]) + 1
        self.bytes = np.zeros((copies, self.size), np.uint8)
        self.marks = np.full((copies, self.size), _OUTSIDE, np.uint8)
        for variable in layout.variables:
            start = layout.addresses[variable.name]
            end = start + (dynamic_bytes if variable.size is None else variable.size)
            self.marks[:, start:end] = _SETTLED if owners is None else _UNWRITTEN
            initial = np.frombuffer(variable.initial, np.uint8)
            self.bytes[:, start : start + len(initial)] = initial

    def _locate(self, threads, addresses, width: int):
        """The row of each access, and the marks of its bytes."""
        index = np.minimum(addresses, self.size - width).astype(np.intp)
        if self.owners is not None:
            index += self.owners[threads] * self.size
        index //= width
        marks = self.marks.reshape(-1, width).take(index, axis=0)
        self._refuse(addresses, marks == _OUTSIDE, "are out of bounds")
        return index, marks

    def _refuse(self, addresses, bad, why: str, error=AccessError) -> None:
        """Raises if `bad`, which has a row of flags for each access, has any that is set."""
        if bad.any():
            address = int(addresses[bad.any(axis=1)][0])
            raise error(f"{bad.shape[1]} bytes at {self.name} address {address:#x} {why}")

    def load(self, threads, addresses, width: int):
        index, marks = self._locate(threads, addresses, width)
        self._refuse(addresses, marks == _UNWRITTEN, "are unwritten")
        self._note_load(threads, addresses, index, marks)
        return _rows(self.bytes.ravel(), width).take(index)

    def store(self, threads, addresses, values) -> None:
        if self.owners is None:
            raise AccessError(f"the {self.name} space is read-only")
        index, marks = self._locate(threads, addresses, values.itemsize)
        self._note_store(threads, addresses, index, marks)
        _rows(self.bytes.ravel(), values.itemsize)[index] = values

    def _note_load(self, threads, addresses, index, marks) -> None:
        """Only shared memory needs to know who has read it."""

    def _note_store(self, threads, addresses, index, marks) -> None:
        self.marks.reshape(-1, marks.shape[1])[index] = _SETTLED


class SharedArena(Arena):
    """Shared memory, which refuses races. Warps run in step here, which would hide them."""

    SEVERAL = 255  # In `readers`.
    PIECE = 16  # The bytes that a matrix product reads at a time.

    def __init__(self, layout: Layout, blocks, warps, dynamic_bytes: int):
        super().__init__("shared", layout, blocks, dynamic_bytes)
        self.warps = (warps + 1).astype(np.uint8)
        # For each byte, the warp that has read it since the last barrier, or 0.
        self.readers = np.zeros_like(self.marks)
        # For each piece, how many unfinished matrix products read it.
        self.products = np.zeros(self.marks.size // self.PIECE, int)

    def _note_load(self, threads, addresses, index, marks) -> None:
        if marks.any():
            self._refuse_copying(addresses, marks)
            self._refuse_other_warps(threads, addresses, marks, "written")
        self._note_readers(threads, index, marks.shape[1])

    def _note_readers(self, threads, index, width: int) -> None:
        rows, own = _rows(self.readers.ravel(), width), self.warps[threads].repeat(width)
        before = rows.take(index).view(np.uint8)
        if (before == self.SEVERAL).all():  # As for a table.
            return
        after = np.where((before == 0) | (before == own), own, np.uint8(self.SEVERAL))
        rows[index] = after.view(rows.dtype)
        # Where several warps have one address, only the last has left its number.
        rows[index[rows.take(index) != after.view(rows.dtype)]] = bytes([self.SEVERAL] * width)

    def _note_store(self, threads, addresses, index, marks) -> None:
        width = marks.shape[1]
        self._refuse_copying(addresses, marks)
        in_use = self.products[index * width // self.PIECE, None].repeat(width, axis=1) > 0
        why = "are being read by a matrix product that has not been waited for"
        self._refuse(addresses, in_use, why, RaceError)
        self._refuse_other_warps(threads, addresses, self.readers.reshape(-1, width)[index], "read")
        self.marks.reshape(-1, width)[index] = self.warps[threads, None]

    def _refuse_copying(self, addresses, marks) -> None:
        why = "are being written by a copy that has not been waited for"
        self._refuse(addresses, marks == _COPYING, why, RaceError)

    def _refuse_other_warps(self, threads, addresses, warps, done: str) -> None:
        bad = (warps != 0) & (warps != self.warps[threads, None])
        why = f"were {done} by another warp, with no barrier since"
        self._refuse(addresses, bad, why, RaceError)

    def reserve_for_copy(self, threads, addresses, width: int):
        """Returns a function that ends the copies of the threads in a mask."""
        index, marks = self._locate(threads, addresses, width)[0], self.marks.reshape(-1, width)
        marks[index] = _COPYING

        def release(mask) -> None:
            marks[index[mask[threads]]] = self.warps[threads[mask[threads]], None]

        return release

    def reserve_for_product(self, threads, addresses):
        """Returns a function that ends the reads of the threads in a mask."""
        index, _ = self._locate(threads, addresses, self.PIECE)
        np.add.at(self.products, index, 1)

        def release(mask) -> None:
            np.subtract.at(self.products, index[mask[threads]], 1)
            # Other warps learn that it has finished only at the next barrier.
            self._note_readers(threads[mask[threads]], index[mask[threads]], self.PIECE)

        return release

    def settle(self, blocks) -> None:
        """A barrier has put these blocks' finished accesses before all that follow."""
        marks = self.marks[blocks]
        self.marks[blocks] = marks * (marks >= _COPYING)
        self.readers[blocks] = 0
