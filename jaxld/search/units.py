"""The columns' units. Spheres need them to be comparable, and they seldom are in a measured table.

Units start from standardised columns, and are then learned from the rows' offsets within spheres. Standardising a
column hides groups that lie in a row along it, so the given units are tried too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxld._core.linalg import dot, safe_divide
from jaxld.search.table import RANK, Table, directions

# In nats for each row and column, of the gain in likelihood from standardising:
ALIKE = 0.02  # below this the columns are standardised already
INFORMATIVE = 0.5  # up to here many columns keep their units, as pixels and principal components should


class Start(NamedTuple):
    standardising: Float[Array, " dim"]  # the scales that standardise the columns; ones if units are not learned
    learns: Bool[Array, ""]
    differs: Bool[Array, ""]  # whether the given units are worth a try of their own


def first_units(table: Table, may_learn: ArrayLike) -> Start:
    """Before any group is known. A column's scale is its fourth moment over its second, about the median.

    That is its spread where it varies at all. A variance would blow up a column of rare events.
    """

    def refine(_: Array, scales: Array) -> Array:
        squares = directions((table.y - table.median) / scales) ** 2
        return scales * _balanced(
            safe_divide(dot(table.evidence, squares**2), dot(table.evidence, squares)), table.varies
        )

    scales = jax.lax.fori_loop(0, 3, refine, _balanced(jnp.ptp(table.y, axis=0), table.varies) ** 2)
    gain = table.dim / 2 * jnp.log(jnp.sum(scales**2, where=table.varies) / table.dim)
    alike = gain < ALIKE * table.dim
    learns = jnp.logical_and(may_learn, alike | (gain > INFORMATIVE * jnp.maximum(table.dim - RANK, 0)))
    return Start(jnp.where(learns, scales, 1), learns, learns & ~alike)


def scales_within(
    offsets: Float[Array, "rows dim"], evidence: Float[Array, " rows"], varies: Bool[Array, " dim"]
) -> Float[Array, " dim"]:
    """Each column's spread among the rows' offsets from their own spheres."""
    return _balanced(dot(evidence, directions(offsets) ** 2), varies)


def _balanced(variances: Float[Array, " dim"], varies: Bool[Array, " dim"]) -> Float[Array, " dim"]:
    """Standard deviations, scaled to a geometric mean of 1."""
    known = varies & (variances > 0)
    logs = jnp.log(jnp.where(known, variances, 1)) / 2
    return jnp.where(known, jnp.exp(logs - safe_divide(logs.sum(), known.sum(dtype=float))), 1)
