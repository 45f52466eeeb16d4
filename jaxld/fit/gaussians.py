"""Cells as the Gaussians that label rows, and that the caller gets."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import Anchored, divide, dot, root, squared_distances, squared_norm
from jaxld._core.shapes import Shapes, gate
from jaxld._core.stage import stage
from jaxld.fit.batch import Batch
from jaxld.fit.cells import TAILS, Cells
from jaxld.fit.space import FLAT, Space
from jaxld.fit.state import Fit

CORE = 2.5  # deviations of the squared distance; the background takes no row within them
CONSTANT = 1e-3  # the unit of a constant column beside the others', so that a row which differs there is junk


class Gaussians(NamedTuple):
    """In working coordinates. Covariances are `sigmas` squared times `shapes`, and free slots have zero mass."""

    centres: Float[Array, "slots dim"]
    mass: Float[Array, " slots"]
    sigmas: Float[Array, " slots"]
    thresholds: Float[Array, " slots"]
    parent: Int[Array, " slots"]  # the first of the groups that no valley parts it from
    shapes: Shapes
    label: Int[Array, " batch"]  # past the last slot for junk

    def scores(self, x: Float[Array, "rows dim"]) -> Float[Array, "slots rows"]:
        """Log densities times masses, up to a constant; minus infinity beyond a threshold."""
        shapes, live = self.shapes, self.mass > 0
        centres, y = self.centres / shapes.units, x / shapes.units
        variances = jnp.maximum(shapes.residuals, squared_norm(shapes.axes).max(1, initial=0)) * self.sigmas**2
        squares = squared_distances(centres, Anchored.at(centres[0], y), jnp.where(live, 256 * variances, jnp.inf))

        def in_shape() -> Array:
            return shapes.distances(squares, dot(y, shapes.basis.T) - dot(centres, shapes.basis.T)[:, None])

        squares = jax.lax.cond(shapes.rank > 0, in_shape, lambda: squares / shapes.residuals[:, None])
        heights = jnp.log(self.mass) - shapes.log_volumes(self.sigmas)
        scores = heights[:, None] - squares / (2 * self.sigmas[:, None] ** 2)
        return jnp.where(live[:, None] & (squares <= self.thresholds[:, None] ** 2), scores, -jnp.inf)


@stage("width", "dim")
def gaussians_of(batch: Batch, space: Space, fit: Fit, parent: Int[Array, " slots"], width: int, dim: int) -> Gaussians:
    """The first `width` cells. `dim` is the number of the caller's columns."""
    cells, has_residual = jax.tree.map(lambda table: table[:width], fit.cells), space.residual_dim > 0
    across = jnp.maximum(batch.dim + dim - len(space.units) - space.rank, 1)  # the residual's true dimension
    counted = jnp.where(space.rank > 0, space.residual_dim, across)  # a sphere's residual is all there is
    axes = cells.axes.mT * jnp.sqrt(cells.variances)[..., None]
    shapes, sigmas = Shapes(
        units=jnp.where(batch.varies | ~batch.varies.any(), space.units, CONSTANT),
        basis=space.basis,
        axes=jnp.where(cells.counts[:, None, None] > 0, axes, jnp.eye(len(space.basis))),
        residuals=jnp.where(has_residual, cells.residual / across, 10 * FLAT * cells.variances.max(1, initial=0)),
        residual_dim=counted,
        residual_weight=jnp.where(has_residual, counted / across, 1),
    ).normalised(dim)
    thresholds = root(_reach(batch, space, fit, cells) * (space.rank + counted) / space.dim) * sigmas
    return Gaussians(
        cells.centres * space.units + batch.constant, cells.mass, sigmas, thresholds, parent[:width], shapes, fit.label
    )


def _reach(batch: Batch, space: Space, fit: Fit, cells: Cells) -> Float[Array, " slots"]:
    """The squared Mahalanobis distance that holds a cell's rows, or at which the background takes over."""
    lacking = len(space.basis) - space.rank
    volume = jnp.log(cells.variances).sum(1) - lacking * jnp.log(cells.variances.min(1, initial=1e30))
    volume += space.residual_dim * jnp.log(cells.residual / jnp.maximum(space.residual_dim, 1))
    terms = batch.evidence * fit.junk(space), batch.evidence
    junk = divide(*(sum_by_label(term, fit.label, len(cells.counts)) for term in terms))
    lead = jnp.log(cells.counts) - (volume + space.dim * math.log(2 * math.pi)) / 2 - junk
    freedom = jnp.minimum(TAILS * jnp.maximum(space.dim, 2), space.dim * cells.counts)
    crossing = freedom * jnp.expm1(2 * lead / (freedom + space.dim))
    return jnp.clip(crossing, gate(space.dim, CORE), jnp.maximum(cells.reach**2, gate(space.dim)))
