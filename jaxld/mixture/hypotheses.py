"""Hypotheses about components: the search's pieces, each opened up by the list decoder and the spectral filter."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxld._linalg import dot
from jaxld._sample import Sample
from jaxld._stats import moments
from jaxld.decode.drivers import run_compiled
from jaxld.decode.naive import Roots
from jaxld.groups.members import Members
from jaxld.groups.pieces import HEAVY, Pieces, assign, gate
from jaxld.groups.search import Field
from jaxld.mean import spectral_filter
from jaxld.multifilter import Tails

LEAVES = 4  # from one piece
JUNK = 0.3  # the most of a piece that the filter may set apart


def rows_per_piece(dim: int, available: int) -> int:
    return min(available, max(2048, 2 * dim))


@jax.jit(static_argnames="slots")
def lift_pieces(reduced: Field, pieces: Pieces, x: Float[Array, "rows dim"], slots: int) -> Pieces:
    """Pieces in the full space, on the rows that they explain in the reduced one."""
    label = assign(pieces, reduced.x, gate(pieces.dim))
    return Pieces.of(*moments(x, reduced.weight, label, slots)).packed()


@jax.jit(static_argnames="degree")
def open_pieces(
    sample: Sample, field: Field, pieces: Pieces, basis: Float[Array, "rank dim"] | None, degree: int, key: PRNGKeyArray
) -> Pieces:
    """With new pieces for whatever the heavy ones hide.

    Each is a root of the multifilter tree at its own scale, in the subspace `basis`; the leaves are hypotheses of
    components. In the full space, the rows that `robust_mean`'s filter rejects are a hypothesis of junk, which from
    then on keeps them out of the component's mean.
    """
    members = Members.of(assign(pieces, field.x, gate(pieces.dim)), field.weight, pieces.slots)
    size, dim = rows_per_piece(pieces.dim, len(field.x)), sample.frame.dim

    def open_one(slot: Array, opened: Pieces) -> Pieces:
        filter_key, tree_key = jax.random.split(jax.random.fold_in(key, slot))
        index, weight = members.take(slot, size)
        x = jnp.where(weight[:, None] > 0, field.x[index] - pieces.centre[slot], 0)
        filtered = spectral_filter(x, weight, JUNK * weight.sum(), sample.sigma, dim, filter_key)

        def on(keep: Bool[Array, " size"]) -> Pieces:
            mass, centre, variance = moments(x, jnp.where(keep, weight, 0), jnp.zeros(size, int), 1)
            return Pieces.of(
                jnp.where(jnp.sum(keep & (weight > 0)) >= 3, mass, 0), pieces.centre[slot] + centre, variance
            )

        def with_leaves(opened: Pieces) -> Pieces:
            sigma = jnp.sqrt(pieces.variance[slot] * pieces.dim / dim) if sample.sigma is None else sample.sigma
            seen, zero = x if basis is None else dot(x, basis.T), jnp.zeros(1, int)
            roots = Roots(jnp.zeros((1, size), int), sigma[None], zero, zero, jnp.ones((), int))
            tails = Tails.of(weight, field.share, dim if basis is None else len(basis))
            forest = run_compiled(seen, weight, roots, tails, tree_key, degree=degree, capacity=LEAVES)

            def add(i: Array, opened: Pieces) -> Pieces:
                return opened.extended(on(jnp.unpackbits(forest.leaves.member[i], count=size) > 0))

            return jax.lax.fori_loop(0, jnp.where(forest.count > 1, forest.count, 0), add, opened)

        parts = jax.vmap(on)(jnp.stack([filtered.weight > 0, filtered.weight == 0]))
        opened = opened.put(jnp.where(parts.mass[1] > 0, slot, pieces.slots), parts[0]).extended(parts[1])
        return jax.lax.cond(pieces.mass[slot] >= 2 * HEAVY * field.share, with_leaves, lambda same: same, opened)

    return jax.lax.fori_loop(0, jnp.sum(pieces.mass >= HEAVY * field.share), open_one, pieces)
