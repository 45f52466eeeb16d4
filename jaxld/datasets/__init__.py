"""Seeded problems with known answers: attacks on a Gaussian, mixtures, and the paper's hard instances (Section 5).

Each generator takes a JAX key and returns NumPy arrays. They draw with NumPy, so they compile nothing, and cannot be
traced.
"""

from jaxld.datasets.attacks import ATTACKS, corrupted_gaussian
from jaxld.datasets.lower_bounds import covariance_lower_bound, gaussian_lower_bound, moment_lower_bound
from jaxld.datasets.mixtures import MixtureSample, spherical_mixture
from jaxld.datasets.moment_matching import MomentMatchingDensity, hidden_direction
from jaxld.datasets.samples import AmbiguousSample, CorruptedSample

__all__ = [
    "ATTACKS",
    "AmbiguousSample",
    "CorruptedSample",
    "MixtureSample",
    "MomentMatchingDensity",
    "corrupted_gaussian",
    "covariance_lower_bound",
    "gaussian_lower_bound",
    "hidden_direction",
    "moment_lower_bound",
    "spherical_mixture",
]
