"""New cells: proposed on the neighbourhoods of rows, and born if they raise the objective."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._core.linalg import divide, dot, normalise, root, squared_distances
from jaxld.fit.batch import GOLDEN, Batch
from jaxld.fit.cells import fit_cells
from jaxld.fit.em import Fit, cost_of_cell, handicap
from jaxld.fit.space import Space

PROPOSALS = 32, 128  # in a round: an eighth of the slots, within these
NEIGHBOURS = 4, 48  # few find a clump of junk, and many see through the noise of many dimensions
HELD_STEPS = 2  # a proposal keeps its size while its centre is still mostly noise
STEPS = 5  # a proposal that is going to grow about triples at each of the rest
TWINS = 0.3  # the cosine between responsibilities at which two proposals are after the same rows
MATES = 512  # rows with which every row's direction is compared in one round
EAGERNESS = 1.5  # the log odds of seeding a row rise by this for each deviation, up to three
ROOMY = 3  # times the least weight: a cell this heavy could well hide another group


def directions(space: Space, fit: Fit) -> Float[Array, "rows dim"]:
    """Each row's direction from its cell's centre."""
    own = jnp.where(fit.label[:, None] < fit.slots, fit.cells.centres[fit.label], space.rows.pivot)
    return normalise(space.rows.points - own)


def add_cells(batch: Batch, space: Space, fit: Fit, signs: Float[Array, "rows dim"], turn: Array, phase: Array) -> Fit:
    """One round of births. `signs` are the rows' `directions`, and `phase` is a random number below 1."""
    count, phase = min(max(fit.slots // 8, PROPOSALS[0]), PROPOSALS[1]), (phase + GOLDEN * turn) % 1
    odds, mass = _propose(batch, space, fit, _seeds(batch, fit, signs, count, turn, phase), phase)

    owned, rows = jax.nn.sigmoid(odds) * batch.evidence, batch.evidence.sum()
    size = owned.sum(1)
    gain = dot(jax.nn.softplus(odds), batch.evidence) - rows * jnp.log1p(size / rows)
    gain -= size * handicap(batch, space, mass)
    worthwhile = (gain > cost_of_cell(space)) | ((fit.blocks == 0) & (size == size.max()))
    gain, order = jax.lax.top_k(jnp.where((mass > 0) & worthwhile, gain, -jnp.inf), count)
    shared = dot(owned, owned.T)[order][:, order]
    twins = shared**2 > TWINS**2 * jnp.outer(jnp.diag(shared), jnp.diag(shared))
    born = (gain > -jnp.inf) & ~jnp.triu(twins, 1).any(0)

    # Free slots go first, and then those of lighter cells.
    slot = jax.lax.top_k(-fit.cells.counts, count)[1][jnp.cumsum(born) - 1]
    born &= size[order] > fit.cells.counts[slot]
    slot, odds = jnp.where(born, slot, fit.slots), odds[order]
    total = fit.total + jax.nn.softplus(jax.nn.logsumexp(jnp.where(born[:, None], odds, -jnp.inf), axis=0))
    cells = fit.cells._replace(counts=fit.cells.counts.at[slot].set(size[order], mode="drop"))
    return fit._replace(cells=cells, scores=fit.scores.at[slot].set(odds + fit.total, mode="drop"), total=total)


def _seeds(batch: Batch, fit: Fit, signs: Array, count: int, turn: Array, phase: Array) -> Int[Array, " count"]:
    """The trusted rows, and above all rows that are poorly explained, in the cells that have room to hide a group.

    A row is poorly explained if it is far out, or if it lies in nearly the same direction from its centre as another.
    """

    def over_cell(values: Array) -> Array:
        return jax.ops.segment_sum(batch.evidence * values, fit.label, fit.slots + 1)[fit.label]

    rows, in_cell = over_cell(jnp.ones(())), fit.label < fit.slots
    shortfall = divide(over_cell(fit.total), rows) - fit.total
    deviations = divide(shortfall, root(divide(over_cell(shortfall**2), rows)))
    mates = (jnp.arange(MATES) * (len(signs) // MATES + 1) + turn) % len(signs)
    cosines = dot(signs[mates] * (batch.evidence[mates, None] > 0), signs.T)
    cosines = jnp.where(mates[:, None] == jnp.arange(len(signs)), 0, cosines).max(0)
    deviations = jnp.maximum(deviations, cosines * jnp.sqrt(batch.dim) - math.sqrt(2 * math.log(MATES)))
    room = jnp.minimum(fit.cells.mass[fit.label] / batch.share, ROOMY) ** 2
    odds = jnp.where(in_cell, jnp.exp(EAGERNESS * jnp.clip(deviations, 0, 3)) * room, ROOMY**3)

    below = jnp.cumsum(batch.evidence * divide(odds, jnp.sqrt(rows)))  # so that no cell takes all of the seeds
    seeds = jnp.sum(below < (jnp.arange(count)[:, None] + 1 - phase) / count * below[-1], axis=1)
    if hints := min(len(batch.x) - len(batch.index), count // 2):
        hint, places = len(batch.index) + turn * hints + jnp.arange(hints), slice(1, 2 * hints, 2)
        seeds = seeds.at[places].set(jnp.where(hint < len(batch.x), hint, seeds[places]))
    return seeds


def _propose(batch: Batch, space: Space, fit: Fit, seeds: Int[Array, " count"], phase: Array) -> tuple[Array, Array]:
    """A cell for each seed, fitted against the present mixture alone: its log odds at each row, and its mass."""
    each, (fewest, most) = jnp.arange(len(seeds)), NEIGHBOURS
    largest = jnp.clip(batch.share * jnp.sum(batch.weight > 0), fewest + 1, most)
    sizes = fewest * (largest / fewest) ** jnp.minimum(1.5 * ((phase + GOLDEN * each) % 1), 1)  # a third are largest
    sizes = jnp.minimum(sizes * batch.copies, most).astype(int)

    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        odds = state[0]

        def nearest() -> Array:
            return (odds >= jax.lax.top_k(odds, most)[0][each, sizes - 1, None]) & (odds > -jnp.inf)

        held = jax.lax.cond(i < HELD_STEPS, nearest, lambda: jnp.zeros(odds.shape, bool))
        owned = jnp.where(held, 1, jnp.where(i > 0, jax.nn.sigmoid(odds), 0))
        # The first starts on all of the background's rows, which may be one wide group.
        owned = jnp.where((i == 0) & (each[:, None] == 0), fit.label == fit.slots, owned)
        cells, scores = fit_cells(batch, space, owned)
        return jnp.where(batch.evidence > 0, scores - fit.total, -jnp.inf), cells.mass

    # In many dimensions tight junk is nearer to a row than its own group is. So a seed passes over rows that are far
    # better explained than itself: a Gaussian's log densities differ by about the root of its dimension.
    alike = (fit.total <= fit.total[seeds, None] + 2 + 1.5 * jnp.sqrt(space.dim)) & (batch.evidence > 0)
    nearness = jnp.where(alike, -squared_distances(space.rows.points[seeds], space.rows), -jnp.inf)
    return jax.lax.fori_loop(0, STEPS, step, (nearness, jnp.zeros(len(seeds))))
