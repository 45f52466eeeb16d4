"""EM for the cells and the background. Cells sit in fixed slots, and blocks of free slots cost nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import cut, paste
from jaxld._core.linalg import dot, peak
from jaxld.fit.batch import Batch
from jaxld.fit.cells import TAILS, Cells, fit_cells
from jaxld.fit.space import Space

BLOCK = 16  # cells at a time
FINE = 0.25  # of the least weight; a lighter cell is finer than the task needs, and must earn its place
JUNK_ODDS = (
    3  # in the end the background keeps a row only where it is so much likelier, or it would eat small classes' tails
)
TIGHTER = 0.15  # nats for each dimension and row that the lightest cell pays: it must be 16% tighter than its rivals


class Fit(NamedTuple):
    cells: Cells
    scores: Float[Array, "cells rows"]  # each row's left-out log density, times the cell's count
    background: Float[Array, "2"]  # counts
    total: Float[Array, " rows"]  # the log sum of all scores, the background's too
    label: Int[Array, " rows"]  # the best cell, or one past the last for the background

    @classmethod
    def of(cls, space: Space, batch: Batch, label: Int[Array, " rows"], slots: int) -> "Fit":
        """From hard labels. The cells have only their counts until the first step."""
        members = label == jnp.arange(slots)[:, None]
        cells = Cells.free(slots, space)._replace(count=dot(members.astype(float), batch.evidence))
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
        return jnp.max(jnp.where(self.cells.count > 0, jnp.arange(self.slots) // BLOCK + 1, 0))

    def in_space(self, space: Space) -> "Fit":
        """With the same responsibilities, ready for a step in another space."""
        return self._replace(cells=Cells.free(self.slots, space)._replace(count=self.cells.count))

    def without(self, freed: Bool[Array, " cells"]) -> "Fit":
        """With these cells' rows left to the background until the next step."""
        count, mass = (jnp.where(freed, 0, each) for each in (self.cells.count, self.cells.mass))
        label = jnp.where(jnp.append(freed, False)[self.label], self.slots, self.label)
        cells, scores = self.cells._replace(count=count, mass=mass), jnp.where(freed[:, None], -jnp.inf, self.scores)
        return self._replace(cells=cells, scores=scores, label=label)

    def junk_scores(self, space: Space) -> Float[Array, "2 rows"]:
        return space.background + jnp.log(self.background)[:, None]


def handicap(batch: Batch, space: Space, mass: Array) -> Array:
    """The prior against light cells, for each row. A clump of junk is far tighter than that, and pays it with ease."""
    return (0.5 + TIGHTER * space.dim) * jnp.maximum(1 - mass / (FINE * batch.share), 0)


def em_step(batch: Batch, space: Space, fit: Fit, *, tails: ArrayLike = TAILS, selective: bool = True) -> Fit:
    """Refit every cell to its responsibilities, and score the rows anew. If `selective`, light cells are handicapped;
    if not, the background is.
    """

    def refit(block: Array, state: tuple) -> tuple:
        tables, best, sums, label = state
        start = block * BLOCK
        cells, scores = fit_cells(batch, space, jnp.exp(cut(tables[1], start, BLOCK) - fit.total), tails)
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
    return Fit(cells, scores, background if selective else background / JUNK_ODDS, total, label)
