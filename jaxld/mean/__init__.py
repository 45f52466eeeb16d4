"""The mean under a minority of junk."""

from jaxld.mean.estimate import RobustMean, robust_mean
from jaxld.mean.filter import spectral_filter

__all__ = ["RobustMean", "robust_mean", "spectral_filter"]
