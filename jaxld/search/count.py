"""Meeting `num_components` where the merge test leaves another number: join by Ward's criterion, or halve."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, dot, squared_norm
from jaxld.search.table import Table

POWER_STEPS = 8


def with_count(
    table: Table, label: Int[Array, " rows"], heavy: Int[Array, ""], count: ArrayLike, slots: int
) -> Int[Array, " rows"]:
    """Labels whose first `count` groups stand in for the first `heavy`. Light groups follow, and junk is `slots`."""
    label = jnp.where(label < heavy, label, jnp.minimum(label + jnp.maximum(count - heavy, 0), slots))

    def counts_and_means(label: Array) -> tuple[Array, Array]:
        sums = sum_by_label(table.evidence[:, None] * jnp.c_[table.y, jnp.ones(len(label))], label, slots)
        return sums[:, -1], divide(sums[:, :-1], sums[:, -1:])

    def join(turn: Array, label: Array) -> Array:
        """The pair whose union adds least to the scatter. The last heavy group then takes the number that is freed."""
        (counts, means), last, slot = counts_and_means(label), heavy - 1 - turn, jnp.arange(slots)
        costs = squared_norm(means[:, None] - means) / (1 / counts[:, None] + 1 / counts)
        first, second = jnp.divmod(
            jnp.argmin(jnp.where((slot[:, None] < slot) & (slot <= last), costs, jnp.inf)), slots
        )
        return jnp.where(label == second, first, jnp.where(label == last, second, label))

    def halve(new: Array, label: Array) -> Array:
        """The most scattered group, at its mean along its principal axis."""
        offsets = table.y - counts_and_means(label)[1][label]
        scatter = sum_by_label(jnp.where(label < new, table.evidence * squared_norm(offsets), 0), label, slots)
        offsets = jnp.where(label[:, None] == jnp.argmax(scatter), offsets, 0)
        return jnp.where(_principal_coordinate(offsets, table.evidence) > 0, new, label)

    label = jax.lax.fori_loop(0, heavy - count, join, label)
    return jax.lax.fori_loop(heavy, count, halve, label)


def _principal_coordinate(offsets: Float[Array, "rows dim"], evidence: Float[Array, " rows"]) -> Float[Array, " rows"]:
    """Up to a factor, by power iteration."""

    def sharpen(_: Array, along: Array) -> Array:
        axis = dot(evidence * along, offsets)
        return dot(offsets, divide(axis, jnp.abs(axis).max()))

    return jax.lax.fori_loop(0, POWER_STEPS, sharpen, offsets.sum(1))
