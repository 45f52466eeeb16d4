"""The spectral check of each piece: junk that leans on a piece is given a piece of its own."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxld._linalg import divide, dot, squared_norm
from jaxld._stage import stage
from jaxld._stats import average
from jaxld.groups.members import Members
from jaxld.groups.pieces import HEAVY, Pieces, assign
from jaxld.groups.search import Field
from jaxld.mean import spectral_filter

JUNK = 0.3  # the most of a piece that the filter may set apart


def rows_per_piece(dim: int, available: int) -> int:
    return min(available, max(2048, 2 * dim))


def piece_on(x: Float[Array, "rows dim"], weight: Float[Array, " rows"], keep: Bool[Array, " rows"]) -> Pieces:
    """One slot with the moments of the rows to `keep`; free if they are too few."""
    weight = jnp.where(keep, weight, 0)
    centre = average(x, weight)
    variance = divide(dot(weight, squared_norm(x - centre)), weight.sum() * x.shape[1])
    return Pieces.of(jnp.where(jnp.sum(weight > 0) >= 3, weight.sum(), 0), centre, variance)[None]


@stage("dim")
def shed_junk(field: Field, pieces: Pieces, dim: int, key: PRNGKeyArray) -> Pieces:
    """Run `robust_mean`'s filter on each heavy piece. The rows that it rejects become a new piece.

    Being a piece, they go on competing for rows, and so stay out of the mean in the last pass over all the data.
    """
    members = Members.of(assign(pieces, field.x), field.weight, pieces.slots)

    def check(slot: Array, checked: Pieces) -> Pieces:
        index, weight = members.take(slot, rows_per_piece(pieces.dim, len(field.x)))
        x = jnp.where(weight[:, None] > 0, field.x[index], pieces.centre[slot])
        kept = spectral_filter(x, weight, JUNK * weight.sum(), None, dim, jax.random.fold_in(key, slot), 8).weight > 0

        def part(checked: Pieces) -> Pieces:
            return checked.put(slot, piece_on(x, weight, kept)[0]).extended(piece_on(x, weight, ~kept))

        return jax.lax.cond(jnp.sum(~kept & (weight > 0)) >= 3, part, lambda same: same, checked)

    return jax.lax.fori_loop(0, jnp.sum(pieces.mass >= HEAVY * field.share), check, pieces).packed()
