"""Normal. Parameters that are Python numbers become tensors only when someone reads them."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributions.utils import broadcast_all

from .._backends.capture import lasting, outside_capture
from .._engine.fill import fill
from .._engine.operators import library
from .._keys.generator import Generator
from .._keys.source import Generators
from .._operations.arguments import Device
from .._operations.normal import SAMPLE
from .._torch import compilers
from .._torch.devices import capturing
from .._torch.distributions import Size, blank, full_shape, start
from .._torch.tensors import in_memory
from .._torch.tracing import eager, unwatched
from . import _sampling

_NO_SHAPE = torch.Size()
_PLAIN = Tensor, torch.nn.Parameter


class _OnFirstRead:
    """Makes `loc` or `scale`, which from then on is an ordinary attribute."""

    def __init__(self, name: str, index: int) -> None:
        self.name, self.index = name, index

    def __get__(self, normal: Any, owner: type | None = None) -> Any:
        if normal is None:
            return self
        number, like = normal._numbers[self.index], normal._like
        if not is_dynamo_compiling():
            tensor = _lasting(number, like)
        elif normal._born_compiled:
            tensor = _full(number, like)
        else:
            tensor = _outside_cuda_graphs(_full(number, like))
        setattr(normal, self.name, tensor)
        return tensor


def _lasting(number: float, like: Tensor) -> Tensor:
    """An ordinary tensor, whatever trace, transform, capture or inference mode is reading it."""
    if not in_memory(like):
        return _full(number, like)
    if eager() and not torch.is_inference_mode_enabled() and not capturing(like.device):
        return _full(number, like)
    with torch.inference_mode(False), unwatched(), outside_capture(like.device):
        return lasting((), like.dtype, like.device).copy_(_full(number, like))


def _trace_lasting(tensor: Tensor) -> Tensor:
    compilers.forgo_cuda_graphs(_outside_cuda_graphs, "it makes a fastnoise.Normal's parameter")
    return torch.empty_like(tensor)


# Inductor's CUDA graphs write over their results at the next replay, and a parameter must last.
# Once it is there, the code is compiled again without this operator.
_outside_cuda_graphs = library.define(
    "lasting(Tensor tensor) -> Tensor", torch.clone, _trace_lasting, twin=False
)


class Normal(_sampling.Stored, torch.distributions.Normal):
    """`torch.distributions.Normal`, sampled by fastnoise.

    `loc`, `scale` and `validate_args` are as in torch. Without a `generator` the key comes from
    torch's generator, as in `normal_`. `device` and `dtype` place parameters that are numbers,
    and convert those that are tensors.

    >>> fastnoise.Normal(0.0, 0.1, generator=fastnoise.Generator(12345)).sample((2,))
    tensor([ 0.0916, -0.0894])
    """

    __module__ = "fastnoise.distributions"  # Pickles name the public path.

    loc: Any = _OnFirstRead("loc", 0)
    scale: Any = _OnFirstRead("scale", 1)
    _numbers: tuple[Any, Any] = (None, None)  # loc and scale, where they were given as numbers.
    _like: Tensor  # Where both were: an empty tensor with their dtype and device.
    _born_compiled = False

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float,
        validate_args: bool | None = None,
        *,
        generator: Generators = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dtype is not None or not (generator is None or type(generator) is Generator):
            _sampling.check_options(generator, dtype)
        self.generator = generator
        plain = type(loc) in _PLAIN and type(scale) in _PLAIN and device is None and dtype is None
        if plain and type(self) is Normal and self._start_unchecked(loc, scale, validate_args):
            return
        self._numbers = mean, sigma = _number(loc), _number(scale)
        if mean is None or sigma is None:
            super().__init__(*_tensors(loc, scale, device, dtype), validate_args)
            return

        like = torch.empty(0, device=device, dtype=dtype)
        if type(self) is not Normal:  # A subclass may have constraints and bases of its own.
            super().__init__(_full(mean, like), _full(sigma, like), validate_args)
            return
        self._like = like
        if is_dynamo_compiling():
            self._born_compiled = True
        # A smaller scale may round to zero. torch judges the doubtful cases, on the host.
        if start(self, _NO_SHAPE, _NO_SHAPE, validate_args) and not (sigma > 1e-7 and mean == mean):
            host = like.new_empty(0, device="cpu")
            torch.distributions.Normal(_full(mean, host), _full(sigma, host), True)

    def _start_unchecked(self, loc: Any, scale: Any, validate_args: bool | None) -> bool:
        """torch's constructor for two tensors, more quickly. False if they need validating."""
        if (shape := loc.shape) != scale.shape:
            loc, scale = torch.broadcast_tensors(loc, scale)
            shape = loc.shape
        self.loc, self.scale = loc, scale
        return not start(self, shape, _NO_SHAPE, validate_args)

    def expand(self, batch_shape: Size, _instance: Any = None) -> "Normal":
        """The distribution with this `batch_shape`. It shares the generator."""
        new = blank(self, Normal, _instance)
        super().expand(batch_shape, new)  # type: ignore[no-untyped-call]
        new.generator, new._numbers = self.generator, self._numbers
        return new

    def sample(self, sample_shape: Size = (), *, generator: Generators = None) -> Tensor:
        """A sample of `sample_shape`. `generator` stands in for the distribution's own."""
        if generator is None:
            generator = self.generator
        known = self.__dict__
        if "loc" in known or "scale" in known or "_like" not in known:
            return self._from_tensors(sample_shape, generator, False)
        mean, sigma = self._numbers
        if isinstance(sample_shape, tuple) and sample_shape:
            out = self._like.new_empty(*sample_shape)  # torch parses this form fastest.
        else:
            out = self._like.new_empty(full_shape(self, sample_shape))
        return fill(out, SAMPLE, (sigma, mean), (generator, None, 0), new=True)

    def rsample(self, sample_shape: Size = (), *, generator: Generators = None) -> Tensor:
        """The same bits as `sample(sample_shape, generator=generator)`, with gradients."""
        known = self.__dict__
        if "loc" in known or "scale" in known or "_like" not in known:
            generator = self.generator if generator is None else generator
            return self._from_tensors(sample_shape, generator, True)
        return Normal.sample(self, sample_shape, generator=generator)

    def _from_tensors(self, sample_shape: Any, generator: Generators, gradient: bool) -> Tensor:
        loc, scale = self.loc, self.scale
        if not (isinstance(loc, Tensor) and isinstance(scale, Tensor)):  # A number was assigned.
            loc, scale = broadcast_all(loc, scale)
        out = _sampling.empty(full_shape(self, sample_shape), loc, scale)
        mean, sigma = self._numbers
        values = (
            scale if sigma is None else _current(scale, sigma),
            loc if mean is None else _current(loc, mean),
        )
        if gradient:
            return _sampling.reparameterised(out, loc, scale, values, generator)
        return fill(out, SAMPLE, values, (generator, None, 0), new=True)

    def __repr__(self) -> str:
        loc, scale = (p if p.numel() == 1 else p.size() for p in (self.loc, self.scale))
        if type(self) is Normal:
            return f"Normal(loc: {loc}, scale: {scale})"
        return str(super().__repr__())


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value
    return float(value) if isinstance(value, (int, numbers.Real)) else None


def _tensors(loc: Any, scale: Any, device: Device, dtype: torch.dtype | None) -> tuple[Any, Any]:
    """Whatever is neither a number nor a tensor is left for torch to judge."""
    if device is not None or dtype is not None:
        loc, scale = (
            p.to(device=device, dtype=dtype) if isinstance(p, Tensor) else p for p in (loc, scale)
        )
    if isinstance(loc, Tensor) and (sigma := _number(scale)) is not None:
        return loc, _full(sigma, loc)
    if isinstance(scale, Tensor) and (mean := _number(loc)) is not None:
        return _full(mean, scale), scale
    return loc, scale


def _full(number: float, like: Tensor) -> Tensor:
    """`torch.tensor(number)` without its copy from the host, which would wait for the GPU."""
    dtype = like.dtype
    if dtype.is_floating_point and abs(number) > torch.finfo(dtype).max:
        number = math.copysign(math.inf, number)
    if dtype.is_floating_point and is_dynamo_compiling():  # `full` would recompile for each value.
        return torch.ones((), dtype=dtype, device=like.device) * number
    return torch.full((), number, dtype=dtype, device=like.device)


def _current(tensor: Tensor, number: float) -> float | Tensor:
    """A parameter as the kernel is to see it, given the number that it began as.

    A 16-bit tensor that still holds its number stands for that number unrounded, so reading `loc`
    does not change the samples. Values decide this, since `.data` hides a change from `_version`.
    """
    if not tensor.is_floating_point():
        return tensor
    tensor = tensor.detach()
    if tensor.dtype.itemsize == 2:
        exact = _full(number, wide := tensor.float())
        tensor = torch.where(tensor == _full(number, tensor), exact, wide)
    # A number takes the quicker path.
    if eager() and type(tensor) is Tensor and tensor.is_cpu and not tensor.dim():
        value = float(tensor.item())
        if 1e-18 < abs(value) < 1e18 or (value == 0 and number == 0):
            return value
    return tensor
