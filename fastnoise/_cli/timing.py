"""The short benchmark of `python -m fastnoise bench`. The full suite is in benchmarks/."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _backends
from .._install import install, uninstall
from .._keys.generator import Generator
from .._operations.attention import scaled_dot_product_attention
from .._operations.dropout import dropout
from .._operations.normal import add_normal_, normal_

Call = Callable[[], object]
SECONDS = 0.25  # For each timing.


class Case(NamedTuple):
    name: str
    # From a tensor of zeros to torch's call and ours. If they are one, ours runs under `install`.
    calls: Callable[[Tensor], tuple[Call, Call]]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        power = f"2^{self.shape[0].bit_length() - 1}"
        size = "x".join(map(str, self.shape)) if self.shape[1:] else power
        return f"{self.name} {size} {str(self.dtype).removeprefix('torch.')}"


def microseconds(call: Call, device: torch.device, seconds: float) -> float:
    """The median time of a call, from batches that each end with the device idle."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / calls

    batch(1)  # Compiles the kernel and touches the memory.
    calls = max(1, int(seconds / 10 / batch(1)))
    end, times = time.perf_counter() + seconds, [batch(calls)]
    while time.perf_counter() < end or len(times) < 3:
        times.append(batch(calls))
    return statistics.median(times) * 1e6


def _fills(x: Tensor) -> tuple[Call, Call]:
    g = Generator(0)
    return x.normal_, lambda: normal_(x, generator=g)


def _adds(x: Tensor) -> tuple[Call, Call]:
    g = Generator(0)
    return lambda: x.add_(torch.randn_like(x), alpha=0.1), lambda: add_normal_(x, 0.1, generator=g)


def _with_backward(function: Callable[[Tensor], Tensor], x: Tensor) -> Call:
    leaf = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(function(leaf), leaf, x)


def _dropouts(x: Tensor) -> tuple[Call, Call]:
    theirs = functools.partial(functional.dropout, p=0.1)
    ours = functools.partial(dropout, p=0.1, generator=Generator(0))
    return _with_backward(theirs, x), _with_backward(ours, x)


def _attentions(x: Tensor) -> tuple[Call, Call]:
    return (
        _with_backward(lambda y: functional.scaled_dot_product_attention(y, y, y, None, 0.1), x),
        _with_backward(lambda y: scaled_dot_product_attention(y, y, y, None, 0.1), x),
    )


def _steps(x: Tensor) -> tuple[Call, Call]:
    """Trains two of torch's transformer layers, with dropout of 0.1."""
    width = x.shape[2]
    sizes = width, width // 64, 4 * width
    layers = (nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in range(2))
    model = nn.Sequential(*layers).to(x)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    normal_(x, seed=0)

    def step() -> None:
        optimizer.zero_grad()
        functional.mse_loss(model(x), x).backward()
        optimizer.step()

    return step, step


def cases(device: torch.device) -> Iterator[Case]:
    """Attention comes after the draws, so that only the rows that use it can say `by chunks`."""
    is_cpu = device.type == "cpu"
    yield Case("normal_", _fills, (64,), torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        yield Case("normal_", _fills, (2**24 if is_cpu else 2**28,), dtype)
        yield Case("add_normal_", _adds, (2**24 if is_cpu else 2**26,), dtype)
        yield Case("dropout and backward", _dropouts, (8, 512, 768), dtype)
    dtype, batch, length = (torch.float32, 4, 128) if is_cpu else (torch.bfloat16, 12, 1024)
    yield Case("attention and backward", _attentions, (batch, 12, length, 64), dtype)
    yield Case("step under install", _steps, (batch, length, 128 if is_cpu else 768), dtype)


def compare(case: Case, device: torch.device) -> dict[str, Any]:
    """A row of the report. It has a problem in place of times if they would not be fastnoise's."""
    row = {"device": str(device), "case": str(case)}
    try:
        calls = case.calls(torch.zeros(case.shape, dtype=case.dtype, device=device))
        theirs = microseconds(calls[0], device, SECONDS)
        with contextlib.ExitStack() as undo:
            if calls[1] is calls[0]:
                install()
                undo.callback(uninstall)
            ours = microseconds(calls[1], device, SECONDS)
    except RuntimeError as error:  # A small GPU may lack the memory, and an old one the dtype.
        return row | {"problem": str(error).partition("\n")[0]}
    for (name, where), why in _backends.failures.items():
        if where == device and name == "attention":  # An older GPU has no other way.
            row["case"] += ", by chunks"
        elif where == device:
            return row | {"problem": f"{name} fell back: {why}"}
    return row | {"torch_us": theirs, "fastnoise_us": ours, "ratio": theirs / ours, "problem": None}
