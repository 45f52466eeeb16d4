"""The soft spectral filter, which lowers the weights of the rows that pull the mean away.

Junk that moves the mean also stretches the covariance in that direction (Diakonikolas, Kamath, Kane, Li, Moitra and
Stewart, 2016). Each round takes the weighted moments afresh. If a group of rows then stands apart, the round cuts it
off. Otherwise it trims: it takes a small, fixed weight from the rows that lie furthest out.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.linalg import dot, safe_divide, squared_norm
from jaxld.mean.cuts import find_cut
from jaxld.mean.moments import Moments, leading_variance, moments_of
from jaxld.mean.projections import pursued_projections, spectral_projections

TRIMS = 5  # rounds over which the trimming is spread
MOST_ROUNDS = 24  # with the cuts
SPECTRAL_SHARE = 0.2
CUT_ALLOWANCE = 1.25  # times the junk's share: a cut takes some inliers along with the junk


class Limits(NamedTuple):
    """How far the filter may go. Weights are shares of the rows' total."""

    trimmed: Float[ArrayLike, ""]  # the most weight that trimming takes
    least_after_trim: Float[ArrayLike, ""]  # a trim leaves at least this weight
    least_after_cut: Float[ArrayLike, ""]
    variance: Float[ArrayLike, ""] | None = None  # the filter stops once no direction has more


class FilterState(NamedTuple):
    weight: Float[Array, " rows"]
    rounds: Int[Array, ""]
    trims_left: Int[Array, ""]
    heavy_group: Bool[Array, ""]  # whether a group stands apart that is too heavy to cut off


def least_after_cut(eps: ArrayLike, margin: ArrayLike = 0) -> Float[Array, ""]:
    """The weight that cuts must leave if a share `eps` is junk, less a `margin`. It is never a minority."""
    return jnp.maximum(1 - CUT_ALLOWANCE * eps - margin, 0.5)


def spectral_filter(
    points: Float[Array, "rows dim"],
    weight: Float[Array, " rows"],
    count: Array,
    limits: Limits,
    *,
    bandwidths: Float[Array, " dim"] | None = None,
    pursuit_dim: ArrayLike | None = None,
    spectral_share: float = SPECTRAL_SHARE,
) -> FilterState:
    """The state after the last round.

    Args:
        points: finite rows, of which typical ones have lengths of about 1.
        weight: their weights, which sum to at most 1.
        count: the effective number of rows in a weight of 1.
        limits: how much weight may go, and when to stop.
        bandwidths: the standard deviation of the noise that would hide each column's ties.
        pursuit_dim: the number of columns that vary, if groups are also to be sought by projection pursuit.
        spectral_share: the spectral score's share in a row's score. The rest is its squared distance.
    """
    bandwidths = jnp.zeros(points.shape[1]) if bandwidths is None else bandwidths

    def one_round(state: FilterState) -> FilterState:
        total = state.weight.sum()
        moments = moments_of(points, safe_divide(state.weight, total))
        projections = spectral_projections(moments, bandwidths)
        if pursuit_dim is not None:
            pursued = pursued_projections(moments, bandwidths, count * total, pursuit_dim)
            projections = jax.tree.map(lambda *parts: jnp.concatenate(parts), projections, pursued)
        cut = find_cut(
            projections, moments.shares, count * total, safe_divide(jnp.asarray(limits.least_after_cut), total)
        )
        scores, mean_score = _outlyingness(moments, spectral_share)

        too_wide = jnp.asarray(True) if limits.variance is None else leading_variance(moments) > limits.variance
        cutting = too_wide & cut.found
        resolved = mean_score > projections.bandwidths[0] ** 2  # less is no more than the gaps between tied values
        step = jnp.minimum(limits.trimmed / TRIMS, total - limits.least_after_trim)
        step = jnp.where(too_wide & resolved, jnp.maximum(step, 0), 0)
        trimmed = jnp.maximum(1 - safe_divide(step, dot(state.weight, scores)) * scores, 0)
        return FilterState(
            weight=state.weight * jnp.where(cutting, cut.keep, trimmed),
            rounds=state.rounds + 1,
            trims_left=jnp.where(cutting, state.trims_left, jnp.where(step > 0, state.trims_left - 1, 0)),
            heavy_group=too_wide & cut.heavy_group,
        )

    start = FilterState(weight, jnp.zeros((), int), jnp.asarray(TRIMS, int), jnp.asarray(False))
    return jax.lax.while_loop(lambda state: (state.trims_left > 0) & (state.rounds < MOST_ROUNDS), one_round, start)


def _outlyingness(moments: Moments, spectral_share: float) -> tuple[Float[Array, " rows"], Float[Array, ""]]:
    """Each row's score, and the mean spectral score, which is the variance in the leading directions.

    The spectral score finds junk that shares a direction, and the distance finds junk that does not. Squaring their
    blend spares the typical rows.
    """
    squares = jnp.stack([moments.scores, squared_norm(moments.offsets)])
    means = dot(squares, moments.shares)
    blend = dot(safe_divide(jnp.array([spectral_share, 1.0 - spectral_share]), means), squares)
    return jnp.where(moments.shares > 0, blend, 0) ** 2, means[0]
