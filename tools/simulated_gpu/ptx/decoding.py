"""The table of known opcodes, and closures that read and write an instruction's operands."""

import functools
import re

import numpy as np

from .errors import PtxError
from .execution import Step
from .parser import Instruction, parse_number, type_bits

_BUILDERS = []
_SPECIAL = re.compile(r"%laneid|%n?(tid|ctaid)\.[xyz]")


def opcode(pattern: str):
    """Register `builder(operands, *groups)`. Patterns match whole opcodes, with all modifiers."""

    def register(builder):
        _BUILDERS.append((re.compile(pattern.replace(".", r"\.")), builder))
        return builder

    return register


@functools.cache
def _builder(name: str):
    for pattern, builder in _BUILDERS:
        if match := pattern.fullmatch(name):
            return builder, match.groups()
    raise PtxError(f"unknown opcode or modifier {name}")


def decode(instruction: Instruction, symbols: dict[str, int]) -> Step:
    operands = Operands(instruction, symbols)
    try:
        builder, groups = _builder(instruction.opcode)
        built = builder(operands, *groups)
        step = built if isinstance(built, Step) else Step(built)
        step.guard = instruction.guard and operands.reader(instruction.guard, "pred")
    except PtxError as error:
        raise PtxError(f"{error}, in `{instruction.text}`") from None
    step.text, step.reads, step.writes = instruction.text, operands.reads, operands.writes
    return step


@functools.cache
def dtype_of(kind: str) -> np.dtype:
    """NumPy's type for a PTX type. Those that it lacks travel as unsigned bits."""
    if kind == "pred":
        return np.dtype(bool)
    letter = {"s": "i", "f": "f"}.get(kind[0], "u") if "x" not in kind else "u"
    return np.dtype(f"{letter}{type_bits(kind) // 8}")


@functools.cache
def _storage(kind: str) -> np.dtype:
    return dtype_of(kind if kind == "pred" else f"b{type_bits(kind)}")


@functools.cache
def poison(dtype: np.dtype):
    """An undefined value. It may be copied around, but is unlikely to pass for a right answer."""
    return np.array([0xDEADBEEFDEADBEEF], np.uint64).astype(dtype)


def elements(operand: str) -> list[str]:
    return operand.strip("{}").split(",")


class Operands:
    def __init__(self, instruction: Instruction, symbols: dict[str, int]):
        self.texts, self.scope, self.symbols = instruction.operands, instruction.scope, symbols
        self.reads = self.writes = ()  # The registers for which it has made readers and writers.

    def expect(self, count: int) -> list[str]:
        if len(self.texts) != count:
            raise PtxError(f"expected {count} operands")
        return self.texts

    def _register(self, name: str, kind: str, wider: bool):
        found = (name, "u32") if _SPECIAL.fullmatch(name) else self.scope.find("registers", name)
        if found is None:
            return None
        have, want = type_bits(found[1]), type_bits(kind)
        if have < want or (have > want and not wider):
            raise PtxError(f"{name} has {have} bits, not {want}")
        return found[0], _storage(found[1])

    def reader(self, text: str, kind: str, wider: bool = False):
        """`wider` allows a register wider than `kind`, as ld, st and cvt do."""
        dtype, bits = dtype_of(kind), _storage(kind)
        if text.startswith("!") and kind == "pred":
            read = self.reader(text[1:], kind)
            return lambda threads: ~read(threads)
        if text.startswith("{") and len(elements(text)) == 1:
            text = text[1:-1]
        if register := self._register(text, kind, wider):
            slot, undefined = register[0], poison(register[1])
            self.reads += (slot,)
            if register[1] != bits:
                return lambda t: t.registers.get(slot, undefined).astype(bits).view(dtype)
            return lambda t: t.registers.get(slot, undefined).view(dtype)
        value = self._constant(text, kind)
        return lambda threads: value

    def _constant(self, text: str, kind: str):
        name, _, offset = text.partition("+")
        number = self.symbols[name] if name in self.symbols else parse_number(name)
        number += parse_number(offset) if offset else 0
        literal = {"0f": "f32", "0d": "f64"}.get(text[:2].lower())
        if literal and type_bits(literal) != type_bits(kind):
            raise PtxError(f"{text} is not a {kind} literal")
        if kind in ("f32", "f64") and not literal and number:
            raise PtxError(f"{text} is not a float literal")
        return np.array([number % 2**64], np.uint64).astype(_storage(kind)).view(dtype_of(kind))

    def writer(self, text: str, kind: str, wider: bool = False):
        if text == "_":
            return lambda threads, values: None
        if not (register := self._register(text.strip("{}"), kind, wider)):
            raise PtxError(f"{text} is not a declared register")
        (slot, storage), dtype = register, dtype_of(kind)
        undefined, source = poison(storage), dtype if kind[0] == "s" else _storage(kind)
        self.writes += (slot,)

        def write(threads, values):
            # Through `source`, so that a wider register gets a signed value's sign.
            values = values.astype(dtype, copy=False).view(source)
            values = values.view(storage) if same_width else values.astype(storage)
            if not threads.everyone:
                values = np.where(threads.mask, values, threads.registers.get(slot, undefined))
            threads.registers[slot] = values

        same_width = storage.itemsize == dtype.itemsize
        return write

    def address(self, text: str):
        if not (match := re.fullmatch(r"\[([^+]+)(?:\+(.+))?\]", text)):
            raise PtxError(f"{text} is not an address")
        register = self.scope.find("registers", match[1])
        kind = f"u{type_bits(register[1])}" if register else "u64"
        base, offset = self.reader(match[1], kind), self._constant(match[2] or "0", kind)
        return lambda threads: (base(threads) + offset).astype(np.uint64, copy=False)

    def label(self, name: str) -> int:
        if (position := self.scope.find("labels", name)) is None:
            raise PtxError(f"{name} is not a label")
        return position

    def compute(self, function, result: str, *kinds: str, wider=False, selected_only=False):
        """The common form, `d = function(a, b, ...)`.

        It is worked out for every thread and kept for the selected ones. With `selected_only` the
        others compute on ones, for functions that would refuse or be slow on their leftovers.
        """
        destination, *sources = self.expect(1 + len(kinds))
        write = self.writer(destination, result, wider)
        readers = [self.reader(*pair, wider) for pair in zip(sources, kinds, strict=True)]
        if selected_only:
            readers = [lambda t, read=read: np.where(t.mask, read(t), 1) for read in readers]
        return lambda threads: write(threads, function(*[read(threads) for read in readers]))
