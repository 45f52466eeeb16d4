"""Smaller leaves: count again how many inliers the rows outside each could be, now that the mean is nearly known.

The tree charges every cut on a path in full. Here all the rows that it dropped answer together (docs/algorithm.md).
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.blocks import running_sum, sum_by_label
from jaxld._core.linalg import divide, root, squared_norm
from jaxld._core.sample import Sample
from jaxld._core.sharding import replicate
from jaxld._core.stage import either, on_host, stage
from jaxld.decode.walk import Forest
from jaxld.multifilter import Leaf, Tails
from jaxld.multifilter.subset import junk_odds

SHARES = 2 ** -(np.arange(1, 49, dtype=np.float32) / 4)  # of the inliers, which the rows outside are tested for
BINS = 64
ROUNDS = 3  # a smaller ball rules out more rows, which shrinks it again
WORTHWHILE = 0.9  # of a leaf's radius; one that could not get below this is left alone


def recount(sample: Sample, forest: Forest, tails: Tails) -> Forest:
    promising = _promising(forest, tails)
    return either(on_host(promising).any(), lambda: _shrunk(sample, forest, tails, promising), lambda: forest)


@stage()
def _promising(forest: Forest, tails: Tails) -> Bool[Array, " leaves"]:
    return forest.real & (_widths(forest.leaves, tails.core, tails)[:, 0] < WORTHWHILE * forest.leaves.radius)


@stage()
def _shrunk(sample: Sample, forest: Forest, tails: Tails, promising: Bool[Array, " leaves"]) -> Forest:
    x, leaves, capacity = sample.x, forest.leaves, len(forest.real)

    def approach(i: Array, nearest: tuple[Array, Array]) -> tuple[Array, Array]:
        squares = squared_norm(x - leaves.mean[i])
        return jnp.minimum(nearest[0], squares), jnp.where(squares < nearest[0], i, nearest[1])

    start = jnp.full(len(x), jnp.inf), jnp.zeros(len(x), int)
    nearest = jax.lax.fori_loop(0, forest.count, approach, start)
    order = jnp.argsort(~promising)

    def shrink(turn: Array, widths: Array) -> Array:
        leaf = jax.tree.map(lambda field: field[order[turn]], leaves)
        return widths.at[order[turn]].set(_recounted(sample, leaf, leaves.mean, nearest[0], nearest[1], tails))

    widths = jax.lax.fori_loop(0, promising.sum(), shrink, jnp.full((capacity, 2), jnp.inf))
    radius, widths = jnp.fmin(leaves.radius, widths[:, 0]), jnp.fmin(leaves.widths, widths[:, ::-1])
    return replicate(dataclasses.replace(forest, leaves=dataclasses.replace(leaves, radius=radius, widths=widths)), x)


def _widths(leaf: Leaf, kept: Array, tails: Tails) -> Float[Array, "... 2"]:
    """The degree-1 certificate with a share `kept` of the inliers: in all directions, and across the top one."""
    odds = junk_odds(leaf.mass, kept * tails.mass)[..., None]
    return (jnp.sqrt(leaf.bounds * odds) + tails.shift(kept)) * leaf.sigma[..., None]


def _recounted(
    sample: Sample,
    leaf: Leaf,
    means: Float[Array, "leaves dim"],
    nearest: Float[Array, " rows"],
    label: Int[Array, " rows"],
    tails: Tails,
) -> Float[Array, "2"]:
    """Each row is measured along the way from this leaf to the one that it is `nearest` to, which is `label`."""
    outside = jnp.where(jnp.unpackbits(leaf.member, count=len(label)) > 0, 0, sample.weight) / tails.mass
    squares, gaps = squared_norm(sample.x - leaf.mean), root(squared_norm(means - leaf.mean))[label]
    along = divide((1 - 1e-4) * (squares + gaps**2) - nearest, 2 * gaps)  # by the law of cosines, less rounding

    def again(_: Array, widths: Array) -> Array:
        radius = jnp.minimum(widths[0], leaf.radius)
        reach = radius + tails.radius * leaf.sigma
        suspects = jnp.where(squares <= reach**2, outside, 0)
        aimless = (gaps == 0) | (along < 0)
        pooled, width = jnp.where(aimless, 0, suspects), reach / BINS
        histogram = sum_by_label(pooled, jnp.clip(along / width, 0, BINS - 1).astype(int), BINS)
        directions = jnp.sum(sum_by_label(pooled, label, len(means)) > 0, dtype=float)

        # If even the nearest share of those rows is too far out to be inliers, then fewer of them are.
        taken = jnp.clip(SHARES[:, None] - (running_sum(histogram) - histogram)[None], 0, histogram[None])
        least = jnp.sum(taken * jnp.arange(BINS, dtype=float)[None], axis=1) * width / SHARES
        allowed = radius + leaf.sigma * tails.scattered_shift(jnp.asarray(SHARES), directions, len(SHARES) * len(means))
        lost = jnp.min(SHARES, where=least > allowed, initial=1)
        lost = jnp.minimum(lost, pooled.sum()) + jnp.sum(suspects, where=aimless)
        return jnp.fmin(widths, _widths(leaf, tails.core - lost, tails))

    return jax.lax.fori_loop(0, ROUNDS, again, jnp.full(2, jnp.inf))
