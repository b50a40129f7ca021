"""MultivariateNormal, which keeps a diagonal covariance as a vector."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal as TorchMultivariateNormal
from torch.distributions import kl
from torch.distributions.utils import lazy_property

from .._engine.fill import fill
from .._keys.source import Generators
from .._operations.arguments import Device
from .._operations.normal import SAMPLE
from .._torch import distributions as base
from .._torch.distributions import Size
from . import _diagonal, _sampling

_MATRICES = ("covariance_matrix", "precision_matrix", "scale_tril")


class _FromScale:
    """The factor, for torch's own methods, of a distribution that holds none."""

    def __get__(self, d: Any, owner: type | None = None) -> Any:
        if d is None:
            return self
        if d._scale is None:  # An nn.Module then looks among its buffers and parameters.
            raise AttributeError(base.FACTOR)
        return d._scale.diag_embed()


class MultivariateNormal(_sampling.Stored, TorchMultivariateNormal):
    """`torch.distributions.MultivariateNormal`, sampled by fastnoise.

    `loc`, `covariance_matrix`, `precision_matrix`, `scale_tril` and `validate_args` are as in
    torch. A diagonal matrix is noticed and never factorised, unless it needs a gradient.
    `scale_diag` gives the standard deviations with no matrix at all. `generator`, `device` and
    `dtype` are as in `Normal`.

    >>> d = fastnoise.distributions.MultivariateNormal(torch.zeros(2), 0.01 * torch.eye(2))
    >>> d.sample(generator=fastnoise.Generator(12345))
    tensor([ 0.0916, -0.0894])
    """

    __module__ = "fastnoise.distributions"  # Pickles name the public path.

    # The Cholesky factor is an ordinary attribute under torch's name, and anyone may replace it.
    # These three say what the constructor knew, and hold only while the factor is `_factor`.
    _factor: Tensor | None = None  # None for a diagonal covariance that needs no gradient.
    _scale: Tensor | None = None  # Standard deviations.
    _watched = False  # The factor was diagonal, but it is the caller's own tensor.

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
        *,
        scale_diag: Tensor | None = None,
        generator: Generators = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _sampling.check_options(generator, dtype)
        self.generator = generator
        names = (*_MATRICES, "scale_diag")
        values = (covariance_matrix, precision_matrix, scale_tril, scale_diag)
        given = {name: v for name, v in zip(names, values, strict=True) if v is not None}
        if len(given) != 1:
            raise ValueError(
                "Exactly one of covariance_matrix or precision_matrix or scale_tril or scale_diag"
                f" may be specified; got {list(given)}"
            )
        ((name, value),) = given.items()
        loc, value, batch_shape = _checked(loc, name, value, device, dtype)

        scale, watched = None, name == "scale_tril" and _diagonal.positive(value)
        if name == "scale_diag":
            scale = value
        elif name != "scale_tril" and _diagonal.positive(value):
            scale = _diagonal.deviations(value, invert=name == "precision_matrix")
        # Off the diagonal a gradient is not zero, and only the factorisation can give it.
        if name in _MATRICES[:2] and (scale is None or _sampling.differentiated(value)):
            self._factorise(loc, name, value, validate_args)
            self._hold(getattr(self, base.FACTOR), scale, False)
            return
        self._hold(value if scale is None else None, scale, watched)
        if scale is None and not watched:
            super().__init__(loc, scale_tril=value, validate_args=validate_args)
            return

        self.loc = loc.expand(*batch_shape, -1)
        # Before the matrix is set, since torch's check of it is a factorisation.
        super(TorchMultivariateNormal, self).__init__(batch_shape, loc.shape[-1:], validate_args)
        if name != "scale_diag":
            # GPyTorch's __setattr__ reads the attribute first. That would compute the lazy property
            # of this name, which sets it, and so on for ever.
            vars(self)[name] = value.expand(*batch_shape, -1, -1)
        elif base.validates(self) and not base.all_true(value > 0):
            raise ValueError(
                f"Expected parameter scale_diag to be positive, but found invalid values:\n{value}"
            )

    def _factorise(self, loc: Tensor, name: str, value: Tensor, validate: bool | None) -> None:
        """torch's constructor. It has no factorisation in 16 bits, so that is done in float32."""
        super().__init__(
            loc, **{name: value.float() if value.itemsize == 2 else value}, validate_args=validate
        )
        for each in (name, base.FACTOR) if value.itemsize == 2 else ():
            setattr(self, each, getattr(self, each).to(value.dtype))

    def _hold(self, factor: Tensor | None, scale: Tensor | None, watched: bool) -> None:
        if factor is not None:
            setattr(self, base.FACTOR, factor)
        if not isinstance(self, torch.nn.Module):
            self._factor, self._scale, self._watched = factor, scale, watched
        elif factor is None and scale is not None:  # A module keeps nothing but what it can load.
            setattr(self, base.FACTOR, scale.diag_embed())

    def _held(self) -> tuple[Tensor | None, Tensor | None, bool]:
        """The factor and what is known of it, as the arguments of `_hold`."""
        if self._scale is not None and base.FACTOR not in self.__dict__:
            return None, self._scale, False
        factor = getattr(self, base.FACTOR)
        return (
            (factor, self._scale, self._watched) if factor is self._factor else (factor, None, True)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._factor is not None:  # Release 1.0.0 kept it only under this name.
            vars(self).setdefault(base.FACTOR, self._factor)

    def expand(self, batch_shape: Size, _instance: Any = None) -> "MultivariateNormal":
        """The distribution with this `batch_shape`. It shares the generator."""
        new = base.blank(self, MultivariateNormal, _instance)
        batch_shape = torch.Size(batch_shape)
        new.generator, new.loc = self.generator, self.loc.expand(*batch_shape, -1)
        factor, scale, watched = self._held()
        new._hold(factor, scale, watched)
        for name in _MATRICES:
            if name in self.__dict__:
                setattr(new, name, getattr(self, name).expand(*batch_shape, -1, -1))
        super(TorchMultivariateNormal, new).__init__(batch_shape, self.event_shape, False)
        base.start(new, batch_shape, self.event_shape, base.validates(self))
        return new

    @property
    def scale_diag(self) -> Tensor:
        """The standard deviations, as `stddev`."""
        scale = self._held()[1]
        return self.stddev if scale is None else scale.expand_as(self.loc)

    def _deviations(self) -> Tensor | None:
        """The diagonal of the factor, if that is all there is to it just now."""
        factor, scale, watched = self._held()
        # Looking again is the only sure way: `.data` and NumPy hide a change from `_version`.
        if watched and factor is not None and _diagonal.only(factor):
            return factor.diagonal(dim1=-2, dim2=-1)
        return scale

    def _factor_is_differentiated(self) -> bool:
        factor = self._held()[0]
        return factor is not None and _sampling.differentiated(factor)

    def _shortcut(self) -> Tensor | None:
        """As `_deviations`, if they also carry every gradient."""
        return None if self._factor_is_differentiated() else self._deviations()

    def _matrix(self, name: str, power: int) -> Any:
        factor, scale, _ = self._held()
        if scale is None or factor is not None:
            return TorchMultivariateNormal.__dict__[name].wrapped(self)
        return scale.pow(power).diag_embed().expand(*self.batch_shape, -1, -1)

    @lazy_property
    def covariance_matrix(self) -> Any:
        return self._matrix("covariance_matrix", 2)

    @lazy_property
    def precision_matrix(self) -> Any:
        return self._matrix("precision_matrix", -2)

    @property
    def variance(self) -> Tensor:
        if (scale := self._shortcut()) is None:
            return super().variance
        return scale.square().expand(self.batch_shape + self.event_shape)

    def sample(self, sample_shape: Size = (), *, generator: Generators = None) -> Tensor:
        """A sample of `sample_shape`. `generator` stands in for the distribution's own."""
        with torch.no_grad():
            if generator is None:  # A subclass's rsample may take only torch's arguments.
                return self.rsample(sample_shape)
            return self.rsample(sample_shape, generator=generator)

    def rsample(self, sample_shape: Size = (), *, generator: Generators = None) -> Tensor:
        """The same bits as `sample(sample_shape, generator=generator)`, with gradients."""
        generator = self.generator if generator is None else generator
        loc, scale, shape = self.loc, self._deviations(), base.full_shape(self, sample_shape)
        if scale is None:
            out = _sampling.empty(shape, loc, getattr(self, base.FACTOR))
            return self._dense(fill(out, SAMPLE, (1.0, 0.0), (generator, None, 0), new=True))
        out = _sampling.empty(shape, loc, scale)
        if self._factor_is_differentiated():
            return fill(
                out, SAMPLE, (scale, loc), (generator, None, 0), new=True, formula=self._dense
            )
        return _sampling.reparameterised(out, loc, scale, (scale, loc), generator)

    def _dense(self, z: Tensor) -> Tensor:
        # matmul would broadcast the factor to every sample. einsum makes the samples its columns.
        product = torch.einsum("...ij,...j->...i", getattr(self, base.FACTOR).to(z.dtype), z)
        return (self.loc + product).to(z.dtype).contiguous()

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density at `value`."""
        if (scale := self._shortcut()) is None:
            return super().log_prob(value)  # type: ignore[no-any-return, no-untyped-call]
        base.validate_sample(self, value)
        distance = ((value - self.loc) / scale).square().sum(-1)
        return -0.5 * (distance + self.event_shape[0] * math.log(math.tau)) - scale.log().sum(-1)

    def entropy(self) -> Tensor:
        factor, scale, _ = self._held()
        if scale is None or factor is not None:  # torch reads only its diagonal.
            return super().entropy()  # type: ignore[no-any-return, no-untyped-call]
        constant = 0.5 * self.event_shape[0] * (1 + math.log(math.tau))
        return (constant + scale.log().sum(-1)).expand(self.batch_shape)

    def __repr__(self) -> str:
        text = str(super().__repr__())
        if self._scale is None or any(name in self.__dict__ for name in _MATRICES):
            return text
        return f"{text[:-1]}, scale_diag: {self._scale.size()})"


setattr(MultivariateNormal, base.FACTOR, _FromScale())


@kl.register_kl(MultivariateNormal, MultivariateNormal)  # type: ignore[untyped-decorator]
def _kl_divergence(p: MultivariateNormal, q: MultivariateNormal) -> Any:
    a, b = p._shortcut(), q._shortcut()
    if a is None or b is None or p.event_shape != q.event_shape:
        return base.kl_as(TorchMultivariateNormal, p, q)
    terms = (a / b).square() + ((p.loc - q.loc) / b).square() - 1
    return (0.5 * terms + (b.log() - a.log())).sum(-1)


def _checked(
    loc: Tensor, name: str, value: Tensor, device: Device, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, torch.Size]:
    """The two parameters, converted, and the batch shape."""
    for label, each in (("loc", loc), (name, value)):
        if not isinstance(each, Tensor):
            raise TypeError(f"{label} must be a tensor; got {type(each).__name__}")
    if loc.dim() < 1:
        raise ValueError("loc must be at least one-dimensional; got a 0-d tensor")
    event = tuple(loc.shape[-1:]) * (1 if name == "scale_diag" else 2)
    if tuple(value.shape[-len(event) :]) != event:
        raise ValueError(
            f"{name} must be at least {'one' if len(event) == 1 else 'two'}-dimensional, and its"
            f" shape must end in {event} to match loc; got {tuple(value.shape)}"
        )
    if device is not None or dtype is not None:
        loc, value = loc.to(device=device, dtype=dtype), value.to(device=device, dtype=dtype)
    if loc.device != value.device:
        raise ValueError(f"loc is on {loc.device} and {name} on {value.device}; pass device=")
    return loc, value, torch.broadcast_shapes(loc.shape[:-1], value.shape[: -len(event)])
