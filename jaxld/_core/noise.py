"""Random numbers for heuristics, such as seeds and starting directions. No radius rests on them.

They come from a hash of the key, which compiles into whatever uses it. With `jax.random` in its place, the first call
of `learn_mixture` takes 17% longer on a CPU.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

_ODD = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32)


def hashed_uniform(key: PRNGKeyArray, shape: tuple[int, ...] = (), stream: ArrayLike = 0) -> Float[Array, "*shape"]:
    """Uniform between 0 and 1. It does not use up the key: each `stream` has other numbers."""
    words = jax.random.key_data(key)
    seed = _mixed(_mixed(words[0] + jnp.asarray(stream).astype(jnp.uint32) * _ODD[0]) ^ words[-1])
    bits = _mixed(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) * _ODD[0] + seed)
    return ((bits >> 9).astype(float) + 0.5) / 2**23


def choose_rows(
    weight: Float[Array, " rows"], count: int, key: PRNGKeyArray, stream: ArrayLike = 0
) -> Int[Array, " count"]:
    """Draws of a row, in proportion to weight."""
    below = jnp.cumsum(weight)
    return jnp.searchsorted(below, below[-1] * hashed_uniform(key, (count,), stream))


def _mixed(bits: Array) -> Array:
    for factor in _ODD[1:]:
        bits = (bits ^ (bits >> 15)) * factor
    return bits ^ (bits >> 16)
