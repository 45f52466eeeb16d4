"""The valid cuts of a histogram, and the share of the inliers that each may lose.

A location is feasible if inliers centred there would fit under the histogram. A cut is valid if its children cover
every feasible location between them, each with a margin on both sides. docs/algorithm.md has the proof.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.blocks import slice_block
from jaxld.multifilter.subset import Subset
from jaxld.multifilter.tails import LEVELS

BINS = 256
SPLITS = 8


class Plans(NamedTuple):
    """Plan 0 is the filter, and the others are splits. Each child may take the margin of any level."""

    possible: Bool[Array, ""]  # whether any location is feasible
    ranges: Int[Array, "plans 2 2"]  # each child's first and last feasible bin
    first: Int[Array, "plans 2 levels"]  # the bins that it keeps
    last: Int[Array, "plans 2 levels"]
    loss: Float[Array, "plans 2 levels"]


def sound_plans(
    subset: Subset,
    histogram: Float[Array, " bins"],
    margins: Float[Array, "2 sides levels"],
    ceiling: Array,
) -> Plans:
    """`margins` and `ceiling` are in bins. The second, wider margins are used if the first leave nothing feasible."""
    below = jnp.cumulative_sum(histogram, include_initial=True)
    options = jnp.fmin(jnp.ceil(margins), BINS).astype(int)  # a NaN margin is taken as the widest
    too_high = jnp.arange(BINS) > jnp.maximum(ceiling, 0)  # bin 0 also stands for every location below the rows
    fits = jax.vmap(lambda steps: _feasible(below, steps, subset))(options) & ~too_high
    feasible, steps = (jnp.where(fits[0].any(), *pair) for pair in (fits, options))
    ranges, steps = _ranges(feasible), steps[0]

    # A child keeps its range and one margin around it. Of the rows that it drops, those within margin j of the range
    # might all be inliers, and of those further out at most a share LEVELS[j] of the inliers can be.
    first, last = jnp.maximum(ranges[..., :1] - steps, 0), jnp.minimum(ranges[..., 1:] + steps, BINS - 1)
    dropped = jnp.stack([below[first], below[-1] - below[last + 1]])
    nearer = jnp.maximum(dropped[..., :, None] - dropped[..., None, :], 0)
    loss = jnp.min(nearer / subset.tails.mass + jnp.asarray(LEVELS), axis=-1).sum(0)
    return Plans(feasible.any(), ranges, first, last, loss)


def _feasible(below: Float[Array, " edges"], steps: Int[Array, "sides levels"], subset: Subset) -> Bool[Array, " bins"]:
    """The bins around which every interval holds as much weight as inliers centred there would put in it."""
    padded, outside = jnp.pad(below, BINS, mode="edge"), subset.tails.mass * jnp.asarray(LEVELS)[:, None]
    shifts = jnp.stack([BINS + 1 + steps, BINS - steps]).ravel()
    ends, starts = jax.vmap(lambda shift: slice_block(padded, shift, BINS))(shifts).reshape(2, *steps.shape, BINS)
    upper, lower = jnp.min(ends[0] + outside, axis=0), jnp.max(starts[0] - outside, axis=0)
    central = ends[1] - starts[1] + 2 * outside
    too_light = jnp.minimum(upper - lower, central.min(0)) < subset.kept * subset.tails.mass
    return ~too_light  # so that a NaN rules out nothing


def _ranges(feasible: Bool[Array, " bins"]) -> Int[Array, "plans 2 2"]:
    """For each plan, the first and last feasible bin of both children.

    Plan 0 is the filter. The others split at the widest gap, and at even steps across the feasible range.
    """
    index = jnp.arange(BINS)
    previous = jax.lax.cummax(jnp.where(feasible, index, -1))
    following = jax.lax.cummin(jnp.where(feasible, index, BINS), reverse=True)
    first, last = following[0], previous[-1]
    gap = jnp.argmax(jnp.where(feasible & (index > first), index - jnp.roll(previous, 1), 0))
    splits = jnp.append(gap, first + (last - first) * jnp.arange(1, SPLITS) // SPLITS + 1)
    ends = jnp.broadcast_arrays(first, previous[splits - 1], following[splits], last)
    ranges = jnp.concatenate([jnp.array([[first, last, first, last]]), jnp.stack(ends, axis=1)])
    return jnp.clip(ranges, first, last).reshape(-1, 2, 2)
