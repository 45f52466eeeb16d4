"""Lower the weight of workers who send nearly the same gradient.

Independent workers do not send the same thing. Colluders who stay near the mean stand out in no other way.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.linalg import divide

ALIKE = 0.01  # of the squared distance within which a worker has an honest-sized set: a tenth of the distance
ROUNDING = 1e-5  # of two squared lengths; a smaller squared distance is lost in their Gram matrix


def squared_gaps(gram: Float[Array, "workers workers"]) -> Float[Array, "workers workers"]:
    lengths = jnp.diag(gram)[:, None] + jnp.diag(gram)[None]
    return jnp.where(lengths - 2 * gram > ROUNDING * lengths, lengths - 2 * gram, 0)


def novelty(
    gaps: Float[Array, "workers workers"], usable: Bool[Array, " workers"], honest: Int[Array, ""]
) -> Float[Array, " workers"]:
    """A block of n near copies weighs 1 / n in all. Copies lose no more weight than the dishonest workers have."""
    gaps = jnp.where(usable[None], gaps, jnp.inf)
    scale = ALIKE * jnp.sort(gaps, axis=1)[:, honest - 1, None]
    copies = jnp.where(gaps > 0, jnp.exp(-gaps / scale), 1).sum(1)
    repeated = jnp.where(usable, 1 - 1 / copies**2, 0)
    return jnp.where(usable, 1 - repeated * jnp.minimum(divide(usable.sum() - honest, repeated.sum()), 1), 0)
