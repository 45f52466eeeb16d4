"""The three polynomials of a tensor A (Section 3.5.1), evaluated at many rows.

Each is linear in A, and holds at most rows * dim**(degree - 1) numbers at a time.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxld._core.linalg import dot
from jaxld.polynomials.tensors import to_coefficients, to_tensor


def multilinear(tensor: Float[Array, "*dims"], *xs: Float[Array, "rows dim"]) -> Float[Array, " rows"]:
    """A(x_1, ..., x_d), row by row, with the k-th argument on the tensor's k-th axis."""
    if not xs or len(xs) != tensor.ndim:
        raise ValueError(f"xs must hold one array for each of the tensor's {tensor.ndim} axes, got {len(xs)}.")
    rows = xs[0].shape[0]
    values = dot(xs[0], tensor.reshape(tensor.shape[0], -1)).reshape(rows, *tensor.shape[1:])
    for x in reversed(xs[1:]):
        values = jnp.sum(values * jnp.expand_dims(x, range(1, values.ndim - 1)), axis=-1)
    return values


def homogeneous(tensor: Float[Array, "*dims"], x: Float[Array, "rows dim"]) -> Float[Array, " rows"]:
    """Hom_A(x) = A(x, ..., x) (Fact 3.20)."""
    return multilinear(tensor, *[x] * tensor.ndim)


def harmonic(tensor: Float[Array, "*dims"], x: Float[Array, "rows dim"]) -> Float[Array, " rows"]:
    """h_A(x) (Fact 3.21): `hermite_features(x, degree) @ to_coefficients(tensor)`, without forming the features.

    Wick's formula gives sqrt(d!) h_A = sum_j (-1)^j C(d, 2j) (2j - 1)!! Hom_B, where B is A traced j times.
    Only the symmetric part of A counts, so the transpose of this map returns a symmetric tensor.
    """
    return symmetric_harmonic(to_tensor(to_coefficients(tensor), x.shape[1], tensor.ndim), x)


def symmetric_harmonic(tensor: Float[Array, "*dims"], x: Float[Array, "rows dim"]) -> Float[Array, " rows"]:
    """`harmonic` for a tensor that is symmetric already."""
    degree, traced = tensor.ndim, tensor
    values, pairings = homogeneous(traced, x), 1.0
    for j in range(1, degree // 2 + 1):
        pairings *= -math.comb(traced.ndim, 2) / j
        traced = jnp.trace(traced)
        values += pairings * (homogeneous(traced, x) if traced.ndim else traced)
    return values / math.sqrt(math.factorial(degree))
