"""`robust_mean`: the mean of rows among which a minority may be anything.

A filter weighs the rows (`filter.py`), and the estimate is their weighted mean. Derivatives hold the filter's decisions
fixed. The radius and the covariance are worked out afterwards, so that `jit` drops them if they are not read.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxld._core.arguments import check_eps, check_sigma
from jaxld._core.keys import own_key
from jaxld._core.linalg import HUGE, dot, safe_divide, safe_sqrt, squared_norm
from jaxld._core.new_rows import for_each_row, rows_like
from jaxld._core.padding import crop, pad_table
from jaxld._core.result import Result, Status, column_names, first_problem, warn_unless_ok, with_fields
from jaxld._core.rows import Rows, flatten, read_rows, require_float32_resolves
from jaxld._core.sample import FEWEST_INLIERS, NEARLY_ALL, too_many_incomplete
from jaxld._core.shapes import Shapes, column_deviations
from jaxld._core.sharding import on_any_mesh
from jaxld._core.stage import is_traced, stage
from jaxld._core.stats import effective_count, gaussian_edge, population_spread
from jaxld.mean.covariance import principal_components, shrunk_covariance
from jaxld.mean.filter import filter_rows
from jaxld.mean.radius import mean_radius, sigma_bound


class RobustMean(Result):
    """The result of `robust_mean`.

    Attributes:
        mean: the estimate, shaped like one row.
        sigma: the bound on the inliers' spread, as given or as estimated.
        radius: the true mean is within this distance of `mean` with probability 0.999, if the inliers are
            Gaussian and `sigma` is right.
        row_weights: each row's share in `mean`: zero for a rejected row, and reduced for a doubtful one.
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
    limit = jax.lax.stop_gradient(HUGE * (sigma if shapes is None else shapes.units))  # whitening must not overflow
    y = jnp.where(finite[:, None], jnp.clip(x - mean, -limit, limit), 0)
    y = y / sigma if shapes is None else shapes.take(0).whiten(y)
    return jnp.where(finite, safe_sqrt(squared_norm(jnp.clip(y, -HUGE, HUGE))), jnp.inf)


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
    result = _estimate(pad_table(rows), eps, sigma, own_key(key))
    result = layout.label(_without_padding(result, *rows.x.shape), "mean")
    warn_unless_ok(result, rows.x, layout.columns)
    return result


def _without_padding(result: RobustMean, count: int, dim: int) -> RobustMean:
    if (shapes := result.shapes) is not None:
        rank = min(count, dim)
        basis, axes = crop(crop(shapes.basis, dim), rank, 0), crop(crop(shapes.axes, rank), rank, 1)
        shapes = dataclasses.replace(shapes, units=crop(shapes.units, dim), basis=basis, axes=axes)
    return with_fields(result, mean=crop(result.mean, dim), row_weights=crop(result.row_weights, count), shapes=shapes)


@stage()
def _estimate(rows: Rows, eps: ArrayLike, sigma: ArrayLike | None, key: PRNGKeyArray) -> RobustMean:
    dim = jnp.asarray(rows.dim)
    weight = jnp.ones(len(rows.x)) if rows.weight is None else rows.weight
    fixed_x, fixed_weight, sigma = jax.lax.stop_gradient((rows.x, weight, sigma))
    usable = jnp.isfinite(fixed_x).all(1) & (fixed_weight > 0)
    problems = _input_problems(fixed_x, fixed_weight, eps, sigma, dim)

    # Unusable rows count towards eps, and the filter is given what is left of it.
    given = safe_divide(jnp.where(usable, fixed_weight, 0), fixed_weight.sum())
    usable_share = given.sum()
    shares = safe_divide(given, usable_share)
    eps_left = jnp.maximum(1 - safe_divide(jnp.asarray(1 - eps), usable_share), 0)
    filtered = filter_rows(jnp.where(usable[:, None], fixed_x, 0), shares, eps_left, sigma, dim, key)

    fractions = filtered.fractions
    kept = jnp.where(fractions > 0, weight, 0) * fractions
    row_weights = safe_divide(kept, kept.sum())
    # Offsets from the medians keep their precision, whatever the rows' own magnitude.
    offsets = jnp.where(fractions[:, None] > 0, rows.x - filtered.medians, 0) / filtered.units
    shift = dot(row_weights, offsets)
    mean = filtered.medians + shift * filtered.units

    # The radius is Euclidean, so from here on all the columns have one unit.
    unit = filtered.units.max()
    centred = (offsets - shift) * (filtered.units / unit)
    total_variance = dot(row_weights, squared_norm(centred))
    fixed_mean, fixed_shares = jax.lax.stop_gradient((mean, row_weights))
    variance = principal_components(jax.lax.stop_gradient(centred), fixed_shares)[0][0]
    count = jnp.maximum(effective_count(fixed_shares), 1)
    if sigma is None:
        estimate = population_spread(variance, jax.lax.stop_gradient(total_variance) / dim, dim / count)
        bound, too_wide = sigma_bound(estimate, count), False
        reported = unit * estimate * _relative_change(safe_sqrt(total_variance))
        shapes = shrunk_covariance(jax.lax.stop_gradient(offsets - shift), fixed_shares, filtered.units, dim)
    else:
        bound, reported, shapes = sigma / unit, jnp.asarray(sigma, float), None
        too_wide = ~(variance <= (2 * bound * gaussian_edge(dim, count)) ** 2)

    distances = safe_sqrt(
        squared_norm(jnp.clip(jnp.where(usable[:, None], fixed_x - fixed_mean, 0) / unit, -HUGE, HUGE))
    )
    radius = unit * mean_radius(distances, given, given * fractions, variance, eps, bound, dim)
    radius += 4 * jnp.finfo(mean.dtype).eps * jnp.sqrt(dim) * jnp.abs(fixed_mean).max()  # the mean's rounding
    unbounded = problems[Status.BAD_ARGUMENT] | problems[Status.TOO_FEW_ROWS] | jnp.isnan(radius)
    code = first_problem(problems | {Status.TOO_MUCH_JUNK: filtered.too_much_junk | too_wide})
    return RobustMean(mean, reported, jnp.where(unbounded, jnp.inf, radius), row_weights, code, shapes)


def _input_problems(
    x: Float[Array, "rows dim"], weight: Float[Array, " rows"], eps: ArrayLike, sigma: ArrayLike | None, dim: ArrayLike
) -> dict[Status, Bool[Array, ""]]:
    """What is wrong before any row is filtered. Traced arguments can only be checked here."""
    is_valid = jnp.all((weight >= 0) & jnp.isfinite(weight)) & (weight.max() > 0)
    if sigma is not None:
        is_valid &= jnp.isfinite(sigma) & jnp.greater(sigma, 0)
    shares = safe_divide(weight, weight.sum())
    complete = jnp.where(jnp.isfinite(x).all(1), shares, 0)
    return {
        Status.BAD_ARGUMENT: ~is_valid,
        Status.MISSING_VALUES: (complete.sum() < NEARLY_ALL * (1 - eps)) | too_many_incomplete(x, shares, dim),
        Status.TOO_FEW_ROWS: (jnp.sum(complete > 0) * (1 - eps) < FEWEST_INLIERS) & (sigma is None),
    }


def _relative_change(value: Float[Array, ""]) -> Float[Array, ""]:
    """1, with the derivative of the logarithm of `value`."""
    return jnp.where(value > 0, safe_divide(value, jax.lax.stop_gradient(value)), 1)
