"""Matrix products and eigensolvers."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def dot(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: by default a GPU rounds float32 operands to TF32, and a TPU to bfloat16."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)
