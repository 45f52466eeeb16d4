"""EM for the cells and the background. Cells sit in fixed slots, and blocks of free slots cost nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import cut, paste
from jaxld._core.linalg import divide, dot, peak
from jaxld.fit.batch import Batch
from jaxld.fit.cells import TAILS, Cells, fit_cells
from jaxld.fit.space import Space

BLOCK = 16  # cells at a time
FINE = 0.25  # of the least weight; a lighter cell is finer than the task needs, and must earn its place
JUNK_ODDS = (
    3  # in the end the background keeps a row only where it is so much likelier, or it would eat small classes' tails
)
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
    def of(cls, space: Space, batch: Batch, label: Int[Array, " rows"], slots: int) -> "Fit":
        """From hard labels. The cells have only their counts until the first step."""
        members = label == jnp.arange(slots)[:, None]
        cells = Cells.free(slots, space)._replace(counts=dot(members.astype(float), batch.evidence))
        junk = jnp.where(label < slots, 0, jax.nn.softmax(space.background, axis=0))
        return cls(
            cells, jnp.where(members, 0.0, -jnp.inf), dot(junk, batch.evidence) + 1, jnp.zeros(len(label)), label
        )

    @property
    def slots(self) -> int:
        return len(self.scores)

    @property
    def blocks(self) -> Int[Array, ""]:
        """How many blocks hold live cells."""
        return jnp.max(jnp.where(self.cells.counts > 0, jnp.arange(self.slots) // BLOCK + 1, 0))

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
            each if block is None else cut(each, block * BLOCK, BLOCK) for each in (self.cells.counts, self.scores)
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


def em_step(batch: Batch, space: Space, fit: Fit, *, tails: float = TAILS, selective: bool = True) -> Fit:
    """Refit every cell to its responsibilities, and score the rows anew. If `selective`, light cells are handicapped;
    if not, the background is.
    """

    def refit(block: Array, state: tuple) -> tuple:
        tables, best, sums, label = state
        start = block * BLOCK
        owned = fit._replace(cells=tables[0], scores=tables[1]).responsibilities(block=block)
        cells, scores = fit_cells(batch, space, owned, tails)
        if selective:
            scores -= handicap(batch, space, cells.mass)[:, None]
        top, place = peak(scores)
        higher = jnp.maximum(best, top)
        sums = sums * jnp.exp(best - higher) + jnp.exp(scores - higher).sum(0)
        tables = jax.tree.map(lambda table, part: paste(table, part, start), tables, (cells, scores))
        return tables, higher, sums, jnp.where(top > best, start + place, label)

    junk = jnp.logaddexp(*fit.junk_scores(space))
    start = (fit.cells, fit.scores), junk, jnp.ones_like(junk), jnp.full_like(fit.label, fit.slots)
    (cells, scores), best, sums, label = jax.lax.fori_loop(0, fit.blocks, refit, start)
    total = best + jnp.log(sums)
    # A tenth of a row keeps the background ready for junk that a cell lets go.
    background = jnp.maximum(dot(jnp.exp(fit.junk_scores(space) - total), batch.evidence), 0.1)
    background *= jnp.exp(-jnp.minimum(BACKGROUND_COST / batch.evidence.sum(), 1))
    return Fit(cells, scores, background if selective else background / JUNK_ODDS, total, label)


def without_redundant(batch: Batch, space: Space, fit: Fit) -> Fit:
    """Free the one cell that the rest do best without. EM is slow to drain a twin, or a cell amid close groups."""
    counts, explained = fit.cells.counts, -jnp.expm1(jnp.minimum(jnp.logaddexp(*fit.junk_scores(space)) - fit.total, 0))
    rivals = jnp.stack([jnp.ones_like(explained), explained])  # with the background, and the other cells alone

    def lose(block: Array, losses: Array) -> Array:
        owned = jnp.minimum(divide(fit.responsibilities(block=block)[:, None], rivals), 1 - 1e-6)
        return paste(losses, jnp.sum(-jnp.log1p(-owned) * rivals * batch.evidence, axis=2), block * BLOCK)

    losses, rows = jax.lax.fori_loop(0, fit.blocks, lose, jnp.zeros((fit.slots, 2))), dot(rivals, batch.evidence)
    losses += rows * jnp.log1p(-jnp.minimum(divide(counts[:, None], rows), 0.5))  # the rest inherit its weight
    losses = jnp.where(counts > 0, jnp.minimum(losses[:, 0], losses[:, 1] - REDUNDANT * counts), jnp.inf)
    freed = (losses.min() < cost_of_cell(space)) & (jnp.sum(counts > 0) > 1)
    return fit.without(freed & (jnp.arange(fit.slots) == jnp.argmin(losses)))
