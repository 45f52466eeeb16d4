"""The two passes over a pytree of gradients. They go by blocks of columns, so that no leaf is ever copied whole."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxld._core.blocks import slice_block
from jaxld._core.linalg import dot

BLOCK = 2**20  # entries


def gram_matrix(gradients: PyTree[Float[Array, "workers ..."]]) -> Float[Array, "workers workers"]:
    """A worker's NaN or overflow stays in its own row and column."""
    leaves = jax.tree.leaves(gradients)
    gram = jnp.zeros((len(leaves[0]),) * 2)
    for leaf in leaves:
        gram = _fold_columns(lambda gram, block, _: gram + dot(block, block.T), gram, leaf)
    return gram


def weighted_sums(
    weights: Float[Array, "k workers"], usable: Bool[Array, " workers"], gradients: PyTree[Float[Array, "workers ..."]]
) -> PyTree[Float[Array, "k ..."]]:
    def for_leaf(leaf: Array) -> Array:
        def write(sums: Array, block: Array, begin: Any) -> Array:
            part = dot(weights, jnp.where(usable[:, None], block, 0)).astype(leaf.dtype)
            return jax.lax.dynamic_update_slice_in_dim(sums, part, begin, axis=1)

        sums = jnp.zeros((len(weights), math.prod(leaf.shape[1:])), leaf.dtype)
        return _fold_columns(write, sums, leaf).reshape(len(weights), *leaf.shape[1:])

    return jax.tree.map(for_leaf, gradients)


def _fold_columns(step: Callable[[Array, Array, Any], Array], carry: Array, leaf: Array) -> Array:
    matrix, size = leaf.reshape(len(leaf), math.prod(leaf.shape[1:])), max(BLOCK // len(leaf), 1)
    blocks, rest = divmod(matrix.shape[1], size)

    def visit(i: Array, carry: Array) -> Array:
        # To slice a bfloat16 leaf, a CPU would convert all of it to float32. So it is sliced as integers, and the
        # barrier stops XLA from moving that view out of the loop.
        whole, begin = jax.lax.optimization_barrier((matrix, i * size))
        bits = slice_block(whole.view(f"uint{8 * leaf.itemsize}"), begin, size, axis=1)
        return step(carry, bits.view(leaf.dtype).astype(float), begin)

    carry = jax.lax.fori_loop(0, blocks, visit, carry) if blocks else carry
    return step(carry, matrix[:, blocks * size :].astype(float), blocks * size) if rest else carry
