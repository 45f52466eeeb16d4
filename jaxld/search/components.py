"""The search's Gaussians in the sample's own coordinates, each with the distance past which a row is junk to it."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import dot, factorise, rounding_error, safe_divide, safe_sqrt, squared_norm
from jaxld._core.shapes import Shapes, chi_square_cutoff
from jaxld._core.stats import moments
from jaxld.search.background import SLABS
from jaxld.search.gaussians import Fit, for_live_slots
from jaxld.search.space import Projection, Space
from jaxld.search.table import RANK, Table

CONSTANT = 1e-3  # the unit of a constant column beside the others', so that a row which differs there is junk
CLUMP_ROWS = 6  # fewer rows of a class's tail can be close by chance
BY_CHANCE = 2 * SLABS + 1  # rows of uniform junk; a small Gaussian sample often has two rows in its end slabs
CORE = 2.5  # deviations of the squared distance; the background takes no row within them


class Components(NamedTuple):
    """Covariances are `sigmas` squared times `shapes`. Free slots have zero mass."""

    centres: Float[Array, "k dim"]
    sigmas: Float[Array, " k"]
    thresholds: Float[Array, " k"]  # Mahalanobis distances times `sigmas`
    mass: Float[Array, " k"]  # as a multiple of the least weight of a component
    non_gaussianity: Float[Array, " k"]
    shapes: Shapes

    def first(self, count: int) -> "Components":
        return self._make([*(field[:count] for field in self[:-1]), self.shapes.take(slice(count))])


def components_of(
    table: Table,
    projection: Projection,
    space: Space,
    fit: Fit,
    label: Int[Array, " rows"],
    clump: Int[Array, " rows"],
    clumps: int,
    dim: ArrayLike,
) -> Components:
    """The fit's Gaussians, followed by a sphere for each of the `clumps` of junk that lie within their thresholds.

    Those keep their rows out of the Gaussians' means in the last pass. Each row has a `label` among the Gaussians or
    is in a `clump`, or neither; the other number is then too large. `dim` is the number of the caller's columns.
    """
    gaussians, active, present = fit.gaussians, projection.active, table.mass > 0
    own = (label == jnp.arange(len(fit.members))[:, None]) & present
    centres = safe_divide(dot(fit.members, table.y), fit.members.sum(1, keepdims=True))

    def describe(k: Array) -> tuple[Array, Array]:
        factor = jnp.where(active[:, None] & active, dot(space.factor, gaussians.factor[k]), 0)
        vectors, deviations, _ = factorise(jnp.linalg.svd, factor)
        axes = vectors.T * jnp.maximum(deviations, 1e-6 * deviations[0])[:, None]
        views = jnp.concatenate([projection.along, dot(projection.along, vectors)], axis=1)
        return axes, _non_gaussianity(views, fit.members[k], jnp.tile(active, 2))

    identity, slots = jnp.eye(len(active)), len(centres)
    free = jnp.broadcast_to(identity, gaussians.factor.shape), jnp.zeros(slots)
    axes, non_gaussianity = for_live_slots(describe, gaussians.rows > 0, free)

    # A threshold lies between the Gaussian's farthest member and the nearest row that it lost to the background.
    lost = present & (gaussians.scores < fit.junk_score) & (gaussians.scores >= gaussians.scores.max(0))
    lost &= fit.uniform_rows > BY_CHANCE
    farthest = jnp.max(gaussians.distances, axis=1, where=own, initial=0)
    nearest = jnp.min(gaussians.distances, axis=1, where=lost, initial=jnp.inf)
    between = jnp.clip((farthest + nearest) / 2, chi_square_cutoff(space.dim, CORE), chi_square_cutoff(space.dim))
    reach = jnp.maximum(between, 1.01 * farthest)

    intrudes = jnp.any((gaussians.distances <= reach[:, None]) & (gaussians.rows[:, None] > 0), axis=0)
    clump_rows, clump_centres, clump_variances = moments(table.y, table.evidence, clump, clumps)
    clump_variances = clump_variances * (len(table.units) / table.dim) + rounding_error(clump_centres) ** 2 + 1e-24
    clump_mass = jnp.where(clump_rows >= CLUMP_ROWS, sum_by_label(table.mass * intrudes, clump, clumps), 0)

    # Directions in which no row varies get one variance in all components, so that they favour none.
    log_variances = jnp.log(squared_norm(axes).sum(1) / projection.rank + 1e-24)
    common = jnp.exp(safe_divide(dot(gaussians.rows, log_variances), gaussians.rows.sum()))
    across = jnp.maximum(table.dim + jnp.maximum(dim - len(table.units), 0) - RANK, 1)  # its true dimension
    axes = jnp.concatenate([axes, jnp.sqrt(clump_variances)[:, None, None] * identity])
    residuals = jnp.concatenate([gaussians.across_variance / across, clump_variances])
    shapes, sigmas = Shapes(
        units=jnp.where(table.varies, table.units, CONSTANT),
        basis=projection.basis,
        axes=jnp.where(active[:, None], axes, jnp.sqrt(common) * identity),
        residuals=jnp.where(space.across_dim > 0, residuals, common),
        residual_dim=space.across_dim,
        residual_weight=jnp.where(space.across_dim > 0, space.across_dim / across, 1),
    ).normalised(dim)
    return Components(
        centres=table.origin + jnp.concatenate([centres, clump_centres]) * table.units,
        sigmas=sigmas,
        thresholds=jnp.sqrt(jnp.pad(reach, (0, clumps), constant_values=jnp.inf)) * sigmas,
        mass=jnp.concatenate([dot(own.astype(float), table.mass), clump_mass]),
        non_gaussianity=jnp.pad(non_gaussianity, (0, clumps)),
        shapes=shapes,
    )


def _non_gaussianity(
    views: Float[Array, "rows views"], members: Float[Array, " rows"], active: Bool[Array, " views"]
) -> Float[Array, ""]:
    """The largest length, in any view, of the third and fourth Hermite moments, which are zero for a Gaussian."""
    shares = safe_divide(members, members.sum())
    offsets = jnp.where(shares[:, None] > 0, views - dot(shares, views), 0)
    u = jnp.clip(safe_divide(offsets, safe_sqrt(dot(shares, offsets**2))), -1e4, 1e4)
    squares = dot(shares, u**3) ** 2 / 6 + (dot(shares, u**4) - 3) ** 2 / 24
    # For a Gaussian, the count times each square is about chi-square with two degrees of freedom.
    by_chance = 2 * math.log(20 * len(active)) / members.sum()
    return safe_sqrt(jnp.max(squares, where=active, initial=0) - by_chance)
