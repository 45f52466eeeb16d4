"""Mixtures of Gaussians (Section 4)."""

from jaxld.mixture.estimate import learn_mixture
from jaxld.mixture.model import Mixture, SphericalMixture
from jaxld.mixture.reduction import reduce_dimension
from jaxld.mixture.subspace import Subspace

__all__ = ["Mixture", "SphericalMixture", "Subspace", "learn_mixture", "reduce_dimension"]
