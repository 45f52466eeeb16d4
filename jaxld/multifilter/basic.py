"""BasicMultifilter (Proposition 3.8): cut a subset along one of several real functions of its rows.

Each function's values go into a histogram. `plans.py` lists the valid cuts of each, and `preference.py` picks one.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import dot, squared_norm
from jaxld._core.stage import with_standard_promotion
from jaxld.multifilter.margins import LIFT
from jaxld.multifilter.plans import BINS, sound_plans
from jaxld.multifilter.preference import choose_plan
from jaxld.multifilter.subset import Cut, Stage, Subset, Verdict
from jaxld.multifilter.tails import LEVELS


class _Functions(NamedTuple):
    """The arguments of `basic_multifilter`, with a row for each function; and the unit vectors of linear ones."""

    values: Float[Array, "functions rows"]
    margins: Float[Array, "functions 2 levels"]
    stage: Int[Array, " functions"]
    background: Float[Array, " functions"]
    ceiling: Float[Array, " functions"]
    directions: Float[Array, "functions dim"]

    @classmethod
    def of(
        cls, values: Array, margins: Array, stage: Stage, background: ArrayLike, ceiling: ArrayLike, directions: Array
    ) -> "_Functions":
        def each(value: ArrayLike, *shape: int) -> Array:
            return jnp.broadcast_to(value, (len(values), *shape))

        margins, directions = each(margins, 2, len(LEVELS)), each(directions, directions.shape[-1])
        return cls(values, margins, each(int(stage)), each(background), each(ceiling), directions)


class _Decision(NamedTuple):
    verdict: Int[Array, ""]
    gain: Float[Array, ""]
    bins: Int[Array, "2 2"]  # each child's first and last bin
    kept: Float[Array, "2"]
    feasible: Int[Array, "2 2"]


@with_standard_promotion
@jax.jit(static_argnames=("stage", "degree"))
def basic_multifilter(
    subset: Subset,
    values: Float[Array, "functions rows"],
    margins: Float[Array, "*sides levels"],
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
        margins: one margin for each of the tail `LEVELS`; or two, of which the second is for both sides together.
        stage: the routine to record as the cut's. With `Stage.BALL` it never splits.
        degree: the degree of the certificate that the cut should shrink.
        background: the variance that other directions will have whatever is cut here.
        ceiling: a known upper bound on the inliers' location.
    """
    functions = _Functions.of(values, margins, stage, background, ceiling, jnp.zeros_like(subset.mean))
    return _best_cut(subset, functions, degree)


@with_standard_promotion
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
    cut, _, ranges = _best_cut(subset, _projections(subset, directions, stage, background), degree)
    return cut, ranges


@with_standard_promotion
@jax.jit(static_argnames="degree")
def ball_multifilter(subset: Subset, radius: Float[Array, ""], degree: int = 1) -> Cut:
    """BasicMultifilter on the distance from the subset's mean, which is within `radius` of the inliers'.

    This clears junk that is wide in all directions at once.
    """
    return _best_cut(subset, _distances(subset, radius), degree)[0]


def ball_or_linear(
    subset: Subset, radius: Float[Array, ""], directions: Float[Array, "k dim"], background: ArrayLike
) -> tuple[Cut, Float[Array, "k 2"]]:
    """`ball_multifilter`'s cut, or else `linear_multifilter`'s, at degree 1. Together they compile as one."""
    both = _distances(subset, radius), _projections(subset, directions, Stage.BASIC, background)
    cut, _, ranges = _best_cut(subset, jax.tree.map(lambda *parts: jnp.concatenate(parts), *both), 1)
    return cut, ranges[1:]


def _projections(subset: Subset, directions: Array, stage: Stage, background: ArrayLike) -> _Functions:
    margins = jnp.stack([subset.tails.margins(), subset.tails.margins(2)])
    return _Functions.of(dot(directions, subset.y.T), margins, stage, background, math.inf, directions)


def _distances(subset: Subset, radius: Array) -> _Functions:
    ceiling = jnp.sqrt(radius**2 + subset.tails.dim + LIFT**2)
    distances, margins = jnp.sqrt(squared_norm(subset.y) + LIFT**2)[None], subset.tails.distance_margins()
    return _Functions.of(distances, margins, Stage.BALL, 1.0, ceiling, jnp.zeros_like(subset.mean))


def _best_cut(subset: Subset, functions: _Functions, degree: int) -> tuple[Cut, Array, Array]:
    """The ball filter's cut if it has one, and else the cut with the most gain."""
    inside, (values, margins, stages, background, ceiling, directions) = subset.weight > 0, functions
    pad = jnp.minimum(1.5 * margins[:, 0, 0], 3)
    low = jnp.where(inside, values, values.max(1, keepdims=True)).min(1) - pad
    width = (jnp.where(inside, values, low[:, None]).max(1) + pad - low) / BINS
    # A function that overflowed, or whose values float32 cannot part into bins, says nothing about the inliers.
    usable = jnp.isfinite(jnp.where(inside, values, 0)).all(1) & jnp.isfinite(width) & (width > 0)
    low, width = jnp.where(usable, low, 0), jnp.where(usable, width, 1)
    values, margins = jnp.where(usable[:, None], values, 0), jnp.where(usable[:, None, None], margins, jnp.inf)
    ceiling = jnp.where(usable, ceiling, jnp.inf)
    bins = jnp.clip((values - low[:, None]) / width[:, None], 0, BINS - 1).astype(jnp.int32)
    histograms = jax.vmap(lambda bins: sum_by_label(subset.weight, bins, BINS))(bins)

    decide, by_ball = jax.vmap(functools.partial(_decide, subset, degree)), stages == Stage.BALL
    decisions, ranges = decide(margins, by_ball, background, histograms, width, (ceiling - low) / width)
    best = jnp.argmax(jnp.where(by_ball, jnp.where(decisions.verdict == Verdict.YES, -1, jnp.inf), decisions.gain))
    decision = jax.tree.map(lambda field: field[best], decisions)

    def locations(pairs: Array, low: Array, width: Array) -> Array:
        # The end bins also stand for every location beyond the rows.
        edges = low + width * (pairs + jnp.arange(2))
        return jnp.where(pairs == jnp.array([0, BINS - 1]), jnp.array([-jnp.inf, jnp.inf]), edges)

    keep = inside & (bins[best] >= decision.bins[:, :1]) & (bins[best] <= decision.bins[:, 1:])
    feasible = locations(decision.feasible, low[best], width[best])
    cut = Cut(decision.verdict, stages[best], keep, decision.kept, feasible, directions[best], decision.gain)
    return cut, best, locations(ranges, low[:, None], width[:, None])


def _decide(
    subset: Subset,
    degree: int,
    margins: Array,
    by_ball: Bool[Array, ""],
    background: ArrayLike,
    histogram: Float[Array, " bins"],
    width: Float[Array, ""],
    ceiling: Float[Array, ""],
) -> tuple[_Decision, Int[Array, "2"]]:
    """The verdict on one histogram, and its feasible range."""
    # Before the verdict is NO, wider margins are tried, which suit a class of any shape with this variance.
    options = jnp.stack([margins, jnp.maximum(margins, subset.tails.lenient_margins())]) / width
    plans = sound_plans(subset, histogram, options, ceiling)
    plan, levels, gain = choose_plan(subset, histogram, width, plans, degree, background, ~by_ball)

    # If no cut gains, still drop rows too far out to be inliers. A few of them can dominate a higher degree's spectrum.
    drops_far = (gain == 0) & by_ball & jnp.any((jnp.arange(BINS) > plans.last[0, 0, -1]) & (histogram > 0))
    chosen = plan, jnp.arange(2), jnp.where(drops_far, len(LEVELS) - 1, levels)
    conditions = [~plans.possible, plan > 0, (gain > 0) | drops_far]
    decision = _Decision(
        verdict=jnp.select(conditions, [int(Verdict.NO), int(Verdict.SPLIT), int(Verdict.FILTER)], int(Verdict.YES)),
        gain=jnp.where(plans.possible, gain, jnp.inf),
        bins=jnp.stack([plans.first[chosen], plans.last[chosen]], axis=1),
        kept=subset.kept - plans.loss[chosen],
        feasible=plans.ranges[plan],
    )
    return decision, plans.ranges[0, 0]
