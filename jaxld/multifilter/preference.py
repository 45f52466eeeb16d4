"""Choose among the valid cuts of a histogram: the one that most shrinks a forecast of the radius.

Every cut in `plans.py` keeps the guarantee, so the rules here are heuristics that affect only how small the radius is.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.linalg import dot, safe_divide, squared_norm
from jaxld.multifilter.plans import BINS, Plans
from jaxld.multifilter.subset import Subset, junk_odds

LOW_ODDS = 3  # of junk to inliers; up to here degree 1 certifies as well as any higher one
LEAST_KEPT = 0.6  # of the inliers, on any path down the tree


class Choice(NamedTuple):
    plan: Int[Array, ""]
    levels: Int[Array, "2"]  # of the children's margins
    gain: Float[Array, ""]  # the share by which the radius should fall; zero if no cut is worth making


def choose_plan(
    subset: Subset,
    histogram: Float[Array, " bins"],
    width: Array,
    plans: Plans,
    degree: int,
    background: ArrayLike,
    may_split: Array,
) -> Choice:
    """For a certificate of `degree`, where other directions will keep a variance of `background`."""
    tails, below = subset.tails, jnp.cumulative_sum(histogram, include_initial=True)

    def forecast(first: Array, last: Array, kept: Array) -> tuple[Array, Array, Array]:
        """The share of the rows, their spread along this function, and about the radius that they would get."""
        mass, spread = below[last + 1] - below[first], width * _spreads(histogram, first, last, 2 * degree)
        floor = jnp.sqrt(background) * math.prod(range(1, 2 * degree, 2)) ** (0.5 / degree)
        radius = jnp.maximum(spread, floor) * junk_odds(mass, kept * tails.mass) ** (0.5 / degree) + tails.shift(kept)
        return mass / below[-1], spread, radius

    _, spread, radius = forecast(jnp.asarray(0), jnp.asarray(BINS - 1), subset.kept)
    shares, spreads, radii = forecast(plans.first, plans.last, subset.kept - plans.loss)
    splits = jnp.arange(len(plans.ranges)) > 0
    radii = jnp.where(_affordable(subset, plans.loss, shares, radius, radii, degree), radii + plans.loss, jnp.inf)
    level = jnp.argmin(radii, axis=-1, keepdims=True)
    picked = (jnp.take_along_axis(a, level, axis=-1)[..., 0] for a in (shares, spreads, radii, plans.first, plans.last))
    shares, spreads, radii, starts, ends = picked

    occupied = jnp.cumulative_sum(histogram > 0, dtype=int, include_initial=True)
    drops = jnp.all(occupied[ends + 1] - occupied[starts] < occupied[-1], axis=1)
    shrinks = drops & (~splits | (may_split & (squared_norm(shares) <= 1)))  # the multifilter condition
    # A cut must reduce the spread or the weight by more than trimming a single Gaussian would.
    narrows = (spreads.max(1) <= jnp.where(splits | (degree == 1), 0.9, 0.82) * spread) | (shares.max(1) <= 0.85)
    gains = jnp.where(shrinks & narrows & (radii.max(1) < radius), 1 - radii.max(1) / radius, 0)
    # Rows that both children keep must be searched twice, so a split with little overlap is preferred.
    shared = jnp.maximum(below[ends[:, 0] + 1] - below[starts[:, 1]], 0) / below[-1]
    gains /= 1 + 10 * jnp.where(splits, safe_divide(shared, shares.min(1)), 0)
    plan = jnp.argmax(gains)
    return Choice(plan, level[plan, :, 0], gains[plan])


def _affordable(
    subset: Subset, loss: Array, shares: Array, radius: Array, radii: Array, degree: int
) -> Bool[Array, "plans 2 levels"]:
    """Whether each child may lose so many inliers.

    Many groups are split off one at a time, and each split loses some inliers. So a split is taken only if that loss,
    repeated until one group is left, stays within `LEAST_KEPT`; or if it shrinks the radius by a fifth at once.
    """
    spare, filters = subset.kept - LEAST_KEPT * subset.tails.core, (jnp.arange(len(loss)) == 0)[:, None, None]
    repeats = jnp.minimum(subset.odds, jnp.log1p(subset.odds) / -jnp.log(jnp.minimum(shares, 0.999)))
    worthwhile = (loss * repeats <= 1.3 * spare) | (radii < 0.8 * radius) | filters | (degree > 1)
    if not subset.tails.heavy:  # then 3 / sqrt(alpha) is a poor radius, and worth any gain
        worthwhile |= radius**2 * subset.tails.mass > 9
    return worthwhile & ((degree == 1) | (subset.odds > LOW_ODDS) | (loss <= 0.03)) & (loss <= spare)


def _spreads(histogram: Float[Array, " bins"], first: Array, last: Array, order: int) -> Array:
    """The root of the central moment of this order, in bins, of each stretch from `first` to `last`."""
    place = jnp.arange(BINS) / BINS
    place -= safe_divide(dot(histogram, place), histogram.sum())
    sums = jnp.cumulative_sum(jnp.stack([histogram * place**k for k in range(order + 1)]), axis=1, include_initial=True)
    raw = sums[:, last + 1] - sums[:, first]
    raw = safe_divide(raw, raw[0])
    central = sum(math.comb(order, k) * raw[k] * (-raw[1]) ** (order - k) for k in range(order + 1))
    return BINS * jnp.maximum(central, 0) ** (1 / order)
