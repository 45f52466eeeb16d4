"""Lower the weight of workers who send nearly the same gradient.

Independent workers do not send the same thing. Colluders who stay near the mean stand out in no other way.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.linalg import safe_divide

ALIKE = 0.01  # times the squared distance that reaches as many workers as are honest; nearer ones count as copies
ROUNDING = 1e-5  # of two squared lengths; a smaller squared distance is lost in their Gram matrix


def squared_gaps(gram: Float[Array, "workers workers"]) -> Float[Array, "workers workers"]:
    lengths = jnp.diag(gram)[:, None] + jnp.diag(gram)[None]
    return jnp.where(lengths - 2 * gram > ROUNDING * lengths, lengths - 2 * gram, 0)


def discount_copies(
    gaps: Float[Array, "workers workers"], usable: Bool[Array, " workers"], honest: Int[Array, ""]
) -> Float[Array, " workers"]:
    """A weight of up to 1 for each worker. A block of n near copies weighs 1 / n in all.

    The weight that is taken is at most the number of dishonest workers, since honest ones may be copies too.
    """
    gaps = jnp.where(usable[None], gaps, jnp.inf)
    scale = ALIKE * jnp.sort(gaps, axis=1)[:, honest - 1, None]
    copies = jnp.where(gaps > 0, jnp.exp(-gaps / scale), 1).sum(1)
    discounts = jnp.where(usable, 1 - 1 / copies**2, 0)
    allowed = jnp.minimum(safe_divide(usable.sum() - honest, discounts.sum()), 1)
    return jnp.where(usable, 1 - allowed * discounts, 0)
