"""Integer, bit and predicate instructions, and moves."""

import functools
import operator

import numpy as np

from .decoding import dtype_of, elements, opcode
from .errors import PtxError, SimError
from .parser import type_bits

INTEGER = "([su](?:16|32|64))"
ANY = "([bsu](?:16|32|64)|f32|f64)"
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
BINARY = {"add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, **LOGIC}
COMPARE = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@opcode(f"(add|sub|min|max).{INTEGER}")
@opcode("(and|or|xor).(b16|b32|b64|pred)")
def _binary(operands, name, kind):
    return operands.compute(BINARY[name], kind, kind, kind)


@opcode("(neg|abs).(s16|s32|s64)")
@opcode("(not).(b16|b32|b64|pred)")
def _unary(operands, name, kind):
    return operands.compute({"neg": np.negative, "abs": np.abs, "not": np.invert}[name], kind, kind)


def _wide_product(a, b):
    return np.multiply(a, b, dtype=f"{a.dtype.kind}{2 * a.itemsize}")


def _high_product(a, b):
    if a.itemsize < 8:
        return (_wide_product(a, b) >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    x1, x0, y1, y0 = x >> 32, x & 0xFFFFFFFF, y >> 32, y & 0xFFFFFFFF
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = x1 * y1 + (middle >> 32) + ((middle & 0xFFFFFFFF) + x0 * y1 >> 32)
    return (high - (a < 0) * y - (b < 0) * x).view(a.dtype)


_PRODUCTS = {"lo": np.multiply, "hi": _high_product, "wide": _wide_product}


@opcode(f"(mul|mad).(lo|hi).{INTEGER}")
@opcode("(mul|mad).(wide).([su](?:16|32))")
def _multiply(operands, name, part, kind):
    result = f"{kind[0]}{2 * type_bits(kind)}" if part == "wide" else kind
    product = _PRODUCTS[part]
    if name == "mul":
        return operands.compute(product, result, kind, kind)
    return operands.compute(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@opcode("(add|sub)(c?)()(.cc)?.([su](?:32|64))")
@opcode("(mad)(c?).(lo|hi)(.cc)?.([su](?:32|64))")
def _with_carry(operands, name, carry_in, part, carry_out, kind):
    destination, *sources = operands.expect(4 if part else 3)
    write, readers = operands.writer(destination, kind), [operands.reader(s, kind) for s in sources]
    unsigned = dtype_of(f"u{kind[1:]}")

    def run(threads):
        *a, b = (read(threads) for read in readers)
        a, b = (_PRODUCTS[part](*a) if part else a[0]).view(unsigned), b.view(unsigned)
        flag = threads.registers.get("carry", np.zeros(1, bool))
        carry = flag & bool(carry_in)
        if name == "sub":
            result, overflow = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            result = a + b + carry
            overflow = (result < a) | ((result == a) & carry)
        write(threads, result)
        if carry_out:
            threads.registers["carry"] = np.where(threads.mask, overflow, flag)

    return run


@opcode(f"(div|rem).{INTEGER}")
def _divide(operands, name, kind):
    def divide(a, b):
        if not b.all():
            raise SimError("integer division by zero")
        remainder = np.fmod(a, b)  # C's rule: the quotient is truncated.
        return remainder if name == "rem" else (a - remainder) // b

    return operands.compute(divide, kind, kind, kind, selected_only=True)


@opcode("(shl).(b16|b32|b64)")
@opcode("(shr).([bsu](?:16|32|64))")
def _shift(operands, name, kind):
    # NumPy, like PTX and unlike C, shifts everything out when the count reaches the width.
    shift = np.left_shift if name == "shl" else np.right_shift
    return operands.compute(
        lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), kind, kind, "u32"
    )


def _join(low, high):
    return high.astype(np.uint64) << 32 | low


@opcode("shf.(l|r).(wrap|clamp).b32")
def _funnel_shift(operands, direction, mode):
    def shift(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return _join(low, high) >> (count if direction == "r" else 32 - count)

    return operands.compute(shift, *["b32"] * 4)


@opcode("prmt.b32")
def _permute(operands):
    def permute(a, b, selectors):
        source, result = _join(a, b), 0
        for i in range(4):
            selector = selectors >> 4 * i
            byte = source >> 8 * (selector & 7) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * i
        return result

    return operands.compute(permute, *["b32"] * 4)


@opcode("lop3.b32")
def _truth_table(operands):
    def look_up(a, b, c, table):
        terms = (
            (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
            for i in range(8)
            if table[0] >> i & 1
        )
        return functools.reduce(operator.or_, terms, np.zeros_like(a))

    return operands.compute(look_up, *["b32"] * 5)


@opcode("bfe.([su](?:32|64))")
def _extract(operands, kind):
    def extract(a, start, length):
        spare = (type_bits(kind) - np.minimum(length & 0xFF, type_bits(kind))).astype(a.dtype)
        return a >> np.minimum(start & 0xFF, 64).astype(a.dtype) << spare >> spare

    return operands.compute(extract, kind, kind, "u32", "u32")


@opcode("bfi.(b32|b64)")
def _insert(operands, kind):
    def insert(field, base, start, length):
        start, length = (start & 0xFF).astype(base.dtype), (length & 0xFF).astype(base.dtype)
        mask = (1 << length) - 1 << start
        return base & ~mask | field << start & mask

    return operands.compute(insert, kind, kind, kind, "u32", "u32")


@opcode("(popc|clz|brev).(b32|b64)")
def _count_bits(operands, name, kind):
    def count(a):
        places = np.arange(type_bits(kind), dtype=a.dtype)
        shifted = a[:, None] >> places
        if name == "brev":
            return ((shifted & 1) << places[::-1]).sum(axis=1)
        return (shifted & 1 if name == "popc" else shifted == 0).sum(axis=1)

    return operands.compute(count, kind if name == "brev" else "u32", kind)


def set_predicate(operands, test, combine: str | None, kind: str):
    if combine:
        return operands.compute(
            lambda a, b, c: LOGIC[combine](test(a, b), c), "pred", kind, kind, "pred"
        )
    return operands.compute(test, "pred", kind, kind)


@opcode(f"setp.(eq|ne|lt|le|gt|ge)(?:.(and|or|xor))?.{INTEGER}")
@opcode("setp.(eq|ne)(?:.(and|or|xor))?.(b16|b32|b64)")
@opcode("setp.(lo|ls|hi|hs)(?:.(and|or|xor))?.(u16|u32|u64)")
def _compare(operands, name, combine, kind):
    name = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(name, name)
    return set_predicate(operands, COMPARE[name], combine, kind)


@opcode(f"selp.{ANY}")
def _select(operands, kind):
    return operands.compute(lambda a, b, p: np.where(p, a, b), kind, kind, kind, "pred")


@opcode(f"mov.{ANY}")
@opcode("mov.(pred)")
def _move(operands, kind):
    targets, sources = map(elements, operands.expect(2))
    count = len(targets) * len(sources)
    if count == 1:
        # Legacy code reads %tid and its kin with mov.u16.
        special = sources[0].endswith((".x", ".y", ".z"))
        return operands.compute(lambda a: a, kind, kind, wider=special)
    if kind[0] != "b" or count not in (2, 4) or 1 not in (len(targets), len(sources)):
        raise PtxError("cannot pack or unpack these operands")
    width, dtype = type_bits(kind) // count, dtype_of(kind)
    readers = [operands.reader(s, f"b{type_bits(kind) // len(sources)}") for s in sources]
    writers = [operands.writer(t, f"b{type_bits(kind) // len(targets)}") for t in targets]

    def run(threads):
        whole = sum(read(threads).astype(dtype) << width * i for i, read in enumerate(readers))
        for i, write in enumerate(writers):
            write(threads, whole >> width * i)

    return run


@opcode("cvt(.sat)?.([su](?:8|16|32|64)).([su](?:8|16|32|64))")
def _convert(operands, saturate, result, kind):
    limits = np.iinfo(dtype_of(result)), np.iinfo(dtype_of(kind))
    low, high = max(limit.min for limit in limits), min(limit.max for limit in limits)
    convert = (lambda a: np.clip(a, low, high)) if saturate else (lambda a: a)
    return operands.compute(convert, result, kind, wider=True)
