"""Scoring new rows against fitted spherical Gaussians, in the caller's units."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxld._linalg import squared_norm
from jaxld._sample import HUGE


def score_rows(
    means: Float[Array, "k dim"],
    sigmas: Float[Array, " k"],
    thresholds: Float[Array, " k"],
    x: Float[Array, "rows dim"],
) -> tuple[Float[Array, "k rows"], Bool[Array, "k rows"]]:
    """Log densities, minus infinity for an unusable row, and whether each row is within each threshold."""
    finite = jnp.all(jnp.isfinite(x), axis=1)
    x = jnp.where(finite[:, None], x, 0)

    def for_one(mean: Array, sigma: Array, threshold: Array) -> tuple[Array, Array]:
        # Direct differences keep their precision at any offset. The clip keeps squares and derivatives finite.
        limit = jax.lax.stop_gradient(HUGE * sigma)
        squares = squared_norm(jnp.clip(x - mean, -limit, limit) / sigma)
        density = -squares / 2 - len(mean) * (jnp.log(sigma) + jnp.log(2 * jnp.pi) / 2)
        return jnp.where(finite, density, -jnp.inf), finite & (squares <= (threshold / sigma) ** 2)

    return jax.lax.map(lambda one: jax.checkpoint(for_one)(*one), (means, sigmas, thresholds))
