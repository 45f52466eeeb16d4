"""The spectral filter for a minority of junk (Diakonikolas, Kamath, Kane, Li, Moitra and Stewart, 2016)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxld._core.blocks import map_rows, sum_by_label
from jaxld._core.linalg import divide, dot, root, squared_norm
from jaxld._core.stats import (
    chi_square_bound,
    dips,
    effective_count,
    gaussian_edge,
    population_spread,
    principal_axes,
    quantile,
    squares_from,
)

MAX_ROUNDS = 24
BINS = 128
LONG_TAIL = 1.5  # trimmed deviations over which an exponential's tail falls by e
CREDIBLE = 50  # rows; fewer cannot tell a long tail from junk, and lose less by trimming it than chance costs them
VALLEY = 1.7  # standard errors; any more, and four rows of junk could not show one
WINDOW = 0.5  # deviations to each side, over which the density of distances is averaged


class Filtered(NamedTuple):
    weight: Float[Array, " rows"]  # the given weight, or zero
    centre: Float[Array, " dim"]
    sigma: Float[Array, ""]
    cutting: Bool[Array, ""]  # whether the last round still found rows to remove
    rounds: Array


def spectral_filter(
    x: Float[Array, "rows span"],
    weight: Float[Array, " rows"],
    centre: Float[Array, " span"],
    budget: ArrayLike,
    sigma: Float[Array, ""] | None,
    dim: int,
    key: PRNGKeyArray,
    directions: int = 32,
    suspect: Bool[Array, " rows"] | bool = False,
    lenient: ArrayLike = False,
) -> Filtered:
    """Remove rows, of weight `budget` at most, until no direction spreads more than a Gaussian sample would.

    `centre` is a rough first guess, and `dim` the dimension that the rows came from. Without `sigma`, the rows'
    robust spread stands in for it, and very far rows must be gone already.
    One round treats up to `directions` bad directions together. The
    `suspect` rows are judged like any others, but have no say in the centre and spread by which all are judged.
    `lenient` is for rows whose core has been whitened: a long tail then stays, unless its rows gather further out.
    """
    least = weight.sum() - budget

    def one_round(state: Filtered) -> Filtered:
        squares, near = squares_from(x, state.centre), state.weight
        if sigma is not None:  # very far rows would swamp the covariance in float32; no Gaussian has them
            reach = 64 * jnp.maximum(quantile(squares, near, 0.5 * near.sum()), dim * sigma**2)
            near = jnp.where((squares <= reach) | (jnp.sum(near, where=squares <= reach) < least), near, 0)
        shares = divide(near, near.sum())
        round_key, count = jax.random.fold_in(key, state.rounds), jnp.maximum(effective_count(near), 1)
        shift, variances, axes = principal_axes(x, shares, state.centre, directions, round_key)
        bulk = (jnp.sum(shares * squares) - squared_norm(shift)) / dim

        def look_closer() -> tuple[Array, Array]:
            along = map_rows(lambda x, near: jnp.where(near > 0, dot(axes, (x - state.centre - shift).T), 0), x, near)
            voice = jnp.where(suspect, 0, shares)
            voice = jnp.where(voice.any(), divide(voice, voice.sum()), shares)
            if sigma is None:
                widest = jnp.maximum(_trimmed_variances(along, voice).max(), jnp.where(lenient, 1, 0))
                spread = root(widest) * (1 + 3 / jnp.sqrt(count))
            else:
                widest, spread = variances[0], sigma * gaussian_edge(dim, count)
            bad = jnp.sum(along**2 * shares, axis=1) > spread**2
            along = jnp.where(bad[:, None], along, 0)
            keep = _inside_threshold(along, bad.sum(), spread, shares, voice, least / near.sum(), lenient)
            return keep | ~bad.any(), widest

        # Rows that look like one round Gaussian, in their spectrum and in their lengths, need no trimming.
        allowed = jnp.where(_is_even(squares, shares, dim), bulk, 0) if sigma is None else sigma**2
        if sigma is None:  # on a line, two far groups have even lengths too
            allowed = jnp.where(jnp.any(suspect & (near > 0)), 0, allowed)
        calm = variances[0] <= allowed * gaussian_edge(dim, count) ** 2
        keep, widest = jax.lax.cond(calm, lambda: (near > 0, variances[0]), look_closer)
        estimate = population_spread(widest, bulk, dim / count) if sigma is None else sigma
        kept = jnp.where(keep, near, 0)
        removed = jnp.any((kept == 0) & (state.weight > 0))
        return Filtered(kept, state.centre + shift, estimate, removed, state.rounds + 1)

    start = Filtered(weight, centre, jnp.zeros(()), jnp.asarray(True), jnp.zeros((), int))
    return jax.lax.while_loop(lambda state: state.cutting & (state.rounds < MAX_ROUNDS), one_round, start)


def _is_even(squares: Float[Array, " rows"], shares: Float[Array, " rows"], dim: int) -> Bool[Array, ""]:
    """Whether the rows' lengths vary as little as one round Gaussian's."""
    relative = divide(jnp.where(shares > 0, squares, 0), jnp.sum(shares * squares))
    return jnp.sum(shares * (relative - 1) ** 2) <= 2.6 / dim


def _trimmed_variances(along: Float[Array, "axes rows"], shares: Float[Array, " rows"]) -> Float[Array, " axes"]:
    """Each axis's variance, from the Gaussian that is refitted to the rows within 2.5 deviations of itself."""

    def refit(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        offsets = along - state[0][:, None]
        # The first, narrower windows leave a large minority group behind.
        width = jnp.where(i < 3, 1.2, 2.5)
        scores = divide(offsets**2, state[1][:, None])
        # Junk in many directions is moderate along each axis, and stands out only in all of them together.
        near = dot(jnp.ones(len(along)), scores) <= chi_square_bound(len(along), 3.0)
        inside = jnp.where(near & (offsets**2 <= width**2 * state[1][:, None]), shares, 0)
        inside = divide(inside, inside.sum(1, keepdims=True))
        shift = jnp.sum(inside * offsets, axis=1)
        variance = jnp.sum(inside * offsets**2, axis=1) - shift**2
        return state[0] + shift, variance / (1 - 2 * width * norm.pdf(width) / (2 * norm.cdf(width) - 1))

    half = jax.vmap(lambda row: quantile(row - row.min(), shares, 0.5) + row.min())
    centres = half(along)
    deviations = jax.vmap(lambda row: quantile(row**2, shares, 0.5))(along - centres[:, None])
    return jax.lax.fori_loop(0, 7, refit, (centres, deviations / 0.455))[1]


def _inside_threshold(
    along: Float[Array, "axes rows"],
    rank: Array,
    spread: Array,
    shares: Float[Array, " rows"],
    voice: Float[Array, " rows"],
    least: Array,
    lenient: ArrayLike,
) -> Bool[Array, " rows"]:
    """Cut on the distance within the bad subspace, where the tail most exceeds twice that of a Gaussian."""

    def squares_about(centre: Array) -> Array:
        return dot(jnp.ones(len(along)), (along - centre[:, None]) ** 2)

    def recentre(_: Array, centre: Array) -> Array:
        squares = squares_about(centre)
        nearer = jnp.where(squares <= quantile(squares, voice, 0.5), voice, 0)
        return divide(jnp.sum(along * nearer, axis=1), nearer.sum())

    centre = jax.lax.fori_loop(0, 4, recentre, jnp.zeros(len(along)))
    degrees = jnp.maximum(rank, 1)
    width = (jnp.sqrt(degrees) + 8) / BINS
    distance = jnp.sqrt(squares_about(centre)) / jnp.maximum(spread, 1e-18)
    bins = jnp.minimum(distance / width, BINS - 1).astype(jnp.int32)
    histogram = sum_by_label(shares, bins, BINS)
    tail = jax.lax.cumsum(histogram, reverse=True)
    # Wilson and Hilferty's approximation of the chi-square tail.
    skew = 2 / (9 * degrees)
    gaussian = norm.sf((((width * jnp.arange(BINS)) ** 2 / degrees) ** (1 / 3) - 1 + skew) / jnp.sqrt(skew))
    edges = width * jnp.arange(BINS, dtype=float)
    count = effective_count(shares)
    long = jnp.maximum(count / (count + CREDIBLE) * jnp.exp((jnp.sqrt(degrees) - 1 - edges) / LONG_TAIL), gaussian)
    expected = jnp.where(lenient & ~_in_valley(histogram * count, edges), long, gaussian)
    excess = jnp.where(1 - tail >= least, tail - 2 * expected, 0)
    return (bins < jnp.argmax(excess)) | (excess.max() <= 0)


def _in_valley(counts: Float[Array, " bins"], edges: Float[Array, " bins"]) -> Bool[Array, " bins"]:
    """Where the rows are thinner than both nearer in and further out. The last bin has no width, and is left out."""
    windows = dot((jnp.abs(edges[:, None] - edges[None, :-1]) <= WINDOW).astype(float), counts[:-1])
    return dips(windows) > VALLEY
