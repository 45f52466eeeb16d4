"""Tied values and repeated rows, which would otherwise pass for structure."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxld._sample import choose


def untie(x: Float[Array, "rows dim"], weight: Float[Array, " rows"], key: PRNGKeyArray) -> Float[Array, "rows dim"]:
    """Spread the values of each rounded column over their cells, so that a lattice point is not a group.

    A column counts as rounded if it has three or more of its smallest gap. In many dimensions rows rarely tie.
    """
    if x.shape[1] > 8:
        return x
    pilot_key, noise_key = jax.random.split(key)
    gaps = jnp.diff(jnp.sort(x[choose(weight, 512, pilot_key)], axis=0), axis=0)
    cell = jnp.where(gaps > 0, gaps, jnp.inf).min(0)
    rounded = jnp.sum((gaps > 0) & (gaps <= 1.05 * cell), axis=0) >= 3
    return x + jnp.where(rounded, cell, 0) * jax.random.uniform(noise_key, x.shape, minval=-0.5, maxval=0.5)


def copies(x: Float[Array, "rows dim"], weight: Float[Array, " rows"]) -> Float[Array, ""]:
    """How often the typical distinct row appears: a mean in which the rows that repeat most count 16 times."""
    bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    mixed = (bits ^ (bits >> 15)) * jax.random.bits(jax.random.key(0), x.shape[1:], jnp.uint32)
    hashes = jnp.sort(jnp.where(weight > 0, jnp.sum(mixed ^ (mixed >> 13), axis=1, dtype=jnp.uint32) | 1, 0))
    counted = [jnp.sum((hashes > 0) & (hashes != jnp.pad(hashes, (lag, 0))[: len(x)])) for lag in (1, 16)]
    return jnp.maximum(counted[1] / jnp.maximum(counted[0], 1), 1)
