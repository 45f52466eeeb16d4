"""Columns on a common footing: each in its own robust unit, and with the ties that would leave it none spread out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxld._core.linalg import divide
from jaxld._core.stats import effective_count, quantile, sort_rows

PILOT = 512  # rows whose columns are sorted
TIED = 0.2  # of the rows, at the median
NOISE = 2.5  # over the root of the rows: two standard errors of the log of a median deviation


class Columns(NamedTuple):
    median: Float[Array, " dim"]
    scales: Float[Array, " dim"]  # median deviations, among the rows that deviate; infinite for a constant column
    units: Float[Array, " dim"]
    widths: Float[Array, " dim"]  # over which to spread the values


def measure_columns(
    x: Float[Array, "rows dim"], weight: Float[Array, " rows"], one: Array, eps: ArrayLike, key: PRNGKeyArray
) -> Columns:
    """`one` is 1 in the units of `x`."""
    size, below = min(len(x), PILOT), jnp.cumsum(weight)
    marks = (jnp.arange(size, dtype=float) + jax.random.uniform(key, (size,), minval=0.01, maxval=0.99)) / size
    pilot = x[jnp.searchsorted(below, marks * below[-1])]  # in strata, so that equal rows each come once
    median = sort_rows(pilot.T)[:, size // 2]
    deviations = jnp.abs(pilot - median[None])
    ties = jnp.sum(deviations == 0, axis=0)
    place = jnp.minimum((size + ties) // 2, jnp.ceil((1 - eps) * size - 1.01).astype(int))  # past there may be junk
    typical = sort_rows(deviations.T)[jnp.arange(x.shape[1]), place]

    # In a column that is mostly one value, the rest could be junk. Not so if there is too much of it in all such
    # columns together, nor for counts, which are only known to the nearest whole number. The spread reaches the
    # rare values on either side.
    rare = jnp.where(2 * ties[None] > size, deviations, 0)
    shown = quantile(rare.max(1), jnp.ones(size), (1 - eps - size**-0.5 / 2) * size)
    counts = jnp.all(pilot == jnp.round(pilot / one) * one, axis=0)
    widths = jnp.minimum(jnp.where(counts, jnp.maximum(shown, one), shown), deviations.max(0))
    # In any column, many tied rows would be the safest ones, and have no spread.
    widths = jnp.maximum(jnp.where(2 * ties > size, 2 * widths, 0), jnp.where(ties > 1 + TIED * size, typical, 0))

    # Few rows show a column's scale only roughly, so it departs from the others' by no more than they can show.
    scales = jnp.maximum(typical, widths / 4)
    logs = jnp.log(jnp.where(scales > 0, scales, 1))
    common = divide(logs.sum(), jnp.sum(scales > 0, dtype=float))
    noise = NOISE * jax.lax.rsqrt(jnp.clip(effective_count(weight), 1, size))
    excess = jnp.where(scales > 0, jnp.sign(logs - common) * jnp.maximum(jnp.abs(logs - common) - noise, 0), 0)
    return Columns(median, jnp.where(scales > 0, scales, jnp.inf), jnp.exp(common + excess), widths)
