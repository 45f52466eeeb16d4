"""Hypotheses about components: the search's pieces, each opened up by the list decoder."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxld._linalg import dot
from jaxld._sample import Sample
from jaxld._stage import stage
from jaxld.decode.drivers import run_compiled
from jaxld.decode.naive import Roots
from jaxld.groups.field import Field
from jaxld.groups.members import Members
from jaxld.groups.pieces import Pieces
from jaxld.groups.shed import piece_on, rows_per_piece
from jaxld.multifilter import Tails

LEAVES = 4  # from one piece


@stage("degree")
def decode_pieces(
    sample: Sample,
    field: Field,
    pieces: Pieces,
    members: Members,
    basis: Float[Array, "rank dim"] | None,
    degree: int,
    key: PRNGKeyArray,
) -> Pieces:
    """With new pieces for the components that the heavy ones hide.

    Each piece with room for two is a root of the multifilter tree, at its own scale and in the subspace `basis`.
    """
    size, dim, zero = rows_per_piece(pieces.dim, len(field.x)), sample.frame.dim, jnp.zeros(1, int)

    def decode(slot: Array, decoded: Pieces) -> Pieces:
        index, weight = members.take(slot, size)
        x = jnp.where(weight[:, None] > 0, field.x[index], pieces.centre[slot])
        seen = x if basis is None else dot(x - pieces.centre[slot], basis.T)
        sigma = jnp.sqrt(pieces.variance[slot] * pieces.dim / dim) if sample.sigma is None else sample.sigma
        roots = Roots(jnp.zeros((1, size), int), sigma[None], zero, zero, jnp.ones((), int))
        tails = Tails.of(weight, field.share, dim if basis is None else len(basis))
        forest = run_compiled(seen, weight, roots, tails, jax.random.fold_in(key, slot), degree=degree, capacity=LEAVES)

        def add(i: Array, decoded: Pieces) -> Pieces:
            return decoded.extended(piece_on(x, weight, jnp.unpackbits(forest.leaves.member[i], count=size) > 0))

        return jax.lax.fori_loop(0, jnp.where(forest.count > 1, forest.count, 0), add, decoded)

    return jax.lax.fori_loop(0, jnp.sum(pieces.mass >= 1.8 * field.share), decode, pieces)
