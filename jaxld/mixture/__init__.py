"""Mixtures of spherical Gaussians (Section 4)."""

from jaxld.groups.subspace import Subspace
from jaxld.mixture.estimate import learn_mixture
from jaxld.mixture.model import SphericalMixture
from jaxld.mixture.reduction import reduce_dimension

__all__ = ["SphericalMixture", "Subspace", "learn_mixture", "reduce_dimension"]
