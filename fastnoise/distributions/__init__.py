"""Subclasses of torch's distributions that draw from fastnoise's stream."""

from ._multivariate_normal import MultivariateNormal
from ._normal import Normal
from ._thin import Beta, Categorical, Dirichlet, Gamma, Poisson

__all__ = ["Beta", "Categorical", "Dirichlet", "Gamma", "MultivariateNormal", "Normal", "Poisson"]
