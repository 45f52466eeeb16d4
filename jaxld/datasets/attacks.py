"""A Gaussian under named attacks.

An attack returns `count` junk rows for inliers that are N(0, I) and make up a share `alpha` of all rows.
"""

import math

import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.random import Generator

from jaxld._core.arguments import check_alpha, check_counts
from jaxld.datasets._sampling import (
    Rows,
    blobs,
    generator,
    orthonormal,
    scatter,
    shuffle,
    sphere,
    split_rows,
    touching_balls,
)
from jaxld.datasets.samples import CorruptedSample


def corrupted_gaussian(key: PRNGKeyArray, rows: int, dim: int, alpha: float, attack: str) -> CorruptedSample:
    """A share `alpha` in (0, 1] of rows from N(mean, I), with a random mean, and the rest from one of `ATTACKS`.

    | attack | the junk |
    |---|---|
    | `decoys` | copies of the inliers, each 7 from its nearest neighbour |
    | `far_junk` | four neighbours 8 away, and rows at every distance from 20 to 100,000 |
    | `fog` | one Gaussian 6 away and 1.5 times as wide |
    | `spikes` | near point masses, each a quarter of the inliers' weight, mostly to one side |
    | `crumbs` | one neighbour 6 away, and far groups of a twentieth of the inliers' weight |
    | `line` | a smear along a line through the inliers, so that no list can be exact |
    | `hidden` | a bulk that makes the covariance isotropic, and 2% far rows |
    | `shell` | one tight group at the inliers' typical distance, sqrt(dim) |
    | `many_directions` | tight groups 10 away, in up to 20 orthogonal directions |
    """
    check_counts(rows=rows, dim=dim)
    check_alpha(alpha, 1)
    if attack not in ATTACKS:
        raise ValueError(f"attack must be one of {', '.join(ATTACKS)}; got {attack!r}.")
    rng = generator(key)
    inliers, count = split_rows(rows, alpha)
    mean = (3 * rng.standard_normal(dim)).astype(np.float32)
    junk = _ATTACKS[attack](rng, count, dim, inliers / rows) if count else np.empty((0, dim))
    x, is_inlier = shuffle(rng, mean + rng.standard_normal((inliers, dim)), mean + junk)
    return CorruptedSample(x, is_inlier, mean, float(alpha))


def _groups(alpha: float, weight: float) -> int:
    """Into how many groups the junk divides if each has at most `weight` times the inliers' rows."""
    return math.ceil((1 - alpha) / (alpha * weight) * (1 - 1e-12))


def _decoys(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    centres = rng.permutation(touching_balls(rng, np.full(1 + _groups(alpha, 1), 3.5), dim))
    # Filled one at a time, so that all but the last are as heavy as the inliers.
    owners = 1 + np.arange(count) // round(count * alpha / (1 - alpha))
    return blobs(rng, count, centres[owners] - centres[0])


def _far_junk(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    near = round(0.42 * count)
    return np.concatenate([blobs(rng, near, 8 * sphere(rng, 4, dim)), scatter(rng, count - near, dim, 20, 1e5)])


def _fog(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    return blobs(rng, count, 6 * sphere(rng, 1, dim), 1.5)


def _spikes(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    return blobs(rng, count, 4 * sphere(rng, 1, dim) + 7 * sphere(rng, _groups(alpha, 1 / 4), dim), 0.05)


def _crumbs(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    near = blobs(rng, count // 2, 6 * sphere(rng, 1, dim))
    # A twentieth each, since they share half of the junk.
    return np.concatenate([near, blobs(rng, count - len(near), 40 * sphere(rng, _groups(alpha, 1 / 10), dim))])


def _line(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    return blobs(rng, count, rng.uniform(-20, 60, (count, 1)) * sphere(rng, 1, dim))


def _hidden(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    # The offset adds alpha * distance**2 to the variance along one direction, and the bulk is squeezed by as much.
    distance, direction = min(6, 0.6 / math.sqrt(alpha)), sphere(rng, 1, dim)[0]
    # Some of the bulk is wider, and has the inliers' norms: otherwise a ball cut would tell them apart.
    wide_share, extra_variance = 0.15, distance**2 / dim
    bulk = rng.standard_normal((count - count // 50, dim))
    bulk[: round(wide_share * len(bulk))] *= math.sqrt(1 + extra_variance)
    squeeze = math.sqrt(1 - alpha * distance**2 / (1 + wide_share * extra_variance))
    bulk += np.outer((squeeze - 1) * (bulk @ direction) - distance, direction)
    return np.concatenate([bulk, scatter(rng, count // 50, dim, 30, 1000)])


def _shell(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    return blobs(rng, count, math.sqrt(dim) * sphere(rng, 1, dim), 0.3)


def _many_directions(rng: Generator, count: int, dim: int, alpha: float) -> Rows:
    return blobs(rng, count, 10 * orthonormal(rng, min(20, dim), dim), 0.5)


_ATTACKS = {
    "decoys": _decoys,
    "far_junk": _far_junk,
    "fog": _fog,
    "spikes": _spikes,
    "crumbs": _crumbs,
    "line": _line,
    "hidden": _hidden,
    "shell": _shell,
    "many_directions": _many_directions,
}
ATTACKS = tuple(_ATTACKS)
