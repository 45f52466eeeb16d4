"""Quick access to the rows that carry one label."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._linalg import divide


class Members(NamedTuple):
    order: Int[Array, " rows"]  # rows sorted by label
    starts: Int[Array, " labels"]
    counts: Int[Array, " labels"]
    weight: Float[Array, " rows"]

    @classmethod
    def of(cls, label: Int[Array, " rows"], weight: Float[Array, " rows"], labels: int) -> "Members":
        label = jnp.where(weight > 0, label, labels)
        counts = jnp.bincount(label, length=labels)
        return cls(jnp.argsort(label), jnp.cumsum(counts) - counts, counts, weight)

    def take(self, label: Int[Array, "..."], size: int) -> tuple[Int[Array, "... size"], Float[Array, "... size"]]:
        """Up to `size` evenly spaced rows of each label, with weights that stand for all of its rows."""
        count, place = self.counts[label][..., None], jnp.arange(size)
        stride = jnp.maximum(divide(count, jnp.asarray(size)), 1)
        index = self.order[self.starts[label][..., None] + (place * stride).astype(int)]
        return index, jnp.where(place < count, self.weight[index] * stride, 0)
