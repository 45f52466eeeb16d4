"""Proposition 5.4's three families, on which no short list can be accurate.

Each is one distribution that can be written as alpha D_i + (1 - alpha) E_i for every axis i, where D_i has mean
r e_i. No point is closer than r / sqrt(2) to two of these means, so a list of fewer than `dim` entries misses one of
them by that much. `alpha` is at most 1/2. The number of inliers is fixed at ceil(alpha * rows), and not binomial.
"""

import math

import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.random import Generator

from jaxld._core.arguments import check_alpha, check_counts
from jaxld.datasets._sampling import Rows, generator, shuffle, split_rows, until_enough
from jaxld.datasets._search import largest_valid
from jaxld.datasets.moment_matching import MomentMatchingDensity
from jaxld.datasets.samples import AmbiguousSample


def gaussian_lower_bound(key: PRNGKeyArray, rows: int, dim: int, alpha: float) -> AmbiguousSample:
    """Proposition 5.4 (i): inliers N(r e_i, I), with r of order sqrt(log(1 / alpha)) when `dim` is poly(1 / alpha).

    The density is alpha times the largest of the `dim` Gaussians' densities, and r makes that integrate to 1, which
    needs `dim` > 1 / alpha. The paper's nearly orthogonal means are exactly orthogonal here, so that r is the root of
    a one-dimensional integral, and no constant is lost.
    """
    check_counts(rows=rows, dim=dim)
    check_alpha(alpha, 0.5)
    if dim * alpha <= 1 + 1e-9:
        raise ValueError(f"dim must be more than 1 / alpha = {1 / alpha:g}, got {dim}.")
    rng = generator(key)

    # The largest density at x is that of x's largest coordinate, t; the other coordinates are N(0, 1) below t.
    t, step = np.linspace(-10, 30, 20_001, retstep=True)
    others_below = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in t]) ** (dim - 1)

    def masses(r: float) -> np.ndarray:
        return alpha * dim * step * others_below * np.exp(-((t - r) ** 2) / 2) / math.sqrt(2 * math.pi)

    distance = largest_valid(lambda r: bool(masses(r).sum() <= 1), 20.0)
    cdf = np.cumsum(masses(distance))

    def survivors(proposals: int) -> Rows:
        top = np.interp(rng.random(proposals), cdf, t + step / 2)
        x = rng.standard_normal((proposals, dim))
        row, column = np.nonzero(x > top[:, None])
        while len(row):
            x[row, column] = rng.standard_normal(len(row))
            above = x[row, column] > top[row]
            row, column = row[above], column[above]
        x[np.arange(proposals), rng.integers(dim, size=proposals)] = top
        # Take away the inliers' part of the density.
        return x[rng.random(proposals) >= np.exp(distance * (x[:, 0] - top))]

    inliers, count = split_rows(rows, alpha)
    clean = rng.standard_normal((inliers, dim))
    clean[:, 0] += distance
    return _on_a_random_axis(rng, clean, until_enough(count, survivors), distance, alpha)


def covariance_lower_bound(key: PRNGKeyArray, rows: int, dim: int, alpha: float) -> AmbiguousSample:
    """Proposition 5.4 (ii): inliers with covariance at most I, and r = 1 / sqrt(2 alpha).

    Each coordinate is r or -r with probability alpha each, and otherwise 0. The inliers are the rows with r on axis i.
    """
    check_counts(rows=rows, dim=dim)
    check_alpha(alpha, 0.5)
    rng, distance = generator(key), 1 / math.sqrt(2 * alpha)
    inliers, count = split_rows(rows, alpha)
    draws = rng.random((rows, dim))
    draws[:, 0] = np.concatenate([np.zeros(inliers), rng.uniform(alpha, 1, count)])
    x = np.select([draws < alpha, draws < 2 * alpha], [distance, -distance])
    return _on_a_random_axis(rng, x[:inliers], x[inliers:], distance, alpha)


def moment_lower_bound(key: PRNGKeyArray, rows: int, dim: int, alpha: float, moments: int) -> AmbiguousSample:
    """Proposition 5.4 (iii): inliers whose first `moments` central moments are Gaussian; r ~ alpha^(-1 / moments).

    Each coordinate follows `MomentMatchingDensity`. The inliers are the rows that drew its shifted part on axis i.
    """
    check_counts(rows=rows, dim=dim)
    density, rng = MomentMatchingDensity(alpha, moments), generator(key)
    inliers, _ = split_rows(rows, alpha)
    shifted = rng.random((rows, dim)) < alpha
    shifted[:, 0] = np.arange(rows) < inliers
    x = density.distance + rng.standard_normal((rows, dim))
    x[~shifted] = density.sample_junk(rng, int(np.sum(~shifted)))
    return _on_a_random_axis(rng, x[:inliers], x[inliers:], density.distance, alpha)


def _on_a_random_axis(rng: Generator, inliers: Rows, junk: Rows, distance: float, alpha: float) -> AmbiguousSample:
    """Assemble a sample that was drawn with i = 0, and move that axis."""
    x, is_inlier = shuffle(rng, inliers, junk)
    means = np.diag(np.full(x.shape[1], distance, np.float32))
    axis = rng.integers(len(means))
    return AmbiguousSample(np.roll(x, axis, axis=1), is_inlier, means[axis], float(alpha), means)
