"""The rows that the search works on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._core.linalg import HUGE, safe_divide, squared_norm

RANK = 24  # covariances are full along this many principal axes, and spherical across them


class Table(NamedTuple):
    """`y` is `(x - origin) / units`, with ties spread out and gaps filled.

    A row's mass decides whether its group is heavy enough to report. Its evidence is how much it counts as an
    observation: a heavy row is no better proof of a group than a usual one.
    """

    y: Float[Array, "rows dim"]
    mass: Float[Array, " rows"]  # the row's weight, as a multiple of the least weight of a component
    evidence: Float[Array, " rows"]  # 1 for a usual row, less for a light one, and 0 for padding and repeats
    missing: Bool[Array, "rows dim"]
    varies: Bool[Array, " dim"]  # constant columns are zero in `y`, and count in no density
    origin: Float[Array, " dim"]
    units: Float[Array, " dim"]  # with a geometric mean of 1, so that densities in different units can be compared
    median: Float[Array, " dim"]  # of `y`

    @property
    def dim(self) -> Float[Array, ""]:
        return jnp.maximum(self.varies.sum(dtype=float), 1)

    @property
    def least_rows(self) -> Float[Array, ""]:
        """How many rows a component of the least weight has."""
        return safe_divide(self.evidence.sum(), self.mass.sum())

    def rescaled(self, scales: Float[Array, " dim"]) -> "Table":
        y = jnp.clip(self.y / scales, -HUGE, HUGE)
        return self._replace(y=y, units=self.units * scales, median=self.median / scales)


def directions(vectors: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
    """Unit vectors. Moments of these stand in for the rows' own wherever a far row must not have its way."""
    return vectors * jax.lax.rsqrt(squared_norm(vectors) + 1e-30)[:, None]
