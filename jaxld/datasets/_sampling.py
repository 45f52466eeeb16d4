"""The random source and shapes from which the generators are built."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray
from numpy.random import Generator

Rows = Float[np.ndarray, "rows dim"]


def generator(key: PRNGKeyArray) -> Generator:
    """A NumPy generator seeded by the key's bits."""
    advice = "key must be one concrete JAX key, such as jax.random.key(0); generators cannot be traced."
    try:
        bits = np.asarray(jax.random.key_data(key))
    except TypeError as error:
        raise ValueError(advice) from error
    if bits.ndim != 1:
        raise ValueError(advice)
    return np.random.default_rng(bits)


def split_rows(rows: int, alpha: float) -> tuple[int, int]:
    """How many rows are inliers and how many junk. Rounding up keeps the inliers' share at least alpha."""
    inliers = math.ceil(alpha * rows * (1 - 1e-12))  # 0.07 * 100 is 7.000000000000001
    return inliers, rows - inliers


def sphere(rng: Generator, count: int, dim: int) -> Rows:
    """Independent unit vectors."""
    vectors = rng.standard_normal((count, dim))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def orthonormal(rng: Generator, count: int, dim: int) -> Rows:
    """`count` <= `dim` orthogonal unit vectors."""
    return np.linalg.qr(rng.standard_normal((dim, count)))[0].T


def blobs(rng: Generator, count: int, centres: Rows, sigma: float = 1.0) -> Rows:
    """Gaussian rows, dealt evenly among the centres."""
    return centres[np.arange(count) % len(centres)] + sigma * rng.standard_normal((count, centres.shape[1]))


def scatter(rng: Generator, count: int, dim: int, nearest: float, farthest: float) -> Rows:
    """Rows in every direction, at log-uniform distances."""
    return sphere(rng, count, dim) * np.exp(rng.uniform(np.log(nearest), np.log(farthest), (count, 1)))


def touching_balls(rng: Generator, radii: Float[np.ndarray, " count"], dim: int) -> Rows:
    """Centres for balls of these radii, such that none overlap and at least two touch."""
    count = len(radii)
    if 2 <= count <= dim:
        # Orthogonal centres: a regular simplex when the radii are equal.
        gaps = np.hypot.outer(radii, radii) / np.add.outer(radii, radii)
        return orthonormal(rng, count, dim) * radii[:, None] / gaps[np.triu_indices(count, 1)].min()

    # Grow a cluster, each ball touching an earlier one. Largest first, so that there is always room on the outside.
    order = np.argsort(-radii)
    radii, centres, placed = radii[order], np.zeros((count, dim)), 1
    while placed < count:
        parent, needed = rng.integers(placed), radii[:placed] + radii[placed]
        centres[placed] = centres[parent] + needed[parent] * sphere(rng, 1, dim)
        if np.all(np.linalg.norm(centres[:placed] - centres[placed], axis=1) >= needed * (1 - 1e-9)):
            placed += 1
    return centres[np.argsort(order)]


def until_enough(count: int, survivors: Callable[[int], np.ndarray]) -> np.ndarray:
    """Rejection sampling: `survivors(k)` makes k proposals and returns those that it accepts."""
    batches = [survivors(count)]
    while missing := count - sum(map(len, batches)):
        batches.append(survivors(missing))
    return np.concatenate(batches)


def shuffle(rng: Generator, inliers: Rows, junk: Rows) -> tuple[Rows, Bool[np.ndarray, " rows"]]:
    """All rows in random order, as float32, and which of them are inliers."""
    order = rng.permutation(len(inliers) + len(junk))
    return np.concatenate([inliers, junk], dtype=np.float32)[order], order < len(inliers)
