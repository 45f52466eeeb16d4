"""The Voronoi certificate: a Gaussian's rows cannot be spread over many cells that lie far apart.

Give each row to its nearest centre. If the inliers were split among several of these cells, the parts' means would be
as far apart as the cells' rows are. No split of a Gaussian sample has parts so far apart. So one cell holds most of the
inliers, and the degree-1 certificate of that cell confines their mean. docs/algorithm.md has the proof.

Weights here are shares of the inliers' weight, and lengths are in sigmas.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int
from scipy.special import expit, ndtri

from jaxld._core.blocks import sum_by_label
from jaxld._core.keys import Draw
from jaxld._core.linalg import Anchored, dot, safe_sqrt, squared_norm
from jaxld._core.sample import draw
from jaxld._core.stats import chi_square_bound
from jaxld.decode.worklist import Problem
from jaxld.multifilter import Subset, Tails, certificate, spectral_check

ROUNDING = 2.0**-16  # of a sum of squares in float32
BLOCK = 256  # rows whose density is tested at a time

# Any values below give a bound. They only affect how tight it is, and how quickly it is found.
UNUSUAL = 0.004  # the chance that an inlier lies too far from its mean to be sure of passing the density test
APART = 4  # a centre nearer than this to an earlier one gets no cell, since the two would halve one group
LEAST_SHARE = 0.25  # if the fullest cell may hold less of the inliers, the tree's radius is the smaller
DEPTHS = np.geomspace(1, 16, 16, dtype=np.float32)
# The ends of the intervals in which a cell's share may lie. The first interval is zero alone.
EDGES = np.concatenate([[0, 0], expit(np.linspace(-6, 6, 126)), [1]], dtype=np.float32)
LOW, HIGH = EDGES[:-1], EDGES[1:]
# The triples (theta, nu / theta^2, gamma) that are tried in step 4 of the proof.
WITNESSES = tuple(itertools.product(np.geomspace(1.5, 12, 10), np.linspace(0, 3, 7), (0.15, 0.35)))


class Balls(NamedTuple):
    """One of them holds the true mean. An infinite radius claims nothing, and one of minus infinity marks no ball."""

    centres: Float[Array, "cells dim"]
    radii: Float[Array, " cells"]


class _Nearest(NamedTuple):
    squares: Float[Array, " rows"]
    label: Int[Array, " rows"]


def voronoi_balls(
    problem: Problem, centres: Float[Array, "cells dim"], usable: Bool[Array, " cells"], sigma: Array, batch_size: int
) -> Balls:
    """In the rows' units. The `usable` centres may be any, and the better ones should come first."""
    x, weight, tails, key = problem
    gaps = safe_sqrt(squared_norm(centres[:, None] - centres))
    usable &= ~jnp.tril(usable & (gaps < APART * sigma), -1).any(1)
    order, count = jax.lax.top_k(usable.astype(float), len(usable))[1], usable.sum()
    centres, gaps = centres[order], gaps[order][:, order]

    def approach(j: Array, nearest: _Nearest) -> _Nearest:
        squares = squared_norm(x - centres[j])
        return _Nearest(jnp.minimum(squares, nearest.squares), jnp.where(squares < nearest.squares, j, nearest.label))

    nearest = jax.lax.fori_loop(0, count, approach, _Nearest(jnp.full(len(x), jnp.inf), jnp.zeros(len(x), int)))
    # A row that is near a centre passes untested, which is sound and saves time.
    doubtful = nearest.squares > _usual_square(tails) * sigma**2
    sparse = _is_sparse(problem, doubtful, centres[0], sigma, batch_size)
    most_unusual = (math.sqrt(UNUSUAL) + jnp.sqrt(tails.surprise / (2 * tails.count))) ** 2  # Okamoto
    passed = 1 - jnp.minimum(most_unusual, jnp.sum(weight, where=sparse) / tails.mass)
    weight = jnp.where(sparse, 0, weight)
    shares = weight / tails.mass
    depths = _depths(x, shares, centres, gaps, count, nearest, sigma)
    least = _least_shares(depths, sum_by_label(shares, nearest.label, len(centres)), count, passed, tails)

    def ball(j: Array, balls: Balls) -> Balls:
        cell = Subset.of(x, jnp.where(nearest.label == j, weight, 0), sigma, least[j], tails)
        radius = sigma * certificate(cell, spectral_check(cell, 1, jax.random.fold_in(key, Draw.CELLS)), 1)
        radius = jnp.where(least[j] <= 1, radius, -jnp.inf)
        return Balls(balls.centres.at[j].set(cell.mean), balls.radii.at[j].set(radius))

    worthwhile = (count > 0) & (passed > 0) & (least.min() >= LEAST_SHARE)
    start = Balls(centres, jnp.full(len(centres), jnp.where(worthwhile, -jnp.inf, jnp.inf)))
    return jax.lax.fori_loop(0, jnp.where(worthwhile, count, 0), ball, start)


def _usual_square(tails: Tails) -> Float[Array, ""]:
    return chi_square_bound(tails.dim, -math.log(UNUSUAL))


def _is_sparse(
    problem: Problem, tested: Bool[Array, " rows"], pivot: Float[Array, " dim"], sigma: Array, batch_size: int
) -> Bool[Array, " rows"]:
    """The `tested` rows that have too little of a random batch near them to be usual inliers."""
    x, weight, tails, key = problem
    index, batch_weight, step = draw(weight, batch_size, key, Draw.DENSITY)
    batch, tested = Anchored.at(pivot, x[index]), tested & (weight > 0)
    # Each other inlier is this near to a usual one with probability 1/2 or more. Chernoff's bound covers them all.
    limit, expected = (tails.dim + _usual_square(tails)) * sigma**2, (tails.mass - weight.max()) / 2
    log_inv_delta = tails.surprise + jnp.log(tails.rows)
    enough = expected - safe_sqrt(2 * log_inv_delta * expected * batch_weight.max(initial=step))
    queue = jnp.nonzero(tested, size=len(x) + BLOCK, fill_value=len(x))[0]

    def test_block(number: Array, sparse: Array) -> Array:
        places = jax.lax.dynamic_slice_in_dim(queue, number * BLOCK, BLOCK)
        block = Anchored.at(pivot, x[places])
        squares = (1 - ROUNDING) * (block.lengths[:, None] + batch.lengths) - 2 * dot(block.offsets, batch.offsets.T)
        near = jnp.where(squares > limit, 0, batch_weight).sum(1)
        return sparse.at[places].set(near < enough, mode="drop")

    blocks = jnp.where(enough > 0, -(-tested.sum() // BLOCK), 0)
    return jax.lax.fori_loop(0, blocks, test_block, jnp.zeros_like(tested))


class _Faces(NamedTuple):
    shortfall: Float[Array, "cells depths"]  # the largest, over a cell's faces, of the sum of share * (t - depth)+
    overshoot: Float[Array, ""]  # how far rounding may have put a row outside its cell


def _depths(
    x: Float[Array, "rows dim"],
    shares: Float[Array, " rows"],
    centres: Float[Array, "cells dim"],
    gaps: Float[Array, "cells cells"],
    count: Int[Array, ""],
    nearest: _Nearest,
    sigma: Array,
) -> Float[Array, "cells intervals"]:
    """How far inside all its faces the mean of any part of a cell must be, if the part's share is `LOW` or more.

    For every t, a part of share k has a mean depth of at least t - sum(share * (t - depth)+) / k.
    """

    def add_faces(j: Array, faces: _Faces) -> _Faces:
        """The face of each other cell that lies towards centre j."""
        difference = (1 - ROUNDING) * squared_norm(x - centres[j]) - (1 + ROUNDING) * nearest.squares
        in_other_cell = (nearest.label != j) & (shares > 0)
        depth = jnp.where(in_other_cell, difference / (2 * gaps[j, nearest.label] * sigma), jnp.inf)
        sums = sum_by_label(shares[:, None] * jnp.maximum(DEPTHS - depth[:, None], 0), nearest.label, len(centres))
        return _Faces(jnp.maximum(faces.shortfall, sums), jnp.maximum(faces.overshoot, -depth.min()))

    faces = jax.lax.fori_loop(0, count, add_faces, _Faces(jnp.zeros((len(centres), len(DEPTHS))), jnp.zeros(())))
    depths = jnp.max(DEPTHS[:, None] - faces.shortfall[..., None] / np.maximum(LOW, 1e-20), axis=1)
    return jnp.fmax(depths - faces.overshoot, 0)


def _least_shares(
    depths: Float[Array, "cells intervals"], capacity: Float[Array, " cells"], count: Array, passed: Array, tails: Tails
) -> Float[Array, " cells"]:
    """The least share of the inliers that each cell can have if it is the fullest; infinite if it cannot be that.

    The cells hold a share `passed` between them, and cell j no more than `capacity[j]`.
    Each witness turns the proof's inequality into a sum with one term for each cell. The claim that cell j is the
    fullest, with a share in some interval, is refuted if the sum is positive even where every other term is least.
    """
    # A part's share times its mean's squared error is at most `expected` on average, and `deviation` covers all splits.
    noise = (jnp.sqrt(tails.dim) + 0.02) / jnp.sqrt(tails.count)
    expected = jnp.where(HIGH > 0, (_tail_sums() + noise) ** 2 + 1 / tails.count, 0)
    log_splits = gammaln(count + len(LOW)) - gammaln(count + 1) - gammaln(len(LOW))
    squared_deviation = 2 * (tails.surprise + log_splits) / tails.count
    fits = ~(capacity[:, None] < LOW) & ((jnp.arange(len(capacity)) < count)[:, None] | (HIGH == 0))
    others_most = jnp.sum(LOW <= jnp.minimum(LOW, passed - LOW + 1e-6)[:, None], axis=1) - 1  # an interval

    def refutes(witness: Array) -> Bool[Array, "cells intervals"]:
        theta, nu, gamma = witness[0], witness[1] * witness[0] ** 2, witness[2]
        ends = [k * (2 * theta * depths + (1 - 2 * k / passed) * depths**2 - nu) for k in (LOW, HIGH)]  # concave in k
        terms = jnp.where(fits, jnp.minimum(*ends) - (1 + gamma) * expected, jnp.inf)
        least = jax.lax.cummin(terms, axis=1)[:, others_most]
        others = least.sum(0) - least
        total = terms + others + passed * (nu - theta**2) - (1 + 1 / gamma) * squared_deviation
        return total > 0.01  # more than rounding could make it

    refuted = jax.vmap(refutes)(jnp.asarray(np.array(WITNESSES))).any(0)
    possible = fits & (HIGH * count >= passed) & (LOW <= passed) & ~refuted
    return jnp.min(jnp.where(possible, LOW, jnp.inf), axis=1)


def _tail_sums() -> Float[np.ndarray, " intervals"]:
    """Bounds the largest expected sum of a share k of standard normal scalars, over sqrt(k), for k in each interval."""
    top = np.clip(HIGH, 1e-20, 0.5)
    by_squares = np.sqrt(top - ndtri(top) * _normal_density(ndtri(top)))  # by Cauchy and Schwarz
    by_sums = _normal_density(ndtri(np.clip(0.5, LOW, HIGH))) / np.sqrt(np.maximum(LOW, 1e-20))
    return np.minimum(by_squares, by_sums)


def _normal_density(z: np.ndarray) -> np.ndarray:
    return np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
