"""The mean under a minority of junk."""

from jaxld.mean.estimate import RobustMean, robust_mean

__all__ = ["RobustMean", "robust_mean"]
