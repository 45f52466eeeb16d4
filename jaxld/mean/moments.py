"""The weighted rows' covariance, and a power of it that stands in for its leading eigenvectors.

A power needs only matrix products, and weighs all the directions of large variance at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxld._core.linalg import dot, safe_divide, safe_sqrt, squared_norm, top_eigenpairs

SQUARINGS = 2  # the fourth power weighs a direction of twice the variance 16 times as much


class Moments(NamedTuple):
    shares: Float[Array, " rows"]  # the weights, which sum to 1
    offsets: Float[Array, "rows dim"]  # from the weighted mean
    covariance: Float[Array, "dim dim"]
    power: Float[Array, "dim dim"]  # of the covariance, scaled to trace 1
    scores: Float[Array, " rows"]  # offset' power offset
    direction: Float[Array, " dim"]  # one of large variance; not a unit vector


def moments_of(points: Float[Array, "rows dim"], shares: Float[Array, " rows"]) -> Moments:
    """Typical points must have lengths of about 1, or the power may leave the range of float32."""
    offsets = points - dot(shares, points)
    power = covariance = dot(offsets.T * shares, offsets)
    for _ in range(SQUARINGS):
        power = dot(power, power)
    power = safe_divide(power, jnp.trace(power))
    scores = jnp.sum(dot(offsets, power) * offsets, axis=1)
    # The power iteration starts from the side on which the rows of high score lie.
    return Moments(shares, offsets, covariance, power, scores, dot(power, dot(shares * scores, offsets)))


def leading_variance(moments: Moments) -> Float[Array, ""]:
    """A lower bound on the largest variance. The scores show many wide directions, and `direction` a single one."""
    along = safe_divide(
        dot(moments.direction, dot(moments.covariance, moments.direction)), squared_norm(moments.direction)
    )
    return jnp.maximum(along, dot(moments.shares, moments.scores))


def points_with_gram(gram: Float[Array, "rows rows"]) -> Float[Array, "rows rows"]:
    """Points with these inner products. They stand in for rows that have more columns than there are rows."""
    values, vectors = top_eigenpairs(gram, len(gram))
    return vectors.T * safe_sqrt(values)
