"""Meeting `num_components` where the merge test leaves another number: join by Ward's criterion, or halve."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray

from jaxld._core.linalg import dot, safe_divide, squared_norm
from jaxld._core.stats import moments, principal_axes
from jaxld.search.table import Table


def with_count(
    table: Table, label: Int[Array, " rows"], heavy: Int[Array, ""], count: ArrayLike, slots: int, key: PRNGKeyArray
) -> Int[Array, " rows"]:
    """Labels whose first `count` groups stand in for the first `heavy`. Light groups follow, and junk is `slots`."""
    label = jnp.where(label < heavy, label, jnp.minimum(label + jnp.maximum(count - heavy, 0), slots))

    def join(turn: Array, label: Array) -> Array:
        """The pair whose union adds least to the scatter. The last heavy group then takes the number that is freed."""
        counts, means, _ = moments(table.y, table.evidence, label, slots)
        last, slot = heavy - 1 - turn, jnp.arange(slots)
        costs = squared_norm(means[:, None] - means) / (1 / counts[:, None] + 1 / counts)
        is_pair = (slot[:, None] < slot) & (slot <= last)
        first, second = jnp.divmod(jnp.argmin(jnp.where(is_pair, costs, jnp.inf)), slots)
        return jnp.where(label == second, first, jnp.where(label == last, second, label))

    def halve(new: Array, label: Array) -> Array:
        """The most scattered group, at its mean along its principal axis."""
        counts, means, variances = moments(table.y, table.evidence, label, slots)
        widest = jnp.argmax(jnp.where(jnp.arange(slots) < new, counts * variances, 0))
        shares = safe_divide(jnp.where(label == widest, table.evidence, 0), counts[widest])
        axis = principal_axes(table.y, shares, means[widest], 1, key)[2][0]
        return jnp.where((label == widest) & (dot(table.y - means[widest], axis) > 0), new, label)

    label = jax.lax.fori_loop(0, heavy - count, join, label)
    return jax.lax.fori_loop(heavy, count, halve, label)
