"""BasicMultifilter (Proposition 3.8): cut a subset along one of several real functions of its rows."""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, dot, root, squared_norm
from jaxld.multifilter.subset import Cut, Stage, Subset, Verdict, junk_odds
from jaxld.multifilter.tails import LEVELS

BINS = 256
SPLITS = 8
LOW_ODDS = 3  # up to here degree 1 certifies as well as any, so higher moments are not worth inliers
LEAST_KEPT = 0.6  # no path down the tree may cost more of the inliers than this leaves


class _Decision(NamedTuple):
    verdict: Int[Array, ""]
    gain: Float[Array, ""]
    bins: Int[Array, "2 2"]  # each child's first and last bin
    kept: Float[Array, "2"]
    feasible: Int[Array, "2 2"]


@jax.jit(static_argnames=("stage", "degree"))
def basic_multifilter(
    subset: Subset,
    values: Float[Array, "functions rows"],
    margins: Float[Array, " levels"],
    stage: Stage,
    *,
    degree: int = 1,
    background: ArrayLike = 1.0,
    ceiling: ArrayLike = math.inf,
) -> tuple[Cut, Int[Array, ""], Float[Array, "functions 2"]]:
    """The best cut along any row of `values`, that row's index, and every row's feasible range.

    Args:
        subset: the rows.
        values: functions of the rows, each with inlier tails within `margins`.
        margins: one margin for each of the tail `LEVELS`.
        stage: who is asking. `Stage.BALL` only ever filters.
        degree: the degree of the certificate that the cut should shrink.
        background: the variance that other directions will have whatever is cut here.
        ceiling: a known upper bound on the inliers' location.
    """
    inside = subset.weight > 0
    pad = jnp.minimum(1.5 * margins[0], 3)
    low = jnp.where(inside, values, values.max(1, keepdims=True)).min(1) - pad
    width = (jnp.where(inside, values, low[:, None]).max(1) + pad - low) / BINS
    bins = jnp.clip((values - low[:, None]) / width[:, None], 0, BINS - 1).astype(jnp.int32)
    histograms = jax.vmap(lambda bins: sum_by_label(subset.weight, bins, BINS))(bins)

    decide = functools.partial(_decide, subset, margins, stage, degree, background)
    decisions, ranges = jax.vmap(decide)(histograms, width, jnp.subtract(ceiling, low) / width)
    best = jnp.argmax(decisions.gain)
    decision = jax.tree.map(lambda field: field[best], decisions)

    def locations(pairs: Array, low: Array, width: Array) -> Array:
        # The end bins also stand for every location beyond the rows.
        edges = low + width * (pairs + jnp.arange(2))
        return jnp.where(pairs == jnp.array([0, BINS - 1]), jnp.array([-jnp.inf, jnp.inf]), edges)

    keep = inside & (bins[best] >= decision.bins[:, :1]) & (bins[best] <= decision.bins[:, 1:])
    feasible = locations(decision.feasible, low[best], width[best])
    cut = Cut(decision.verdict, jnp.asarray(int(stage)), keep, decision.kept, feasible, jnp.zeros_like(subset.mean))
    return cut, best, locations(ranges, low[:, None], width[:, None])


@jax.jit(static_argnames=("stage", "degree"))
def linear_multifilter(
    subset: Subset,
    directions: Float[Array, "k dim"],
    stage: Stage = Stage.BASIC,
    *,
    degree: int = 1,
    background: ArrayLike = 1.0,
) -> tuple[Cut, Float[Array, "k 2"]]:
    """BasicMultifilter along unit `directions`, and the range in which each leaves the inliers' mean."""
    values, margins = dot(directions, subset.y.T), subset.tails.margins()
    cut, best, ranges = basic_multifilter(subset, values, margins, stage, degree=degree, background=background)
    return eqx.tree_at(lambda cut: cut.direction, cut, directions[best]), ranges


@jax.jit(static_argnames="degree")
def ball_multifilter(subset: Subset, radius: Float[Array, ""], degree: int = 1) -> Cut:
    """BasicMultifilter on the distance from the subset's mean, which is within `radius` of the inliers'.

    This clears junk that is wide in all directions at once. A distance is 1-Lipschitz, so on Gaussian inliers its
    tails are no heavier than a coordinate's; a heavy-tailed core's distances are within its radius of the mean's.
    """
    tails = subset.tails
    # The last margin admits no loss at all: two inliers' distances differ by at most the core's diameter.
    margins = jnp.full(len(LEVELS), tails.radius) if tails.heavy else tails.margins().at[-1].set(2 * tails.radius)
    ceiling = jnp.sqrt(radius**2 + tails.dim) + 1
    distances = root(squared_norm(subset.y))[None]
    return basic_multifilter(subset, distances, margins, Stage.BALL, degree=degree, ceiling=ceiling)[0]


def _feasible(below: Float[Array, " edges"], steps: Int[Array, " levels"], subset: Subset) -> Bool[Array, " bins"]:
    """The bins around which every interval holds as much weight as inliers centred there would put in it."""
    index, outside = jnp.arange(BINS)[:, None], subset.tails.mass * jnp.asarray(LEVELS)
    upper = jnp.min(below[jnp.minimum(index + 1 + steps, BINS)] + outside, axis=1)
    lower = jnp.max(below[jnp.maximum(index - steps, 0)] - outside, axis=1)
    return upper - lower >= subset.kept * subset.tails.mass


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


def _spreads(histogram: Float[Array, " bins"], first: Array, last: Array, order: int) -> Array:
    """The root of the central moment of this order, in bins, of each stretch from `first` to `last`."""
    place = jnp.arange(BINS) / BINS
    place -= divide(dot(histogram, place), histogram.sum())
    sums = jnp.cumulative_sum(jnp.stack([histogram * place**k for k in range(order + 1)]), axis=1, include_initial=True)
    raw = sums[:, last + 1] - sums[:, first]
    raw = divide(raw, raw[0])
    central = sum(math.comb(order, k) * raw[k] * (-raw[1]) ** (order - k) for k in range(order + 1))
    return BINS * jnp.maximum(central, 0) ** (1 / order)


def _decide(
    subset: Subset,
    margins: Array,
    stage: Stage,
    degree: int,
    background: ArrayLike,
    histogram: Float[Array, " bins"],
    width: Float[Array, ""],
    ceiling: Float[Array, ""],
) -> tuple[_Decision, Int[Array, "2"]]:
    """The verdict on one histogram, and its feasible range."""
    tails, index = subset.tails, jnp.arange(BINS)
    below = jnp.cumulative_sum(histogram, include_initial=True)

    # Be slow to say NO: a class that fits nowhere as a Gaussian is given the margins of any shape of its variance.
    options = jnp.stack([margins, jnp.maximum(margins, tails.variance_margins(tails.dim))])
    options = jnp.minimum(jnp.ceil(options / width), BINS).astype(int)
    fits = jax.vmap(lambda steps: _feasible(below, steps, subset))(options) & (index <= ceiling)
    option = jnp.where(fits[0].any(), 0, 1)
    feasible, steps = fits[option], options[option]
    ranges = _ranges(feasible)[: 1 if stage == Stage.BALL else None]

    # A child keeps its range and one margin around it. Of the rows that it drops, those within margin j of the range
    # might all be inliers, and of those further out at most a share LEVELS[j] of the inliers can be.
    first, last = jnp.maximum(ranges[..., :1] - steps, 0), jnp.minimum(ranges[..., 1:] + steps, BINS - 1)
    dropped = jnp.stack([below[first], below[-1] - below[last + 1]])
    nearer = jnp.maximum(dropped[..., :, None] - dropped[..., None, :], 0)
    loss = jnp.min(nearer / tails.mass + jnp.asarray(LEVELS), axis=-1).sum(0)

    def outlook(first: Array, last: Array, kept: Array) -> tuple[Array, Array, Array]:
        """The share of the rows, their spread along this function, and about the radius that they would get."""
        mass, spread = below[last + 1] - below[first], width * _spreads(histogram, first, last, 2 * degree)
        floor = jnp.sqrt(background) * math.prod(range(1, 2 * degree, 2)) ** (0.5 / degree)
        radius = jnp.maximum(spread, floor) * junk_odds(mass, kept * tails.mass) ** (0.5 / degree) + tails.shift(kept)
        return mass / below[-1], spread, radius

    _, spread, radius = outlook(index[0], index[-1], subset.kept)
    shares, spreads, radii = outlook(first, last, subset.kept - loss)
    splits, spare = jnp.arange(len(ranges)) > 0, subset.kept - LEAST_KEPT * tails.core
    # Peeling off one of many groups pays only if the inliers last until all are peeled, or if it gains much at once.
    peels = jnp.minimum(subset.odds, jnp.log1p(subset.odds) / -jnp.log(jnp.minimum(shares, 0.999)))
    lasts = (loss * peels <= 1.3 * spare) | (radii < 0.8 * radius) | ~splits[:, None, None] | (degree > 1)
    if not tails.heavy:  # then 3 / sqrt(alpha) is a poor radius, and worth any gain
        lasts |= radius**2 * tails.mass > 9
    lasts &= (degree == 1) | (subset.odds > LOW_ODDS) | (loss <= 0.03)
    radii = jnp.where(lasts & (loss <= spare), radii + loss, jnp.inf)
    level = jnp.argmin(radii, axis=-1, keepdims=True)
    picked = (jnp.take_along_axis(a, level, axis=-1)[..., 0] for a in (shares, spreads, radii, first, last))
    shares, spreads, radii, starts, ends = picked

    occupied = jnp.cumulative_sum(histogram > 0, dtype=int, include_initial=True)
    drops = jnp.all(occupied[ends + 1] - occupied[starts] < occupied[-1], axis=1)
    shrinks = drops & (~splits | (squared_norm(shares) <= 1))  # the multifilter condition
    # Trimming narrows even a Gaussian, and more so in its higher moments.
    narrows = (spreads.max(1) <= jnp.where(splits | (degree == 1), 0.9, 0.82) * spread) | (shares.max(1) <= 0.85)
    gains = jnp.where(shrinks & narrows & (radii.max(1) < radius), 1 - radii.max(1) / radius, 0)
    # A group that both children hold is searched twice and charged twice, so clean cuts go first.
    shared = jnp.maximum(below[ends[:, 0] + 1] - below[starts[:, 1]], 0) / below[-1]
    gains /= 1 + 10 * jnp.where(splits, divide(shared, shares.min(1)), 0)
    plan = jnp.argmax(gains)

    # Failing those, drop the rows that no inlier could be: a handful of them can own a higher-degree eigenvector.
    tidy = (gains[plan] == 0) & (stage == Stage.BALL) & jnp.any((index > last[0, 0, -1]) & (histogram > 0))
    chosen = plan, jnp.arange(2), jnp.where(tidy, len(LEVELS) - 1, level[plan, :, 0])
    conditions = [~feasible.any(), plan > 0, (gains[plan] > 0) | tidy]
    decision = _Decision(
        verdict=jnp.select(conditions, [int(Verdict.NO), int(Verdict.SPLIT), int(Verdict.FILTER)], int(Verdict.YES)),
        gain=jnp.where(feasible.any(), gains[plan], jnp.inf),
        bins=jnp.stack([first[chosen], last[chosen]], axis=1),
        kept=subset.kept - loss[chosen],
        feasible=ranges[plan],
    )
    return decision, ranges[0, 0]
