"""Single instructions against Python's integers and fractions."""

import itertools
import math
import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from simulated_gpu.ptx import SimError
from simulated_gpu.ptx.floats import flushes_subnormals

from .harness import handwritten, launch

REGISTER = {16: "%h", 32: "%r", 64: "%rd"}


def execute(code: str, widths: list[int], rows) -> list[int]:
    """Run `code`, with {0} for the result and {1}... for one row of operands a thread."""
    names = [f"{REGISTER[width]}{i + 1}" for i, width in enumerate(widths)]
    table = np.array([[0, *(value % 2**64 for value in row)] for row in rows], np.uint64)
    body = [f"mov.u32 %r0, %ctaid.x; mad.wide.u32 %rd0, %r0, {table.strides[0]}, %rd0;"]
    body += [f"ld.global.b{widths[i]} {names[i]}, [%rd0+{8 * i}];" for i in range(1, len(names))]
    body += [code.format(*names), f"st.global.b{widths[0]} [%rd0], {names[0]};"]
    launch(handwritten("\n".join(body)), len(table), 1, table)
    return table[:, 0].tolist()


def apply(opcode: str, widths: list[int], rows) -> list[int]:
    operands = ", ".join(f"{{{i}}}" for i in range(len(widths)))
    return execute(f"{opcode} {operands};", widths, rows)


def quotient(a: int, b: int) -> int:
    return int(Fraction(a, b))


@pytest.mark.parametrize("kind", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_integer_arithmetic(kind):
    bits, rng = int(kind[1:]), random.Random(0)
    low = -(2 ** (bits - 1)) if kind[0] == "s" else 0
    values = [low, low + 1, low + 2**bits - 1, 0, 1, 7, -1 if low else 2]
    values += [low + rng.getrandbits(bits) for _ in range(8)]
    pairs = [(a, b) for a in values for b in values if b]
    models = {
        "sub": lambda a, b: a - b,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": quotient,
        "rem": lambda a, b: a - b * quotient(a, b),
        "min": min,
        "max": max,
    }
    for name, model in models.items():
        assert apply(f"{name}.{kind}", [bits] * 3, pairs) == [model(*p) % 2**bits for p in pairs]
    shifts = list(itertools.product(values, [0, 1, bits - 1, bits, 65, 2**16, 2**32 - 1]))
    assert apply(f"shr.{kind}", [bits, bits, 32], shifts) == [(a >> n) % 2**bits for a, n in shifts]
    left = [(a << min(n, 64)) % 2**bits for a, n in shifts]
    assert apply(f"shl.b{bits}", [bits, bits, 32], shifts) == left
    if bits < 64:
        wide = apply(f"mul.wide.{kind}", [2 * bits, bits, bits], pairs)
        assert wide == [a * b % 4**bits for a, b in pairs]


@pytest.mark.parametrize(("name", "sign"), [("add", 1), ("sub", -1)])
def test_carries_chain(name, sign):
    code = f"""mov.b64 {{{{%r4, %r5}}}}, {{1}}; mov.b64 {{{{%r6, %r7}}}}, {{2}};
        {name}.cc.u32 %r4, %r4, %r6; {name}c.cc.u32 %r5, %r5, %r7; {name}c.u32 %r6, 0, 0;
        mov.b64 {{0}}, {{{{%r5, %r6}}}};"""
    pairs = list(itertools.product([0, 1, 2**32 - 1, 2**32, 2**64 - 1], repeat=2))
    assert execute(code, [64] * 3, pairs) == [(a + sign * b >> 32) % 2**64 for a, b in pairs]


@pytest.mark.parametrize(
    ("opcode", "row", "expected"),
    [
        ("prmt.b32", (0x33221100, 0x77669544, 0xD705), 0xFF770095),
        ("lop3.b32", (0xF0, 0xCC, 0xAA, 0x1A), 0x1A),
        ("shf.l.wrap.b32", (0x89ABCDEF, 0x01234567, 36), 0x12345678),
        ("shf.r.clamp.b32", (0x89ABCDEF, 0x01234567, 36), 0x01234567),
        ("bfe.u32", (0xABCD, 4, 8), 0xBC),
        ("bfe.s32", (0xABCD, 4, 8), 0xFFFFFFBC),
        ("bfe.s32", (0x80000000, 28, 8), 0xFFFFFFF8),
        ("bfe.s32", (-1, 4, 0), 0),
        ("bfi.b32", (0x123, 0xAAAAAAAA, 8, 8), 0xAAAA23AA),
        ("bfi.b32", (0x123, 0xAAAAAAAA, 0, 32), 0x123),
        ("popc.b32", (0xF0F1,), 9),
        ("clz.b32", (0x100,), 23),
        ("brev.b32", (0x13,), 0xC8000000),
        ("mad.hi.u32", (2**31, 6, 4), 7),
        ("cvt.s32.s8", (0x180,), 0xFFFFFF80),
        ("cvt.sat.u8.s32", (-5,), 0),
        ("cvt.rzi.s32.f32", (0xC0200000,), 2**32 - 2),
        ("cvt.rni.s32.f32", (0x40200000,), 2),
        ("cvt.rzi.s32.f32", (0x7F800000,), 2**31 - 1),
        ("cvt.rzi.u32.f32", (0x7FC00000,), 0),
        ("cvt.rmi.f32.f32", (0xC0200000,), 0xC0400000),
        ("cvt.rn.bf16x2.f32", (0x3F818000, 0x40008000), 0x3F824000),
        ("cvt.rn.f16x2.f32", (0x3F800000, 0x477FF000), 0x3C007C00),
        ("fma.rn.bf16x2", (0x40004040, 0x40004040, 0x3F803F80), 0x40A04120),
        ("min.f32", (0, 0x80000000), 0x80000000),
        ("max.f32", (0x80000000, 0), 0),
        ("max.f32", (0x7FC00000, 0xBF800000), 0xBF800000),
        ("max.f32", (0xBF800000, 0x7FC00000, 0x3F800000), 0x3F800000),
        ("min.f32", (0x3F800000, 0x7FC00000), 0x3F800000),
        ("copysign.f32", (0x80000001, 0x3F800000), 0xBF800000),
        ("neg.f32", (0,), 0x80000000),
    ],
)
def test_known_answers(opcode, row, expected):
    assert apply(opcode, [32] * (len(row) + 1), [row]) == [expected]


@pytest.mark.parametrize(("test", "expected"), [("ne", [0, 1, 0]), ("geu", [1, 0, 1])])
def test_comparisons_with_nan(test, expected):
    code = f"setp.{test}.f32 %p0, {{1}}, 0f3F800000; selp.u32 {{0}}, 1, 0, %p0;"
    assert execute(code, [32, 32], [[0x3F800000], [0], [0x7FC00000]]) == expected


def test_indexed_branch():
    code = """arms: .branchtargets zero, one, zero; brx.idx {1}, arms;
        one: mov.u32 {0}, 11; bra.uni end; zero: mov.u32 {0}, 10; end:"""
    assert execute(code, [32, 32], [[1], [0], [2]]) == [11, 10, 10]
    with pytest.raises(SimError, match="out of range"):
        execute(code, [32, 32], [[3]])


def test_stmatrix_transposes():
    body = """
        .shared .align 16 .b8 tile[128];
        mad.lo.u32 %r1, %r0, 0x20002, 0x10000; mov.u32 %r2, tile;
        mad.lo.u32 %r3, %r0, 16, %r2; stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r3], {%r1};
        mad.lo.u32 %r3, %r0, 4, %r2; ld.shared.b32 %r1, [%r3];
        mad.wide.u32 %rd0, %r0, 4, %rd0; st.global.b32 [%rd0], %r1;"""
    out = np.zeros((8, 8), np.uint16)
    launch(handwritten(body), 1, 32, out)
    assert (out.T.ravel() == np.arange(64)).all()


class Format:
    """A binary float format, defined from nothing but fractions."""

    def __init__(self, kind: str):
        self.bits, self.fraction = {
            "f16": (16, 10),
            "bf16": (16, 7),
            "f32": (32, 23),
            "f64": (64, 52),
        }[kind]
        self.sign = 1 << self.bits - 1
        self.infinity = self.sign - (1 << self.fraction)
        self.one = self.infinity >> 1 & self.infinity
        self.tiny = Fraction(2) ** (1 - (self.one >> self.fraction) - self.fraction)

    def value(self, bits: int) -> Fraction:
        shift = max((bits % self.sign >> self.fraction) - 1, 0)
        size = (bits % self.sign - (shift << self.fraction) << shift) * self.tiny
        return -size if bits & self.sign else size

    def round(self, value: Fraction) -> int:
        units = abs(value) / self.tiny
        shift = max(math.floor(units).bit_length() - self.fraction - 1, 0)
        size = min((shift << self.fraction) + round(units / 2**shift), self.infinity)
        return size | self.sign * (value < 0)

    def fma(self, a: int, b: int, c: int) -> int:
        exact = self.value(a) * self.value(b) + self.value(c)
        return self.round(exact) if exact else (a ^ b) & c & self.sign


def fma_cases(f: Format) -> list[tuple[int, int, int]]:
    rng = random.Random(1)
    edges = [0, 1, 1 << f.fraction, f.one - 1, f.one + 1, f.infinity - 1]
    cases = list(itertools.product(edges + [edge | f.sign for edge in edges], repeat=3))
    for _ in range(600):
        a, b, c = (rng.randrange(f.infinity) | rng.choice([0, f.sign]) for _ in range(3))
        near, other = (f.one + rng.getrandbits(f.fraction) for _ in range(2))
        cancels = f.round(-f.value(near) * f.value(other))
        # An odd number times 1.5 is a tie, which only a tiny addend breaks.
        speck = f.round(Fraction(rng.choice([1, -1]), 2**140))
        tie = (near | 1, f.one | 1 << f.fraction - 1, speck)
        cases += [(a, b, c), (near, other, cancels), tie, (a >> 9, near, c >> 9)]
    return cases


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("kind", ["f16", "bf16", "f32", "f64"])
def test_fma_rounds_once(kind, flush):
    f = Format(kind)
    cases = fma_cases(f)
    if not torch.set_flush_denormal(flush):
        pytest.skip("this CPU has no flush-to-zero mode")
    try:
        results = apply(f"fma.rn.{kind}", [f.bits] * 4, cases)
        assert flushes_subnormals() == flush
    finally:
        torch.set_flush_denormal(False)
    assert results == [f.fma(*case) for case in cases]


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_fma_with_infinities(kind):
    f = Format(kind)
    big, minus_infinity = f.infinity - 1, f.infinity | f.sign
    rows = [(big, big, minus_infinity), (f.infinity, 1, big), (f.infinity, 0, f.one)]
    *infinite, nan = apply(f"fma.rn.{kind}", [f.bits] * 4, rows)
    assert infinite == [minus_infinity, f.infinity]
    assert nan % f.sign > f.infinity


def test_packed_fma_works_on_each_half():
    f = Format("f32")
    cases = fma_cases(f)[-200:]
    pairs = list(itertools.pairwise(cases))
    rows = [[x | y << 32 for x, y in zip(low, high, strict=True)] for low, high in pairs]
    expected = [f.fma(*low) | f.fma(*high) << 32 for low, high in pairs]
    assert apply("fma.rn.f32x2", [64] * 4, rows) == expected


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        *itertools.product(["f16", "bf16"], ["f32", "f64"]),
        *itertools.product(["bf16", "f32", "f64"], ["s64", "u64"]),
        ("f32", "f64"),
    ],
)
def test_conversions_round_once_beside_ties(result, kind):
    f, rng = Format(result), random.Random(2)
    if kind[0] == "f":
        source = Format(kind)
        below = [0, 1, f.infinity - 1, *(rng.randrange(f.infinity) for _ in range(200))]
        ties = [source.round((f.value(n) + f.value(n + 1)) / 2) for n in below]
        inputs = [
            tie + step | sign for tie in ties for step in (-1, 0, 1) for sign in (0, source.sign)
        ]
        values = map(source.value, inputs)
    else:
        top = 63 if kind == "u64" else 62
        ties = [2**top + (2 * rng.getrandbits(6) + 1 << top - f.fraction - 1) for _ in range(50)]
        values = inputs = [(tie + step) * (top - 62 or -1) for tie in ties for step in (-1, 0, 1)]
    results = apply(f"cvt.rn.{result}.{kind}", [f.bits, int(kind[1:])], [[n] for n in inputs])
    assert results == [f.round(Fraction(value)) for value in values]
