"""Step 3: join light spheres into pieces that have enough rows for a covariance, by average linkage on their overlap.

A light sphere that overlaps no other is a clump of junk, and stays light.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import max_and_argmax
from jaxld.search.table import Table

PIECE = 0.6  # of the least weight of a component; lighter groups go on joining
TOUCHING = 0.002  # of the lighter group must overlap the other
LOOSE = 6  # measured groups overlap as if they had so many dimensions, however many they have
LEAST_TEMPERATURE = 1.5


class Groups(NamedTuple):
    """Groups during linkage. One that has joined another has zero counts."""

    owner: Int[Array, " groups"]  # the group that each first one now belongs to
    counts: Float[Array, " groups"]
    mass: Float[Array, " groups"]
    overlap: Float[Array, "groups groups"]  # in rows

    @classmethod
    def of(cls, scores: Float[Array, "groups rows"], label: Int[Array, " rows"], table: Table, dim: Array) -> "Groups":
        """Two groups overlap by the geometric mean of how much each claims the other's rows. Junk's label is too large.

        Scores are tempered, since measured classes overlap far more than Gaussians in `dim` dimensions would.
        """
        temperature = jnp.maximum(dim / LOOSE, LEAST_TEMPERATURE)
        claims = jnp.exp((scores - scores.max(0, initial=-1e30)) / temperature)
        sums = sum_by_label(jnp.c_[claims.T * table.evidence[:, None], table.evidence, table.mass], label, len(scores))
        return cls(jnp.arange(len(scores)), sums[:, -2], sums[:, -1], jnp.sqrt(sums[:, :-2] * sums[:, :-2].T))

    def affinity(self, least_rows: Array) -> Float[Array, "groups groups"]:
        """The overlap for each pair of rows; zero for groups that do not touch."""
        lighter = jnp.minimum(self.counts[:, None], self.counts)
        touching = self.overlap >= TOUCHING * jnp.minimum(lighter, least_rows)
        distinct = (lighter > 0) & ~jnp.eye(len(lighter), dtype=bool)
        return jnp.where(touching & distinct, self.overlap / jnp.outer(self.counts, self.counts), 0)

    def joined(self, target: Int[Array, " groups"]) -> "Groups":
        """With each group added to its `target`."""
        sums = sum_by_label(jnp.c_[self.overlap, self.counts, self.mass], target, len(target))
        return Groups(target[self.owner], sums[:, -2], sums[:, -1], sum_by_label(sums[:, :-2].T, target, len(target)))

    def renumbered(self, label: Int[Array, " rows"], slots: int) -> Int[Array, " rows"]:
        """Each row's group, heaviest first. Junk, and groups too light to be a piece, get the number `slots`."""
        mass, order = jax.lax.top_k(self.mass, slots)
        number = jnp.full(len(self.mass), slots).at[order].set(jnp.where(mass >= PIECE / 2, jnp.arange(slots), slots))
        return jnp.append(number[self.owner], slots)[label]


class _Linkage(NamedTuple):
    groups: Groups
    changed: Bool[Array, ""]


def join_into_pieces(spheres: Groups, least_rows: Array) -> Groups:
    """Each round joins all pairs that are each other's best match, and of which one is light."""
    slot = jnp.arange(len(spheres.owner))

    def join_mutual_neighbours(state: _Linkage) -> _Linkage:
        groups = state.groups
        light = groups.mass < PIECE
        affinity = jnp.where(light[:, None] | light, groups.affinity(PIECE * least_rows), 0)
        best, partner = max_and_argmax(affinity)
        mutual = (partner[partner] == slot) & (best > 0)
        return _Linkage(groups.joined(jnp.where(mutual, jnp.minimum(slot, partner), slot)), mutual.any())

    start = _Linkage(spheres, jnp.asarray(True))
    return jax.lax.while_loop(lambda state: state.changed, join_mutual_neighbours, start).groups
