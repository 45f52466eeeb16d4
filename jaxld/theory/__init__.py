"""What is possible with unlimited time (the paper's Section 5.1)."""

from jaxld.theory.concentration import bounded_covariance_u, bounded_moment_u, subgaussian_u
from jaxld.theory.minimax import minimax_decode

__all__ = ["bounded_covariance_u", "bounded_moment_u", "minimax_decode", "subgaussian_u"]
