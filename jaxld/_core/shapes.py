"""The shapes of fitted Gaussians, and scoring new rows against them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import map_rows
from jaxld._core.linalg import HUGE, dot, factorise, safe_sqrt, squared_norm
from jaxld._core.padding import crop
from jaxld._core.stage import with_standard_promotion

PREFIX = "shape_"  # of the fields' names in a saved result
ROUNDING = 0.01  # of a squared distance: what may seem to lie across a basis that spans the rows


class Shapes(eqx.Module):
    """Covariances; a mixture's have a mean variance of 1. In `units`, they are full along `basis` and round across it.

    Attributes:
        units: one for each column.
        basis: rows that are orthonormal, or zero.
        axes: each one's principal axes in the basis, as rows as long as its standard deviations.
        residuals: each one's variance across the basis.
        residual_dim, residual_weight: when rows are labelled, the residual counts as so many dimensions, and its
            squared length is multiplied by so much. Measured columns are far from independent.
    """

    units: Float[Array, " dim"]
    basis: Float[Array, "rank dim"]
    axes: Float[Array, "k rank rank"]
    residuals: Float[Array, " k"]
    residual_dim: Float[Array, ""]
    residual_weight: Float[Array, ""]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Shapes":
        return cls(**{name.removeprefix(PREFIX): jnp.asarray(value, float) for name, value in arrays.items()})

    def to_arrays(self) -> dict[str, Array]:
        return {PREFIX + field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def rank(self) -> Float[Array, ""]:
        return jnp.round(squared_norm(self.basis).sum())

    def take(self, index: Any) -> "Shapes":
        return dataclasses.replace(self, axes=self.axes[index], residuals=self.residuals[index])

    def cropped(self, dim: int) -> "Shapes":
        """Without the columns past `dim`, which were padding. Any axes that lay in those came last."""
        rank = min(len(self.basis), dim)
        basis, axes = crop(crop(self.basis, dim), rank, axis=0), crop(crop(self.axes, rank), rank, axis=-2)
        return dataclasses.replace(self, units=crop(self.units, dim), basis=basis, axes=axes)

    def with_sphere(self, dim: ArrayLike) -> "Shapes":
        """Followed by one that is round in these units, with a mean variance of 1 over `dim` columns."""
        variance = dim / squared_norm(self.units)
        axes = jnp.concatenate([self.axes, jnp.sqrt(variance) * jnp.eye(len(self.basis))[None]])
        return dataclasses.replace(self, axes=axes, residuals=jnp.append(self.residuals, variance))

    def normalised(self, dim: ArrayLike) -> tuple["Shapes", Float[Array, " k"]]:
        """Scaled to a mean variance of 1 over `dim` columns, of which those that it lacks are round; and by what."""
        scaled = self.basis * self.units
        gram = dot(scaled, scaled.T)
        across = jnp.maximum(squared_norm(self.units) - jnp.trace(gram), 0) + jnp.maximum(dim - len(self.units), 0)
        sigmas = safe_sqrt((jnp.sum(dot(self.axes, gram) * self.axes, axis=(1, 2)) + self.residuals * across) / dim)
        return dataclasses.replace(
            self, axes=self.axes / sigmas[:, None, None], residuals=self.residuals / sigmas**2
        ), sigmas

    def as_densities(self) -> "Shapes":
        """With the residual counted in full, as a Gaussian's density does."""
        across = jnp.where(self.residual_dim > 0, len(self.units) - self.rank, 0)
        return dataclasses.replace(self, residual_dim=across, residual_weight=jnp.ones(()))

    def log_volumes(self, sigmas: Float[Array, " k"]) -> Float[Array, " k"]:
        """Minus the log densities at the centres."""
        logs = jnp.log(squared_norm(self.axes))  # axes that the basis lacks are the shortest
        along = logs.sum(-1) - (len(self.basis) - self.rank) * logs.min(-1, initial=100)
        sizes = (self.rank + self.residual_dim) * (jnp.log(sigmas) + jnp.log(2 * jnp.pi) / 2)
        return (along + self.residual_dim * jnp.log(self.residuals)) / 2 + sizes + jnp.log(self.units).sum()

    def distances(
        self, squares: Float[Array, "*k rows"], along: Float[Array, "*k rows rank"]
    ) -> Float[Array, "*k rows"]:
        """Squared Mahalanobis distances, from offsets in `units`: their squared lengths, and their coordinates."""
        across = jnp.maximum(squares * jnp.where(self.residual_dim > 0, 1, 1 - ROUNDING) - squared_norm(along), 0)
        whitened = dot(along, (self.axes / squared_norm(self.axes)[..., None]).mT)
        return squared_norm(whitened) + across * (self.residual_weight / self.residuals)[..., None]

    def colour(self, noise: Float[Array, "rows dim"], label: Int[Array, " rows"]) -> Float[Array, "rows dim"]:
        """Standard normal rows, each given the shape `label`."""
        along, deviations = dot(noise, self.basis.T), jnp.sqrt(self.residuals)[label, None]
        stretched = dot(along[:, None], self.axes[label])[:, 0] - deviations * along
        return (deviations * noise + dot(stretched, self.basis)) * self.units

    def whiten(self, y: Float[Array, "rows dim"]) -> Float[Array, "rows dim"]:
        """The inverse of `colour`, for a single shape."""
        along = dot(y := y / self.units[None], self.basis.T)
        across = jnp.where(self.rank < len(self.units), y - dot(along, self.basis), 0) / jnp.sqrt(self.residuals)
        return across + dot(dot(along, (self.axes / squared_norm(self.axes)[:, None]).T), self.basis)

    def deviations(self) -> Float[np.ndarray, "k dim"]:
        """Each column's standard deviation. This runs in NumPy, which keeps the precision of a saved result."""
        units, basis, axes, residuals = map(np.asarray, (self.units, self.basis, self.axes, self.residuals))
        across = np.maximum(1 - np.sum(basis**2, axis=0), 0)
        return units * np.sqrt(np.sum((axes @ basis) ** 2, axis=1) + np.outer(residuals, across))

    def widest(self) -> Float[Array, ""]:
        """An upper bound on a single shape's standard deviation in any direction."""
        across = jnp.where(self.rank < len(self.units), self.residuals, 0)
        along = dot(self.axes, self.basis)
        by_units = self.units.max() * jnp.sqrt(jnp.maximum(squared_norm(along).max(initial=0), across))
        return jnp.minimum(by_units, len(self.units) ** 0.5)  # the variances sum to the dimension

    @with_standard_promotion
    def matrices(self, view: Float[ArrayLike, "size dim"] | None = None) -> Float[Array, "k size size"]:
        """The covariances, or those of the rows' products with `view`."""
        scaled = jnp.diag(self.units) if view is None else jnp.multiply(view, self.units)
        seen = dot(self.basis, scaled.T)
        axes, across = dot(self.axes, seen), dot(scaled, scaled.T) - dot(seen.T, seen)
        return dot(axes.mT, axes) + self.residuals[:, None, None] * across


def column_deviations(sigmas: ArrayLike, shapes: Shapes | None) -> Float[np.ndarray, "k #dim"]:
    """Each Gaussian's standard deviation in each column."""
    return np.reshape(np.asarray(sigmas, float), (-1, 1)) * (1 if shapes is None else shapes.deviations())


def chi_square_cutoff(dim: ArrayLike, deviations: float = 5) -> Array:
    """The chi-square quantile that matches so many normal `deviations`, but at least 1.5 times its mean."""
    skew = jnp.divide(2, jnp.multiply(9, dim))  # Wilson and Hilferty
    return jnp.multiply(dim, jnp.maximum((1 - skew + deviations * jnp.sqrt(skew)) ** 3, 1.5))


def score_rows(
    means: Float[Array, "k dim"],
    sigmas: Float[Array, " k"],
    thresholds: Float[Array, " k"],
    shapes: Shapes | None,
    x: Float[Array, "rows dim"],
    *,
    gaps: bool = False,
) -> tuple[Float[Array, "k rows"], Bool[Array, "k rows"]]:
    """`score_one` for each Gaussian; minus infinity for a row with infinity or NaN. With `gaps`, half may be NaN."""
    usable = ~jnp.isinf(x).any(1) & (jnp.isnan(x).sum(1) <= (x.shape[1] // 2 if gaps else 0))
    x = jnp.where(usable[:, None], x, 0)

    def for_one(k: Array) -> tuple[Array, Array]:
        return score_one(means[k], sigmas[k], thresholds[k], shapes and shapes.take(k), x, gaps=gaps)

    if not len(means):
        return jnp.zeros((0, len(x))), jnp.zeros((0, len(x)), bool)
    densities, within = jax.lax.map(jax.checkpoint(for_one), jnp.arange(len(means)))
    return jnp.where(usable, densities, -jnp.inf), usable & within


def score_one(
    mean: Float[Array, " dim"],
    sigma: Float[Array, ""],
    threshold: Float[Array, ""],
    shape: Shapes | None,
    x: Float[Array, "rows dim"],
    *,
    gaps: bool,
) -> tuple[Float[Array, " rows"], Bool[Array, " rows"]]:
    """Each row's log density, and whether it is within the threshold. With `gaps`, NaN values are integrated out."""
    missing = jnp.isnan(x) & gaps
    # Direct differences keep their precision at any offset. The clip keeps squares and derivatives finite.
    limit = jax.lax.stop_gradient(HUGE * sigma)
    y = jnp.clip(jnp.where(missing, mean, x) - mean, -limit, limit) / sigma
    per_value = jnp.log(sigma) + jnp.log(2 * jnp.pi) / 2
    if shape is None:
        squares, volume = squared_norm(y), per_value * jnp.sum(~missing, axis=1)
    else:
        y, volume = jnp.clip(y / shape.units, -HUGE, HUGE), shape.log_volumes(sigma)
        if gaps:
            # The distance is least at the expected values, so its derivative does not depend on theirs.
            fixed = jax.lax.stop_gradient((shape, y))
            nothing = jnp.zeros_like(y), jnp.zeros(len(y)), jnp.zeros(len(y))
            expected, lost, absent = jax.lax.cond(missing.any(), lambda: _marginal(*fixed, missing), lambda: nothing)
            y, volume = y + expected, volume - lost - absent * per_value
        squares = shape.distances(squared_norm(y), dot(y, shape.basis.T))
    return -squares / 2 - volume, squares <= (threshold / sigma) ** 2


def _marginal(
    shape: Shapes, y: Float[Array, "rows dim"], missing: Bool[Array, "rows dim"]
) -> tuple[Float[Array, "rows dim"], Float[Array, " rows"], Float[Array, " rows"]]:
    """The missing values' expectations; the log volume that they take away; and how many dimensions they count as.

    The covariance is r (I + B' E B), for the basis B and the residual r. Its block for the values that are seen has the
    same form, so by Woodbury's identity each row needs only one solve of the basis's size.
    """
    basis, residual = shape.basis, shape.residuals / shape.residual_weight
    excess = dot(shape.axes.T, shape.axes) / residual - jnp.eye(len(basis))
    solve = jax.vmap(lambda row, absent: factorise(_solve_if_incomplete, (basis, excess, row, absent)), out_axes=-1)
    workspace = basis.size + 4 * excess.size  # numbers for each row
    if len(basis):
        coordinates, log_determinant = map_rows(solve, y, missing, width=workspace)
    else:  # a saved fit's shapes may be round
        coordinates, log_determinant = jnp.zeros((0, len(y))), jnp.zeros(len(y))

    logs = jnp.log(squared_norm(shape.axes) / residual)  # axes that the basis lacks are the shortest
    complete = logs.sum() - (len(basis) - shape.rank) * logs.min(initial=100)
    along = dot(missing.astype(float), squared_norm(basis.T))  # the values' share of the basis; the rest is across it
    across = (missing.sum(1) - along) * shape.residual_weight
    lost = (complete - log_determinant + along * jnp.log(residual) + across * jnp.log(shape.residuals)) / 2
    lost += dot(missing.astype(float), jnp.log(shape.units))
    return jnp.where(missing, dot(coordinates.T, basis), 0), jnp.where(missing.any(1), lost, 0), along + across


def _solve_if_incomplete(problem: tuple[Array, Array, Array, Array]) -> tuple[Array, Array]:
    """One row's expected coordinates in the basis, and the log determinant of I + E B B' over its known values."""
    basis, excess, row, absent = problem

    def solve() -> tuple[Array, Array]:
        factors = jax.scipy.linalg.lu_factor(jnp.eye(len(basis)) + dot(excess, dot(basis * ~absent, basis.T)))
        coordinates = jax.scipy.linalg.lu_solve(factors, dot(excess, dot(basis, row)))
        return coordinates, jnp.log(jnp.abs(jnp.diag(factors[0]))).sum()

    return jax.lax.cond(absent.any(), solve, lambda: (jnp.zeros(len(basis)), jnp.zeros(())))
