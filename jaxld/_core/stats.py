"""Weighted means, covariances and spreads, for all rows or for each label; and two tail bounds for Gaussians."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.blocks import map_rows, sum_by_label, sum_rows
from jaxld._core.linalg import dot, normalise, safe_divide, safe_sqrt, squared_norm, subspace_iteration, top_eigenpairs
from jaxld._core.noise import hashed_uniform

POWER_STEPS = 8
DENSE = 256  # up to this dimension a covariance is cheaper to form than to apply


def average(x: Float[Array, "rows dim"], weight: Float[Array, " rows"]) -> Float[Array, " dim"]:
    """The weighted mean, summed about one of the rows so that a common offset costs no precision."""
    pivot = x[jnp.full(2, jnp.argmax(weight))][0]  # to slice out one row, XLA would gather all of a sharded x
    return pivot + safe_divide(sum_rows(lambda weight, x: dot(weight, x - pivot), weight, x), weight.sum())


def covariance(
    x: Float[Array, "rows dim"], shares: Float[Array, " rows"], centre: Float[Array, " dim"]
) -> tuple[Float[Array, " dim"], Float[Array, "dim dim"]]:
    """The mean's offset from `centre`, which should be small, and the covariance."""

    def term(shares: Array, x: Array) -> tuple[Array, Array]:
        scaled = (x - centre) * jnp.sqrt(shares)[:, None]
        return dot(jnp.sqrt(shares), scaled), dot(scaled.T, scaled)

    shift, second = sum_rows(term, shares, x)
    return shift, second - shift[:, None] * shift


def principal_axes(
    x: Float[Array, "rows dim"],
    shares: Float[Array, " rows"],
    centre: Float[Array, " dim"],
    count: int,
    key: PRNGKeyArray,
    *,
    about_mean: bool = True,
) -> tuple[Float[Array, " dim"], Float[Array, " k"], Float[Array, "k dim"]]:
    """`covariance`'s offset, and about its top `count` eigenpairs; by subspace iteration if it is large.

    Unless `about_mean`, the eigenpairs are those of the second moment about `centre`.
    """
    dim = x.shape[1]
    if dim <= max(DENSE, 2 * count):
        shift, matrix = covariance(x, shares, centre)
        return shift, *top_eigenpairs(matrix if about_mean else matrix + shift[:, None] * shift, count)
    y = (x - centre) * jnp.sqrt(shares)[:, None]
    shift = sum_rows(dot, jnp.sqrt(shares), y)

    def apply(axes: Array) -> Array:
        second = sum_rows(lambda once, y: dot(dot(axes, y.T) * once, y), None, y)
        return second - dot(axes, shift)[:, None] * shift if about_mean else second

    axes = subspace_iteration(apply, hashed_uniform(key, (count, dim)) - 0.5, steps=5)
    variances, mixes = top_eigenpairs(dot(apply(axes), axes.T), count)
    return shift, variances, dot(mixes, axes)


def squares_from(x: Float[Array, "rows dim"], centre: Float[Array, " dim"]) -> Float[Array, " rows"]:
    """Each row's squared distance."""
    return map_rows(lambda x: squared_norm(x - centre), x)


def effective_count(weight: Float[Array, " rows"]) -> Float[Array, ""]:
    """Kish's effective sample size."""
    return safe_divide(jnp.ones(()), squared_norm(safe_divide(weight, weight.sum())))


def moments(
    x: Float[Array, "rows dim"], weight: Float[Array, " rows"], label: Int[Array, " rows"], count: int
) -> tuple[Float[Array, " count"], Float[Array, "count dim"], Float[Array, " count"]]:
    """Each label's mass, mean, and variance per coordinate. Labels outside `range(count)` are left out."""
    mass = sum_by_label(weight, label, count)
    mean = jnp.zeros((count, x.shape[1]))
    for _ in range(2):  # the second pass sums small residuals, which corrects the rounding of the first
        mean += safe_divide(sum_by_label(weight[:, None] * (x - mean[label]), label, count), mass[:, None])
    scatter = sum_by_label(weight * squared_norm(x - mean[label]), label, count)
    return mass, mean, safe_divide(scatter, mass * x.shape[1])


class Spread(NamedTuple):
    """The largest standard deviation of the population behind each label's rows."""

    likely: Float[Array, " count"]  # where the rows are too few to show one, the largest that they could hide
    least: Float[Array, " count"]  # a Gaussian any narrower would hardly give such rows


class _TopAxes(NamedTuple):
    variances: Float[Array, " count"]
    axes: Float[Array, "count dim"]


def widest_spread(
    x: Float[Array, "rows dim"],
    weight: Float[Array, " rows"],
    label: Int[Array, " rows"],
    count: int,
    dim: ArrayLike,
    key: PRNGKeyArray,
) -> Spread:
    """By power iteration on all labels at once. `dim` is the dimension that the rows came from."""
    mass, mean, variance = moments(x, weight, label, count)
    y, share = x - mean[label], safe_divide(weight, mass[label])

    def power_step(_: Array, state: _TopAxes) -> _TopAxes:
        along = jnp.sum(y * state.axes[label], axis=1)
        image = sum_by_label((share * along)[:, None] * y, label, count)
        return _TopAxes(sum_by_label(share * along**2, label, count), normalise(image))

    start = _TopAxes(variance, normalise(hashed_uniform(key, mean.shape) - 0.5))
    top = jax.lax.fori_loop(0, POWER_STEPS, power_step, start).variances
    rows = safe_divide(jnp.ones(()), sum_by_label(share**2, label, count))
    likely = population_spread(top, variance * x.shape[1] / dim, safe_divide(jnp.asarray(dim), rows))
    return Spread(likely, safe_sqrt(top) / gaussian_edge(dim, rows))


def gaussian_edge(dim: ArrayLike, count: Array) -> Array:
    """The largest standard deviation that so many rows of a standard Gaussian would show."""
    return 1 + (jnp.sqrt(dim) + 3) / jnp.sqrt(count)


def population_spread(top: Array, bulk: Array, ratio: Array) -> Array:
    """The standard deviation behind a top sample eigenvalue, given the mean variance and dimension / rows.

    A variance v among others of size `bulk` shows as v (1 + ratio bulk / (v - bulk)); this solves for v.
    """
    seen = safe_divide(top, bulk)
    half = (seen + 1 - ratio) / 2
    spike = jnp.where(seen > (1 + jnp.sqrt(ratio)) ** 2, half + safe_sqrt(half**2 - seen), safe_sqrt(seen))
    return safe_sqrt(bulk * jnp.maximum(spike, 1))


def chi_square_bound(dim: ArrayLike, log_inv_delta: ArrayLike) -> Array:
    """A chi-square variable exceeds this with probability at most exp(-log_inv_delta) (Laurent and Massart)."""
    return jnp.add(dim + 2 * jnp.sqrt(jnp.multiply(dim, log_inv_delta)), 2 * log_inv_delta)


def subset_mean_bound(share: ArrayLike, count: ArrayLike, dim: ArrayLike, log_inv_delta: ArrayLike) -> Array:
    """How far from zero the mean of any `share` of `count` standard Gaussian rows can lie, by Chevet's inequality."""
    sizes = 64  # a union bound covers so many shares, and the others are rounded down
    share = jnp.floor(jnp.minimum(share, 1) * sizes) / sizes
    noise = (jnp.sqrt(dim) + jnp.sqrt(2 * (log_inv_delta + math.log(sizes)))) / jnp.sqrt(share * count)
    return jnp.where(share > 0, norm.pdf(norm.ppf(share)) / share + noise, jnp.inf)
