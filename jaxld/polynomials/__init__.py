"""Hermite polynomials, symmetric tensors and their Gaussian moments (the paper's Section 3.5).

Everything here is pure and traceable, with `dim` and `degree` static, and keeps the dtype of its input.
"""

from jaxld.polynomials.basis import basis_size, hermite, hermite_features
from jaxld.polynomials.evaluation import harmonic, homogeneous, multilinear
from jaxld.polynomials.moments import harmonic_moments
from jaxld.polynomials.tensors import to_coefficients, to_tensor

__all__ = [
    "basis_size",
    "harmonic",
    "harmonic_moments",
    "hermite",
    "hermite_features",
    "homogeneous",
    "multilinear",
    "to_coefficients",
    "to_tensor",
]
