"""The coordinates in which cells are fitted: the columns' units, a subspace for shapes, and the background."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import Anchored, divide, dot, normalise, squared_norm
from jaxld._core.stats import principal_axes
from jaxld.fit.background import log_densities
from jaxld.fit.batch import Batch

RANK = 24  # a shape needs more rows than dimensions, and a cell has a few dozen
WARM = 1.5  # the least temperature of cells with shapes
LOOSE = 6  # measured cells touch as if they had so many dimensions, however many they have
FLAT = 1e-5  # of the largest variance; less is rounding


class Space(eqx.Module):
    """A cell has a full covariance along `basis`, and is round in the residual, which counts as `residual_dim`."""

    units: Float[Array, " dim"]
    rows: Anchored
    basis: Float[Array, "rank dim"]  # rows are orthonormal or zero
    along: Float[Array, "rows rank"]  # from the pivot
    residual_dim: Float[Array, ""]
    background: Float[Array, "2 rows"]  # log densities

    @classmethod
    def round(cls, batch: Batch, units: Float[Array, " dim"]) -> "Space":
        """For spheres."""
        rows, (count, dim) = Anchored.at(batch.median / units, batch.x / units), batch.x.shape
        basis, along = jnp.zeros((0, dim)), jnp.zeros((count, 0))
        return cls(units, rows, basis, along, batch.dim, log_densities(batch, rows, batch.dim))

    @property
    def rank(self) -> Float[Array, ""]:
        return jnp.round(squared_norm(self.basis).sum())

    @property
    def dim(self) -> Float[Array, ""]:
        return self.rank + self.residual_dim

    @property
    def temperature(self) -> Float[Array, ""]:
        """Divides log odds between cells. Shapes are for measured classes, which overlap more than they say."""
        return jnp.maximum(self.dim / LOOSE, WARM) if len(self.basis) else jnp.ones(())

    def with_learned_units(self, batch: Batch, signs: Float[Array, "rows dim"]) -> "Space":
        """From the rows' directions about their cells. A unit is a column's spread where it varies at all.

        That is its fourth moment over its second: a variance would blow up a column of rare events.
        """
        factors = jnp.sqrt(divide(dot(batch.evidence, signs**4), dot(batch.evidence, signs**2)))
        return Space.round(batch, balanced(batch, self.units * factors))

    def with_shapes(
        self, batch: Batch, centres: Array, label: Int[Array, " rows"], owner: Int[Array, " cells"], key: PRNGKeyArray
    ) -> "Space":
        """With the axes along which the cells' rows vary most. Only directions count, so no far row can steer them."""
        y, count, dim = self.rows.points, len(centres), batch.x.shape[1]
        evidence, within = jnp.where(label < count, batch.evidence, 0), y - centres[label]
        directions = normalise(jnp.concatenate([within, self.rows.offsets]))
        shares = jnp.tile(divide(evidence, 2 * evidence.sum()), 2)
        _, variances, basis = principal_axes(directions, shares, jnp.zeros(dim), RANK, key, about_mean=False)
        basis = jnp.where(variances[:, None] > FLAT * variances[0], basis, 0)
        space = dataclasses.replace(
            self, basis=basis, along=dot(self.rows.offsets, basis.T), residual_dim=jnp.zeros(())
        )
        if dim <= RANK:
            return space
        # The log of a chi-square has variance 2 / dim. Measured residuals vary as if they had far fewer dimensions.
        left = jnp.maximum(1 - squared_norm(dot(directions[: len(y)], basis.T)), FLAT)
        logs = jnp.log(left * squared_norm(within) + 1e-30)
        group = owner[label]  # a group's cells have sorted its rows by their residuals, and so would hide that
        logs -= divide(sum_by_label(evidence * logs, group, count), sum_by_label(evidence, group, count))[group]
        seen = jnp.clip(divide(2 * evidence.sum(), dot(evidence, logs**2)), 1, batch.dim - space.rank)
        residual_dim = jnp.where(space.rank < RANK, 0, seen)
        background = log_densities(batch, self.rows, space.rank + residual_dim)
        return dataclasses.replace(space, residual_dim=residual_dim, background=background)


def balanced(batch: Batch, units: Float[Array, " dim"]) -> Float[Array, " dim"]:
    """With a geometric mean of 1, so that likelihoods in different units can be compared."""
    known = batch.varies & (units > 0) & (units < jnp.inf)
    logs = jnp.log(jnp.where(known, units, 1))
    return jnp.exp(jnp.where(known, logs - divide(logs.sum(), known.sum(dtype=logs.dtype)), 0))
