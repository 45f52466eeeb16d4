"""Each column's robust centre and scale, so that columns in different units can be filtered together.

These are the median and the median absolute deviation. A column with many ties, such as a count, would have no
spread by that measure, so the deviation is taken among the rows that are not tied.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import safe_divide
from jaxld._core.quantiles import weighted_quantiles
from jaxld._core.sample import draw

SAMPLE = 4096  # rows; junk of weight 0.47 is a majority of such a sample once in 5,000 times
MAD_TO_SIGMA = 1.4826
SAME_UNIT = 8.0  # a column whose scale is within this factor of the others' is taken to share their unit


class Columns(NamedTuple):
    medians: Float[Array, " dim"]
    scales: Float[Array, " dim"]  # zero where only junk can differ from the median
    bandwidths: Float[Array, " dim"]  # the standard deviation of Gaussian noise that would hide the ties


def measure_columns(
    x: Float[Array, "rows dim"], shares: Float[Array, " rows"], least: ArrayLike, key: PRNGKeyArray
) -> Columns:
    """`least` is a share of the rows that the inliers certainly reach."""
    if len(x) > SAMPLE:
        index, weight, _ = draw(shares, SAMPLE, key, Draw.SAMPLE)
        x, shares = x[index], safe_divide(weight, weight.sum())
    medians = weighted_quantiles(x, shares, 0.5)
    deviations = jnp.where(shares[:, None] > 0, jnp.abs(x - medians), 0)
    tied = jnp.sum(jnp.where((x == medians) | (x == 0), shares[:, None], 0), axis=0)

    # The median of the rows that are not tied lies at this level. Above `least`, junk could set it. It is then capped
    # by a deviation that some inlier has in one of those columns, unless it is the unit step of a count.
    levels = (1 + tied) / 2
    exposed = levels > least
    largest = jnp.max(jnp.where(exposed, deviations, 0), axis=1, keepdims=True)
    quantiles = weighted_quantiles(jnp.hstack([deviations, largest]), shares, jnp.append(levels, least))
    typical, cap = quantiles[:-1], quantiles[-1]
    scales = MAD_TO_SIGMA * jnp.where(exposed & (typical != 1), jnp.minimum(typical, cap), typical)

    # On a grid, the share of ties is about 0.4 steps / scale, and noise of half a step or more hides the grid.
    ties = jnp.maximum(tied - shares.max(), 0)  # the median's own row is no tie
    return Columns(medians, scales, scales * jnp.minimum(2 * ties, 1))


def column_units(scales: Float[Array, " dim"]) -> Float[Array, " dim"]:
    """The scales' geometric mean, moved for each column to within `SAME_UNIT` of its own scale.

    Where the columns do share a unit, as an embedding's do, the wide ones matter most. Standardising would hide that.
    """
    varies = scales > 0
    common = jnp.exp(safe_divide(jnp.log(jnp.where(varies, scales, 1)).sum(), varies.sum(dtype=float)))
    return jnp.where(varies, jnp.clip(common, scales / SAME_UNIT, scales * SAME_UNIT), common)
