"""A bound on the distance from the filter's mean to the true mean. docs/robust_mean.md derives it.

The bound does not trust the filter. Any weight that was removed is taken to be the inliers', unless its row is too far
away to be one. The inliers' remaining weight is centred near the true mean, since any large part of a Gaussian sample
is. It is also centred near the filter's mean, or the kept rows would have a larger variance.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.linalg import HUGE
from jaxld._core.quantiles import quantile
from jaxld._core.stats import chi_square_bound, subset_mean_bound

LOG_ODDS = math.log(2 / 1e-3)  # two events share the failure probability: the inliers' norms, and their parts' means
ROUNDING = 1e-3  # of a sum of weights


def mean_radius(
    distances: Float[Array, " rows"],
    given: Float[Array, " rows"],
    kept: Float[Array, " rows"],
    variance: Float[Array, ""],
    eps: ArrayLike,
    sigma: ArrayLike,
    dim: ArrayLike,
) -> Float[Array, ""]:
    """The radius, in the unit of `distances` and `sigma`.

    Args:
        distances: from the kept rows' mean. They may have been capped at `HUGE`.
        given: each row's share of the total weight, and zero for an unusable row.
        kept: the part of it that the filter left.
        variance: the kept rows' largest variance in any direction.
        eps: the junk's greatest share.
        sigma: a bound on the inliers' standard deviation in any direction.
        dim: the number of columns.
    """
    inliers = (1 - eps) * (1 - ROUNDING)
    # More than the junk's weight lies within `anchor`, so some inlier does, and all are within a diameter of it.
    anchor = quantile(distances, given, 1 - inliers)
    diameter = 2 * sigma * jnp.sqrt(chi_square_bound(dim, LOG_ODDS + jnp.log(jnp.sum(given > 0))))
    lost = jnp.sum(given - kept, where=distances <= anchor + diameter)
    remaining = inliers - lost

    to_remaining = jnp.sqrt(variance * jnp.maximum(kept.sum() / remaining - 1, 0))
    to_truth = sigma * subset_mean_bound(remaining / inliers, inliers / given.max(), dim, LOG_ODDS)
    valid = (remaining > 0) & (given.sum() >= inliers) & (jnp.max(distances, where=kept > 0, initial=anchor) < HUGE)
    return jnp.where(valid, to_remaining + to_truth, jnp.inf)


def sigma_bound(estimate: Float[Array, ""], count: Float[Array, ""]) -> Float[Array, ""]:
    """The largest standard deviation that `count` Gaussian rows could show as `estimate`, by the chi-square tail."""
    degrees = count - 1
    least_ratio = jnp.maximum(1 - 2 * jnp.sqrt(LOG_ODDS / degrees), jnp.exp(-1 - 2 * LOG_ODDS / degrees))
    return jnp.where(degrees > 0, estimate * jnp.sqrt(count / (degrees * least_ratio)), jnp.inf)
