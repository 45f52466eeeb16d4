"""The isometry between Hermite coefficients and symmetric tensors (Lemma 3.32)."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxld.polynomials.basis import basis_size, multi_indices


def to_tensor(coefficients: Float[Array, " basis"], dim: int, degree: int) -> Float[Array, "*dims"]:
    """The symmetric tensor A with h_A(x) = `hermite_features(x, degree) @ coefficients`. It has the same norm."""
    if coefficients.shape != (basis_size(dim, degree),):
        raise ValueError(
            f"coefficients must have shape ({basis_size(dim, degree)},) for dim={dim} and degree={degree}, "
            f"got {coefficients.shape}."
        )
    owners, scales = _layout(dim, degree)
    scaled = coefficients * jnp.asarray(scales, jnp.result_type(coefficients, float))
    return scaled[owners].reshape((dim,) * degree)


def to_coefficients(tensor: Float[Array, "*dims"]) -> Float[Array, " basis"]:
    """The Hermite coefficients of h_A: the inverse of `to_tensor` on symmetric tensors, and its adjoint on all."""
    if len(set(tensor.shape)) != 1:
        raise ValueError(f"tensor must have one or more axes, all of one length, got shape {tensor.shape}.")
    scales = _layout(len(tensor), tensor.ndim)[1]
    entries = _entries(len(tensor), tensor.ndim)  # gathered, since a scatter would add in no fixed order
    sums = jnp.pad(tensor.ravel(), (0, 1))[entries].sum(1)
    return sums * jnp.asarray(scales, jnp.result_type(tensor, float))


@functools.lru_cache(maxsize=16)
def _layout(dim: int, degree: int) -> tuple[Int[np.ndarray, " entries"], Float[np.ndarray, " basis"]]:
    """The basis element that owns each entry of a flattened tensor, and 1 / sqrt(entries owned) for each element."""
    variables = np.arange(dim)
    owners = variables
    # Adding one axis at a time sorts only (basis element, variable) pairs, and never all dim**degree entries.
    for k in range(1, degree):
        lower = multi_indices(dim, k)
        grown = np.column_stack([np.repeat(lower, dim, axis=0), np.tile(variables, len(lower))])
        digits = dim ** np.arange(k, -1, -1)
        products = np.searchsorted(multi_indices(dim, k + 1) @ digits, np.sort(grown, axis=1) @ digits)
        owners = products.reshape(len(lower), dim)[owners].ravel()
    return owners.astype(np.int32), np.bincount(owners) ** -0.5


@functools.lru_cache(maxsize=16)
def _entries(dim: int, degree: int) -> Int[np.ndarray, "basis most"]:
    """The entries that each basis element owns, padded with one past the last."""
    owners = _layout(dim, degree)[0]
    counts = np.bincount(owners)
    table = np.full((len(counts), counts.max()), len(owners), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.argsort(owners, kind="stable")
    return table
