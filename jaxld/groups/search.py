"""Grow a set of pieces until it explains the rows: seed, refit, merge, and again.

Nothing here is proved, and nothing needs to be: the pieces only propose where to put candidates.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from jaxld._linalg import Anchored, divide, squared_distances
from jaxld._stage import stage
from jaxld._stats import effective_count
from jaxld.groups.em import Shape, assign, refit, worth
from jaxld.groups.field import Field
from jaxld.groups.pieces import BLOCK, HEAVY, Pieces, best_piece, fold_blocks, join_pairs, row_mass, worth_of_split

MAX_ROUNDS = 16
NEIGHBOURS = 32  # the most that seed a piece
MERGE_BELOW = 0.6  # of the cost of naming a piece; under 1, so that groups which overlap are not yet joined


class _Search(NamedTuple):
    pieces: Pieces
    most_heavy: Int[Array, ""]
    calm: Int[Array, ""]  # rounds since the number of heavy pieces last rose
    rounds: Int[Array, ""]


@stage()
def search(field: Field, start: Pieces, key: PRNGKeyArray) -> Pieces:
    """Pieces that explain `field`, grown from `start`."""

    def one_round(state: _Search) -> _Search:
        turn = 11 * state.rounds  # each step of a round has a batch of its own
        pieces = _add_seeds(field, state.pieces, state.calm > 0, turn, key)

        def fit_and_merge(phase: Array, pieces: Pieces) -> Pieces:
            def step(i: Array, pieces: Pieces) -> Pieces:
                return refit(pieces, *field.batch(turn + 1 + 7 * phase + i), Shape.usual(pieces.dim))

            steps = jnp.where(phase, 2, 4 + 3 * _is_cheap(field, pieces))
            return _merge(field, jax.lax.fori_loop(0, steps, step, pieces), field.batch_size)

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
    few = float(field.x.size) * jnp.maximum(pieces.end, BLOCK).astype(float) < 1e8  # many rows need no second step
    shape = Shape.usual(pieces.dim)
    pieces = jax.lax.fori_loop(0, 1 + few, lambda _, pieces: refit(pieces, field.x, field.weight, shape), pieces)
    return _merge(field, pieces, len(field.x))


@stage()
def drop_redundant(field: Field, pieces: Pieces) -> Pieces:
    """Without the heavy pieces that the others do better without.

    EM is slow to drain a piece in the middle of many close groups, which would pass for one more or bridge them all.
    """
    index, weight = field.wide_batch
    x = field.x[index]

    def drop_worst(state: tuple[Pieces, Array]) -> tuple[Pieces, Array]:
        pieces = state[0]
        value = jnp.where(pieces.mass >= HEAVY * field.share, worth(pieces, x, weight), 0)
        left = jnp.where((value < 0) & (jnp.arange(pieces.slots) == value.argmin()), 0, pieces.mass)
        return Pieces(pieces.centre, pieces.variance, left * divide(pieces.mass.sum(), left.sum())), value.min() < 0

    return jax.lax.while_loop(lambda state: state[1], drop_worst, (pieces, jnp.asarray(True)))[0].packed()


def _is_cheap(field: Field, pieces: Pieces) -> Array:
    """In few dimensions a new piece grows slowly, and a step costs little."""
    return (pieces.dim <= 8) & (pieces.end * field.batch_size < 4e6)


def _add_seeds(field: Field, pieces: Pieces, calm: Array, turn: Array, key: PRNGKeyArray) -> Pieces:
    """New pieces on the neighbourhoods of random rows: half among all rows, half among the poorly explained."""
    dim, (x, weight) = pieces.dim, field.batch(turn)
    label, distance = assign(pieces, x, Shape.usual(dim))
    poor = distance**2 > (dim + 1.5 * math.sqrt(2 * dim)) * pieces.variance[label]
    pools = jnp.stack([jnp.where(poor, weight, 0), weight])
    # Half of the seeds go by piece, and half by weight, above all to the pieces that have room to hide a group.
    by_piece = jax.vmap(lambda pool: divide(pool, jnp.bincount(label, pool, length=pieces.slots + 1)[label]))(pools)
    by_weight = pools * jnp.append(jnp.minimum(pieces.mass / field.share, 1), 1)[label] ** 2
    odds = divide(by_weight, by_weight.sum(1, keepdims=True)) + divide(by_piece, by_piece.sum(1, keepdims=True))
    pools, below = jnp.repeat(pools, BLOCK // 2, axis=0), jnp.cumsum(odds, axis=1)

    def add(i: Array, pieces: Pieces) -> Pieces:
        draws = jax.random.uniform(jax.random.fold_in(key, turn * pieces.slots + i), (2, BLOCK))
        chosen = jax.vmap(jnp.searchsorted)(below, (1 - draws[0].reshape(2, -1)) * below[:, -1:]).ravel()
        # In many dimensions tight junk is nearer to a row than its own group is. So a poorly explained row passes over
        # those that are much closer to their pieces: one Gaussian's distances differ by a share of 1 / sqrt(dim).
        floor = jnp.where(jnp.arange(BLOCK) < BLOCK // 2, math.exp(-3 / math.sqrt(dim)) * distance[chosen], 0)
        seeds, allowed = x[chosen], (pools > 0) & (distance >= floor[:, None])
        squares = squared_distances(seeds, Anchored.at(seeds[0], x))
        nearness, nearest = jax.lax.top_k(jnp.where(allowed, -squares, -jnp.inf), NEIGHBOURS)
        # Small neighbourhoods find tight crumbs of junk, and large ones see through the noise of many dimensions.
        most = jnp.minimum(NEIGHBOURS, 0.8 * field.share / row_mass(weight))
        size = jnp.maximum(most * 6.0 ** -draws[1, :, None], jnp.clip(most, 3, 5))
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

        def update(best: tuple[Array, Array], own: Array, tile: Pieces) -> tuple[Array, Array]:
            centres = pieces.anchored(tile.centre)

            def cheapness(slots: Array, block: Pieces) -> Array:
                mass, variances = block.mass[:, None] + tile.mass, (block.variance[:, None], tile.variance)
                gain, naming = worth_of_split(block.mass[:, None] / mass, variances, block.distances(centres), tile.dim)
                ratio = gain / (MERGE_BELOW * naming + noise / mass)
                allowed = (block.mass[:, None] > 0) & (tile.mass > 0) & (slots[:, None] != own)
                return jnp.where(allowed & (ratio < 1), -ratio, -jnp.inf)

            top, partner = best_piece(cheapness, pieces, len(own))
            return best[0].at[own].set(partner), best[1].at[own].set(-top)

        start = jnp.full(pieces.slots, pieces.slots), jnp.full(pieces.slots, jnp.inf)
        partner, cost = fold_blocks(update, start, pieces, 4 * BLOCK)
        return join_pairs(pieces, partner, cost)[0], jnp.isfinite(cost).any()

    return jax.lax.while_loop(lambda state: state[1], one_pass, (pieces, jnp.asarray(True)))[0].packed()
