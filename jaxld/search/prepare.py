"""Step 1: turn a sample into a table on which Gaussian densities make sense.

A density is infinite at a point that occurs twice. So tied values are spread over the gap to their neighbours, and a
row that merely repeats another is counted once. A missing value starts at its column's median.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, UInt32

from jaxld._core.linalg import safe_divide
from jaxld._core.noise import hashed_uniform
from jaxld.search.table import Table

PILOT = 256  # rows from which each column's median and ties are read
STRAYS = 8  # between two points of a lattice there may be one stray value for so many tied ones


def prepare(x: Float[Array, "rows dim"], mass: Float[Array, " rows"], widest: ArrayLike, key: PRNGKeyArray) -> Table:
    """`x` is NaN where a value is missing. No tie is spread over more than `widest`."""
    seen = (mass[:, None] > 0) & ~jnp.isnan(x)
    low, high = jnp.where(seen, x, jnp.inf).min(0), jnp.where(seen, x, -jnp.inf).max(0)
    origin = jnp.where(high >= low, jnp.clip(0, low, high), 0)  # brings every value nearer zero, so it blurs none
    x = jnp.where(seen, x - origin, jnp.inf)

    chosen = jax.lax.top_k(jnp.where(mass > 0, hashed_uniform(key, mass.shape), 0), PILOT)[1]
    pilot = jnp.sort(x[chosen].T)  # each column's values, with the absent ones last
    counts = jnp.sum(pilot < jnp.inf, axis=1)
    median = jnp.where(counts > 0, pilot[jnp.arange(len(pilot)), counts // 2], 0)

    # Two uniforms are added, because the sharp edges of one would leave a lattice short of log-concave.
    widths = jnp.minimum(jax.vmap(_tie_widths, (1, 0, 0), 1)(x, pilot, counts), widest)
    dither = hashed_uniform(key, x.shape, 1) - 0.5 + (hashed_uniform(key, x.shape, 2) - 0.5) * 0.75
    y = jnp.where(seen, x + widths * dither, median)

    mean_mass = safe_divide(mass.sum(), jnp.sum(mass > 0))
    hashes = _hashes(x)
    repeats = _is_continuous(hashes[chosen], pilot) & _is_repeat(hashes, 1 / mean_mass)
    evidence = jnp.where(repeats, 0, jnp.minimum(safe_divide(mass, mean_mass), 1))
    return Table(y, mass, evidence, ~seen & (high > low), high > low, origin, jnp.ones_like(origin), median)


def _tie_widths(column: Float[Array, " rows"], pilot: Float[Array, " pilot"], count: Array) -> Float[Array, " rows"]:
    """For each value that is tied in the sorted `pilot`, the gap to its neighbours; else zero."""
    place, end = jnp.arange(len(pilot)), len(pilot) - 1
    first = jax.lax.cummax(jnp.where(pilot > jnp.roll(pilot, 1), place, 0))  # of each run of equal values
    last = jax.lax.cummin(jnp.where(pilot < jnp.roll(pilot, -1), place, end), reverse=True)
    tied = last > first

    # On a lattice a neighbour is the next tied value, if only a few stray ones lie before it.
    previous_tie = jax.lax.cummax(jnp.where(tied, place, 0))[jnp.maximum(first - 1, 0)]
    next_tie = jax.lax.cummin(jnp.where(tied, place, end), reverse=True)[jnp.minimum(last + 1, end)]
    steps = 1 + (last - first) // STRAYS
    below = jnp.maximum(first - steps, previous_tie)
    above = jnp.minimum(jnp.minimum(last + steps, next_tie), count - 1)
    neighbours = jnp.stack([below, above])
    on_lattice = jnp.where(tied[neighbours], jnp.abs(pilot[neighbours] - pilot), 0).max(0)
    gaps = jnp.abs(pilot[jnp.clip(jnp.stack([first - 1, last + 1]), 0, count - 1)] - pilot)
    alone = jnp.where(gaps.min(0) > 0, gaps.min(0), gaps.max(0))  # the wider gap may be to junk
    widths = jnp.where(tied, jnp.where(on_lattice > 0, on_lattice, alone), 0)

    # Where nearly all values are tied, the column is a lattice, and so are the tails that the pilot hardly saw.
    is_lattice = jnp.sum(~tied & (place < count)) < count / 10
    step = jnp.where(is_lattice, jnp.min(on_lattice, where=(on_lattice > 0) & (place < count), initial=jnp.inf), 0)
    found = jnp.searchsorted(pilot, column)
    return jnp.maximum(jnp.where(pilot[found] == column, widths[found], 0), jnp.where(step < jnp.inf, step, 0))


def _hashes(x: Float[Array, "rows dim"]) -> UInt32[Array, " rows"]:
    multipliers = np.random.default_rng(0).integers(2**31, size=x.shape[1], dtype=np.uint32) * 2 + 1
    bits = x.astype(jnp.float32).view(jnp.uint32)
    return jnp.sum((bits ^ (bits >> 16)) * multipliers, axis=1, dtype=jnp.uint32)


def _is_continuous(hashes: UInt32[Array, " pilot"], pilot: Float[Array, "dim pilot"]) -> Bool[Array, ""]:
    """Whether nearly every distinct row has values of its own in two columns. Rows then never meet by chance."""
    distinct_rows = jnp.sum(~jnp.tril(hashes[:, None] == hashes, -1).any(1))
    distinct_values = jnp.sum(pilot != jnp.roll(pilot, 1, axis=1), axis=1)
    return jnp.sum(distinct_values > 0.9 * distinct_rows) >= 2


def _is_repeat(hashes: UInt32[Array, " rows"], least_rows: Array) -> Bool[Array, " rows"]:
    """A row's second and later copies, as in a bootstrap sample. Copies past a quarter of a component are a group."""
    in_order, order = jax.lax.sort_key_val(hashes, jnp.arange(len(hashes)))
    many = jnp.maximum(least_rows / 4, 8).astype(int)
    repeats = (in_order == jnp.roll(in_order, 1)) & (in_order != jnp.roll(in_order, many))
    return jnp.zeros_like(repeats).at[order].set(repeats)
