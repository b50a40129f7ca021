"""torch's distributions, with nothing changed but where their samples come from."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from .._keys.source import Generators, source
from .._operations import gamma_gradients
from .._operations.counts import poisson
from .._operations.gamma import beta, dirichlet, gamma, least_value
from .._operations.multinomial import multinomial
from .._torch.distributions import Size, blank, full_shape
from . import _sampling


class _Keyed(_sampling.Stored):
    """It takes the arguments of torch's class, and `generator=`."""

    _ours: ClassVar[type]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if _Keyed in cls.__bases__:  # Pickles name the public path.
            cls._ours, cls.__module__ = cls, "fastnoise.distributions"

    def __init__(self, *args: Any, generator: Generators = None, **kwargs: Any) -> None:
        _sampling.check_options(generator, None)
        super().__init__(*args, **kwargs)
        self.generator = generator

    def expand(self, batch_shape: Size, _instance: Any = None) -> Any:
        """The distribution with this `batch_shape`. It shares the generator."""
        new: Any = blank(self, self._ours, _instance)
        new.generator = self.generator
        return super().expand(batch_shape, new)  # type: ignore[misc]

    def sample(self, sample_shape: Size = (), *, generator: Generators = None) -> Tensor:
        """A sample of `sample_shape`. `generator` stands in for the distribution's own."""
        with torch.no_grad():
            return self._sample(sample_shape, generator)

    def _sample(self, sample_shape: Size, generator: Generators) -> Tensor:
        shape = full_shape(self, torch.Size(sample_shape))
        return self._draw(shape, self.generator if generator is None else generator)

    def _draw(self, shape: torch.Size, generator: Generators) -> Tensor:
        raise NotImplementedError


class _Reparameterised:
    _sample: Any

    def rsample(self, sample_shape: Size = (), *, generator: Generators = None) -> Tensor:
        """The same bits as `sample(sample_shape, generator=generator)`, with gradients."""
        return self._sample(sample_shape, generator)  # type: ignore[no-any-return]


class Gamma(_Keyed, _Reparameterised, torch.distributions.Gamma):  # type: ignore[misc]
    """`Gamma(concentration, rate, validate_args=None, *, generator=None)`, by `fastnoise.gamma`."""

    def _draw(self, shape: torch.Size, generator: Generators) -> Tensor:
        standard = gamma(self.concentration.expand(shape), generator=generator)
        if gamma_gradients.are_needed([standard, self.rate]):
            return _divided_with_gradients(standard, self.rate)
        value = standard / self.rate
        return value.clamp_min_(least_value(value.dtype))


def _divided_with_gradients(standard: Tensor, rate: Tensor) -> Tensor:
    """`standard / rate`, raised to the dtype's floor, where it keeps its gradients."""
    if standard.dtype == rate.dtype == torch.float16:
        # In float16 the rate's gradient would overflow midway. And the floor is so high that to
        # keep the logarithm's gradient, as below, would bias the mean's.
        value, floor = standard.float() / rate.float(), least_value(torch.float16)
        return torch.where(value < floor, floor + (value - value.detach()), value).half()
    value, log = standard / rate, standard.log() - rate.log()
    floor, one = least_value(value.dtype), (log - log.detach()).nan_to_num().exp()
    return torch.where(value < floor, floor * one, value)


class Beta(_Keyed, _Reparameterised, torch.distributions.Beta):
    """`Beta(concentration1, concentration0, validate_args=None, *, generator=None)`."""

    def _draw(self, shape: torch.Size, generator: Generators) -> Tensor:
        return beta(self.concentration1.expand(shape), self.concentration0, generator=generator)


class Dirichlet(_Keyed, _Reparameterised, torch.distributions.Dirichlet):
    """`Dirichlet(concentration, validate_args=None, *, generator=None)`."""

    def _draw(self, shape: torch.Size, generator: Generators) -> Tensor:
        return dirichlet(self.concentration.expand(shape), generator=generator)


class Poisson(_Keyed, torch.distributions.Poisson):
    """`Poisson(rate, validate_args=None, *, generator=None)`."""

    def _draw(self, shape: torch.Size, generator: Generators) -> Tensor:
        return poisson(self.rate.expand(shape), generator=generator)


class Categorical(_Keyed, torch.distributions.Categorical):
    """`Categorical(probs=None, logits=None, validate_args=None, *, generator=None)`."""

    def _draw(self, shape: torch.Size, generator: Generators) -> Tensor:
        weights = self.probs
        if not shape.numel():
            return weights.new_empty(shape, dtype=torch.int64)
        if isinstance(generator, list | tuple):  # Each serves a row of the sample.
            source((generator, None, 0)).fitted(shape)
            weights = weights.expand(*shape, -1)
            generator = [each for each in generator for _ in range(shape[1:].numel())]
        rows = weights.reshape(-1, weights.shape[-1])
        samples = multinomial(rows, shape.numel() // len(rows), True, generator=generator)
        return samples.T.reshape(shape)
