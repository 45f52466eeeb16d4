"""EM for the cells and the background. Cells sit in fixed slots, and blocks of free slots cost nothing."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import cut, paste, sum_by_label
from jaxld._core.linalg import divide, dot, on_cpu, peak
from jaxld._core.stage import stage
from jaxld.fit.batch import Batch
from jaxld.fit.cells import Cells, fit_cells
from jaxld.fit.space import Space

BLOCK = 16  # cells at a time; an accelerator, for which a trip round a loop costs more than a free slot, takes more
WIDE_BLOCK = 256
FINE = 0.25  # of the least weight; a lighter cell is finer than the task needs, and must earn its place
JUNK_ODDS = 3  # in the end the background keeps a row only where so much likelier, or it would eat classes' tails
STILL = 0.01  # rows; while cells are still being born, one whose rows have changed by less is not refitted
SETTLED = 0.01  # nats, over all rows: a step that gains less moves no centre by a sixth of its standard error
REDUNDANT = 0.3  # nats for each of its rows; a cell with an identical twin still seems to be worth 2 ln 2 - 1
BACKGROUND_COST = 30  # nats, spread over all rows; on a few dozen, a box predicts as well as their own Gaussian
TIGHTER = 0.15  # nats for each dimension and row that the lightest cell pays: it must be 16% tighter than its rivals


class Fit(NamedTuple):
    cells: Cells
    scores: Float[Array, "cells rows"]  # each row's left-out log density times the count; stale in a free slot
    background: Float[Array, "2"]  # counts
    total: Float[Array, " rows"]  # the log sum of all scores, the background's too
    label: Int[Array, " rows"]  # the best cell, or one past the last for the background

    @classmethod
    def empty(cls, space: Space, background: Float[Array, "2"], slots: int) -> "Fit":
        """With every row in the background."""
        total = jnp.logaddexp(*space.background + jnp.log(background)[:, None])
        scores, label = jnp.zeros((slots, len(total))), jnp.full(len(total), slots, int)
        return cls(Cells.free(slots, space), scores, background, total, label)

    def relabelled(self, batch: Batch, space: Space, label: Int[Array, " rows"]) -> "Fit":
        """From hard labels. The cells have only their counts until the next step."""
        cells = Cells.free(self.slots, space)._replace(counts=sum_by_label(batch.evidence, label, self.slots))
        scores = jnp.where(label == jnp.arange(self.slots)[:, None], 0.0, -jnp.inf).astype(float)
        return Fit(cells, scores, self.background, jnp.zeros(len(label)), label)

    @property
    def slots(self) -> int:
        return len(self.scores)

    @property
    def block(self) -> int:
        return BLOCK if on_cpu() else math.gcd(self.slots, WIDE_BLOCK)

    @property
    def blocks(self) -> Int[Array, ""] | int:
        """How many blocks to visit, to see every live cell."""
        if self.block == self.slots:
            return 1
        return jnp.max(jnp.where(self.cells.counts > 0, jnp.arange(self.slots) // self.block + 1, 0))

    def in_space(self, space: Space) -> "Fit":
        """With the same responsibilities, ready for a step in another space."""
        return self._replace(cells=Cells.free(self.slots, space)._replace(counts=self.cells.counts))

    def without(self, freed: Bool[Array, " cells"]) -> "Fit":
        """With these cells' rows left to the background until the next step."""
        count, mass = (jnp.where(freed, 0, each) for each in (self.cells.counts, self.cells.mass))
        label = jnp.where(jnp.append(freed, False)[self.label], self.slots, self.label)
        return self._replace(cells=self.cells._replace(counts=count, mass=mass), label=label)

    def responsibilities(self, temperature: ArrayLike = 1, block: Array | None = None) -> Float[Array, "cells rows"]:
        """Of all cells, or of one block's."""
        counts, scores = (
            each if block is None else cut(each, block * self.block, self.block)
            for each in (self.cells.counts, self.scores)
        )
        return jnp.where(counts[:, None] > 0, jnp.exp((scores - self.total) / temperature), 0)

    def junk_scores(self, space: Space) -> Float[Array, "2 rows"]:
        return space.background + jnp.log(self.background)[:, None]


def cost_of_cell(space: Space) -> Array:
    """What a cell must gain, in nats. Leaving out pays for its fit, but not for choosing its rows."""
    return 2 + space.dim / 2


def handicap(batch: Batch, space: Space, mass: Array) -> Array:
    """The prior against light cells, for each row. A clump of junk is far tighter than that, and pays it with ease."""
    return (0.5 + TIGHTER * space.dim) * jnp.maximum(1 - mass / (FINE * batch.share), 0)


@stage(donate=("fit",))
def settle(batch: Batch, space: Space, fit: Fit, steps: ArrayLike, tails: ArrayLike, selective: ArrayLike) -> Fit:
    """Up to `steps` of EM. If `selective`, light cells are handicapped, and one may be freed before any step but the
    first and the last. If not, the background is handicapped.
    """

    def step(state: tuple[Fit, Array]) -> tuple[Fit, Array]:
        fit, i = state
        freed = jax.lax.cond(selective & (i > 0) & (i < steps - 1), _redundant, lambda *_: fit.slots, batch, space, fit)
        new = _em_step(batch, space, fit.without(jnp.arange(fit.slots) == freed), tails, selective)
        return new, jnp.where(jnp.abs(dot(batch.evidence, new.total - fit.total)) < SETTLED, steps, i + 1)

    return jax.lax.while_loop(lambda state: state[1] < steps, step, (fit, jnp.zeros((), int)))[0]


def _em_step(batch: Batch, space: Space, fit: Fit, tails: ArrayLike, selective: ArrayLike) -> Fit:
    """Refit every cell to its responsibilities, and score the rows anew."""

    def refit(block: Array, state: tuple) -> tuple:
        tables, best, sums, label = state
        start = block * fit.block
        owned, old = fit._replace(cells=tables[0], scores=tables[1]).responsibilities(block=block), tables

        def refitted() -> tuple[Cells, Array]:
            cells, scores = fit_cells(batch, space, owned, tails, selective)
            return cells, scores - selective * handicap(batch, space, cells.mass)[:, None]

        def as_before() -> tuple[Cells, Array]:
            cells, scores = jax.tree.map(lambda table: cut(table, start, fit.block), old)
            return cells, jnp.where(cells.counts[:, None] > 0, scores, -jnp.inf)

        moved = jnp.abs(dot(owned, batch.weight) - cut(tables[0].mass, start, fit.block)).max() * batch.evidence.sum()
        cells, scores = jax.lax.cond(selective & (moved < STILL), as_before, refitted)
        top, place = peak(scores)
        higher = jnp.maximum(best, top)
        sums = sums * jnp.exp(best - higher) + dot(jnp.ones(fit.block), jnp.exp(scores - higher))
        tables = jax.tree.map(lambda table, part: paste(table, part, start), tables, (cells, scores))
        return tables, higher, sums, jnp.where(top > best, start + place, label)

    junk = jnp.logaddexp(*fit.junk_scores(space))
    start = (fit.cells, fit.scores), junk, jnp.ones_like(junk), jnp.full_like(fit.label, fit.slots)
    (cells, scores), best, sums, label = jax.lax.fori_loop(0, fit.blocks, refit, start)
    total = best + jnp.log(sums)
    # A tenth of a row keeps the background ready for junk that a cell lets go.
    background = jnp.maximum(dot(jnp.exp(fit.junk_scores(space) - total), batch.evidence), 0.1)
    background *= jnp.exp(-jnp.minimum(BACKGROUND_COST / batch.evidence.sum(), 1))
    return Fit(cells, scores, background / jnp.where(selective, 1, JUNK_ODDS), total, label)


def _redundant(batch: Batch, space: Space, fit: Fit) -> Int[Array, ""]:
    """The cell that the rest do better without, if any. EM is slow to drain a twin, or a cell amid close groups."""
    counts, explained = fit.cells.counts, -jnp.expm1(jnp.minimum(jnp.logaddexp(*fit.junk_scores(space)) - fit.total, 0))
    rivals = jnp.stack([jnp.ones_like(explained), explained])  # with the background, and the other cells alone

    def lose(block: Array, losses: Array) -> Array:
        left = jnp.maximum(1 - divide(fit.responsibilities(block=block), rivals[:, None]), 1e-6)
        return paste(losses, dot(-jnp.log(left), (rivals * batch.evidence)[..., None])[..., 0].T, block * fit.block)

    losses, rows = jax.lax.fori_loop(0, fit.blocks, lose, jnp.zeros((fit.slots, 2))), dot(rivals, batch.evidence)
    losses += rows * jnp.log1p(-jnp.minimum(divide(counts[:, None], rows), 0.5))  # the rest inherit its weight
    losses = jnp.where(counts > 0, jnp.minimum(losses[:, 0], losses[:, 1] - REDUNDANT * counts), jnp.inf)
    freed = (losses.min() < cost_of_cell(space)) & (jnp.sum(counts > 0) > 1)
    return jnp.where(freed, jnp.argmin(losses), fit.slots)
