"""Subclasses of torch's normal distributions that draw from fastnoise's stream."""

from ._multivariate_normal import MultivariateNormal
from ._normal import Normal

__all__ = ["MultivariateNormal", "Normal"]
