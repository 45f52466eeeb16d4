"""Greedy EM: spheres are proposed on neighbourhoods of rows, and born if they raise the objective."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.blocks import cut, paste
from jaxld._core.linalg import divide, dot, normalise, root, squared_distances
from jaxld._core.stage import stage
from jaxld.fit.batch import GOLDEN, Batch
from jaxld.fit.cells import fit_cells
from jaxld.fit.em import BLOCK, Fit, em_step, handicap
from jaxld.fit.space import RANK, Space, balanced

NEIGHBOURS = 4, 48  # few find a clump of junk, and many see through the noise of many dimensions
PROPOSAL_STEPS = 5  # a proposal that is going to grow about triples at each
EM_STEPS = 3  # between births
SHAPE_STEPS = 5  # between births; shapes take longer to settle than centres
SHAPE_ROUNDS = 3  # the first has no births, since spheres explain too little to compete
TWINS = 0.3  # the cosine between responsibilities at which two proposals are after the same rows
MATES = 512  # rows with which every row's direction is compared in one round
# Nats for each row and column that learned units must gain, in the columns that are too many for a shape to rescale.
# Pixels and principal components gain less, and are best left alone; columns in truly different units gain far more.
UNIT_PRICE = 0.5
REDUNDANT = 0.3  # nats for each of its rows; a cell with an identical twin still seems to be worth 2 ln 2 - 1
PATIENCE = 2  # rounds without more cells


class _Growth(NamedTuple):
    fit: Fit
    space: Space
    most: Int[Array, ""]  # live cells so far
    idle: Int[Array, ""]
    rounds: Int[Array, ""]


@stage("slots")
def grow(batch: Batch, learn_units: ArrayLike, slots: int, key: PRNGKeyArray) -> tuple[Fit, Space, Array]:
    """Spheres that explain the batch, in the given units or in learned ones; and their log likelihood."""
    phase = jax.random.uniform(key)

    def one_round(state: _Growth) -> _Growth:
        fit, signs = _add_cells(batch, state.space, state.fit, state.rounds, phase)
        relearn = jnp.logical_and(learn_units, state.rounds > 0)
        space = jax.lax.cond(relearn, lambda: state.space.with_learned_units(batch, signs), lambda: state.space)
        fit = _settle(batch, space, fit, EM_STEPS)
        live = jnp.sum(fit.cells.count > 0)
        idle = jnp.where(live > state.most * 1.02, 0, state.idle + 1)
        return _Growth(fit, space, jnp.maximum(live, state.most), idle, state.rounds + 1)

    space, zero = Space.round(batch, jnp.where(learn_units, balanced(batch, batch.local_scale), 1)), jnp.zeros((), int)
    fit = Fit.of(space, batch, jnp.full(len(batch.x), slots), slots)
    start = _Growth(fit._replace(total=jnp.logaddexp(*fit.junk_scores(space))), space, zero, zero, zero)
    fit, space, *_ = jax.lax.while_loop(lambda state: state.idle < PATIENCE, one_round, start)
    price = jnp.where(learn_units, UNIT_PRICE * jnp.maximum(batch.dim - RANK, 0), 0)
    return fit, space, dot(batch.evidence, fit.total - price)


@stage()
def take_shapes(batch: Batch, space: Space, fit: Fit, key: PRNGKeyArray) -> tuple[Space, Fit]:
    """Let each sphere take its own shape. Proposals with shapes then part the classes that one sphere had covered."""
    axes_key, key = jax.random.split(key)
    space, phase = space.with_shapes(batch, fit.cells.centres, fit.label, axes_key), jax.random.uniform(key)

    def one_round(turn: Array, fit: Fit) -> Fit:
        fit = jax.lax.cond(turn > 0, lambda: _add_cells(batch, space, fit, turn, phase)[0], lambda: fit)
        return _settle(batch, space, fit, SHAPE_STEPS)

    return space, jax.lax.fori_loop(0, SHAPE_ROUNDS, one_round, fit.in_space(space))


def _settle(batch: Batch, space: Space, fit: Fit, steps: int) -> Fit:
    """EM. A cell may be freed once the new ones have had a step, and while the others have two left to take its rows."""

    def step(i: Array, fit: Fit) -> Fit:
        fit = jax.lax.cond((i > 0) & (i < steps - 1), lambda: _without_redundant(batch, space, fit), lambda: fit)
        return em_step(batch, space, fit)

    return jax.lax.fori_loop(0, steps, step, fit)


def _cost(space: Space) -> Array:
    """What a cell must gain, in nats. Leaving out pays for its fit, but not for choosing its rows."""
    return 2 + space.dim / 2


def _add_cells(batch: Batch, space: Space, fit: Fit, turn: Array, phase: Array) -> tuple[Fit, Float[Array, "rows dim"]]:
    """Fit some proposals, each against the present mixture alone, and admit the best of those that gain.

    Also returns each row's direction from its cell's centre.
    """
    own = jnp.where(fit.label[:, None] < fit.slots, fit.cells.centres[fit.label], space.rows.pivot)
    signs, count, phase = (
        normalise(space.rows.points - own),
        min(max(fit.slots // 8, 32), 128),
        (phase + GOLDEN * turn) % 1,
    )
    below, each = jnp.cumsum(_seed_odds(batch, fit, signs, turn)), jnp.arange(count)
    seeds = jnp.sum(below < (each[:, None] + 1 - phase) / count * below[-1], axis=1)
    if hints := min(len(batch.x) - len(batch.index), count // 2):
        hint = len(batch.index) + turn * hints + jnp.arange(hints)
        seeds = seeds.at[1 : 2 * hints : 2].set(jnp.where(hint < len(batch.x), hint, seeds[1 : 2 * hints : 2]))

    most = jnp.clip(batch.share * jnp.sum(batch.weight > 0), NEIGHBOURS[0] + 1, NEIGHBOURS[1])
    sizes = NEIGHBOURS[0] * (most / NEIGHBOURS[0]) ** jnp.minimum(1.5 * ((phase + GOLDEN * each) % 1), 1)
    sizes = jnp.minimum(sizes * batch.copies, NEIGHBOURS[1]).astype(int)

    def step(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        # The first steps keep each proposal at its size, while its centre is still mostly noise.
        def nearest() -> Array:
            edge = jax.lax.top_k(state[0], NEIGHBOURS[1])[0][jnp.arange(count), sizes - 1]
            return (state[0] >= edge[:, None]) & (state[0] > -jnp.inf)

        held = jax.lax.cond(i < 2, nearest, lambda: jnp.zeros(state[0].shape, bool))
        owned = jnp.where(held, 1, jnp.where(i > 0, jax.nn.sigmoid(state[0]), 0))
        owned = jnp.where((i == 0) & (jnp.arange(count)[:, None] == 0), fit.label == fit.slots, owned)  # a wide group
        cells, scores = fit_cells(batch, space, owned)
        return jnp.where(batch.evidence > 0, scores - fit.total, -jnp.inf), cells.mass

    # In many dimensions tight junk is nearer to a row than its own group is. So a seed passes over rows that are far
    # better explained than itself: a Gaussian's log densities differ by about the root of its dimension.
    alike = (fit.total <= fit.total[seeds, None] + 2 + 1.5 * jnp.sqrt(space.dim)) & (batch.evidence > 0)
    nearness = jnp.where(alike, -squared_distances(space.rows.points[seeds], space.rows), -jnp.inf)
    odds, mass = jax.lax.fori_loop(0, PROPOSAL_STEPS, step, (nearness, jnp.zeros(count)))

    owned, rows = jax.nn.sigmoid(odds) * batch.evidence, batch.evidence.sum()
    size = owned.sum(1)
    gain = (
        dot(jax.nn.softplus(odds), batch.evidence) - rows * jnp.log1p(size / rows) - size * handicap(batch, space, mass)
    )
    gain = jnp.where((mass > 0) & ((gain > _cost(space)) | (fit.blocks == 0) & (gain == gain.max())), gain, -jnp.inf)
    gain, order = jax.lax.top_k(gain, count)
    shared = dot(owned, owned.T)[order][:, order]
    twins = shared**2 > TWINS**2 * jnp.outer(jnp.diag(shared), jnp.diag(shared))
    born = (gain > -jnp.inf) & ~jnp.triu(twins, 1).any(0)

    # Free slots go first, and then those of lighter cells.
    slot = jax.lax.top_k(-fit.cells.count, count)[1][jnp.cumsum(born) - 1]
    born &= size[order] > fit.cells.count[slot]
    slot, odds = jnp.where(born, slot, fit.slots), odds[order]
    total = fit.total + jax.nn.softplus(jax.nn.logsumexp(jnp.where(born[:, None], odds, -jnp.inf), axis=0))
    cells = fit.cells._replace(count=fit.cells.count.at[slot].set(size[order], mode="drop"))
    return fit._replace(cells=cells, scores=fit.scores.at[slot].set(odds + fit.total, mode="drop"), total=total), signs


def _seed_odds(batch: Batch, fit: Fit, signs: Float[Array, "rows dim"], turn: Array) -> Float[Array, " rows"]:
    """Above all the rows that their cell explains poorly, in the cells that have room to hide a group.

    A row is poorly explained if it is far out, or if it lies in nearly the same direction from its centre as another.
    """

    def over_cell(values: Array) -> Array:
        return jax.ops.segment_sum(batch.evidence * values, fit.label, fit.slots + 1)[fit.label]

    count, in_cell = over_cell(jnp.ones(())), fit.label < fit.slots
    shortfall = divide(over_cell(fit.total), count) - fit.total
    deviations = divide(shortfall, root(divide(over_cell(shortfall**2), count)))
    stride = len(signs) // MATES + 1
    mates = (jnp.arange(MATES) * stride + turn) % len(signs)
    cosines = dot(signs[mates] * (batch.evidence[mates, None] > 0), signs.T)
    cosines = jnp.where(mates[:, None] == jnp.arange(len(signs)), 0, cosines).max(0)
    deviations = jnp.maximum(deviations, cosines * jnp.sqrt(batch.dim) - math.sqrt(2 * math.log(MATES)))
    odds = jnp.where(in_cell, jnp.exp(1.5 * jnp.clip(deviations, 0, 3)), 1)
    # A cell of two groups has room for one more. Past that, its seeds grow as the root of its rows.
    room = jnp.where(in_cell, jnp.minimum(fit.cells.mass[fit.label] / batch.share, 3) ** 2, 27)
    return batch.evidence * divide(odds * room, jnp.sqrt(count))


def _without_redundant(batch: Batch, space: Space, fit: Fit) -> Fit:
    """Free the one cell that the others do best without. EM is slow to drain a cell amid several close groups."""
    rows = batch.evidence.sum()

    def lose(block: Array, losses: Array) -> Array:
        owned = jnp.exp(cut(fit.scores, block * BLOCK, BLOCK) - fit.total)
        return paste(losses, dot(-jnp.log1p(-jnp.minimum(owned, 1 - 1e-6)), batch.evidence), block * BLOCK)

    losses = jax.lax.fori_loop(0, fit.blocks, lose, jnp.zeros(fit.slots))
    losses += rows * jnp.log1p(-jnp.minimum(fit.cells.count / rows, 0.5))  # the others inherit its weight
    losses = jnp.where(fit.cells.count > 0, losses - REDUNDANT * fit.cells.count, jnp.inf)
    worst = jnp.where((losses.min() < _cost(space)) & (jnp.sum(losses < jnp.inf) > 1), jnp.argmin(losses), fit.slots)
    count, mass = (values.at[worst].set(0, mode="drop") for values in (fit.cells.count, fit.cells.mass))
    scores = fit.scores.at[worst].set(-jnp.inf, mode="drop")
    return fit._replace(cells=fit.cells._replace(count=count, mass=mass), scores=scores)
