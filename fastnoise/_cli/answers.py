"""Checks a device against the known answers, through the public functions.

The released digests fix its inputs, so it cannot take them from _backends/probes.py.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._checks import REAL
from .._engine.fill import fill
from .._install import draws
from .._keys.generator import Generator
from .._keys.source import of_generators
from .._operations.added import added, scale_for
from .._operations.bernoulli import bernoulli_
from .._operations.counts import binomial, poisson
from .._operations.dropout import dropout
from .._operations.exponential import exponential_
from .._operations.gamma import beta, dirichlet, gamma
from .._operations.integers import randint_like
from .._operations.multinomial import multinomial
from .._operations.normal import add_normal_, normal_
from .._operations.permutation import randperm
from .._operations.rounding import add_stochastic_, copy_stochastic_
from .._operations.sums import add_normal_sum_
from .._operations.truncated import trunc_normal_
from .._operations.uniform import SLOPES, uniform_
from .._stream import FOLDER

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Each part has a digest too.
FILES = {
    1: "known_answers.txt",
    2: "known_answers_2.txt",
    3: "known_answers_3.txt",
    4: "known_answers_4.txt",
}

# By the name in the files: the call, and how many of a line's numbers are scalars. `x` holds any
# others, and `s` is the scalars.
_CALLS: dict[str, tuple[Callable[[Tensor, tuple[Any, ...], Generator], Tensor], int]] = {
    "normal": (lambda x, s, g: normal_(x, s[0], mean=s[1], generator=g), 2),
    "add": (lambda x, s, g: add_normal_(x.fill_(s[2]), s[0], alpha=s[1], generator=g), 3),
    "uniform": (lambda x, s, g: uniform_(x, *s, generator=g), 2),
    "truncated": (
        lambda x, s, g: trunc_normal_(x, s[0], mean=s[1], low=s[2], high=s[3], generator=g),
        4,
    ),
    "permutation": (lambda x, s, g: randperm(x.numel(), device=x.device, generator=g), 0),
    "bernoulli": (lambda x, s, g: bernoulli_(x, *s, generator=g), 1),
    # A long draw's scalar is the dtype of the output.
    "bernoulli_tensor": (
        lambda x, s, g: bernoulli_(x.clone().to(*s or [x.dtype]), x, generator=g),
        0,
    ),
    "dropout": (lambda x, s, g: dropout(x, *s, generator=g), 1),
    "integers": (lambda x, s, g: randint_like(x, *s, generator=g), 2),
    "exponential": (lambda x, s, g: exponential_(x, *s, generator=g), 1),
    "multinomial": (
        lambda x, s, g: multinomial(x.view(int(s[2]), -1), int(s[0]), s[1] == 1, generator=g),
        3,
    ),
    "gamma": (lambda x, s, g: gamma(x, generator=g), 0),
    "beta": (lambda x, s, g: beta(x, torch.full_like(x, *s), generator=g), 1),
    "dirichlet": (lambda x, s, g: dirichlet(x, generator=g), 0),
    "poisson": (lambda x, s, g: poisson(x, generator=g), 0),
    "binomial": (lambda x, s, g: binomial(torch.full_like(x, *s), x, generator=g), 1),
    "to_float16": (lambda x, s, g: copy_stochastic_(x.half(), x, generator=g), 0),
    "to_bfloat16": (lambda x, s, g: copy_stochastic_(x.bfloat16(), x, generator=g), 0),
    "add_rounded": (
        lambda x, s, g: add_stochastic_(
            torch.full_like(x, s[0]), x.float() if s[2] else x, alpha=s[1], generator=g
        ),
        3,
    ),
    "to_float32": (lambda x, s, g: copy_stochastic_(x.float(), x, generator=g), 0),
    "add_to_float32": (lambda x, s, g: add_stochastic_(x.float(), x, alpha=s[0], generator=g), 1),
    "add_with_rounding": (
        lambda x, s, g: add_normal_(x, s[0], alpha=s[1], generator=g, rounding_seed=int(s[2])),
        3,
    ),
    "sum": (
        lambda x, s, g: add_normal_sum_(
            x, [g.seed ^ k for k in range(3)], s[:3], offset=g.offset, rounding_seed=int(s[3])
        ),
        4,
    ),
    "perturbed": (lambda x, s, g: added(x, scale_for(x.dtype, *s), (g, None, 0)), 2),
    # Only `install` has these.
    "log_normal": (lambda x, s, g: draws.log_normal_(of_generators([g], False), x, *s), 2),
    "cauchy": (lambda x, s, g: draws.cauchy_(of_generators([g], False), x, *s), 2),
    "geometric": (lambda x, s, g: draws.geometric_(of_generators([g], False), x, *s), 1),
    "slopes": (lambda x, s, g: fill(x.clone(), SLOPES, (*s, x), (g, None, 0)), 2),
}


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have none, and nor have some of Intel's."""
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


class Case(NamedTuple):
    draw: str
    dtype: torch.dtype
    seed: int
    stream: int
    offset: int
    scalars: tuple[Any, ...]
    input: tuple[float, ...] = ()

    def tensor(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """The input, repeated. A 2-D shape is laid out by columns, for the strided kernels."""
        out = torch.empty(shape[::-1], dtype=self.dtype, device=device).t()
        if self.input:
            period = torch.tensor(self.input, dtype=torch.float64, device="cpu").to(self.dtype)
            out.copy_(period.repeat(-(-out.numel() // len(period)))[: out.numel()].view(shape))
        return out

    def run(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """On the CPU if the device lacks the dtype, so that a digest still checks the rest."""
        if self.dtype in (torch.float64, torch.complex128) and not has_float64(device):
            device = torch.device("cpu")
        g = Generator(self.seed, stream=self.stream, offset=self.offset)
        return _CALLS[self.draw][0](self.tensor(shape, device), self.scalars, g)


def lines(kind: str, part: int = 1) -> list[tuple[list[str], list[str]]]:
    """The words before and after the colon, for each line of the file that starts with `kind`."""
    text = (FOLDER / FILES[part]).read_text("utf-8")
    pairs = (line.split(" : ") for line in text.splitlines() if line.startswith(f"{kind} "))
    return [(question.split()[1:], answer.split()) for question, answer in pairs]


def known_answers(part: int = 1) -> Iterator[tuple[Case, list[str]]]:
    for (draw, dtype, seed, stream, offset, *words), answer in lines("draw", part):
        key, count = (int(seed), int(stream), int(offset)), _CALLS[draw][1]
        numbers = tuple(map(int if draw == "integers" else float, words))
        yield Case(draw, getattr(torch, dtype), *key, numbers[:count], numbers[count:]), answer


def little_endian(tensor: Tensor) -> bytes:
    tensor = tensor.cpu().contiguous().flatten()
    tensor = torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor
    size = tensor.element_size()
    return bytes(tensor.view(_BITS[size]).numpy().astype(f"<i{size}", copy=False).tobytes())


def hex_words(tensor: Tensor) -> list[str]:
    size = tensor.element_size() // (2 if tensor.is_complex() else 1)
    return little_endian(tensor)[::-1].hex(" ", size).split()[::-1]


def wrong_answers(device: torch.device, part: int = 1) -> list[Case]:
    wrong = []
    for case, answer in known_answers(part):
        size = len(case.input or answer) // (1 + case.dtype.is_complex)
        if hex_words(case.run((size,), device)) != answer:
            wrong.append(case)
    return wrong


_DRAWS = {
    "normal": (0.3, 0.1),
    "add": (0.3, -1.5, 0.75),
    "uniform": (-0.3, 1.1),
    "truncated": (0.3, 0.1, -0.2, 1.1),
}
_KEY = 0xFEDCBA9876543210, 0x0F1E2D3C4B5A6978
_EVEN, _ODD = 2**34 - 500_000, 2**34 - 500_001  # Offsets in and out of phase with the pointer.
# A GPU's dense kernels start at 2^20 elements.
_LAYOUTS = (_EVEN, (2**20 + 5,)), (_ODD, (2**20 + 5,)), (_ODD, (301, 203))
_SHORT = (2**34 - 5000, (20_005,)), (2**34 - 5001, (20_005,)), (2**34 - 5001, (101, 203))
_REAL = sorted(REAL, key=str)
_SIZES = torch.int8, torch.int16, torch.int32, torch.int64
_RANGES = (-100, 101), (-30_000, 7), (-(2**31), 10**9), (-(2**63), 6 * 10**18 + 1)
_INPUT = (0.5, 0.0, 0.8125, 2**-14, 1.0, 0.09375, 0.99609375)  # Exact in every real dtype.
_AMOUNTS = (0.0, 2**-10, 0.375, 1.0, 2.5, 12.5, 12.625, 160.0, 49152.0)  # And so are these.
_SIGNED = (0.3, -1e-6, 257.1, -0.0, -3e-8, 7e4, -1.001, 5e-5, 1e-40)
# Frozen, so that a digest can be compared with any other release's.
LONG_DRAWS: dict[int, list[tuple[Case, tuple[int, ...]]]] = {
    1: [
        (Case(draw, dtype, *_KEY, offset, scalars), shape)
        for draw, scalars in _DRAWS.items()
        for dtype in _REAL
        for offset, shape in _LAYOUTS
    ]
    + [
        (Case("permutation", torch.int64, *_KEY, offset, ()), (n,))
        for offset, n in ((_EVEN, 2**20 + 5), (_ODD, 2**20 + 5), (_ODD, 1001))
    ],
    2: [
        (Case(draw, dtype, *_KEY, offset, scalars, input), shape)
        for draw, dtype, scalars, input, layouts in [
            *(("bernoulli", dtype, (0.3,), (), _LAYOUTS) for dtype in _SIZES),
            *(("bernoulli_tensor", p, (t,), _INPUT, _SHORT) for p in _REAL[2:] for t in _SIZES),
            *(("dropout", dtype, (0.1,), _INPUT, _LAYOUTS) for dtype in _REAL),
            *(("integers", t, r, (), _LAYOUTS) for t, r in zip(_SIZES, _RANGES, strict=True)),
            ("integers", torch.int64, (-7, 3 * 10**9), (), _LAYOUTS),
            *(("exponential", dtype, (0.3,), (), _LAYOUTS) for dtype in _REAL),
        ]
        for offset, shape in layouts
    ]
    + [
        (Case("multinomial", dtype, *_KEY, offset, (samples, replace, rows), _INPUT), shape)
        for dtype in _REAL[2:]
        for (offset, shape), rows in zip(_SHORT, (1, 1, 101), strict=True)
        for samples, replace in ((1, 0), (50, 0), (shape[-1] * 6 // 7 - 1, 0), (shape[-1], 1))
    ],
    3: [
        (Case(draw, dtype, *_KEY, offset, scalars, input), shape)
        for draw, dtypes, scalars, input in [
            *((name, _REAL, (), _AMOUNTS) for name in ("gamma", "dirichlet", "poisson")),
            ("beta", _REAL, (0.75,), _AMOUNTS),
            ("binomial", _REAL, (96.0,), _INPUT),
            *((name, [torch.float32], (), _SIGNED) for name in ("to_float16", "to_bfloat16")),
            *(("add_rounded", _REAL[:2], (0.75, -0.01, wide), _INPUT) for wide in (0, 1)),
            *((name, _REAL[2:], (0.1, 0.3), ()) for name in ("log_normal", "cauchy")),
            ("geometric", [torch.float64], (0.01,), ()),
            ("slopes", _REAL, (0.1, 0.4), _INPUT),
        ]
        for dtype in dtypes
        for offset, shape in _SHORT[1:]
    ],
    4: [
        (Case(draw, dtype, _KEY[0], stream, offset, scalars, _INPUT), shape)
        for draw, dtypes, stream, scalars, layouts in [
            ("sum", _REAL, 0, (0.003, -0.3, 0.01, 7), _SHORT),
            ("add_with_rounding", _REAL[:2], _KEY[1], (0.3, -0.01, 7), _SHORT),
            ("perturbed", _REAL, _KEY[1], (0.3, -1.5), _LAYOUTS),
            ("to_float32", _REAL[:1], _KEY[1], (), _SHORT),
            ("add_to_float32", (torch.bfloat16, torch.float32), _KEY[1], (-0.01,), _SHORT),
        ]
        for dtype in dtypes
        for offset, shape in layouts[1:]
    ],
}


def digest(device: torch.device, tick: Callable[[], object] = lambda: None, part: int = 1) -> str:
    """The SHA-256 of long draws from every kernel of that part."""
    total = hashlib.sha256()
    for case, shape in LONG_DRAWS[part]:
        total.update(little_endian(case.run(shape, device)))
        tick()
    return total.hexdigest()


def expected_digest(part: int = 1) -> str:
    return lines("digest", part)[0][1][0]
