"""New cells: proposed on the neighbourhoods of rows, and born if they raise the objective."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.blocks import running_sum, sum_by_label
from jaxld._core.linalg import divide, dot, log_add, normalise, root, squared_distances, squared_norm
from jaxld._core.noise import noise
from jaxld.fit.batch import GOLDEN, Batch, compare_mates
from jaxld.fit.cells import UNFITTED, fit_cells
from jaxld.fit.em import cost_of_cell, handicap
from jaxld.fit.space import Space
from jaxld.fit.state import Fit

PROPOSALS = 32  # in a round, or a multiple
SEEDS_PER_GROUP = 0.625  # of the least weight in a round, if seeds fell evenly; they favour the rows that need them
MOST_BORN = 128  # in a round
NEIGHBOURS = 4, 48  # few find a clump of junk, and many see through the noise of many dimensions
LOTS = 251  # each lot's best row stands for it in a ranking; a prime, so that interleaved classes fill all lots
HELD_STEPS = 2  # a proposal keeps its size while its centre is still mostly noise
STEPS = 5  # a proposal that is going to grow about triples at each of the rest
TWINS = 0.3  # the cosine between responsibilities at which two proposals are after the same rows
MATES = 128  # rows of its own cell with which every row's direction is compared in one round
EAGERNESS = 1.5  # the log odds of seeding a row rise by this for each deviation, up to three
ROOMY = 3  # times the least weight: a cell this heavy could well hide another group


def directions(space: Space, fit: Fit) -> Float[Array, "rows dim"]:
    """Each row's direction from its cell's centre."""
    own = jnp.where(fit.label[:, None] < fit.slots, fit.cells.centres[fit.label], space.rows.pivot)
    return normalise(space.rows.points - own)


def add_cells(batch: Batch, space: Space, fit: Fit, tails: ArrayLike, key: PRNGKeyArray) -> Fit:
    """One round of births, with as many proposals as the least weight calls for, a block at a time."""
    turn, each = fit.tally.rounds - 1, jnp.arange(size := min(fit.block, MOST_BORN))
    wanted = jnp.clip(PROPOSALS * jnp.ceil(SEEDS_PER_GROUP / (PROPOSALS * batch.share)), PROPOSALS, MOST_BORN)
    broods = jnp.ceil(wanted / size).astype(int)
    (order, below), start = _seed_odds(batch, space, fit, turn), noise(key) + GOLDEN * turn
    hints = min(len(batch.x) - len(batch.index), size // 2)

    def brood(i: Array, fit: Fit) -> Fit:
        phase = (start + i / broods) % 1
        places = jnp.sum(below < ((each + 1 - phase) / size * below[-1])[:, None], axis=1, dtype=float)
        seeds = order[places.astype(int)]
        if hints:  # the trusted rows take every other place, in turn
            hint = len(batch.index) + (turn * broods + i) * hints + each // 2
            seeds = jnp.where((each % 2 == 1) & (each < 2 * hints) & (hint < len(batch.x)), hint, seeds)
        return _with_best(batch, space, fit, *_propose(batch, space, fit, tails, seeds, phase, i == 0))

    return jax.lax.fori_loop(0, broods, brood, fit)


def _with_best(batch: Batch, space: Space, fit: Fit, odds: Float[Array, "proposals rows"], mass: Array) -> Fit:
    """With the proposals that are worth their cost, but for the lesser of two twins."""
    owned, rows = jax.nn.sigmoid(odds) * batch.evidence, batch.evidence.sum()
    size, each = owned.sum(1), np.arange(len(odds))
    gain = jnp.sum(log_add(odds, 0) * batch.evidence, axis=1) - rows * jnp.log(1 + size / rows)
    gain -= size * handicap(batch, space, mass)
    worthwhile = (gain > cost_of_cell(space)) | ((fit.live.sum() == 0) & (size == size.max()))
    gain = jnp.where((mass > 0) & worthwhile, gain, -jnp.inf)
    ahead = (gain > gain[:, None]) | ((gain == gain[:, None]) & (each < each[:, None]))
    twins = dot(owned, owned.T) ** 2 > TWINS**2 * jnp.outer(squared_norm(owned), squared_norm(owned))
    born = (gain > -jnp.inf) & ~jnp.any(ahead & twins, axis=1)

    # Free slots go first, and then those of lighter cells.
    slot = jax.lax.top_k(-fit.cells.counts, len(odds))[1][jnp.sum(ahead & born, axis=1)]
    born &= size > fit.cells.counts[slot]
    slot, kept = jnp.where(born, slot, fit.slots), jnp.where(born[:, None], odds, -jnp.inf)
    top = jnp.maximum(kept.max(0), 0)
    sums = jnp.exp(-top) + jnp.exp(kept - top).sum(0)

    def put(table: Array, part: ArrayLike) -> Array:
        return table.at[slot].set(part, mode="drop")

    cells = fit.cells._replace(counts=put(fit.cells.counts, size), signature=put(fit.cells.signature, UNFITTED))
    return fit._replace(cells=cells, scores=put(fit.scores, odds + fit.total), total=fit.total + top + jnp.log(sums))


def _seed_odds(batch: Batch, space: Space, fit: Fit, turn: ArrayLike) -> tuple[Int[Array, " rows"], Array]:
    """Rows, and their cumulative odds: high for poorly explained rows, in the cells that have room to hide a group.

    A row is poorly explained if it is far out, or if it lies in nearly the same direction from its centre as another.
    """

    def nearest_mate(cosines: Array, _: Array) -> Array:
        return jnp.where(np.eye(MATES, dtype=bool), 0, cosines).max(0)

    offsets = space.rows.points - fit.cells.centres[fit.label]
    order, closest = compare_mates(nearest_mate, batch, fit.label, offsets, MATES, turn)
    evidence, total, label = batch.evidence[order], fit.total[order], fit.label[order]
    powers = jnp.stack([evidence, evidence * total, evidence * total**2], axis=1)
    rows, first, second = sum_by_label(powers, label, fit.slots + 1)[label].T
    deviations = divide(first - rows * total, root(rows * second - first**2))
    deviations = jnp.maximum(deviations, closest * jnp.sqrt(batch.dim) - math.sqrt(2 * math.log(MATES)))
    room = jnp.minimum(fit.cells.mass[label] / batch.share, ROOMY) ** 2
    odds = jnp.where(label < fit.slots, jnp.exp(EAGERNESS * jnp.clip(deviations, 0, 3)) * room, ROOMY**3)
    return order, running_sum(evidence * divide(odds, jnp.sqrt(rows)))  # the root: no cell takes all of the seeds


def _propose(
    batch: Batch, space: Space, fit: Fit, tails: ArrayLike, seeds: Int[Array, " count"], phase: Array, first: Array
) -> tuple[Array, Array]:
    """A cell for each seed, fitted against the present mixture alone: its log odds at each row, and its mass."""
    each, (fewest, most) = jnp.arange(len(seeds)), NEIGHBOURS
    largest = jnp.clip(batch.share * jnp.sum(batch.weight > 0, dtype=float), fewest + 1, most)
    sizes = fewest * (largest / fewest) ** jnp.minimum(1.5 * ((phase + GOLDEN * each) % 1), 1)  # a third are largest
    sizes = jnp.minimum(sizes * batch.copies, most).astype(int)

    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        odds = state[0]

        def least_held() -> Array:
            bests = odds[:, : odds.shape[1] // LOTS * LOTS].reshape(len(seeds), -1, LOTS).max(1)
            return jnp.take_along_axis(jax.lax.top_k(bests, most)[0], sizes[:, None] - 1, axis=1)

        least = jax.lax.cond(i < HELD_STEPS, least_held, lambda: jnp.full((len(seeds), 1), jnp.inf))
        owned = jnp.where((odds >= least) & (odds > -jnp.inf), 1, jnp.where(i > 0, jax.nn.sigmoid(odds), 0))
        # The first starts on all of the background's rows, which may be one wide group.
        owned = jnp.where(first & (i == 0) & (each[:, None] == 0), fit.label == fit.slots, owned)
        cells, scores = fit_cells(batch, space, owned, tails, True)
        return jnp.where(batch.evidence > 0, scores - fit.total, -jnp.inf), cells.mass

    # In many dimensions tight junk is nearer to a row than its own group is. So a seed passes over rows that are far
    # better explained than itself: a Gaussian's log densities differ by about the root of its dimension.
    alike = (fit.total <= fit.total[seeds, None] + 2 + 1.5 * jnp.sqrt(space.dim)) & (batch.evidence > 0)
    nearness = jnp.where(alike, -squared_distances(space.rows.points[seeds], space.rows), -jnp.inf)
    return jax.lax.fori_loop(0, STEPS, step, (nearness, jnp.zeros(len(seeds))))
