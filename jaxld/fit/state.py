"""What the search carries from step to step. Cells sit in fixed slots, and blocks of free slots cost nothing."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import cut, sum_by_label
from jaxld._core.linalg import log_add
from jaxld.fit.batch import Batch
from jaxld.fit.cells import UNFITTED, Cells
from jaxld.fit.space import Space

BLOCK = 16  # cells at a time; an accelerator, for which a trip round a loop costs more than a free slot, takes more
WIDE_BLOCK = 256


class Tally(NamedTuple):
    rounds: Int[Array, ""]
    idle: Int[Array, ""]  # rounds since the last with progress
    most: Int[Array, ""]  # live cells so far
    heavy: Int[Array, ""]  # the most heavy ones
    mass: Float[Array, " cells"]  # of the heavy cells


class Fit(NamedTuple):
    cells: Cells
    scores: Float[Array, "cells rows"]  # each row's left-out log density times the count; stale in a free slot
    background: Float[Array, "2"]  # counts
    total: Float[Array, " rows"]  # the log sum of all scores, the background's too
    label: Int[Array, " rows"]  # the best cell, or one past the last for the background
    tally: Tally

    @classmethod
    def empty(cls, space: Space, background: Float[Array, "2"], slots: int) -> "Fit":
        """With every row in the background."""
        total, zero = log_add(*space.background + jnp.log(background)[:, None]), jnp.zeros((), int)
        scores, label = jnp.zeros((slots, len(total))), jnp.full(len(total), slots, int)
        tally = Tally(zero, zero, zero, zero, jnp.zeros(slots))
        return cls(Cells.free(slots, space), scores, background, total, label, tally)

    def relabelled(self, batch: Batch, label: Int[Array, " rows"]) -> "Fit":
        """From hard labels. Only the cells' counts hold until the next step."""
        counts, zeros = sum_by_label(batch.evidence, label, self.slots), jnp.zeros(self.slots)
        cells = self.cells._replace(counts=counts, mass=zeros, signature=zeros + UNFITTED)
        scores = jnp.where(label == jnp.arange(self.slots)[:, None], self.total, -jnp.inf)
        return self._replace(cells=cells, scores=scores, label=label)

    @property
    def slots(self) -> int:
        return len(self.scores)

    @property
    def live(self) -> Bool[Array, " cells"]:
        return self.cells.counts > 0

    @property
    def block(self) -> int:
        return BLOCK

    def blocks(self, wanted: Bool[Array, " cells"]) -> Int[Array, ""] | int:
        """How many blocks hold all of the `wanted` places."""
        if self.block == self.slots:
            return 1
        spare = jnp.argmax(jnp.append(wanted[::-1], True))
        return (self.slots + self.block - 1 - spare) // self.block

    def in_space(self, space: Space) -> "Fit":
        """With the same responsibilities, ready for a step in another space."""
        return self._replace(cells=Cells.free(self.slots, space)._replace(counts=self.cells.counts))

    def without(self, freed: Bool[Array, " cells"]) -> "Fit":
        """With these cells' rows left to the background until the next step."""
        count, mass = (jnp.where(freed, 0, each) for each in (self.cells.counts, self.cells.mass))
        label = jnp.where(jnp.append(freed, False)[self.label], self.slots, self.label)
        return self._replace(cells=self.cells._replace(counts=count, mass=mass), label=label)

    def live_scores(self, block: Array) -> Float[Array, "block rows"]:
        counts, scores = (cut(table, block * self.block, self.block) for table in (self.cells.counts, self.scores))
        return jnp.where(counts[:, None] > 0, scores, -jnp.inf)

    def responsibilities(self, cells: Any, temperature: ArrayLike = 1) -> Float[Array, "some rows"]:
        return jnp.where(self.live[cells, None], jnp.exp((self.scores[cells] - self.total) / temperature), 0)

    def junk(self, space: Space) -> Float[Array, " rows"]:
        """The background's part of `total`."""
        return log_add(*self.junk_scores(space))

    def junk_scores(self, space: Space) -> Float[Array, "2 rows"]:
        return space.background + jnp.log(self.background)[:, None]
