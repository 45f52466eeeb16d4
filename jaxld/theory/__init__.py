"""What is possible with unlimited time (the paper's Section 5.1), and what to expect with limited time."""

from jaxld.theory.concentration import bounded_covariance_u, bounded_moment_u, subgaussian_u
from jaxld.theory.degrees import DegreeOutlook, degree_outlook
from jaxld.theory.minimax import minimax_decode

__all__ = [
    "DegreeOutlook",
    "bounded_covariance_u",
    "bounded_moment_u",
    "degree_outlook",
    "minimax_decode",
    "subgaussian_u",
]
