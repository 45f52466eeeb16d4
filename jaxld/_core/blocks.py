"""Passes over the rows in blocks, so that intermediates stay in the cache and never grow to the size of the data."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from jaxld._core.linalg import dot

Carry = TypeVar("Carry")
RUN = 2**13  # so many float32 terms, added one after another, err by under a part in 4,000


# The numbers in a block, and the fewest that a row counts as. The second limits a block's rows, since a matrix product
# may add them up one after another.
CPU_BLOCK = 2**19, 32  # stays in the cache
ACCELERATOR_BLOCK = 2**26, 256  # keeps the device busy


def slice_block(array: Array, begin: Array, size: int, axis: int = 0) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, begin, size, axis, allow_negative_indices=False)


def scan_rows(
    step: Callable[..., tuple[Carry, Any]], start: Carry, width: int, weight: Array | None, *arrays: Array
) -> tuple[Carry, Any]:
    """Run `carry, outputs = step(carry, weight, *arrays)` on blocks of rows. Outputs have the rows on their last axis.

    A block takes equally from each device's rows, so sharded data stays where it is. The last block may overlap
    the one before it, which then sees those rows with zero weight. Without `weight`, all rows weigh one.
    """
    count = len(arrays[0])
    shards = math.gcd(count, jax.device_count())

    def scan_with(block: tuple[int, int]) -> Callable[[], tuple[Carry, Any]]:
        numbers, narrowest = block
        blocks = math.ceil(count // shards / max(numbers // max(width, narrowest), 16))
        return functools.partial(_scan_blocks, step, start, shards, blocks, weight, *arrays)

    if count // shards * max(width, CPU_BLOCK[1]) <= CPU_BLOCK[0]:  # one block anywhere, so it is traced only once
        return scan_with(CPU_BLOCK)()
    return jax.lax.platform_dependent(cpu=scan_with(CPU_BLOCK), default=scan_with(ACCELERATOR_BLOCK))


def _scan_blocks(
    step: Callable[..., tuple[Carry, Any]], start: Carry, shards: int, blocks: int, weight: Array | None, *arrays: Array
) -> tuple[Carry, Any]:
    count = len(arrays[0])
    length = count // shards
    size = min(16 * math.ceil(length / blocks / 16), length)
    blocks, last = math.ceil(length / size), length - size

    def visit(carry: Carry, block: Array) -> tuple[Carry, Any]:
        begin = jnp.minimum(block * size, last)

        def take(array: Array) -> Array:
            by_shard = array.reshape(shards, length, *array.shape[1:])
            return slice_block(by_shard, begin, size, axis=1).reshape(shards * size, *array.shape[1:])

        part = jnp.ones(shards * size) if weight is None else take(weight)
        if length % size:
            part = jnp.where(jnp.tile((begin + jnp.arange(size) < last) | (begin == last), shards), part, 0)
        return step(carry, part, *map(take, arrays))

    def join(stacked: Array) -> Array:
        inner = stacked.shape[1:-1]
        by_shard = jnp.moveaxis(stacked.reshape(blocks, *inner, shards, size), 0, -2).reshape(*inner, shards, -1)
        if length % size:
            by_shard = jnp.concatenate([by_shard[..., :last], by_shard[..., -size:]], axis=-1)
        return by_shard.reshape(*inner, count)

    carry, outputs = jax.lax.scan(visit, start, jnp.arange(blocks))
    return carry, jax.tree.map(join, outputs)


def map_rows(function: Callable[..., Any], x: Float[Array, "rows dim"], *arrays: Array, width: int = 0) -> PyTree:
    """`function(x, *arrays)`, which treats each row on its own and puts the rows on its outputs' last axis."""
    return scan_rows(lambda _, __, *blocks: (None, function(*blocks)), None, width or x.shape[1], None, x, *arrays)[1]


def sum_rows(
    term: Callable[..., Any], weight: Array | None, x: Float[Array, "rows dim"], *arrays: Array, width: int = 0
) -> PyTree:
    """`term(weight, x, *arrays)`, a weighted sum over the rows whose error does not grow with their number."""
    shapes = jax.eval_shape(term, jnp.ones(1), *(array[:1] for array in (x, *arrays)))
    zeros, width = jax.tree.map(jnp.zeros_like, shapes), width or x.shape[1]

    def add(carry: tuple[PyTree, PyTree], *blocks: Array) -> tuple[tuple[PyTree, PyTree], None]:
        # Kahan's summation. Each block's sum is used twice, so XLA cannot fold its terms into the running one.
        sums, lost = carry
        terms = jax.tree.map(jnp.add, term(*blocks), lost)
        new = jax.tree.map(jnp.add, sums, terms)
        return (new, jax.tree.map(lambda term, new, old: term - (new - old), terms, new, sums)), None

    return scan_rows(add, (zeros, zeros), width, weight, x, *arrays)[0][0]


def sum_by_label(
    terms: Float[Array, "rows *rest"], label: Int[Array, " rows"], count: int
) -> Float[Array, "count *rest"]:
    """Each label's sum of finite `terms`. Labels outside `range(count)` are left out."""
    # An accelerator scatters in no fixed order, and a hard decision would amplify the rounding.
    return jax.lax.platform_dependent(
        terms,
        label,
        cpu=functools.partial(_sum_by_scatter, count=count),
        default=functools.partial(_sum_by_product, count=count),
    )


def _sum_by_product(terms: Array, label: Array, count: int) -> Array:
    def term(ones: Array, terms: Array, label: Array) -> Array:
        return dot(jnp.where(label[None] == jnp.arange(count)[:, None], ones[None], 0), terms)

    flat = terms.reshape(len(terms), math.prod(terms.shape[1:]))
    if len(label) <= RUN:
        return term(jnp.ones(len(label), terms.dtype), flat, label).reshape(count, *terms.shape[1:])
    return sum_rows(term, None, flat, label, width=count).reshape(count, *terms.shape[1:])


def _sum_by_scatter(terms: Array, label: Array, count: int) -> Array:
    if len(label) <= RUN:
        return jax.ops.segment_sum(terms, label, count)
    runs = math.ceil(len(label) / RUN)  # in one run, a term under 2^-24 of the sum so far would be lost whole
    places = jnp.where((label >= 0) & (label < count), jnp.arange(len(label)) // RUN * count + label, -1)
    return jax.ops.segment_sum(terms, places, runs * count).reshape(runs, count, *terms.shape[1:]).sum(0)
