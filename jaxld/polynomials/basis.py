"""The Hermite basis, orthonormal under N(0, I)."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def basis_size(dim: int, degree: int) -> int:
    """The number of Hermite polynomials of exactly this degree in `dim` variables."""
    return math.comb(dim + degree - 1, degree)


def hermite(t: Float[Array, "*shape"], degree: int) -> Float[Array, "*shape degree+1"]:
    """He_k(t) / sqrt(k!) for k = 0, ..., `degree`, along a new last axis."""
    values = [jnp.ones_like(t), t]
    for k in range(1, degree):
        values.append((t * values[k] - math.sqrt(k) * values[k - 1]) / math.sqrt(k + 1))
    return jnp.stack(values[: degree + 1], axis=-1)


def hermite_features(x: Float[Array, "rows dim"], degree: int) -> Float[Array, "rows basis"]:
    """The orthonormal Hermite polynomials of exactly this degree at each row: the paper's P_d (Section 3.9).

    Columns follow `itertools.combinations_with_replacement(range(dim), degree)`, so degree 1 is `x` itself,
    and (0, 0, 2) is He_2(x_0) He_1(x_2) / sqrt(2).
    """
    rows, dim = x.shape
    factors = _factors(dim, degree)
    if degree == 1:
        return jnp.asarray(x)
    # Transposed, because gathering whole rows is faster than gathering columns.
    table = hermite(x, degree).reshape(rows, dim * (degree + 1)).T
    return functools.reduce(jnp.multiply, (table[entries] for entries in factors)).T


@functools.lru_cache(maxsize=32)
def multi_indices(dim: int, degree: int) -> Int[np.ndarray, "basis degree"]:
    """Each basis element's variables, with repeats: all non-decreasing tuples, in lexicographic order."""
    if degree < 1:
        raise ValueError(f"degree must be at least 1, got {degree}.")
    indices = np.arange(dim)[:, None]
    for _ in range(degree - 1):
        parent, variable = np.nonzero(indices[:, -1:] <= np.arange(dim))
        indices = np.column_stack([indices[parent], variable])
    return indices


@functools.lru_cache(maxsize=32)
def _factors(dim: int, degree: int) -> Int[np.ndarray, "degree basis"]:
    """Which entries of the flattened (dim, degree + 1) table of `hermite` multiply to each basis element."""
    variables = multi_indices(dim, degree).T
    orders = np.ones_like(variables)
    for k in range(1, degree):
        # The last place in a run of one variable carries the run's whole order; the others get He_0 = 1.
        repeated = variables[k] == variables[k - 1]
        orders[k, repeated] += orders[k - 1, repeated]
        orders[k - 1, repeated] = 0
    return (variables * (degree + 1) + orders).astype(np.int32)
