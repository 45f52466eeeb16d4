"""Grow a set of pieces until it explains the rows: seed, refit, merge, and again.

Nothing here is proved, and nothing needs to be: the pieces only propose where to put candidates.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxld._linalg import divide, squared_distances, squared_norm
from jaxld._sample import choose, draw
from jaxld._stage import bucket, stage
from jaxld._stats import effective_count
from jaxld.groups.pieces import BLOCK, Pieces, assign, fold_blocks, join_pairs, refit, row_mass, worth_of_split
from jaxld.groups.ties import copies, untie

MAX_ROUNDS = 16
NEIGHBOURS = 32  # the most that seed a piece
MERGE_BELOW = 0.6  # of the cost of naming a piece; under 1, so that groups which overlap are not yet joined


class Field(eqx.Module):
    """The rows to be explained, and the least weight `share` of a group that must be found."""

    x: Float[Array, "rows dim"]
    weight: Float[Array, " rows"]
    share: Float[Array, ""]
    copies: Float[Array, ""]
    slots: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    @classmethod
    def of(cls, x: Array, weight: Array, share: float, key: PRNGKeyArray, least_slots: int = 0) -> "Field":
        slots = bucket(max(min(6 / share, len(x)), least_slots, 4 * BLOCK))
        batch_size = min(len(x), max(2048, bucket(50 / share, 2)))
        x = untie(x, weight, key) if x.shape[1] <= 8 else x  # in many dimensions rows rarely tie
        return cls(x, weight, jnp.asarray(share, float), copies(x, weight), slots, batch_size)

    def batch(self, key: PRNGKeyArray) -> tuple[Float[Array, "batch dim"], Float[Array, " batch"]]:
        """Fresh rows for each step keep a piece from fitting its own rows' noise."""
        index, weight, _ = draw(self.weight, self.batch_size, key)
        return self.x[index], weight


class _Search(NamedTuple):
    pieces: Pieces
    most_heavy: Int[Array, ""]
    calm: Int[Array, ""]  # rounds since the number of heavy pieces last rose
    rounds: Int[Array, ""]


@stage()
def search(field: Field, start: Pieces, key: PRNGKeyArray) -> Pieces:
    """Pieces that explain `field`, grown from `start`."""

    def one_round(state: _Search) -> _Search:
        keys = jax.random.split(jax.random.fold_in(key, state.rounds), 3)
        pieces = _add_seeds(field, state.pieces, state.calm > 0, keys[0])

        def fit_and_merge(phase: Array, pieces: Pieces) -> Pieces:
            def step(i: Array, pieces: Pieces) -> Pieces:
                x, weight = field.batch(jax.random.fold_in(keys[1 + phase], i))
                return refit(pieces, x, weight)

            return _merge(
                field,
                jax.lax.fori_loop(0, jnp.where(phase, 2, 4 + 3 * _is_cheap(field, pieces)), step, pieces),
                field.batch_size,
            )

        pieces = jax.lax.fori_loop(0, 2, fit_and_merge, pieces)
        heavy = jnp.sum(pieces.mass > field.share / 2)
        calm = jnp.where(heavy > state.most_heavy, 0, state.calm + 1)
        return _Search(pieces, jnp.maximum(heavy, state.most_heavy), calm, state.rounds + 1)

    def unfinished(state: _Search) -> Array:
        return (state.rounds < MAX_ROUNDS) & ((state.calm < 2) | (state.rounds < 3))

    zero = jnp.zeros((), int)
    return jax.lax.while_loop(unfinished, one_round, _Search(start, zero, zero, zero)).pieces


@stage()
def settle(field: Field, pieces: Pieces) -> Pieces:
    """Refit and merge on all the field's rows, where a piece too light for a batch can survive."""
    steps = 1 + (
        float(field.x.size) * jnp.maximum(pieces.end, BLOCK).astype(float) < 1e8
    )  # many rows need no second step
    pieces = jax.lax.fori_loop(0, steps, lambda _, pieces: refit(pieces, field.x, field.weight), pieces)
    return _merge(field, pieces, len(field.x))


def _is_cheap(field: Field, pieces: Pieces) -> Array:
    """In few dimensions a new piece grows slowly, and a step costs little."""
    return (pieces.dim <= 8) & (pieces.end * field.batch_size < 4e6)


def _add_seeds(field: Field, pieces: Pieces, calm: Array, key: PRNGKeyArray) -> Pieces:
    """New pieces on the neighbourhoods of random rows: half among all rows, half among the poorly explained."""
    batch_key, key = jax.random.split(key)
    x, weight = field.batch(batch_key)
    dim, label = pieces.dim, assign(pieces, x)
    scaled = squared_norm(x - pieces.centre[label]) / pieces.variance[label]
    poor = (label == pieces.slots) | (scaled > dim + 1.5 * math.sqrt(2 * dim))
    pools = jnp.stack([jnp.where(poor, weight, 0), weight])
    # Half of the seeds go by weight and half by piece, or the light pieces would never get any.
    by_piece = jax.vmap(lambda pool: divide(pool, jnp.bincount(label, pool, length=pieces.slots + 1)[label]))(pools)
    odds = divide(pools, pools.sum(1, keepdims=True)) + divide(by_piece, by_piece.sum(1, keepdims=True))
    pools = jnp.repeat(pools, BLOCK // 2, axis=0)

    def add(i: Array, pieces: Pieces) -> Pieces:
        row_key, size_key = jax.random.split(jax.random.fold_in(key, i))
        seeds = x[jax.vmap(lambda odds: choose(odds, BLOCK // 2, row_key))(odds).ravel()]
        nearness, nearest = jax.lax.top_k(
            jnp.where(pools > 0, -squared_distances(seeds, x, among=True), -jnp.inf), NEIGHBOURS
        )
        # Small neighbourhoods find tight crumbs of junk, and large ones see through the noise of many dimensions.
        most = jnp.minimum(NEIGHBOURS, 0.8 * field.share / row_mass(weight))
        size = jnp.maximum(most * 6.0 ** -jax.random.uniform(size_key, (BLOCK, 1)), jnp.clip(most, 3, 5))
        used = ((jnp.arange(NEIGHBOURS) < size) & jnp.isfinite(nearness))[..., None]
        count, offsets = used.sum((1, 2)), jnp.where(used, x[nearest] - seeds[:, None], 0)
        shift = divide(offsets.sum(1), count[:, None])
        variance = divide(jnp.sum(jnp.where(used, offsets - shift[:, None], 0) ** 2, axis=(1, 2)), (count - 1) * dim)
        return pieces.extended(Pieces.of(jnp.where(count >= 3, field.share, 0), seeds + shift, variance))

    # Double the pieces while that finds more; where rows are few, seed enough to hit any group at once.
    wanted = jnp.maximum(pieces.end / jnp.where(calm, 4, 1), jnp.minimum(2 / field.share, 1e6 / len(x)))
    blocks = jnp.clip(jnp.round(wanted / BLOCK).astype(int), 1, pieces.slots // BLOCK)
    return jax.lax.fori_loop(0, blocks, add, pieces)


def _merge(field: Field, pieces: Pieces, rows: int) -> Pieces:
    """Join pieces that explain too little more than their union does, allowing for what fitting noise gains."""
    count = jnp.minimum(effective_count(field.weight), rows) / field.copies
    noise = (pieces.dim + 2) * field.weight.sum() / count

    def one_pass(state: tuple[Pieces, Array]) -> tuple[Pieces, Array]:
        pieces = state[0]

        def update(best: tuple[Array, Array], slots: Array, block: Pieces) -> tuple[Array, Array]:
            mass = block.mass[:, None] + pieces.mass
            gaps = block.distances(jnp.where(pieces.mass[:, None] > 0, pieces.centre, block.centre[0]))
            variances = block.variance[:, None], pieces.variance
            gain, naming = worth_of_split(block.mass[:, None] / mass, variances, gaps, pieces.dim)
            ratio = gain / (MERGE_BELOW * naming + noise / mass)
            allowed = (block.mass[:, None] > 0) & (pieces.mass > 0) & (slots[:, None] != jnp.arange(pieces.slots))
            ratio = jnp.where(allowed & (ratio < 1), ratio, jnp.inf)
            return best[0].at[slots].set(ratio.argmin(1)), best[1].at[slots].set(ratio.min(1))

        partner, cost = fold_blocks(update, (jnp.arange(pieces.slots), jnp.full(pieces.slots, jnp.inf)), pieces)
        return join_pairs(pieces, partner, cost)[0], jnp.isfinite(cost).any()

    return jax.lax.while_loop(lambda state: state[1], one_pass, (pieces, jnp.asarray(True)))[0].packed()
