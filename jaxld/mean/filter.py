"""Weights that leave out a minority of junk, for rows in any units.

The rows are centred on their medians and put in common units. Very far rows are removed, and the spectral filter
does the rest. What it may trim depends on what is known:

- With `sigma`, it trims until no direction has more variance than the inliers could show.
- Without, it trims the share `eps` of a few rows, which cannot show whether they hold junk. Many rows can, and
  trimming would bias a skewed class by more than its standard error. So the number of rows trimmed stops growing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxld._core.linalg import HUGE, dot, safe_divide, safe_sqrt, squared_norm
from jaxld._core.quantiles import weighted_quantiles
from jaxld.mean.columns import column_units, measure_columns
from jaxld.mean.moments import points_with_gram
from jaxld.mean.projections import supports_pursuit
from jaxld.mean.spectral import Limits, least_after_cut, spectral_filter

FENCE = 40  # quartile spreads beyond the median distance; an exponential passes it once in 10,000 rows
FEW_ROWS = 40  # up to so many rows, and so many more for each column, the whole share eps is trimmed
FEW_ROWS_PER_COLUMN = 8
ROUNDED = 0.25  # a row that lost under this share of its weight is kept whole, and one that kept under it is rejected


class Filtered(NamedTuple):
    fractions: Float[Array, " rows"]  # of each row's weight that is kept
    medians: Float[Array, " dim"]
    units: Float[Array, " dim"]
    too_much_junk: Bool[Array, ""]


def filter_rows(
    x: Float[Array, "rows dim"],
    shares: Float[Array, " rows"],
    eps: ArrayLike,
    sigma: ArrayLike | None,
    dim: ArrayLike,
    key: PRNGKeyArray,
) -> Filtered:
    """`x` is finite, and `shares` sum to 1. `dim` counts the columns that are not padding."""
    count = 1 / jnp.maximum(squared_norm(shares), 1 / len(x))  # Kish's effective number of rows
    least = least_after_cut(eps, margin=jax.lax.rsqrt(count))
    columns = measure_columns(x, shares, least_after_cut(eps), key)
    units = column_units(columns.scales) if sigma is None else jnp.full(x.shape[1], sigma)
    tiny = float(jnp.finfo(x.dtype).tiny)
    units = jnp.clip(units, tiny, 1 / tiny)  # so that their reciprocals are normal numbers too
    offsets = jnp.clip((x - columns.medians) / units, -HUGE, HUGE)
    bandwidths = columns.bandwidths / units
    if sigma is None:
        dim = jnp.sum(columns.scales > 0, dtype=float)
        offsets = jnp.where(columns.scales > 0, offsets, HUGE * jnp.sign(offsets))
    else:
        bandwidths = jnp.minimum(bandwidths, 1)

    typical, near = _within_fence(safe_sqrt(squared_norm(offsets)), shares, dim)
    weight = jnp.where(near, shares, 0)
    points, bandwidths = jnp.where(weight[:, None] > 0, offsets / typical, 0), bandwidths / typical
    if x.shape[1] > len(x):
        points, bandwidths = points_with_gram(dot(points, points.T)), None

    if sigma is None:
        limits = Limits(trimmed_share(eps, count, dim), least_after_trim=1 - eps, least_after_cut=least)
    else:
        edge = 1 + (jnp.sqrt(dim) + 1) * jax.lax.rsqrt(count)  # about the most that a Gaussian sample shows
        limits = Limits(1 - least, least_after_trim=least, least_after_cut=least, variance=(edge / typical) ** 2)
    pursuit_dim = dim if sigma is None and supports_pursuit(*x.shape) else None
    end = spectral_filter(points, weight, count, limits, bandwidths=bandwidths, pursuit_dim=pursuit_dim)
    fractions = jnp.clip((safe_divide(end.weight, shares) - ROUNDED) / (1 - 2 * ROUNDED), 0, 1)
    return Filtered(fractions, columns.medians, units, end.heavy_group | (weight.sum() < least))


def trimmed_share(eps: ArrayLike, count: ArrayLike, dim: ArrayLike) -> Float[Array, ""]:
    """The weight to trim where nothing shows whether there is junk: `eps` of a few rows, and less of many."""
    return jnp.minimum((FEW_ROWS + FEW_ROWS_PER_COLUMN * dim) / count, 1) * eps


def _within_fence(
    distances: Float[Array, " rows"], shares: Float[Array, " rows"], dim: ArrayLike
) -> tuple[Float[Array, ""], Bool[Array, " rows"]]:
    """The typical distance, and the rows that are not far beyond it. Far rows would swamp a float32 covariance.

    Tight junk can shrink the quartiles, so they count as no less than those of a standard Gaussian.
    """
    quartile, median = weighted_quantiles(distances[:, None], shares, jnp.array([0.25, 0.5]))
    typical = jnp.maximum(median, jnp.sqrt(jnp.maximum(dim, 1)))
    return typical, distances <= typical + FENCE * jnp.maximum(median - quartile, 0.5)
