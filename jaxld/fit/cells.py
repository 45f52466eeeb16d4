"""The model of one cell, and the objective: each row's predictive density with that row left out of the fit.

A cell is a Student-t with covariance (S + strength s I) / (count + strength), where S is its scatter and s its size.
The objective picks the strength, and an infinite one gives a sphere. It cannot be won by collapsing on a few rows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.linalg import dot, root, squared_norm
from jaxld.fit.batch import Batch
from jaxld.fit.space import FLAT, Space

HEAVY = 0.7  # of the least weight: 2.4 deviations short of it, in a batch
FEWEST = 2.5  # rows; two left in must give a centre and a spread
STRENGTHS = (0.25, 1.0, 4.0, 16.0, 1e6)  # rows for each dimension
TAILS = 4  # degrees of freedom for each dimension: about what measured classes have
REACH = 5  # deviations of a cell's own distances
SLACK = 1.25  # times sigma: what sampling, and a measured class's skew, add to a spread


class Cells(NamedTuple):
    """A free slot has zero count."""

    centres: Float[Array, "cells dim"]
    counts: Float[Array, " cells"]  # of evidence
    mass: Float[Array, " cells"]
    axes: Float[Array, "cells rank rank"]  # as columns
    variances: Float[Array, "cells rank"]
    residual: Float[Array, " cells"]  # the mean squared length across the basis
    reach: Float[Array, " cells"]  # the Mahalanobis distance that holds its rows

    @classmethod
    def free(cls, slots: int, space: Space) -> "Cells":
        (rank, dim), zeros = space.basis.shape, jnp.zeros(slots)
        shape = jnp.zeros((slots, rank, rank)), jnp.ones((slots, rank))
        return cls(jnp.zeros((slots, dim)), zeros, zeros, *shape, zeros + 1, zeros)


class _Evidence(NamedTuple):
    """What each row gives to each cell, and what is left if it and its copies are left out."""

    own: Float[Array, "cells rows"]
    counts: Float[Array, "cells 1"]
    left_out: Float[Array, "cells rows"]
    rest: Float[Array, "cells rows"]

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.own * values, axis=-1, keepdims=True) / self.counts


def fit_cells(
    batch: Batch, space: Space, responsibilities: Float[Array, "cells rows"], tails: float = TAILS
) -> tuple[Cells, Float[Array, "cells rows"]]:
    """The cells with these rows, and each row's left-out log density times the cell's count."""
    own = responsibilities * batch.evidence
    count = own.sum(1, keepdims=True)
    live, count = count > FEWEST, jnp.maximum(count, FEWEST)
    evidence = _Evidence(own, count, own * batch.copies, jnp.maximum(count - own * batch.copies, 1.01))
    centres, squares = _centred(space, evidence, live[:, 0])
    # No spread is smaller than the rounding of the rows themselves.
    floor = jnp.finfo(own.dtype).eps ** 2 * squared_norm(centres)[:, None] + 1e-24

    rank = space.basis.shape[0]
    scores = distances = jnp.zeros_like(own)
    axes, variances = jnp.zeros((len(own), 0, 0)), jnp.zeros((len(own), 0))
    if rank:
        offsets = space.along.T - dot(centres, space.basis.T)[..., None]
        scores, distances, axes, variances = _shaped(offsets, evidence, floor, space.rank, tails, SLACK * batch.widest)
        squares = jnp.maximum(squares - jnp.sum(offsets**2, axis=1), FLAT * squares)
    residual = (evidence.mean(squares) + floor) * count / (count - 1)
    if rank < centres.shape[1]:
        more_scores, more_distances = _round(squares, residual, evidence, jnp.maximum(space.residual_dim, 1), tails)
        scores += jnp.where(space.residual_dim > 0, more_scores, 0)
        distances += jnp.where(space.residual_dim > 0, more_distances, 0)

    typical = evidence.mean(jnp.sqrt(distances))
    reach = typical + REACH * root(evidence.mean(distances) - typical**2)
    figures = jnp.where(live[:, 0], count[:, 0], 0), jnp.where(live[:, 0], dot(responsibilities, batch.weight), 0)
    cells = Cells(centres, *figures, axes, variances, residual[:, 0], reach[:, 0])
    return cells, jnp.where(live, scores + jnp.log(evidence.rest), -jnp.inf)


def shrunk_axes(
    offsets: Float[Array, "rank rows"], evidence: Float[Array, " rows"]
) -> tuple[Float[Array, "rank rank"], Float[Array, " rank"]]:
    """One cell's axes, as columns, and their variances, from its rows' offsets about their centre."""
    count = jnp.maximum(evidence.sum(), FEWEST).reshape(1, 1)
    own = _Evidence(evidence[None], count, evidence[None], jnp.maximum(count - evidence[None], 1.01))
    *_, axes, variances = _shaped(
        offsets[None], own, jnp.full((1, 1), 1e-12), jnp.asarray(len(offsets), float), TAILS, jnp.inf
    )
    return axes[0], variances[0]


def _centred(space: Space, evidence: _Evidence, live: Array) -> tuple[Array, Array]:
    """The centres, and the rows' squared distances. A tight cell far from the pivot is redone about one of its rows."""
    rows, shares = space.rows, evidence.own / evidence.counts
    offsets = dot(shares, rows.offsets)
    lengths = squared_norm(offsets)
    squares = jnp.maximum(lengths[:, None] + rows.lengths - 2 * dot(offsets, rows.offsets.T), 0)
    blurred = live & (evidence.mean(squares)[:, 0] < 32 * space.dim * jnp.finfo(shares.dtype).eps * lengths)

    def redo(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centres, squares, left = state
        cell = jnp.argmax(left)
        pivot = rows.points[jnp.argmax(shares[cell])]
        centre = pivot + dot(shares[cell], rows.points - pivot)
        squares = squares.at[cell].set(squared_norm(rows.points - centre))
        return centres.at[cell].set(centre), squares, left.at[cell].set(False)

    return jax.lax.while_loop(lambda state: state[2].any(), redo, (rows.pivot + offsets, squares, blurred))[:2]


def _round(squares: Array, residual: Array, evidence: _Evidence, dim: Array, tails: float) -> tuple[Array, Array]:
    """A sphere's log densities and squared Mahalanobis distances."""
    _, count, left_out, rest = evidence
    scatter, growth = residual * (count - 1), count / rest
    variance = jnp.maximum(scatter - left_out * growth * squares, FLAT * scatter) * (1 + 1 / rest) / (dim * (rest - 1))
    distances = jnp.minimum(growth**2 * squares / variance, 1e30)
    freedom = jnp.minimum(tails * jnp.maximum(dim, 2), dim * (count - 1))
    return _student(distances, dim * jnp.log(variance), dim, freedom), distances


def _shaped(
    offsets: Float[Array, "cells rank rows"],
    evidence: _Evidence,
    floor: Array,
    dim: Array,
    tails: float,
    widest: ArrayLike,
) -> tuple[Array, Array, Array, Array]:
    """Log densities, squared Mahalanobis distances, axes and variances, at the strength that predicts best."""
    own, count, left_out, rest = evidence
    values, axes = jnp.linalg.eigh(dot(offsets * own[:, None], offsets.mT))
    values, dim = jnp.maximum(values, 0), jnp.maximum(dim, 1)
    size = (values.sum(1, keepdims=True) / (count - 1) + floor) / dim
    strengths = dim * jnp.array(STRENGTHS)[:, None, None]
    shrunk = jnp.minimum((values + strengths * size) / (count - 1 + strengths), widest**2)
    shrunk = jnp.maximum(shrunk, floor / dim)
    # Axes that the basis lacks have the least variance, and are no part of the volume.
    volume = jnp.log(shrunk).sum(2, keepdims=True) - (values.shape[1] - dim) * jnp.log(shrunk[..., :1])
    squares = jnp.minimum(dot(1 / shrunk.swapaxes(0, 1), dot(axes.mT, offsets) ** 2).swapaxes(0, 1), 1e30)

    # Sherman and Morrison: leaving a row out shrinks the scatter by the factor `kept` in its direction alone.
    total, growth = count - 1 + strengths, count / rest
    kept = jnp.maximum(1 - left_out * growth * squares / total, FLAT)
    scale = (1 + 1 / rest) * total / (rest - 1 + strengths)
    distances = growth**2 * squares / (kept * scale)
    freedom = jnp.minimum(tails * jnp.maximum(dim, 2), count + strengths)
    scores = _student(distances, volume + jnp.log(kept) + dim * jnp.log(scale), dim, freedom)
    best = jnp.argmax(evidence.mean(scores)[..., 0], axis=0), jnp.arange(len(own))
    return scores[best], distances[best], axes, shrunk[best]


def _student(distances: Array, log_volume: Array, dim: Array, freedom: Array) -> Array:
    # Stirling's series for the ratio of gammas, in a form that does not cancel when the freedom is large.
    height = (freedom + dim - 1) / 2 * jnp.log1p(dim / freedom) - dim / 2 * math.log(2 * math.pi * math.e)
    height -= dim / (6 * freedom * (freedom + dim))
    return height - log_volume / 2 - (freedom + dim) / 2 * jnp.log1p(distances / freedom)
