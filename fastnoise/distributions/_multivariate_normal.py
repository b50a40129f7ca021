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


class MultivariateNormal(_sampling.Stored, base.FactorOnDemand, TorchMultivariateNormal):
    """`torch.distributions.MultivariateNormal`, sampled by fastnoise.

    A diagonal matrix is noticed and never factorised, unless it needs a gradient. `scale_diag`
    gives the standard deviations with no matrix at all. The other keywords are as in `Normal`.

    >>> d = fastnoise.distributions.MultivariateNormal(torch.zeros(2), 0.01 * torch.eye(2))
    >>> d.sample(generator=fastnoise.Generator(12345))
    tensor([ 0.0916, -0.0894])
    """

    __module__ = "fastnoise.distributions"  # Pickles name the public path.

    # At least one of these two is set. Where both are, the factor is there for its gradient.
    _scale: Tensor | None = None  # Standard deviations.
    _factor: Tensor | None = None  # The Cholesky factor.
    _watched = False  # The factor is the caller's own tensor, and was diagonal when given.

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

        if name == "scale_diag":
            self._scale = value
        elif name == "scale_tril":
            self._factor, self._watched = value, _diagonal.positive(value)
        elif _diagonal.positive(value):
            self._scale = _diagonal.deviations(value, invert=name == "precision_matrix")
        diagonal = self._watched or self._scale is not None
        # Off the diagonal a gradient is not zero, and only the factorisation can give it.
        if not diagonal or (name in _MATRICES[:2] and _sampling.differentiated(value)):
            super().__init__(loc, **{name: value}, validate_args=validate_args)
            return

        self.loc = loc.expand(*batch_shape, -1)
        # Before the matrix is set, since torch's check of it is a factorisation.
        super(TorchMultivariateNormal, self).__init__(batch_shape, loc.shape[-1:], validate_args)
        if name != "scale_diag":
            setattr(self, name, value.expand(*batch_shape, -1, -1))
        elif base.validates(self) and not base.all_true(value > 0):
            raise ValueError(
                f"Expected parameter scale_diag to be positive, but found invalid values:\n{value}"
            )

    def expand(self, batch_shape: Size, _instance: Any = None) -> "MultivariateNormal":
        new = base.blank(self, MultivariateNormal, _instance)
        batch_shape = torch.Size(batch_shape)
        new.generator, new.loc = self.generator, self.loc.expand(*batch_shape, -1)
        new._scale, new._factor, new._watched = self._scale, self._factor, self._watched
        for name in _MATRICES:
            if name in self.__dict__:
                setattr(new, name, getattr(self, name).expand(*batch_shape, -1, -1))
        super(TorchMultivariateNormal, new).__init__(batch_shape, self.event_shape, False)
        base.start(new, batch_shape, self.event_shape, base.validates(self))
        return new

    @property
    def scale_diag(self) -> Tensor:
        """The standard deviations, as `stddev`."""
        return self.stddev if self._scale is None else self._scale.expand_as(self.loc)

    def _cholesky(self) -> Tensor:
        if self._factor is not None:
            return self._factor
        assert self._scale is not None
        return self._scale.diag_embed()

    def _deviations(self) -> Tensor | None:
        """The diagonal of the factor, if that is all there is to it just now."""
        # Looking again is the only sure way: `.data` and NumPy hide a change from `_version`.
        if self._watched and self._factor is not None and _diagonal.only(self._factor):
            return self._factor.diagonal(dim1=-2, dim2=-1)
        return self._scale

    def _factor_is_differentiated(self) -> bool:
        return self._factor is not None and _sampling.differentiated(self._factor)

    def _shortcut(self) -> Tensor | None:
        """As `_deviations`, if they also carry every gradient."""
        return None if self._factor_is_differentiated() else self._deviations()

    def _matrix(self, name: str, power: int) -> Any:
        if self._factor is not None:
            return TorchMultivariateNormal.__dict__[name].wrapped(self)
        assert self._scale is not None
        return self._scale.pow(power).diag_embed().expand(*self.batch_shape, -1, -1)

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
        """`generator` stands in for the distribution's own, for this call."""
        with torch.no_grad():
            if generator is None:  # A subclass's rsample may take only torch's arguments.
                return self.rsample(sample_shape)
            return self.rsample(sample_shape, generator=generator)

    def rsample(self, sample_shape: Size = (), *, generator: Generators = None) -> Tensor:
        """The same bits as `sample`, with gradients."""
        generator = self.generator if generator is None else generator
        loc, scale, shape = self.loc, self._deviations(), base.full_shape(self, sample_shape)
        if scale is None:
            out = _sampling.empty(shape, loc, self._cholesky())
            return self._dense(fill(out, SAMPLE, (1.0, 0.0), generator, new=True))
        out = _sampling.empty(shape, loc, scale)
        if self._factor_is_differentiated():
            return fill(out, SAMPLE, (scale, loc), generator, new=True, formula=self._dense)
        return _sampling.reparameterised(out, loc, scale, (scale, loc), generator)

    def _dense(self, z: Tensor) -> Tensor:
        # matmul would broadcast the factor to every sample. einsum makes the samples its columns.
        product = torch.einsum("...ij,...j->...i", self._cholesky().to(z.dtype), z)
        return (self.loc + product).to(z.dtype).contiguous()

    def log_prob(self, value: Tensor) -> Tensor:
        if (scale := self._shortcut()) is None:
            return super().log_prob(value)  # type: ignore[no-any-return, no-untyped-call]
        base.validate_sample(self, value)
        distance = ((value - self.loc) / scale).square().sum(-1)
        return -0.5 * (distance + self.event_shape[0] * math.log(math.tau)) - scale.log().sum(-1)

    def entropy(self) -> Tensor:
        if self._factor is not None:  # torch reads only its diagonal.
            return super().entropy()  # type: ignore[no-any-return, no-untyped-call]
        assert self._scale is not None
        constant = 0.5 * self.event_shape[0] * (1 + math.log(math.tau))
        return (constant + self._scale.log().sum(-1)).expand(self.batch_shape)

    def __repr__(self) -> str:
        text = str(super().__repr__())
        if self._scale is None or any(name in self.__dict__ for name in _MATRICES):
            return text
        return f"{text[:-1]}, scale_diag: {self._scale.size()})"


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
