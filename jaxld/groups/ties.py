"""Tied values and repeated rows, which would otherwise pass for structure."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxld._linalg import dot
from jaxld._sample import choose
from jaxld._stage import stage


@stage()
def untie(x: Float[Array, "rows dim"], weight: Float[Array, " rows"], key: PRNGKeyArray) -> Float[Array, "rows dim"]:
    """Spread the values of each rounded column over their cells, so that a lattice point is not a group.

    A column counts as rounded if it has three or more of its smallest gap.
    """
    pilot_key, noise_key = jax.random.split(key)
    gaps = jnp.diff(jnp.sort(x[choose(weight, 512, pilot_key)], axis=0), axis=0)
    cell = jnp.where(gaps > 0, gaps, jnp.inf).min(0)
    rounded = jnp.sum((gaps > 0) & (gaps <= 1.05 * cell), axis=0) >= 3
    return x + jnp.where(rounded, cell, 0) * jax.random.uniform(noise_key, x.shape, minval=-0.5, maxval=0.5)


def copies(x: Float[Array, "rows dim"], weight: Float[Array, " rows"]) -> Float[Array, ""]:
    """How often the typical distinct row appears: a mean in which the rows that repeat most count 16 times."""
    projected = dot(x, jnp.sin(jnp.arange(3.0 * x.shape[1]) ** 2 + 1).reshape(-1, 3)).astype(jnp.float32)
    a, b, c = jax.lax.bitcast_convert_type(projected, jnp.uint32).T
    hashes = jnp.sort(jnp.where(weight > 0, (((a * 69069 + b) * 69069 + c) << 1) | 1, 0), stable=False)
    counted = [jnp.sum((hashes > 0) & (hashes != jnp.pad(hashes, (lag, 0))[: len(x)]), dtype=float) for lag in (1, 16)]
    return jnp.maximum(counted[1] / jnp.maximum(counted[0], 1), 1)
