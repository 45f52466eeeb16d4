"""Weighted quantiles of many columns at once, by bisection.

`jnp.quantile` sorts, which gathers sharded rows on one device, and on a CPU takes longer than all the rest of
`robust_mean`. Bisection needs only sums over the rows.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float


def quantile(values: Float[Array, " rows"], weight: Float[Array, " rows"], mass: ArrayLike) -> Float[Array, ""]:
    return weighted_quantiles(values[:, None], weight, mass)[0]


def weighted_quantiles(
    values: Float[Array, "rows #columns"], weight: Float[Array, " rows"], mass: Float[ArrayLike, " #columns"]
) -> Float[Array, " columns"]:
    """Each column's least value with weight `mass` at or below it; zero if there is less weight than that."""
    bits = 8 * values.dtype.itemsize
    unsigned = jnp.dtype(f"uint{bits}")
    sign = jnp.array(2 ** (bits - 1), unsigned)

    def to_float(code: Array) -> Array:
        """The floats in increasing order, numbered by the unsigned integers."""
        return jax.lax.bitcast_convert_type(jnp.where(code >= sign, code ^ sign, ~code), values.dtype)

    def decide_bit(place: Array, code: Array) -> Array:
        trial = code | (sign >> place.astype(unsigned))
        weight_below = jnp.sum(jnp.where(values < to_float(trial)[None], weight[:, None], 0), axis=0)
        return jnp.where(weight_below < mass, trial, code)

    columns = jnp.broadcast_shapes(values.shape[1:], jnp.shape(mass))
    quantiles = to_float(jax.lax.fori_loop(0, bits, decide_bit, jnp.zeros(columns, unsigned)))
    # Too little weight leaves NaN. A CPU compares subnormal numbers as zero, and so leaves one in place of zero.
    return jnp.where(jnp.abs(quantiles) > 0, quantiles, 0)
