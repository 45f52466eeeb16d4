"""EM for the cells and the background. A step refits only the cells whose rows have changed."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxld._core.blocks import cut, paste
from jaxld._core.linalg import dot, peak
from jaxld.fit.batch import Batch
from jaxld.fit.cells import fit_cells, tally_terms
from jaxld.fit.space import Space
from jaxld.fit.state import Fit

FINE = 0.25  # of the least weight; a lighter cell is finer than the task needs, and must earn its place
JUNK_ODDS = 3  # in the end the background keeps a row only where so much likelier, or it would eat classes' tails
STILL = 0.1  # of a row: a cell whose rows have changed by less is not refitted. The last steps allow a hundredth.
SETTLED = 0.01  # nats, over all rows: a step that gains less moves no centre by a sixth of its standard error
REDUNDANT = 0.3  # nats for each of its rows; a cell with an identical twin still seems to be worth 2 ln 2 - 1
BACKGROUND_COST = 30  # nats, spread over all rows; on a few dozen, a box predicts as well as their own Gaussian
TIGHTER = 0.15  # nats for each dimension and row that the lightest cell pays: it must be 16% tighter than its rivals


def cost_of_cell(space: Space) -> Array:
    """What a cell must gain, in nats. Leaving out pays for its fit, but not for choosing its rows."""
    return 2 + space.dim / 2


def handicap(batch: Batch, space: Space, mass: Array) -> Array:
    """The prior against light cells, for each row. A clump of junk is far tighter than that, and pays it with ease."""
    return (0.5 + TIGHTER * space.dim) * jnp.maximum(1 - mass / (FINE * batch.share), 0)


def settle(batch: Batch, space: Space, fit: Fit, steps: ArrayLike, tails: ArrayLike, selective: ArrayLike) -> Fit:
    """Up to `steps` of EM. If `selective`, light cells are handicapped, and one may be freed before any step but the
    first and the last. If not, the background is handicapped.
    """

    def step(state: tuple[Fit, Array]) -> tuple[Fit, Array]:
        fit, i = state
        freed = jax.lax.cond(selective & (i > 0) & (i + 1 < steps), _redundant, lambda *_: fit.slots, batch, space, fit)
        new = _refitted(batch, space, fit.without(jnp.arange(fit.slots) == freed), tails, selective)
        new = _normalised(batch, space, new, selective)
        return new, jnp.where(jnp.abs(dot(batch.evidence, new.total - fit.total)) < SETTLED, steps, i + 1)

    return jax.lax.while_loop(lambda state: state[1] < steps, step, (fit, jnp.zeros(())))[0]


def _refitted(batch: Batch, space: Space, fit: Fit, tails: ArrayLike, selective: ArrayLike) -> Fit:
    """The M step, and the scores of the cells that it has moved."""

    def sign(block: Array, signatures: Array) -> Array:
        own = jnp.exp(fit.live_scores(block) - fit.total) * batch.evidence
        return paste(signatures, dot(own, tally_terms(batch, space))[:, -1], block * fit.block)

    signatures = jax.lax.fori_loop(0, fit.blocks(fit.live), sign, jnp.zeros(fit.slots))
    moved, order = jax.lax.top_k(jnp.where(fit.live, jnp.abs(signatures - fit.cells.signature), -1), fit.slots)
    rank = jnp.argsort(order)

    def refit(block: Array, fit: Fit) -> Fit:
        slots = cut(order, block * fit.block, fit.block)
        cells, scores = fit_cells(batch, space, fit.responsibilities(slots), tails, selective)
        new = cells, scores - selective * handicap(batch, space, cells.mass)[:, None]
        place = rank - block * fit.block

        def put(table: Array, part: Array) -> Array:  # like tables share the kernel of a gather, but not of a scatter
            if table.ndim > 1:
                return table.at[slots].set(part)
            return jnp.where((place >= 0) & (place < fit.block), part[place], table)

        cells, scores = jax.tree.map(put, (fit.cells, fit.scores), new)
        return fit._replace(cells=cells, scores=scores)

    return jax.lax.fori_loop(0, fit.blocks(moved >= jnp.where(selective, STILL, STILL / 100)), refit, fit)


def _normalised(batch: Batch, space: Space, fit: Fit, selective: ArrayLike) -> Fit:
    """The E step: each row's total and label, and the background's counts."""

    def add(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, sums, label = state
        top, place = peak(scores := fit.live_scores(block))
        higher = jnp.maximum(best, top)
        sums = sums * jnp.exp(best - higher) + dot(jnp.ones(fit.block), jnp.exp(scores - higher))
        return higher, sums, jnp.where(top > best, block * fit.block + place, label)

    junk = fit.junk(space)
    start = junk, jnp.ones_like(junk), jnp.full_like(fit.label, fit.slots)
    best, sums, label = jax.lax.fori_loop(0, fit.blocks(fit.live), add, start)
    total = best + jnp.log(sums)
    # A tenth of a row keeps the background ready for junk that a cell lets go.
    background = jnp.maximum(jnp.sum(jnp.exp(space.background - total) * batch.evidence, axis=1) * fit.background, 0.1)
    background *= jnp.exp(-jnp.minimum(BACKGROUND_COST / batch.evidence.sum(), 1))
    return fit._replace(background=background / jnp.where(selective, 1, JUNK_ODDS), total=total, label=label)


def _redundant(batch: Batch, space: Space, fit: Fit) -> Int[Array, ""]:
    """The cell that the rest do better without, if any. EM is slow to drain a twin, or a cell amid close groups."""
    counts, explained = fit.cells.counts, 1 - jnp.exp(jnp.minimum(fit.junk(space) - fit.total, 0))
    rivals = jnp.stack([jnp.ones_like(explained), explained + 1e-30])  # with the background, and the other cells alone

    def lose(block: Array, losses: Float[Array, "cells 2"]) -> Array:
        left = jnp.maximum(1 - jnp.exp(fit.live_scores(block) - fit.total)[:, None] * (1 / rivals), 1e-6)
        return paste(losses, dot(-jnp.log(left), (rivals * batch.evidence).T).diagonal(0, 1, 2), block * fit.block)

    losses = jax.lax.fori_loop(0, fit.blocks(fit.live), lose, jnp.zeros((fit.slots, 2)))
    rows = jnp.sum(rivals * batch.evidence, axis=1)
    losses += rows * jnp.log(1 - jnp.minimum(counts[:, None] / rows, 0.5))  # the rest inherit its weight
    losses = jnp.where(fit.live, jnp.minimum(losses[:, 0], losses[:, 1] - REDUNDANT * counts), jnp.inf)
    weakest = jnp.argmin(losses)
    return jnp.where((losses[weakest] < cost_of_cell(space)) & (fit.live.sum() > 1), weakest, fit.slots)
