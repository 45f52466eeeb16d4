"""`robust_mean`: the filter's mean, with a radius."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxld._core.arguments import check_eps, check_sigma
from jaxld._core.blocks import sum_rows
from jaxld._core.linalg import divide, dot, root, squared_norm
from jaxld._core.result import Result, Status, first_problem, warn_unless_ok
from jaxld._core.rows import Rows, read_rows
from jaxld._core.sample import Sample, take_sample
from jaxld._core.sharding import with_automatic_axes
from jaxld._core.stage import stage
from jaxld._core.stats import gaussian_edge, quantile, squares_from
from jaxld.mean.filter import Filtered, spectral_filter
from jaxld.mean.start import first_guess
from jaxld.multifilter import Subset, Tails, certificate, spectral_check


class RobustMean(Result):
    """The result of `robust_mean`.

    Attributes:
        mean: the estimate, shaped like one row.
        sigma: the bound on the inliers' spread, as given or as estimated.
        radius: the true mean is within this distance of `mean` with probability 0.999, if `sigma` is right.
        row_weights: each row's share in `mean`; zero for rejected rows.
    """

    mean: PyTree[Float[Array, "..."]]
    sigma: Float[Array, ""]
    radius: Float[Array, ""]
    row_weights: Float[Array, " rows"]
    code: Int[Array, ""]


@with_automatic_axes
def robust_mean(
    x: Any, eps: float, *, key: PRNGKeyArray, sigma: ArrayLike | None = None, sample_weight: Any = None
) -> RobustMean:
    """The mean of Gaussian rows among which a minority may be anything.

    Args:
        x: rows, as an array of shape (rows, dim) or (rows,), or a pytree of arrays with a common leading axis.
        eps: an upper bound on the share of junk, below 0.5. Rows with NaN or infinity count towards it.
        key: a JAX random key.
        sigma: an upper bound on the inliers' standard deviation in any direction. Estimated if left out.
        sample_weight: relative weights of the rows; zero means absent.
    """
    eps, sigma = check_eps(eps), check_sigma(sigma)
    rows = read_rows(x, sample_weight, 1 - eps)
    result = _estimate(rows, eps, sigma, key)
    warn_unless_ok(result, rows.x, rows.layout.columns)
    return result


@stage()
def _estimate(rows: Rows, eps: ArrayLike, sigma: ArrayLike | None, key: PRNGKeyArray) -> RobustMean:
    start_key, filter_key, check_key = jax.random.split(key, 3)
    sample = take_sample(rows, 1 - eps, sigma, len(rows.x), key, padded=False)
    frame = sample.frame
    # A cut takes more junk than inliers, so twice the junk is enough; but most of the inliers must stay.
    budget = jnp.maximum(sample.weight.sum() - jnp.maximum(1 - 2 * eps, 0.75 * (1 - eps)), 0)
    centre, suspect = first_guess(sample.x, sample.weight, eps, start_key)
    filtered = spectral_filter(
        sample.x, sample.weight, centre, budget, sample.sigma, frame.dim, filter_key, suspect=suspect
    )
    radius, fits = _certify(sample, filtered, eps, check_key)

    x, weight = frame.clean(rows.x, rows.weight)
    weight = jnp.where(filtered.weight > 0, weight, 0)
    shares, pivot = divide(weight, weight.sum()), frame.lift(filtered.centre)
    mean = pivot + sum_rows(lambda shares, x: dot(shares, x - pivot), shares, x)
    spread = filtered.sigma
    if sigma is None:  # its derivative is that of the rows' overall spread, which it is a multiple of
        overall = root(jnp.sum(shares * squared_norm(x - mean)))
        spread *= jnp.where(overall > 0, divide(overall, jax.lax.stop_gradient(overall)), 1)
    problems = frame.problems | {Status.TOO_MUCH_JUNK: ~fits | filtered.cutting}
    return RobustMean(
        mean=rows.layout.restore(mean * frame.unit),
        sigma=spread * frame.unit if sigma is None else jax.lax.stop_gradient(jnp.asarray(sigma, float)),
        radius=radius * frame.unit,
        row_weights=shares,
        code=first_problem(problems),
    )


def _certify(sample: Sample, filtered: Filtered, eps: ArrayLike, key: PRNGKeyArray) -> tuple[Array, Array]:
    """The radius, which charges every removed row as an inlier unless it cannot be one; and whether the model fits."""
    tails = Tails.of(sample.weight, 1 - eps, sample.frame.dim)
    rounding = 4 * jnp.finfo(sample.x.dtype).eps * root(squared_norm(filtered.centre))
    sigma = jnp.maximum(filtered.sigma, rounding / sample.frame.dim**0.5 + 1e-15)
    # More than the junk's weight lies within `typical`, so some inlier does, and all are within a diameter of it.
    distance = root(squares_from(sample.x, filtered.centre))
    typical = quantile(distance, sample.weight, sample.weight.sum() - 0.99 * tails.mass)
    doubtful = (filtered.weight == 0) & (distance <= typical + 2 * sigma * tails.radius)
    kept = 1 - jnp.sum(jnp.where(doubtful, sample.weight, 0)) / tails.mass
    subset = Subset.of(sample.x, filtered.weight, sigma, kept, tails)
    spectrum = spectral_check(subset, 1, key)
    edge = gaussian_edge(sample.frame.dim, tails.count)
    fits = (sample.weight.sum() >= tails.mass) & (spectrum.bounds[0] <= (2 * edge) ** 2) & (kept > 0)
    return certificate(subset, spectrum, 1) * sigma + rounding, fits
