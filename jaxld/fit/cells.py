"""The model of one cell, and the objective: each row's predictive density with that row left out of the fit.

A cell is a Student-t with covariance (S + strength s I) / (count + strength), where S is its scatter and s its size.
The objective picks the strength, and an infinite one gives a sphere. It cannot be won by collapsing on a few rows.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.linalg import Anchored, divide, dot, factorise, redo, root, squared_norm
from jaxld.fit.batch import Batch
from jaxld.fit.space import FLAT, Space

HEAVY = 0.7  # of the least weight: 2.4 deviations short of it, in a batch
FEWEST = 2.5  # rows; two left in must give a centre and a spread
STRENGTHS = (0.25, 1.0, 4.0, 16.0, 1e6)  # rows for each dimension
TAILS = 4.0  # degrees of freedom for each dimension: about what measured classes have
REACH = 5  # deviations of a cell's own distances
UNFITTED = -1.0  # a signature that no rows have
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
    signature: Float[Array, " cells"]  # the marks of the rows that it was fitted to

    @classmethod
    def free(cls, slots: int, space: Space) -> "Cells":
        (rank, dim), zeros = space.basis.shape, jnp.zeros(slots)
        shape = jnp.zeros((slots, rank, rank)), jnp.ones((slots, rank))
        return cls(jnp.zeros((slots, dim)), zeros, zeros, *shape, zeros + 1, zeros, zeros + UNFITTED)


class _Evidence(NamedTuple):
    """What each row gives to each cell, and what is left if it and its copies are left out."""

    own: Float[Array, "cells rows"]
    counts: Float[Array, "cells 1"]
    left_out: Float[Array, "cells rows"]
    rest: Float[Array, "cells rows"]

    @classmethod
    def of(cls, own: Array, counts: Array, copies: ArrayLike) -> "_Evidence":
        return cls(own, counts, own * copies, jnp.maximum(counts - own * copies, 1.01))

    def mean(self, values: Array) -> Array:
        return jnp.sum(self.own * values, axis=-1, keepdims=True) / self.counts


def tally_terms(batch: Batch, space: Space) -> Float[Array, "rows 4"]:
    """What a row's evidence adds to a cell's count, mass, squared lengths and signature.

    Each row has its own mark for the last, so that the sum tells one set of rows from another.
    """
    marks = np.random.default_rng(0).uniform(0.5, 1.5, len(batch.x))
    return jnp.stack([jnp.ones(len(marks)), divide(batch.weight, batch.evidence), space.rows.lengths, marks], axis=1)


def fit_cells(
    batch: Batch, space: Space, responsibilities: Float[Array, "cells rows"], tails: ArrayLike, selective: ArrayLike
) -> tuple[Cells, Float[Array, "cells rows"]]:
    """The cells with these rows, and each row's left-out log density times the count. No reach if `selective`."""
    own, rows, rank = responsibilities * batch.evidence, space.rows, len(space.basis)
    tallies = dot(own, tally_terms(batch, space))
    live, count = tallies[:, 0] > FEWEST, jnp.maximum(tallies[:, :1], FEWEST)
    evidence = _Evidence.of(own, count, batch.copies)
    centres, mean_square, squares = _centred(rows, evidence, jnp.where(live, tallies[:, 2], jnp.inf), space.dim)
    # No spread is smaller than the rounding of the rows themselves.
    floor = jnp.finfo(own.dtype).eps ** 2 * squared_norm(centres)[:, None] + 1e-24

    scores = distances = jnp.zeros_like(own)
    axes, variances = jnp.zeros((len(own), 0, 0)), jnp.zeros((len(own), 0))
    if rank:
        middles = dot(centres - rows.pivot, space.basis.T)
        shape = _shaped(space.along, middles, evidence, floor, space.rank, tails, SLACK * batch.widest, selective)
        scores, distances, along, axes, variances = shape
        squares = jnp.maximum(squares - along, FLAT * squares)
        mean_square = evidence.mean(squares)
    residual = (mean_square + floor) * count / (count - 1)

    def across() -> Any:
        """The round part's log densities and squared distances."""
        if rank == centres.shape[1]:
            return 0, 0
        given, dim = _Evidence.of(own, count, batch.copies), space.residual_dim
        if not rank:
            return _round(squares, residual, given, dim, tails)
        return [jnp.where(dim > 0, part, 0) for part in _round(squares, residual, given, jnp.maximum(dim, 1), tails)]

    def measure_reach() -> Array:
        whole = distances + across()[1]  # worked out anew, or every step would have to store them
        typical = evidence.mean(jnp.sqrt(whole))
        return typical + REACH * root(evidence.mean(whole) - typical**2)

    reach = jax.lax.cond(selective, lambda: jnp.zeros_like(count), measure_reach)
    counts, mass = jnp.where(live, tallies.T[:2], 0)
    lost = evidence.left_out * (1 / count)
    prior = jnp.log(count) - lost * (1 + lost / 2)  # the log of the count that is left, without one for every row
    cells = Cells(centres, counts, mass, axes, variances, residual[:, 0], reach[:, 0], tallies[:, 3])
    return cells, jnp.where(live[:, None], scores + across()[0] + prior, -jnp.inf)


def shrunk_axes(
    offsets: Float[Array, "rank rows"], evidence: Float[Array, " rows"]
) -> tuple[Float[Array, "rank rank"], Float[Array, " rank"]]:
    """One cell's axes, as columns, and their variances, from its rows' offsets about their centre."""
    own, rank = _Evidence.of(evidence[None], jnp.maximum(evidence.sum(), FEWEST).reshape(1, 1), 1), len(offsets)
    limits = jnp.full((1, 1), 1e-12), jnp.asarray(rank, float), TAILS, jnp.inf, False
    *_, axes, variances = _shaped(offsets.T, jnp.zeros((1, rank)), own, *limits)
    return axes[0], variances[0]


def _centred(rows: Anchored, evidence: _Evidence, summed_lengths: Array, dim: Array) -> tuple[Array, Array, Array]:
    """The centres, their own rows' mean squared distances, and all rows' squared distances.

    A tight cell far from the pivot would drown in rounding, and is redone about one of its rows.
    """
    own, count = evidence.own, evidence.counts[:, 0]
    offsets = dot(own, rows.offsets) / evidence.counts
    lengths = squared_norm(offsets)
    mean_square = summed_lengths / count - lengths
    blurred = mean_square < 32 * jnp.maximum(dim, 16) * jnp.finfo(own.dtype).eps * lengths

    def exactly(cell: Array) -> tuple[Array, Array, Array]:
        pivot = rows.points[jnp.argmax(own[cell])]
        centre = pivot + jnp.sum(own[cell, :, None] * (rows.points - pivot), axis=0) / count[cell]
        squares = squared_norm(rows.points - centre)
        return centre, jnp.sum(own[cell] * squares) / count[cell], squares

    rough = rows.pivot + offsets, mean_square, dot(-2 * offsets, rows.offsets.T)
    centres, mean_square, products = redo(rough, blurred, exactly)
    squares = jnp.maximum(products + jnp.where(blurred[:, None], 0, lengths[:, None] + rows.lengths), 0)
    return centres, jnp.where(mean_square < jnp.inf, mean_square, 1)[:, None], squares


def _round(squares: Array, residual: Array, evidence: _Evidence, dim: Array, tails: ArrayLike) -> tuple[Array, Array]:
    """A sphere's log densities and squared Mahalanobis distances."""
    _, count, left_out, rest = evidence
    # In this form no division waits for another, and no product overflows.
    squares = jnp.minimum(squares * (count / ((count - 1) * residual)), 1e24)
    kept = jnp.maximum(rest - left_out * squares, FLAT * rest) * (rest + 1)
    variance = kept / (rest**2 * (rest - 1)) * ((count - 1) * residual / dim)
    distances = squares * dim * (count * (rest - 1) / kept)
    freedom = jnp.minimum(tails * jnp.maximum(dim, 2), dim * (count - 1))
    return _student(distances, dim * jnp.log(variance), dim, freedom), distances


def _shaped(
    along: Float[Array, "rows rank"],
    middles: Float[Array, "cells rank"],
    evidence: _Evidence,
    floor: Array,
    dim: Array,
    tails: ArrayLike,
    widest: ArrayLike,
    selective: ArrayLike,
) -> tuple[Array, ...]:
    """Log densities, squared Mahalanobis and plain distances, axes and variances, at the best strength."""
    own, count, left_out, rest = evidence
    # All cells share each product, so one factor stays uncentred. A column of ones then gives the correction.
    (cells, rank), lifted = middles.shape, jnp.pad(along, ((0, 0), (0, 1)), constant_values=1)
    weighted = (own[:, None] * (along.T - middles[..., None])).reshape(cells * rank, -1)
    sums = dot(weighted, lifted).reshape(cells, rank, -1)
    values, axes = jax.vmap(factorise, (None, 0))(jnp.linalg.eigh, sums[..., :-1] - sums[..., -1:] * middles[:, None])
    turns = jnp.concatenate([axes.mT, -dot(axes.mT, middles[..., None])], axis=2)
    coordinates = dot(turns.reshape(cells * rank, -1), lifted.T).reshape(cells, rank, -1)
    values, dim = jnp.maximum(values, 0), jnp.maximum(dim, 1)
    size = (values.sum(1, keepdims=True) / (count - 1) + floor) / dim

    def shrunk(strength: Array) -> Array:
        return jnp.maximum(jnp.minimum((values + strength * size) / (count - 1 + strength), widest**2), floor / dim)

    def predict(squares: Array, strength: Array, left_out: ArrayLike, rest: Array) -> tuple[Array, Array]:
        # Axes that the basis lacks have the least variance, and are no part of the volume.
        logs, total, growth = jnp.log(shrunk(strength)), count - 1 + strength, count / rest
        volume = logs.sum(-1, keepdims=True) - (rank - dim) * logs[..., :1]
        # Sherman and Morrison: leaving a row out shrinks the scatter by the factor `kept` in its direction alone.
        kept = jnp.maximum(1 - left_out * growth * squares / total, FLAT)
        scale = (1 + 1 / rest) * total / (rest - 1 + strength)
        distances = growth**2 * squares / (kept * scale)
        freedom = jnp.minimum(tails * jnp.maximum(dim, 2), count + strength)
        return _student(distances, volume + jnp.log(kept) + dim * jnp.log(scale), dim, freedom), distances

    # The strength is the best for a row at the mean squared distance, which the eigenvalues alone give.
    # While a cell chooses its rows, its farther ones decide: they pull 1 + 2 / dim times as hard, as in a chi-square.
    strengths, pull = dim * jnp.array(STRENGTHS), jnp.where(selective, 1 + 2 / dim, 1)
    options = strengths[:, None, None]
    typical = jnp.sum(values / shrunk(options), axis=2, keepdims=True) / count
    strength = strengths[predict(typical, options, pull, count - 1)[0].argmax(0)]
    metrics = jnp.stack([1 / shrunk(strength), jnp.ones_like(values)], axis=1)
    squares, plain = jnp.minimum(dot(metrics, coordinates**2), 1e30).swapaxes(0, 1)
    return *predict(squares, strength, left_out, rest), plain, axes, shrunk(strength)


def _student(distances: Array, log_volume: Array, dim: Array, freedom: Array) -> Array:
    # Stirling's series for the ratio of gammas, in a form that hardly cancels when the freedom is large.
    height = (freedom + dim - 1) / 2 * jnp.log(1 + dim / freedom) - dim / 2 * math.log(2 * math.pi * math.e)
    height -= dim / (6 * freedom * (freedom + dim))
    return height - log_volume / 2 - (freedom + dim) / 2 * jnp.log(1 + distances * (1 / freedom))
