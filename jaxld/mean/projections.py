"""One-dimensional projections of the rows, in which a group of junk may stand apart from the inliers.

Junk that stretches the covariance shows along its leading directions. Junk along a direction of small variance does
not, and is looked for by projection pursuit: FastICA's fixed-point iteration (Hyvärinen, 1999) on the Jarque-Bera
index, which is large where a projection's skewness or kurtosis is not a Gaussian's.

Tied values would look like separate groups, so each column is treated as if Gaussian noise had been added to it.
`bandwidths` are that noise's standard deviations, and are zero for a column without ties.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxld._core.linalg import dot, factorise, normalise, safe_divide, safe_sqrt
from jaxld.mean.moments import Moments

COLUMN_STARTS = 7  # the pursuit starts from so many columns, and from the leading direction
PURSUIT_STEPS = 12
ROWS_PER_COLUMN = 20  # that the pursuit needs; fewer do where there are few columns
RIDGE = 1e-5  # keeps a correlation matrix positive definite in float32


class Projections(NamedTuple):
    values: Float[Array, "projections rows"]
    bandwidths: Float[Array, " projections"]
    is_distance: Bool[ArrayLike, " projections"]  # the others are linear


def spectral_projections(moments: Moments, bandwidths: Float[Array, " dim"]) -> Projections:
    """The distance within the directions of large variance, and the coordinate along one such direction."""
    values = jnp.stack([safe_sqrt(moments.scores), dot(moments.offsets, moments.direction)])
    column_weights = jnp.stack([jnp.diag(moments.power), moments.direction**2])
    return Projections(values, safe_sqrt(dot(column_weights, bandwidths**2)), np.array([True, False]))


def supports_pursuit(count: Any, dim: Any) -> Any:
    """Whether so many rows show more than chance. Among fewer, some direction splits even a Gaussian sample."""
    return (count >= ROWS_PER_COLUMN * dim) | (3 * count >= dim**2)


def shrinkage(count: ArrayLike, dim: ArrayLike) -> Array:
    """The identity's weight in the estimate of a correlation matrix from `count` rows."""
    return RIDGE + 1 / (1 + jnp.square(count / jnp.maximum(dim, 1)))


def pursued_projections(
    moments: Moments, bandwidths: Float[Array, " dim"], count: Array, dim: ArrayLike
) -> Projections:
    """The Mahalanobis distance, the most bimodal columns, and the directions that the pursuit reaches from them."""
    variances = jnp.diag(moments.covariance) + bandwidths**2
    ridge = jnp.where(variances > 0, shrinkage(count, dim) * variances, 1)
    covariance = moments.covariance + jnp.diag(bandwidths**2 + ridge)
    precision = factorise(lambda matrix: cho_solve(cho_factor(matrix), jnp.eye(len(matrix))), covariance)
    mahalanobis = safe_sqrt(jnp.sum(dot(moments.offsets, precision) * moments.offsets, axis=1))

    def pursue(_: Array, directions: Array) -> Array:
        deviations = safe_sqrt(jnp.sum(dot(directions, covariance) * directions, axis=1, keepdims=True))
        along = dot(safe_divide(directions, deviations), moments.offsets.T)
        variance, skewness, kurtosis = (cumulant[:, None] for cumulant in _cumulants(along, moments.shares))
        # The gradient of skewness^2 / 6 + kurtosis^2 / 24 is the regression of these values on the rows.
        targets = skewness * along**2 + kurtosis / 3 * (along**3 - 3 * variance * along)
        return normalise(dot(dot(targets * moments.shares, moments.offsets), precision))

    columns = _most_bimodal_columns(moments, variances)
    starts = jnp.vstack([normalise(moments.direction), columns])
    directions = jnp.vstack([columns, jax.lax.fori_loop(0, PURSUIT_STEPS, pursue, starts)])
    values = jnp.vstack([mahalanobis, dot(directions, moments.offsets.T)])
    noise_variances = jnp.append(jnp.max(jnp.diag(precision) * bandwidths**2), dot(directions**2, bandwidths**2))
    values = jnp.where(supports_pursuit(count, dim), values, 0)
    return Projections(values, safe_sqrt(noise_variances), np.arange(len(values)) == 0)


def _most_bimodal_columns(moments: Moments, variances: Float[Array, " dim"]) -> Float[Array, "starts dim"]:
    """Their unit vectors, by Sarle's coefficient. It is 1/3 for a Gaussian, and 1 for any two point masses."""
    _, skewness, kurtosis = _cumulants(safe_divide(moments.offsets, safe_sqrt(variances)).T, moments.shares)
    bimodality = jnp.where(variances > 0, (skewness**2 + 1) / (kurtosis + 3), 0)
    return jax.nn.one_hot(jax.lax.top_k(bimodality, min(COLUMN_STARTS, len(variances)))[1], len(variances))


def _cumulants(values: Float[Array, "k rows"], shares: Float[Array, " rows"]) -> tuple[Array, Array, Array]:
    """The second, third and fourth, of centred values. Adding Gaussian noise would not change the last two."""
    values = jnp.where(shares > 0, values, 0)
    second, third, fourth = (dot(values**order, shares) for order in (2, 3, 4))
    return second, third, fourth - 3 * second**2
