"""Tell a group of junk from the tail of a skewed class, and find where to cut it off.

Every linear projection of a log-concave class is log-concave. So each projection's histogram is tested for a dip. The
cut is made at the most significant one, and the heavier side is kept: a tight minority cannot take over, as it can
when rows are judged by their distance from a centre.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import dot, safe_divide, safe_sqrt
from jaxld._core.log_concavity import BINS, deepest_dip
from jaxld.mean.projections import Projections

SIGNIFICANT = 3.0  # standard errors of a dip at which to cut
CONCLUSIVE = 5.0  # the same for a dip that is reported, if the lighter side is too heavy to cut off
TOLERATED_DIP = 0.03  # a tenth of junk 3 deviations away makes a shoulder that is little deeper
SHOULDER = 0.5  # the least ratio of the counts beside a dip to the count in it; a heavy tail falls faster
VALLEY = 1.0  # the same for a distance, which need not be log-concave
RANGE = 6.0  # standard deviations that a histogram covers at most, to each side
LEAST_BANDWIDTH = 0.5  # bins


class Cut(NamedTuple):
    found: Bool[Array, ""]
    keep: Bool[Array, " rows"]
    heavy_group: Bool[Array, ""]  # whether the rows plainly form more than one group


def find_cut(projections: Projections, shares: Float[Array, " rows"], count: Array, least: ArrayLike) -> Cut:
    """The best cut that keeps a share `least` or more. `count` is the effective number of rows."""
    centred = jnp.where(shares > 0, projections.values - dot(projections.values, shares)[:, None], 0)
    half_range = jnp.minimum(jnp.abs(centred).max(1), RANGE * safe_sqrt(dot(centred**2, shares)))
    bins_per_unit = safe_divide(jnp.asarray((BINS - 1) / 2), half_range)
    places = jnp.clip(centred * bins_per_unit[:, None] + (BINS - 1) / 2, 0, BINS - 1)
    bandwidths = jnp.maximum(projections.bandwidths * bins_per_unit, LEAST_BANDWIDTH)
    counts = count * _smoothed_histograms(places, shares, bandwidths)
    z, dip = deepest_dip(counts, jnp.where(projections.is_distance, VALLEY, SHOULDER), TOLERATED_DIP)

    below = places < dip[:, None]
    share_below = dot(below.astype(float), shares)
    heavier_side = below == (share_below[:, None] > 0.5)
    allowed_z = jnp.where(jnp.maximum(share_below, 1 - share_below) >= least, z, 0)
    return Cut(allowed_z.max() > SIGNIFICANT, heavier_side[jnp.argmax(allowed_z)], z.max() > CONCLUSIVE)


def _smoothed_histograms(
    places: Float[Array, "projections rows"], shares: Float[Array, " rows"], bandwidths: Float[Array, " projections"]
) -> Float[Array, "projections bins"]:
    """The rows are binned first, so that the cost of smoothing does not grow with their number."""
    histograms = jax.vmap(lambda bins: sum_by_label(shares, bins, BINS))(jnp.round(places).astype(int))
    gaps = np.subtract.outer(np.arange(BINS), np.arange(BINS)) / bandwidths[:, None, None]
    kernels = jnp.exp(-(gaps**2) / 2) / (bandwidths[:, None, None] * (2 * jnp.pi) ** 0.5)
    return dot(kernels, histograms[:, :, None])[:, :, 0]
