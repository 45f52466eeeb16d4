"""Junk without a shape. It competes with the cells for every row."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxld._core.linalg import Anchored, divide, dot
from jaxld._core.stats import log_gamma
from jaxld.fit.batch import Batch

DECADES = 6  # the least range of the scattered junk's distances: any narrower, and it would mimic a group
BOXED = 24  # columns; in more, a box wins rows of real groups by knowing each column's range, as no sphere does


def log_densities(batch: Batch, rows: Anchored, dim: Array) -> Float[Array, "2 rows"]:
    """Of junk that is uniform in the bounding box, and of junk that is scattered evenly over all large distances."""
    count, log_radii = batch.evidence.sum(), jnp.log(rows.lengths + 1e-12) / 2
    inner = divide(dot(batch.evidence, log_radii), count)
    span = jnp.maximum(log_radii.max() - inner, DECADES * math.log(10)) + 1 / dim
    surface = math.log(2) + dim / 2 * math.log(math.pi) - log_gamma(dim / 2)
    scattered = -dim * jnp.maximum(log_radii, inner) - jnp.log(span) - surface
    sides = jnp.ptp(rows.points, axis=0) * (1 + 2 / jnp.maximum(count, 1))  # a left-out row may lie beyond the others
    return jnp.stack([jnp.broadcast_to(box_height(batch, sides), scattered.shape), scattered])


def box_height(batch: Batch, sides: Float[Array, " dim"]) -> Float[Array, ""]:
    return -jnp.sum(jnp.log(sides), where=batch.varies) if len(sides) <= BOXED else jnp.asarray(-jnp.inf)
