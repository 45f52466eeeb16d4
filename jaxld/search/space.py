"""The coordinates in which groups get covariances: a few principal axes, whitened, and what lies across them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxld._core.linalg import Anchored, dot, factorise, max_and_argmax, safe_divide, squared_norm, subspace_iteration
from jaxld._core.noise import hashed_uniform
from jaxld.search.table import RANK, Table, directions

POWER_STEPS = 5


class Projection(NamedTuple):
    basis: Float[Array, "rank dim"]  # orthonormal rows
    active: Bool[Array, " rank"]  # false for the last axes, if they lie in constant columns
    along: Float[Array, "rows rank"]
    across: Anchored  # what the axes leave of each row; it has no columns if they span the table

    @property
    def rank(self) -> Float[Array, ""]:
        return jnp.maximum(self.active.sum(dtype=float), 1)


class Space(NamedTuple):
    """A projection in which the groups' pooled covariance is round."""

    z: Float[Array, "rows rank"]  # `along` is `z @ factor.T`
    factor: Float[Array, "rank rank"]  # with determinant 1, so that densities of `z` are those of `along`
    across_dim: Float[Array, ""]  # how many independent columns `across` behaves like
    dim: Float[Array, ""]  # that and the rank together

    @classmethod
    def blank(cls, projection: Projection) -> "Space":
        return cls(projection.along, jnp.eye(len(projection.active)), jnp.zeros(()), projection.rank)


def project(table: Table, evidence: Float[Array, " rows"], key: PRNGKeyArray) -> Projection:
    """Onto the principal axes of the rows' directions from the median, which no far row can steer."""
    y, width = table.y, table.y.shape[1]
    rank = min(width, RANK)
    basis = jax.nn.one_hot(jax.lax.top_k(table.varies.astype(float), rank)[1], width)  # the varying columns first
    if width > RANK:
        signs = directions(y - table.median) * evidence[:, None]

        def second_moment(axes: Array) -> Array:
            return (dot(dot(axes, signs.T), signs) + 1e-6 * axes) * table.varies

        start = hashed_uniform(key, (rank, width), 20) - 0.5
        axes = subspace_iteration(second_moment, start, POWER_STEPS) * table.varies
        basis = jnp.where(table.dim > RANK, axes, basis)

    def across(points: Array) -> Array:
        return points - dot(dot(points, basis.T), basis) if width > RANK else points[..., :0]

    rest = Anchored.at(across(table.median), across(y))
    return Projection(basis, jnp.arange(rank) < table.varies.sum(), dot(y, basis.T), rest)


def whiten(table: Table, projection: Projection, members: Float[Array, "groups rows"]) -> Space:
    """`members` holds each row's evidence in its group, and zero in the others."""
    evidence, label = members.sum(0), max_and_argmax(members)[1]

    def within_groups(values: Array) -> Array:
        return values - safe_divide(dot(members, values), members.sum(1, keepdims=True))[label]

    signs = directions(within_groups(projection.along))
    pooled = dot(signs.T * evidence, signs) + 0.1 * jnp.eye(len(projection.active))
    factor = factorise(jnp.linalg.cholesky, pooled)
    factor /= jnp.exp(jnp.sum(jnp.log(jnp.diag(factor)), where=projection.active) / projection.rank)
    z = dot(projection.along, factorise(jnp.linalg.inv, factor).T)

    across_dim = jnp.zeros(())
    if projection.across.points.shape[1]:
        # The log of a chi-square has variance 2 / dim. Measured columns are far from independent, and show fewer.
        logs = jnp.log(squared_norm(within_groups(projection.across.points)) + 1e-30)
        variance = safe_divide(dot(evidence, within_groups(logs[:, None])[:, 0] ** 2), evidence.sum())
        across_dim = jnp.where(table.dim > RANK, jnp.clip(2 / variance, 1, table.dim - RANK), 0)
    return Space(z, factor, across_dim, projection.rank + across_dim)
