"""The group of a few trusted rows: the share alpha of the rows nearest to them, or a class that agrees with those.

The nearest rows are the better estimate where classes overlap. A class of the search is better where they stand apart,
since it is whole and does not lean towards the trusted rows.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import HUGE, dot, squared_norm
from jaxld._core.quantiles import quantile
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.shapes import chi_square_cutoff
from jaxld._core.stage import stage
from jaxld._core.stats import average, squares_from
from jaxld.decode.reduction import Entries
from jaxld.decode.selection import Trusted, without_strays
from jaxld.search import Found

CORRECTION = 0.5  # of the step from the trusted rows' mean to that of their neighbours, which leans towards the crowd


@stage()
def with_trusted_group(
    entries: Entries, rows: Rows, sample: Sample, found: Found, trusted: Float[Array, "trusted dim"], alpha: ArrayLike
) -> tuple[Entries, Bool[Array, ""]]:
    """`entries`, which start with the classes, with one marked as trusted; and whether no group fits after all."""
    frame = sample.frame
    trusted = jnp.pad(jax.lax.stop_gradient(trusted), ((0, 0), (0, rows.x.shape[1] - trusted.shape[1])))
    x, weight = frame.clean(trusted, None)
    x = jnp.where(weight[:, None] > 0, x, jnp.nan)
    count, centre, scatter = Trusted.of(x, without_strays(x, jnp.zeros(()) if sample.sigma is None else sample.sigma))

    nearest = _nearest_rows(sample, frame.project(centre), alpha)
    means, spreads, support = sample.averages(rows, nearest[None].astype(float))
    mean, spread = jax.lax.stop_gradient((means[0], spreads[0]))

    # A class agrees if it has most of the nearest rows, and is as near as they are to the trusted rows' mean, but for
    # that mean's own standard error.
    slots = len(found.components.mass)
    held = sum_by_label(jnp.where(nearest[found.places], found.batch.weight, 0), found.label, slots + 1)
    best = jnp.argmax(held[:slots])
    as_near = squared_norm(centre - entries.means[best]) <= squared_norm(centre - mean) + frame.dim * spread**2 / count
    # The trusted rows fit no group if they are beyond the reach of the nearest rows, and those are beyond theirs.
    spread = jnp.maximum(spread, 1e-6 * jnp.abs(centre).max())
    variance = jnp.maximum(scatter / (count * frame.dim), spread**2)
    unmatched = squared_norm(centre - mean) > chi_square_cutoff(frame.dim) * variance
    agrees = entries.valid[best] & (held[best] > held.sum() / 2) & as_near & ~unmatched

    entries = dataclasses.replace(entries, trusted=agrees & (jnp.arange(len(entries.valid)) == best))
    own, threshold = (~agrees & ~unmatched)[None], _threshold(found, best, mean, alpha)[None]
    entry = Entries(means, spread[None], support, own, spreads, threshold, best[None], trusted=own, nearest=own)
    return entries.followed_by(entry), unmatched


def _nearest_rows(sample: Sample, centre: Float[Array, " span"], alpha: ArrayLike) -> Bool[Array, " rows"]:
    """The share `alpha` of the rows in a ball that is placed so that their mean is nearer to `centre`."""

    def ball_about(point: Array) -> Bool[Array, " rows"]:
        squares = squares_from(sample.x, point)
        return squares <= _quantile(squares, sample.weight, alpha)

    lean = average(sample.x, ball_about(centre) * sample.weight) - centre
    return ball_about(centre - CORRECTION * lean)


def _threshold(found: Found, shape: Int[Array, ""], mean: Float[Array, " dim"], alpha: ArrayLike) -> Float[Array, ""]:
    """The distance from `mean`, in the shape of a class, that holds a share `alpha` of the rows."""
    shapes = found.components.shapes.take(shape)
    y = jnp.clip((found.batch.frame.lift(found.batch.x) - mean) / shapes.units, -HUGE, HUGE)
    return jnp.sqrt(_quantile(shapes.distances(squared_norm(y), dot(y, shapes.basis.T)), found.batch.weight, alpha))


def _quantile(squares: Float[Array, " rows"], weight: Float[Array, " rows"], alpha: ArrayLike) -> Float[Array, ""]:
    return quantile(squares, weight, 0.999 * jnp.minimum(alpha, weight.sum()))  # less rounding in the weights
