"""Junk without a shape. It competes with the cells for every row."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._core.linalg import Anchored, divide, dot
from jaxld._core.stats import log_gamma
from jaxld.fit.batch import Batch

DECADES = 6  # the least range of the scattered junk's distances: any narrower, and it would mimic a group
BOXED = 24  # columns; in more, a box wins rows of real groups by knowing each column's range, as no sphere does


def log_densities(batch: Batch, rows: Anchored, dim: Array) -> Float[Array, "2 rows"]:
    """Of junk that is uniform in the bounding box, and of junk that is scattered evenly over all large distances."""
    count, logs = batch.evidence.sum(), _log_radii(rows)
    inner = divide(dot(batch.evidence, logs), count)
    scattered = _scattered(logs, inner, jnp.maximum(logs.max() - inner, DECADES * math.log(10)), dim)
    sides = jnp.ptp(rows.points, axis=0) * (1 + 2 / jnp.maximum(count, 1))  # a left-out row may lie beyond the others
    return jnp.stack([jnp.broadcast_to(_box_height(batch, sides), scattered.shape), scattered])


def fitted_to(
    evidence: Float[Array, " rows"], batch: Batch, rows: Anchored, points: Float[Array, "count dim"]
) -> tuple[Float[Array, "2 rows"], Bool[Array, "2 count"]]:
    """The same two densities, with the extent of one group's rows; and whether each surrounds each of the `points`."""
    count = evidence.sum()

    def extent(values: Array) -> tuple[Array, Array]:
        # A uniform's half-width is the root of three variances, with room for that estimate's own error.
        middle = divide(dot(evidence, values), count)
        variance = divide(dot(evidence, (values - middle) ** 2), count)
        return middle, jnp.sqrt(3 * variance) * (1 + jax.lax.rsqrt(count + 1))

    centre, reach = extent(rows.offsets)

    def in_box(offsets: Array) -> Array:
        return jnp.all(jnp.abs(offsets - centre) <= reach, axis=1)

    logs = _log_radii(rows)
    middle, half = extent(logs)
    half = jnp.maximum(half, math.log(10))  # over under two decades, it would mimic a Gaussian
    box = jnp.where(in_box(rows.offsets), _box_height(batch, 2 * reach), -jnp.inf)
    scattered = jnp.where(logs <= middle + half, _scattered(logs, middle - half, 2 * half, batch.dim), -jnp.inf)
    others = Anchored.at(rows.pivot, points)
    return jnp.stack([box, scattered]), jnp.stack([in_box(others.offsets), _log_radii(others) <= middle])


def _log_radii(rows: Anchored) -> Float[Array, " rows"]:
    return jnp.log(rows.lengths + 1e-12) / 2


def _scattered(logs: Float[Array, " rows"], inner: Array, span: Array, dim: Array) -> Float[Array, " rows"]:
    """Uniform in the log of the distance, over `span` from `inner` outwards, and flat within."""
    surface = math.log(2) + dim / 2 * math.log(math.pi) - log_gamma(dim / 2)
    return -dim * jnp.maximum(logs, inner) - jnp.log(span + 1 / dim) - surface


def _box_height(batch: Batch, sides: Float[Array, " dim"]) -> Float[Array, ""]:
    return -jnp.sum(jnp.log(sides), where=batch.varies) if len(sides) <= BOXED else jnp.asarray(-jnp.inf)
