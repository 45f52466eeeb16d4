"""Step 4: soft EM for a mixture of the pieces and the background.

A piece has a full covariance along the principal axes, and is spherical across them. The covariance is shrunk towards a
multiple of the pooled one. Densities have Student-t tails, so that a long tail is not junk, and each row is scored with
itself left out, so that a small piece gains nothing from fitting its own rows.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.linalg import dot, factorise, rounding_error, safe_divide, squared_distances, squared_norm
from jaxld.search.background import KINDS, Background
from jaxld.search.space import Projection, Space

FEWEST_ROWS = 2.5  # in a live piece; three, less what soft EM gives to others
START = 10  # rows for each dimension that the pooled covariance of the hard labels counts for
FREEDOM = 6  # degrees of freedom for each dimension
MOST_STEPS = 12
CONVERGED = 1e-4  # nats for each row
Stacked = TypeVar("Stacked")


class Gaussian(NamedTuple):
    """One piece's fit. Stacked, these are the mixture's."""

    rows: Float[Array, "*k"]  # its members, summed
    shape: Float[Array, "*k rank rank"]  # its rows' covariance, scaled to a mean variance of 1
    factor: Float[Array, "*k rank rank"]  # the Cholesky factor of its covariance in `Space.z`
    across_variance: Float[Array, "*k"]  # summed over the columns
    distances: Float[Array, "*k rows"]  # squared Mahalanobis distances, each with its row left out
    scores: Float[Array, "*k rows"]  # log count times density, likewise


class Fit(NamedTuple):
    gaussians: Gaussian
    members: Float[Array, "k rows"]  # each row's evidence times its responsibility
    uniform_rows: Float[Array, ""]  # the same, summed, for uniform junk
    junk_score: Float[Array, " rows"]
    likelihood: Float[Array, ""]
    change: Float[Array, ""]  # in the likelihood, at the last step
    steps: Int[Array, ""]

    @classmethod
    def blank(cls, slots: int, projection: Projection) -> "Fit":
        rows, rank = projection.along.shape
        identities, zeros = jnp.broadcast_to(jnp.eye(rank), (slots, rank, rank)), jnp.zeros((slots, rows))
        free = Gaussian(jnp.zeros(slots), identities, identities, jnp.ones(slots), zeros, zeros - jnp.inf)
        infinity = jnp.full((), jnp.inf, float)
        return cls(free, zeros, jnp.zeros(()), zeros[0], infinity, infinity, jnp.zeros((), int))


def fit_gaussians(
    projection: Projection,
    space: Space,
    members: Float[Array, "k rows"],
    evidence: Float[Array, " rows"],
    scattered: Float[Array, " rows"],
    background: Background,
    patience: ArrayLike = 1,
) -> Fit:
    """EM from `members`, on the rows that have `evidence`. Junk that is `scattered` has those scores.

    With more `patience` it takes so many times the steps, and stops at a change so many times smaller.
    """

    def em_step(fit: Fit) -> Fit:
        across = _across_squares(projection, fit.members)
        # `Space` pooled by hard labels, which makes overlapping pieces too thin. Responsibilities mend that.
        counts, identity = fit.gaussians.rows, jnp.eye(len(space.factor))
        summed = jnp.sum(counts[:, None, None] * fit.gaussians.shape, axis=0) + START * projection.rank * identity
        pooled = jnp.where(projection.active, summed / (counts.sum() + START * projection.rank), identity)
        gaussians = for_live_slots(
            lambda k: _fit_one(projection, space, pooled, fit.members[k], across[k]), members.any(1), fit.gaussians
        )
        junk = jnp.stack(jnp.broadcast_arrays(scattered, background.uniform_score(fit.uniform_rows)))
        scores = jnp.concatenate([gaussians.scores, junk])
        top = scores.max(0)
        odds = jnp.exp(scores - top)
        shares = odds * (evidence / odds.sum(0))
        likelihood = dot(evidence, top + jnp.log(odds.sum(0)))
        change = jnp.abs(likelihood - fit.likelihood)
        return Fit(gaussians, shares[:-KINDS], shares[-1].sum(), junk.max(0), likelihood, change, fit.steps + 1)

    def unsettled(fit: Fit) -> Array:
        return (fit.change * patience > CONVERGED * evidence.sum()) & (fit.steps < patience * MOST_STEPS)

    start = Fit.blank(len(members), projection)._replace(members=members, uniform_rows=background.most_uniform)
    return jax.lax.while_loop(unsettled, em_step, start)


def for_live_slots(function: Callable[[Array], Stacked], live: Bool[Array, " k"], stacked: Stacked) -> Stacked:
    """`stacked`, with `function(k)` in each slot up to the last `live` one. Most slots are free, and cost nothing."""

    def fill(k: Array, stacked: Stacked) -> Stacked:
        return jax.tree.map(lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, k, 0), stacked, function(k))

    return jax.lax.fori_loop(0, jnp.max(jnp.where(live, jnp.arange(len(live)) + 1, 0)), fill, stacked)


def _across_squares(projection: Projection, members: Float[Array, "k rows"]) -> Float[Array, "k rows"]:
    """Squared distances from each piece's mean, across the axes."""
    across = projection.across
    if not across.points.shape[1]:
        return jnp.zeros_like(members)
    shares = safe_divide(members, members.sum(1, keepdims=True))
    means = dot(shares, across.points)
    mean_square = dot(shares, across.lengths) - squared_norm(means - across.pivot)
    return squared_distances(means, across, jnp.where(members.any(1), 64 * mean_square, jnp.inf))


def _fit_one(
    projection: Projection,
    space: Space,
    pooled: Float[Array, "rank rank"],
    own: Float[Array, " rows"],
    across: Float[Array, " rows"],
) -> Gaussian:
    """The M step for one piece, and its part of the E step."""
    rank, count = projection.rank, jnp.maximum(own.sum(), FEWEST_ROWS)
    mean = dot(own, space.z) / jnp.maximum(own.sum(), 1e-9)
    offsets = (space.z - mean).T
    scatter = dot(offsets * own, offsets.T)
    variance = jnp.trace(scatter) / (rank * (count - 1)) + rounding_error(mean) ** 2 + 1e-24
    shape = scatter / (variance * (count - 1))
    prior = _prior_rows(jnp.sum((shape - pooled) ** 2, where=projection.active), count, rank)
    factor = factorise(jnp.linalg.cholesky, scatter + prior * variance * pooled)
    leverage = jnp.sum(dot(factorise(jnp.linalg.inv, factor), offsets) ** 2, axis=0)

    # Leaving a row out moves the mean away by `growth`, and shrinks the determinant by `downdate` (Sherman-Morrison).
    others = jnp.maximum(count - own, FEWEST_ROWS - 1)
    growth = count / others
    downdate = jnp.maximum(1 - own * growth * leverage, 1e-6)
    scale = (1 + 1 / count) / (count - 1 + prior)  # from the scatter to a new row's covariance
    distances = growth**2 * leverage / (downdate * scale)
    log_determinant = 2 * jnp.sum(jnp.log(jnp.diag(factor)), where=projection.active) + rank * jnp.log(scale)
    freedom = jnp.minimum(count + prior, FREEDOM * jnp.maximum(rank, 2))
    scores = jnp.log(others * jax.lax.rsqrt(downdate)) + _log_student(distances, log_determinant, rank, freedom)

    across_variance = dot(own, across) / (count - 1) * (1 + 1 / count) + 1e-6 * variance
    if projection.across.points.shape[1]:
        dim = jnp.maximum(space.across_dim, 1)
        squares = growth**2 * across * dim / across_variance
        density = _log_student(squares, dim * jnp.log(across_variance / dim), dim, FREEDOM * jnp.maximum(dim, 2))
        scores += jnp.where(space.across_dim > 0, density, 0)
        distances += jnp.where(space.across_dim > 0, squares, 0)
    alive = own.sum() > FEWEST_ROWS
    scores = jnp.where(alive, scores, -jnp.inf)
    return Gaussian(own.sum() * alive, shape, factor * jnp.sqrt(scale), across_variance, distances, scores)


def _prior_rows(departure: Float[Array, ""], count: Array, rank: Array) -> Float[Array, ""]:
    """How many rows the pooled covariance counts for, beside a piece's own.

    As in Ledoit and Wolf's shrinkage, it grows with the share of the piece's squared `departure` that chance explains.
    """
    chance = rank * (rank + 1) / count
    real = jnp.maximum(departure - chance, chance / 20)  # so that the piece's own rows always count a little
    return jnp.maximum(count * chance / real, rank + 1)


def _log_student(distances: Array, log_determinant: Array, dim: Array, freedom: Array) -> Array:
    """The log density of a multivariate t, with its gamma functions by Stirling's formula."""
    height = (freedom + dim - 1) / 2 * jnp.log1p(dim / freedom) - dim / 2 * jnp.log(2 * jnp.pi * jnp.e)
    return height - log_determinant / 2 - (freedom + dim) / 2 * jnp.log(1 + distances / freedom)
