"""Moments of a harmonic polynomial under a shifted Gaussian (Lemma 3.24)."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxld._core.linalg import dot


def harmonic_moments(
    tensor: Float[Array, "*dims"], mean: Float[Array, " dim"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """E h_A(X) and E h_A(X)^2 for a symmetric tensor A and X ~ N(mean, I) (Lemma 3.24).

    With A_j for A contracted j times with the mean, they are A_d / sqrt(d!) and sum_j C(d, j) |A_j|^2 / j!.
    The second follows from Claim 3.25; the paper's equation 6 misprints it.
    """
    degree = tensor.ndim
    second = jnp.sum(tensor**2)
    for j in range(1, degree + 1):
        tensor = dot(tensor, mean) / math.sqrt(j)  # A_j / sqrt(j!)
        second += math.comb(degree, j) * jnp.sum(tensor**2)
    return tensor, second
