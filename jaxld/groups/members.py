"""Quick access to the rows that each piece explains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._linalg import divide
from jaxld._stage import stage
from jaxld.groups.em import Shape, assign
from jaxld.groups.field import Field
from jaxld.groups.pieces import Pieces


class Members(NamedTuple):
    label: Int[Array, " rows"]  # the last label is for absent and unexplained rows
    order: Int[Array, " rows"]  # rows sorted by label
    starts: Int[Array, " labels"]
    counts: Int[Array, " labels"]
    weight: Float[Array, " rows"]

    @classmethod
    def of(cls, field: Field, pieces: Pieces) -> "Members":
        return _sort(assign(pieces, field.x, Shape.usual(pieces.dim)).slot, field.weight, pieces.slots)

    def pooled(self, owner: Int[Array, " slots"]) -> "Members":
        """With each label's rows given to its `owner`. Only the labels are sorted again."""
        owner, rows = jnp.append(owner, len(owner)), len(self.order)
        by_owner = jnp.argsort(owner)
        moves = jnp.zeros_like(owner).at[by_owner].set(_starts(self.counts[by_owner])) - self.starts
        order = jnp.zeros_like(self.order).at[jnp.arange(rows) + moves[self.label[self.order]]].set(self.order)
        counts = jax.ops.segment_sum(self.counts, owner, len(owner))
        return Members(owner[self.label], order, _starts(counts), counts, self.weight)

    def take(self, label: Int[Array, "..."], size: int) -> tuple[Int[Array, "... size"], Float[Array, "... size"]]:
        """Up to `size` evenly spaced rows of each label, with weights that stand for all of its rows."""
        count, place = self.counts[label][..., None], jnp.arange(size)
        stride = jnp.maximum(divide(count, jnp.asarray(size)), 1)
        index = self.order[self.starts[label][..., None] + (place * stride).astype(int)]
        return index, jnp.where(place < count, self.weight[index] * stride, 0)


@stage("slots")
def _sort(label: Int[Array, " rows"], weight: Float[Array, " rows"], slots: int) -> Members:
    label, rows = jnp.where(weight > 0, label, slots), len(label)
    if (slots + 1) * rows < 2**31:  # one array sorts three times faster than a pair
        order = jnp.sort(label * rows + jnp.arange(rows), stable=False) % rows
    else:
        order = jnp.argsort(label)
    counts = jnp.bincount(label, length=slots + 1)
    return Members(label, order, _starts(counts), counts, weight)


def _starts(counts: Int[Array, " labels"]) -> Int[Array, " labels"]:
    return jnp.cumsum(counts) - counts
