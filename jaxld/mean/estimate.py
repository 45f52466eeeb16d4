"""`robust_mean`: the filter's mean, with a radius."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from jaxld._core.arguments import check_eps, check_sigma
from jaxld._core.blocks import sum_rows
from jaxld._core.keys import own_key
from jaxld._core.linalg import HUGE, divide, dot, root, rounding, squared_norm
from jaxld._core.new_rows import for_each_row, rows_like
from jaxld._core.result import Result, Status, column_names, first_problem, warn_unless_ok
from jaxld._core.rows import Rows, flatten, read_rows, require_float32_resolves
from jaxld._core.sample import FEWEST_INLIERS, Sample, take_sample
from jaxld._core.shapes import Shapes, column_deviations
from jaxld._core.sharding import on_any_mesh
from jaxld._core.stage import is_traced, stage
from jaxld._core.stats import (
    average,
    effective_count,
    gaussian_edge,
    population_spread,
    principal_axes,
    quantile,
    squares_from,
)
from jaxld.mean.filter import Filtered, spectral_filter
from jaxld.mean.shape import filter_any_shape
from jaxld.mean.start import first_guess
from jaxld.multifilter import Subset, Tails, certificate, spectral_check


class RobustMean(Result):
    """The result of `robust_mean`.

    Attributes:
        mean: the estimate, shaped like one row.
        sigma: the bound on the inliers' spread, as given or as estimated.
        radius: the true mean is within this distance of `mean` with probability 0.999, if `sigma` is right.
        row_weights: each row's share in `mean`; zero for rejected rows.
        shapes: the kept rows' covariance, in the compact form of `Mixture`; None if `sigma` was given.
        columns: the labels of the data frame that was fitted, by which later frames are read.
    """

    mean: PyTree[Float[Array, "..."]]
    sigma: Float[Array, ""]
    radius: Float[Array, ""]
    row_weights: Float[Array, " rows"]
    code: Int[Array, ""]
    shapes: Shapes | None = eqx.field(repr=False)
    columns: tuple[str, ...] = column_names()

    def __init__(
        self,
        mean: PyTree,
        sigma: Array,
        radius: Array,
        row_weights: Array,
        code: Array,
        shapes: Shapes | None = None,
        columns: Any = (),
        **saved_shapes: ArrayLike,
    ) -> None:
        self.mean, self.sigma, self.radius, self.row_weights, self.code = mean, sigma, radius, row_weights, code
        self.shapes, self.columns = Shapes.from_arrays(saved_shapes) if saved_shapes else shapes, columns

    def distances(self, x: Any) -> Float[Array, " rows"]:
        """Each row's Mahalanobis distance from `mean`, in the shape that the fit used. Infinite for an unusable row."""
        means = jax.tree.map(lambda leaf: (leaf if is_traced(leaf) else np.asarray(leaf))[None], self.mean)
        require_float32_resolves(means, lambda: column_deviations(1 if self.shapes else self.sigma, self.shapes))
        model = flatten(means)[0], self.sigma, self.shapes
        return for_each_row(_distances, model, rows_like(x, means, self.columns))

    def covariance(self) -> Float[Array, "dim dim"]:
        """That shape as a matrix, over a row's leaves side by side. If `sigma` was given, it is a sphere."""
        dim = sum(leaf.size for leaf in jax.tree.leaves(self.mean))
        return self.sigma**2 * jnp.eye(dim) if self.shapes is None else self.shapes.matrices()[0]


def _distances(model: tuple[Array, Array, Shapes | None], x: Float[Array, "rows dim"]) -> Float[Array, " rows"]:
    (mean, sigma, shapes), finite = model, jnp.isfinite(x).all(1)
    y = jnp.where(finite[:, None], x - mean, 0)
    y = y / sigma if shapes is None else shapes.take(0).whiten(y)
    return jnp.where(finite, root(squared_norm(jnp.clip(y, -HUGE, HUGE))), jnp.inf)


@on_any_mesh
def robust_mean(
    x: Any, eps: float, *, key: PRNGKeyArray, sigma: ArrayLike | None = None, sample_weight: Any = None
) -> RobustMean:
    """The mean of rows among which a minority may be anything.

    Args:
        x: rows, as an array of shape (rows, dim) or (rows,), or a pytree of arrays with a common leading axis.
        eps: an upper bound on the share of junk, below 0.5. Rows with NaN or infinity count towards it.
        key: a JAX random key.
        sigma: an upper bound on the inliers' standard deviation in any direction. If left out, their shape is learned,
            in whatever units the columns have.
        sample_weight: relative weights of the rows; zero means absent.
    """
    eps, sigma = check_eps(eps), check_sigma(sigma)
    rows, layout = read_rows(x, sample_weight, 1 - eps)
    result = layout.label(_estimate(rows, eps, sigma, own_key(key)), "mean")
    warn_unless_ok(result, rows.x, layout.columns)
    return result


@stage()
def _estimate(rows: Rows, eps: ArrayLike, sigma: ArrayLike | None, key: PRNGKeyArray) -> RobustMean:
    start_key, filter_key, check_key, key = jax.random.split(key, 4)
    sample = take_sample(rows, 1 - eps, sigma, len(rows.x), key, padded=False)
    frame = sample.frame
    shapes = None
    if sample.sigma is None:
        own = frame.clean(jax.lax.stop_gradient(rows.x), None)[0]
        keep, shapes = filter_any_shape(own, sample.weight, 1 / frame.unit, eps, filter_key)
        filtered = _measured(sample, jnp.where(keep, sample.weight, 0), start_key)
        shapes = dataclasses.replace(shapes, units=shapes.units * frame.unit)
    else:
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
    too_few = sigma is None and (1 - eps) * effective_count(sample.weight) < FEWEST_INLIERS
    problems = frame.problems | {Status.TOO_FEW_ROWS: too_few, Status.TOO_MUCH_JUNK: ~fits | filtered.cutting}
    radius = jnp.where(frame.searchable & ~jnp.asarray(too_few), radius, jnp.inf)
    return RobustMean(
        mean=mean * frame.unit,
        sigma=spread * frame.unit if sigma is None else jax.lax.stop_gradient(jnp.asarray(sigma, float)),
        radius=radius * frame.unit,
        row_weights=shares,
        code=first_problem(problems),
        shapes=shapes,
    )


def _measured(sample: Sample, weight: Float[Array, " rows"], key: PRNGKeyArray) -> Filtered:
    """The centre of the rows that were kept, and the largest spread of the population behind them."""
    shares, centre, dim = divide(weight, weight.sum()), average(sample.x, weight), sample.frame.dim
    bulk = jnp.sum(shares * squares_from(sample.x, centre)) / dim
    top = principal_axes(sample.x, shares, centre, 1, key)[1][0]
    sigma = population_spread(top, bulk, dim / jnp.maximum(effective_count(weight), 1))
    return Filtered(weight, centre, sigma, jnp.asarray(False), jnp.zeros((), int))


def _certify(sample: Sample, filtered: Filtered, eps: ArrayLike, key: PRNGKeyArray) -> tuple[Array, Array]:
    """The radius, which charges every removed row as an inlier unless it cannot be one; and whether the model fits."""
    tails = Tails.of(sample.weight, 1 - eps, sample.frame.dim)
    blur = rounding(filtered.centre)
    sigma = jnp.maximum(filtered.sigma, blur / sample.frame.dim**0.5 + 1e-15)
    # More than the junk's weight lies within `typical`, so some inlier does, and all are within a diameter of it.
    distance = root(squares_from(sample.x, filtered.centre))
    typical = quantile(distance, sample.weight, sample.weight.sum() - 0.99 * tails.mass)
    doubtful = (filtered.weight == 0) & (distance <= typical + 2 * sigma * tails.radius)
    kept = 1 - jnp.sum(jnp.where(doubtful, sample.weight, 0)) / tails.mass
    subset = Subset.of(sample.x, filtered.weight, sigma, kept, tails)
    spectrum = spectral_check(subset, 1, key)
    fits = (sample.weight.sum() >= tails.mass) & (kept > 0)
    if sample.sigma is None:  # rows of any shape fit, but a cut takes a few of them along with the junk
        fits &= 1 - filtered.weight.sum() <= 1.25 * eps + 0.02 + jax.lax.rsqrt(effective_count(sample.weight))
    else:
        fits &= spectrum.bounds[0] <= (2 * gaussian_edge(sample.frame.dim, tails.count)) ** 2
    return certificate(subset, spectrum, 1) * sigma + blur, fits
