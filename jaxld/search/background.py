"""Junk without a shape, which competes with the groups for every row: scattered far and wide, or uniform in a box."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxld._core.linalg import dot, squared_norm
from jaxld._core.quantiles import quantile
from jaxld.search.table import RANK, Table

KINDS = 2  # scattered, and uniform
SCATTERED = 0.01  # of the rows are taken to be. Where such junk lies, it wins by far more than any prior.
DECADES = 6  # over which its distances range; over fewer it would mimic a group
SLABS = 10  # into which each column's range is cut
NEARLY_UNIFORM = 0.1  # of Neyman's statistic; a Gaussian that fills the range has over 0.3


class Background(NamedTuple):
    """What does not depend on the columns' units, whose geometric mean is 1."""

    log_volume: Float[Array, ""]  # of the bounding box
    most_uniform: Float[Array, ""]  # rows that uniform junk can have

    @classmethod
    def of(cls, table: Table) -> "Background":
        # In more columns a box would win rows of real groups by knowing each column's range, as no sphere does.
        low, sides = table.y.min(0), jnp.ptp(table.y, axis=0)
        boxed = (table.dim <= RANK) & table.varies.any()
        log_volume = jnp.where(boxed, jnp.sum(jnp.log(sides), where=table.varies), jnp.inf)

        # Uniform junk has its share of every slab, so the emptiest bounds it. This keeps a flat class from the box.
        slab = jnp.minimum(jnp.floor(SLABS * (table.y - low) / sides), SLABS - 1)
        counts = jax.lax.map(lambda j: dot(table.evidence, (slab == j).astype(float)), jnp.arange(SLABS))
        return cls(log_volume, SLABS * jnp.min(counts, where=table.varies, initial=len(slab)) + 1)

    def uniform_score(self, rows: ArrayLike) -> Float[Array, ""]:
        """Log count times density, if uniform junk has so many `rows`."""
        return jnp.log(jnp.clip(rows, 0.1, self.most_uniform)) - self.log_volume


def scattered_scores(table: Table, dim: Array) -> Float[Array, " rows"]:
    """Log count times density of scattered junk, in `dim` dimensions."""
    log_densities = scattered_log_densities(table.y - table.median, table.mass, dim)
    scores = jnp.log(SCATTERED * table.evidence.sum()) + log_densities
    return jnp.where(table.varies.any(), scores, -jnp.inf)  # equal rows are a group


def scattered_log_densities(
    offsets: Float[Array, "rows dim"], mass: Float[Array, " rows"], dim: Array
) -> Float[Array, " rows"]:
    """Uniform in direction and in log distance; but flat within the ball that holds a `mass` of 1, or half of it."""
    squares = squared_norm(offsets) + 1e-24
    core = quantile(squares, mass, jnp.minimum(1, mass.sum() / 2))
    log_surface = math.log(2) + dim / 2 * math.log(math.pi) - gammaln(dim / 2)
    return -math.log(DECADES * math.log(10)) - log_surface - dim / 2 * jnp.log(jnp.maximum(squares, core))


def fills_the_box(x: Float[Array, "rows dim"], members: Float[Array, "k rows"]) -> Bool[Array, " k"]:
    """Whether each group is uniform over the range of all the groups, as junk can be and no class is.

    This finds uniform junk where there are too many columns for its density to. It is Neyman's smooth test: on a
    uniform column, the Legendre polynomials of degrees 1 to 4 average zero.
    """
    used = members.any(0)[:, None] & ~jnp.isnan(x)
    low, high = jnp.where(used, x, jnp.inf).min(0), jnp.where(used, x, -jnp.inf).max(0)
    u = 2 * (x - low) / (high - low) - 1
    legendre = [u, (3 * u**2 - 1) / 2, (5 * u**3 - 3 * u) / 2, (35 * u**4 - 30 * u**2 + 3) / 8]
    orthonormal = [jnp.where(used & (high > low), math.sqrt(2 * i + 3) * p, 0) for i, p in enumerate(legendre)]
    sums = dot(members, jnp.concatenate(orthonormal, axis=1))
    return squared_norm(sums) < NEARLY_UNIFORM * jnp.sum(high > low) * members.sum(1) ** 2
