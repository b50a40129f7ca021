"""The calls that patch covers, with torch's meaning for each argument.

torch has checked the arguments' types by now, and `torch.empty` is left to deal with sizes,
dtypes, devices and `out=`. The mode is off while these run.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import init

from .. import _checks, replay
from .._engine.fill import fill, fresh
from .._engine.operation import Operation
from .._engine.tensors import is_dense, writable
from .._errors import Refusal
from .._keys import source as sources
from .._keys.generator import Generator
from .._keys.source import Keys
from .._operations.as_torch import check_std, result_of_normal, uniform_with
from .._operations.normal import NORMAL
from .._operations.permutation import permutation
from .._torch import modes
from .._torch.devices import capturing
from .._torch.tensors import is_tracked
from .._torch.tracing import traced

Source = Generator | replay.Generator | torch.Generator | None


class UnsupportedError(RuntimeError):
    """fastnoise cannot do this call, and has moved nothing. torch may, or else will say why not."""


def handler(func: Any, kwargs: dict[str, Any]) -> Callable[..., Tensor] | None:
    if "tensor" not in kwargs:
        return HANDLERS.get(func)
    # nn.init reports whatever is bound to its name, which may be another library's wrapper.
    for name, handle in _INIT.items():
        if func is getattr(init, name):
            return handle
    return None


def call(func: Any, args: Any, kwargs: dict[str, Any], default: Source) -> Tensor:
    handle, kwargs = handler(func, kwargs), dict(kwargs)
    assert handle is not None
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not all(map(is_dense, given)) or kwargs.get("layout") not in (None, torch.strided):
        raise UnsupportedError("fastnoise fills only dense tensors")
    source = kwargs.pop("generator", None) or default
    requires_grad = kwargs.pop("requires_grad", False)
    out = handle(source, *args, **kwargs)
    return out.requires_grad_() if requires_grad else out


def _draw(source: Source, out: Tensor, draw: Callable[[Tensor, Keys], object]) -> Tensor:
    """Calls `draw` with the keys that `source` stands for."""
    keys: Keys
    if source is None or isinstance(source, Generator):
        keys = source, None, 0
    elif out.is_meta or not out.numel():
        keys = sources.DEFAULT
    elif isinstance(source, replay.Generator):
        raise RuntimeError(
            "a replay.Generator models only normal draws, and on the GPU this one would have"
            " moved all later noise; run it outside the block, or in a nested"
            " fastnoise.patch(fastnoise.Generator(seed))"
        )
    elif capturing(out.device) or traced():
        raise RuntimeError(
            "under patch a torch.Generator is read on the host, so a traced or captured"
            " graph would repeat its noise; draw outside the graph, or pass no generator"
        )
    else:
        keys = sources.Source(sources.Kind.PATCHED_GENERATOR, source)
    with _torchs_errors(out, draw):
        draw(out, keys)
    return out


@contextlib.contextmanager
def _torchs_errors(out: Tensor, draw: Callable[[Tensor, Keys], object]) -> Iterator[None]:
    """A refusal of the draw itself leaves it to torch. One of this generator or memory is final."""
    try:
        yield
    except Refusal as error:
        kind = RuntimeError
        try:
            draw(torch.empty_like(out), sources.NO_NOISE)
        except Refusal:
            kind = UnsupportedError
        raise kind(f"under fastnoise.patch, {error}") from error


def _draw_normal(source: Source, out: Tensor, mean: Any, std: Any) -> Tensor:
    def draw(out: Tensor, keys: Keys) -> None:
        fill(out, NORMAL, (std, mean), keys)

    if not isinstance(source, replay.Generator) or out.is_meta or not out.numel():
        return _draw(source, out, draw)
    with _torchs_errors(out, draw):
        source._normal_(out, std, mean=mean)
    return out


def _require_floating(tensor: Tensor) -> None:
    if tensor.dtype not in _checks.FLOATING:
        raise UnsupportedError(f"fastnoise cannot fill a tensor of {tensor.dtype}")


def _std(value: Any) -> float:
    if not 0 <= (std := float(value)) < math.inf:
        raise UnsupportedError(f"fastnoise needs std >= 0.0, and finite; got {std}")
    return std


def _normal_(source: Source, tensor: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    _require_floating(tensor)
    return _draw_normal(source, tensor, float(mean), _std(std))


def _uniform_(source: Source, tensor: Tensor, low: Any = 0.0, to: Any = 1.0, **kw: Any) -> Tensor:
    def draw(out: Tensor, keys: Keys) -> None:
        def with_keys(out: Tensor, operation: Operation, *bounds: float) -> Tensor:
            return fill(out, operation, bounds, keys)

        uniform_with(with_keys, out, float(kw.get("from", low)), float(to))

    _require_floating(tensor)
    return _draw(source, tensor, draw)


def _new(
    empty: Callable[..., Tensor], draw: Callable[..., Tensor], source: Source, *args: Any, **kw: Any
) -> Tensor:
    out = empty(*args, **kw)
    return draw(source, fresh(out) if kw.get("out") is None else out)


def _normal(source: Source, mean: Any, std: Any = 1.0, size: Any = None, **kw: Any) -> Tensor:
    if size is not None:
        _std(std)
        if kw.get("device") is None and kw.get("out") is None:
            kw["device"] = modes.default_device()
        return _new(
            torch.empty, functools.partial(_normal_, mean=mean, std=std), source, size, **kw
        )

    tensors = [value for value in (mean, std) if isinstance(value, Tensor)]
    tracked = [value for value in tensors if is_tracked(value)]
    mean = mean.detach() if isinstance(mean, Tensor) else float(mean)
    std = check_std(std.detach()) if isinstance(std, Tensor) else _std(std)
    if (given := kw.get("out")) is not None and tracked:
        raise RuntimeError("out= does not support autograd; detach mean and std")
    out = result_of_normal(mean, std, given)
    out = fresh(out) if given is None else out

    _require_floating(out)
    if isinstance(source, replay.Generator) or out.is_complex():  # torch's own steps.
        noise = torch.empty_like(out)  # `out` may be the mean.
        if isinstance(std, Tensor):
            _normal_(source, noise).mul_(std)
        else:
            _normal_(source, noise, std=std)
        out.copy_(noise.add_(mean))
    else:
        _draw_normal(source, out, mean, std)
    for value in tracked:  # As in torch, their gradients exist and are zero.
        out = torch.where(torch.ones_like(out, dtype=torch.bool), out, value.to(out))
    return out


def _randperm(source: Source, n: Any, **kw: Any) -> Tensor:
    if kw.get("dtype") is None and kw.get("out") is None:
        kw["dtype"] = torch.int64

    def shuffle(out: Tensor, keys: Keys) -> None:
        writable(out)
        out.copy_(permutation(len(out), out.dtype, out.device, keys))

    return _new(torch.empty, functools.partial(_draw, draw=shuffle), source, (n,), **kw)


# Three of nn.init's functions are handed to the mode whole, and would run with it off.


@torch.no_grad()
def _init_uniform_(source: Source, tensor: Tensor, a: float, b: float) -> Tensor:
    return _uniform_(source, tensor, a, b)


def _init_kaiming_uniform_(
    source: Source, tensor: Tensor, a: float, mode: Any, nonlinearity: Any
) -> Tensor:
    if 0 in tensor.shape:
        return tensor
    std = init.calculate_gain(nonlinearity, a) / math.sqrt(modes.fan(tensor, mode))
    return _init_uniform_(source, tensor, -math.sqrt(3.0) * std, math.sqrt(3.0) * std)


_INIT: dict[str, Callable[..., Tensor]] = {
    "uniform_": _init_uniform_,
    "normal_": torch.no_grad()(_normal_),
    "kaiming_uniform_": _init_kaiming_uniform_,
}
HANDLERS: dict[Any, Callable[..., Tensor]] = {
    torch.randn: functools.partial(_new, torch.empty, _normal_),
    torch.randn_like: functools.partial(_new, torch.empty_like, _normal_),
    torch.rand: functools.partial(_new, torch.empty, _uniform_),
    torch.rand_like: functools.partial(_new, torch.empty_like, _uniform_),
    torch.normal: _normal,
    torch.randperm: _randperm,
    Tensor.normal_: _normal_,
    Tensor.uniform_: _uniform_,
}
