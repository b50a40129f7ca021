"""Turns PTX text into declarations and instructions. It gives no opcode a meaning."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass, field

from .errors import PtxError


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    size: int | None  # None for `extern .shared`, which the launch sizes.
    alignment: int
    initial: bytes = b""


@dataclass(eq=False)
class Scope:
    """One `{ }` level. Inline assembly reuses its register and label names at each expansion."""

    parent: Scope | None = None
    registers: dict[str, tuple[str, str]] = field(default_factory=dict)  # name: (slot, type)
    labels: dict[str, int] = field(default_factory=dict)
    jump_tables: dict[str, list[str]] = field(default_factory=dict)

    def find(self, table: str, name: str):
        found = getattr(self, table).get(name)
        return self.parent.find(table, name) if found is None and self.parent else found


@dataclass(frozen=True)
class Instruction:
    text: str
    guard: str | None
    opcode: str
    operands: list[str]
    scope: Scope


@dataclass
class Entry:
    name: str
    variables: list[Variable]
    directives: dict[str, tuple[int, ...]]
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Program:
    target: str
    variables: list[Variable] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)


_NAME = r"[\w$%]+"
_NOISE = re.compile(
    r"^[ \t]*\.(?:loc|file)\s[^\n]*|//[^\n]*|/\*.*?\*/|\.pragma\s[^;]*;", re.MULTILINE | re.DOTALL
)
_HEADER = re.compile(r"\s*\.version\s+[\d.]+\s+\.target\s+(sm_\w+)[^\n]*\s+\.address_size\s+64")
_ROUTINE = re.compile(r"\s*(?:\.(?:visible|weak|extern)\s+)?\.(entry|func)\b([^{;]*)([{;])")
_SECTION = re.compile(r"\s*\.section\s[^{]*\{[^}]*\}")
_STATEMENT = re.compile(rf"\s*(?:([{{}}])|({_NAME})\s*:(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak|extern) )?\.(global|const|shared|local|param) (?:\.align (\d+) )?"
    r"\.[busf](8|16|32|64) (?:\.ptr (?:\.\w+ )?\.align \d+ )?"
    rf"({_NAME})(?:\[(\d*)\])?(?: ?= ?\{{?([^{{}}]*)\}}?)?"
)
_DIRECTIVES = {"maxntid", "reqntid", "minnctapersm", "maxnreg"}


def strip_comments(text: str) -> str:
    """Drop comments, line information and pragmas."""
    return _NOISE.sub("", text)


def parse_number(text: str) -> int:
    """An integer literal, or the bits of a hexadecimal float literal."""
    if re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        return int.from_bytes(bytes.fromhex(text[2:]), "big")
    try:
        return int(text.removesuffix("U"), 0)
    except ValueError:
        raise PtxError(f"{text!r} is not a declared name or a known kind of number") from None


def parse(text: str) -> Program:
    text = strip_comments(text).rstrip("\0 \t\r\n")
    if not (match := _HEADER.match(text)):
        raise PtxError("expected .version, .target and .address_size 64")
    program, position = Program(match[1]), match.end()
    while position < len(text):
        if match := _SECTION.match(text, position):
            position = match.end()
        elif match := _ROUTINE.match(text, position):
            position = match.end()
            if match[1] == "entry" and match[3] == "{":
                program.entries.append(_signature(match[2]))
                position = _body(text, position, program.entries[-1])
            elif match[3] == "{":  # Never run: `call` is not a known opcode.
                position = _body(text, position, Entry("", [], {}))
        elif (match := _STATEMENT.match(text, position)) and match[3]:
            program.variables.append(_variable(match[3]))
            position = match.end()
        else:
            raise PtxError(f"cannot parse {text[position : position + 60]!r}")
    return program


def _variable(text: str) -> Variable:
    if not (match := _VARIABLE.fullmatch(" ".join(text.split()))):
        raise PtxError(f"unknown declaration {text[:80]!r}")
    space, alignment, bits, name, count, values = match.groups()
    width = int(bits) // 8
    numbers = [parse_number(value.strip()) for value in values.split(",")] if values else []
    initial = b"".join((number % 256**width).to_bytes(width, "little") for number in numbers)
    size = (len(initial) or None) if count == "" else int(count or 1) * width
    return Variable(space, name, size, int(alignment or width), initial)


def _signature(text: str) -> Entry:
    if not (match := re.fullmatch(rf"\s*({_NAME})\s*\((.*)\)(.*)", text, re.DOTALL)):
        raise PtxError(f"cannot parse the entry {text[:80]!r}")
    params = [_variable(param) for param in match[2].split(",") if param.strip()]
    directives = {}
    for name, values in re.findall(r"\.(\w+)([^.]*)", match[3]):
        if name not in _DIRECTIVES:
            raise PtxError(f"unknown directive .{name}")
        directives[name] = tuple(int(value) for value in values.split(","))
    return Entry(match[1], params, directives)


def _declare_registers(text: str, scope: Scope) -> None:
    if not (match := re.fullmatch(r"\.reg\s*\.(pred|b?f16x2|[busf]\d+)\s+([^.]+)", text)):
        raise PtxError(f"unknown declaration {text!r}")
    for item in match[2].split(","):
        prefix, _, count = item.strip().rstrip(">").partition("<")
        for name in [f"{prefix}{i}" for i in range(int(count))] if count else [prefix]:
            scope.registers[name] = (f"{name}@{id(scope)}", match[1])


def _body(text: str, position: int, entry: Entry) -> int:
    """Fill `entry` from just after its opening brace; return the position after the closing one."""
    scope, label, message = Scope(), None, None
    while scope:
        if not (match := _STATEMENT.match(text, position)):
            raise PtxError(f"the body of {entry.name} is not closed")
        position, (brace, new_label, statement) = match.end(), match.groups()
        if brace:
            scope = Scope(scope) if brace == "{" else scope.parent
        elif new_label:
            label = new_label
            scope.labels[label] = len(entry.instructions)
        elif statement.startswith(".reg"):
            _declare_registers(statement, scope)
        elif statement.startswith(".branchtargets"):
            scope.jump_tables[label] = re.findall(_NAME, statement)[1:]
        elif statement.startswith(".param") and scope.parent:
            pass  # An argument of a call.
        elif argument := re.fullmatch(r"st\.param\.\w+\s+\[(\w+)[^,]*,\s*(\S+)", statement):
            message = argument[2] if argument[1] == "param0" else message
        elif re.match(r"call(\.uni)?\s+__assertfail\b", statement):  # No other call is known.
            entry.instructions.append(Instruction("assert", None, "assertfail", [message], scope))
        elif statement.startswith("."):
            entry.variables.append(_variable(statement))
        elif parts := _INSTRUCTION.fullmatch(statement):
            operands = re.findall(r"\{.*?\}|[^,]+", "".join(parts[3].split()))
            line = " ".join(statement.split())
            entry.instructions.append(Instruction(line, parts[1], parts[2], operands, scope))
        else:
            raise PtxError(f"cannot parse {statement!r}")
    return position


@functools.cache
def type_bits(kind: str) -> int:
    """The width of a type such as "u16" or "bf16x2"; 1 for a predicate."""
    return math.prod(int(number) for number in re.findall(r"\d+", kind))
