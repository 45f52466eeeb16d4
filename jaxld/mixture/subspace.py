"""Dimension reduction (Lemma 4.6 and DimensionReduce), in a form that junk cannot steer."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import (
    Anchored,
    dot,
    factorise,
    normalise,
    safe_divide,
    safe_sqrt,
    squared_distances,
    squared_norm,
)
from jaxld._core.new_rows import for_each_row, rows_like
from jaxld._core.noise import choose_rows
from jaxld._core.quantiles import quantile
from jaxld._core.rows import Layout
from jaxld._core.sample import Sample, draw
from jaxld._core.stage import stage, with_standard_promotion
from jaxld._core.stats import moments, principal_axes

CLASSES = 8


class Subspace(eqx.Module):
    """An affine subspace: `origin` plus the span of the orthonormal rows of `basis`."""

    origin: Float[Array, " dim"]
    basis: Float[Array, "rank dim"]
    layout: Layout | None = None  # of the rows that it was fitted to

    def project(self, x: Any) -> Float[Array, "rows rank"]:
        """The rows' coordinates in the subspace."""
        layout = self.layout
        like, columns = (layout.template(), layout.columns) if layout else (self.basis, ())
        return for_each_row(_coordinates, Subspace(self.origin, self.basis), rows_like(x, like, columns))

    @with_standard_promotion
    def lift(self, coordinates: Float[Array, "rows rank"]) -> Float[Array, "rows dim"]:
        """The points with these coordinates."""
        return self.origin + dot(coordinates, self.basis)


def _coordinates(subspace: Subspace, x: Float[Array, "rows dim"]) -> Float[Array, "rows rank"]:
    return dot(x - subspace.origin, subspace.basis.T)


def subspace_rank(share: float, dim: int) -> int:
    """One direction for each component, as many again for junk to waste, and one for each class of scale."""
    return min(dim, math.ceil(2 / share) + CLASSES)


@stage("share")
def find_subspace(sample: Sample, share: float, key: PRNGKeyArray) -> Subspace:
    """`reduce_dimension` in working coordinates.

    Rows are sorted into classes by the scale of their surroundings and centred on their class. Each is then cut down
    to that scale, so that a wide class cannot drown a tight one, nor a far row count for more than a near one.
    """
    keys, dim = jax.random.split(key, 3), sample.x.shape[1]
    rank = subspace_rank(share, dim)
    if rank == dim:
        return Subspace(jnp.zeros(dim), jnp.eye(dim))
    index, weight, _ = draw(sample.weight, math.ceil(max(200, dim / 4) / share), keys[0], Draw.BATCH)
    x = sample.x[index]

    # A probe's scale is its distance to the rows around it. A row takes after its nearest probe, unless that is far.
    probes = x[choose_rows(weight, min(math.ceil(8 / share), 1024), keys[1])]
    radii = neighbour_distances(probes, x, weight, share / 2 * jnp.ones(()))
    nearest = jnp.argmin(squared_distances(probes, Anchored.at(probes[0], x)), axis=0)
    scale = jnp.maximum(radii[nearest], safe_sqrt(squared_norm(x - probes[nearest])))
    if sample.sigma is not None:
        weight = jnp.where(scale <= 2 * sample.sigma * (jnp.sqrt(2 * sample.frame.dim) + 5), weight, 0)
        scale = jnp.full_like(scale, 1)

    # Classes hold equal weight where scales are spread out, and coincide where they are alike.
    octave = jnp.exp2(jnp.ceil(jnp.log2(jnp.maximum(scale, 1e-20)) / 2) * 2)
    edges = jax.vmap(lambda part: quantile(octave, weight, part * weight.sum()))(jnp.arange(1, CLASSES) / CLASSES)
    label = jnp.searchsorted(edges, octave)
    pull = (
        weight
        * safe_divide(jax.ops.segment_min(jnp.where(weight > 0, scale, jnp.inf), label, CLASSES)[label], scale) ** 2
    )
    mass, centres, _ = moments(x, jnp.where(weight > 0, pull, 0), label, CLASSES)
    offsets, shares = normalise(x - centres[label]), safe_divide(weight, weight.sum())
    *_, axes = principal_axes(offsets, shares, jnp.zeros(dim), rank - CLASSES + 1, keys[2], about_mean=False)

    # Through the tightest class's centre, since an error there counts most, and towards the others.
    origin = centres[jnp.argmax(mass > 0)]
    towards = jnp.where(mass[:, None] > 0, normalise(centres - origin), 0)
    towards = jnp.roll(towards, -jnp.argmax(mass > 0), axis=0)[1:]
    return Subspace(origin, factorise(jnp.linalg.qr, jnp.concatenate([axes, towards]).T)[0].T)


def neighbour_distances(
    probes: Float[Array, "probes dim"], x: Float[Array, "rows dim"], weight: Float[Array, " rows"], mass: Array
) -> Float[Array, " probes"]:
    """The radius of the ball about each probe, itself one of the rows, that holds weight `mass`."""

    def for_block(block: Array) -> Array:
        distances = squared_distances(block, Anchored.at(block[0], x))
        return jax.vmap(lambda squares: quantile(squares, weight, mass))(distances)

    blocks = math.ceil(len(probes) / 32)
    padded = jnp.resize(probes, (blocks, 32, x.shape[1]))
    return jnp.sqrt(jax.lax.map(for_block, padded).ravel()[: len(probes)])
